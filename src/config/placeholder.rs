//! The arguments of a command that stand for its payload.

use super::error::Fault;
use super::machine::Machine;

/// What GNU parallel, xargs, fd and their like replace in a command.
const OTHER_TOOLS: [&str; 9] = ["{}", "{.}", "{/}", "{//}", "{/.}", "{#}", "{%}", "{1}", "{2}"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placeholder<'a> {
    /// `{payload}`
    Payload,
    /// `{payload.FIELD}`
    Field(&'a str),
}

impl<'a> Placeholder<'a> {
    /// What a whole argument stands for.
    pub fn parse(argument: &'a str) -> Option<Self> {
        let rest = argument.strip_prefix("{payload")?.strip_suffix('}')?;
        let field = rest.strip_prefix('.').filter(|it| !it.is_empty() && !it.contains(['{', '}']));
        if rest.is_empty() { Some(Self::Payload) } else { field.map(Self::Field) }
    }
}

/// `key` is `command` or `process`.
pub(super) fn check(key: &str, argv: &[String], machine: &Machine) -> Result<(), Fault> {
    const ALONE: &str =
        r#"it must stand alone, as in ["sh", "-c", "wc -l < \"$1\"", "sh", "{payload}"]"#;
    for (index, argument) in argv.iter().enumerate() {
        let placeholder = Placeholder::parse(argument);
        let cause: String = match placeholder.is_some() || argument.contains("{payload}") {
            true if key == "process" => {
                "holds {payload}, but a process reads payloads from stdin".into()
            }
            true if index == 0 => {
                "starts with {payload}, which would run whatever is submitted".into()
            }
            true if placeholder.is_none() => {
                format!("holds {{payload}} inside a longer argument; {ALONE}")
            }
            _ => continue,
        };
        return Err(Fault::new(key, cause));
    }
    // These may be meant for the program, as in a script or `find -exec`, so they are not refused.
    for argument in argv.iter().filter(|it| key == "command" && Placeholder::parse(it).is_none()) {
        if argument.contains("{payload.") {
            machine.warn(key, &format!("holds {{payload.FIELD}} inside a longer argument, where it is not replaced; {ALONE}"));
        } else if let Some(template) = OTHER_TOOLS.iter().find(|it| argument.contains(**it))
            && !argv.iter().any(|argument| takes_templates(argument))
        {
            machine.warn(key, &format!(r#"holds {template}, which is passed on as it is; hotpool replaces only a whole argument "{{payload}}" or "{{payload.FIELD}}""#));
        }
    }
    Ok(())
}

/// Whether an argument runs one of the tools that have templates of their own.
fn takes_templates(argument: &str) -> bool {
    argument.split([' ', '/']).any(|word| ["find", "xargs", "parallel", "fd"].contains(&word))
}
