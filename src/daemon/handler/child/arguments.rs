//! Puts a payload, or its fields, into a command's arguments.

use std::collections::HashMap;

use serde_json::value::RawValue;

use crate::config::Placeholder;

/// The longest single argument that Linux accepts.
const MAX_ARGUMENT: usize = 128 * 1024 - 1;

/// The arguments for this payload, or why it can never be run.
pub fn arguments(argv: &[String], payload: &[u8]) -> Result<Vec<Vec<u8>>, String> {
    let fill = |(place, argument): (usize, &String)| {
        let (what, value) = match Placeholder::parse(argument) {
            None => return Ok(argument.as_bytes().to_vec()),
            Some(Placeholder::Payload) => ("the payload".into(), payload.to_vec()),
            Some(Placeholder::Field(name)) => {
                (format!("the payload's field {name:?}"), field(payload, name)?.into_bytes())
            }
        };
        if value.len() > MAX_ARGUMENT {
            Err(format!("{what} is passed as an argument, so at most {MAX_ARGUMENT} bytes"))
        } else if value.contains(&0) {
            Err(format!("{what} is passed as an argument, so it cannot hold a NUL byte"))
        } else if value.starts_with(b"-") && !argv[..place].iter().any(|arg| arg == "--") {
            Err(format!(
                "{what} starts with `-`, so the command would read it as an option; \
                 put \"--\" before \"{argument}\" in the command to allow this"
            ))
        } else {
            Ok(value)
        }
    };
    argv.iter().enumerate().map(fill).collect()
}

/// A string's content, or any other value as it was written.
fn field(payload: &[u8], name: &str) -> Result<String, String> {
    let payload = payload.strip_prefix("\u{feff}".as_bytes()).unwrap_or(payload);
    let object: HashMap<String, Option<&RawValue>> =
        serde_json::from_slice(payload).map_err(|_| {
            format!("the command takes the field {name:?}, but the payload is not a JSON object")
        })?;
    match object.get(name).copied().flatten().map(RawValue::get) {
        None => Err(format!("the command takes the field {name:?}, which the payload lacks")),
        Some(quoted) if quoted.starts_with('"') => serde_json::from_str(quoted)
            .map_err(|_| format!("the payload's field {name:?} is not Unicode")),
        Some(other) => Ok(other.to_owned()),
    }
}
