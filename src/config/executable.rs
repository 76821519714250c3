//! Whether a file can be run.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::Access;

use super::text::{head, open};

pub(super) fn executable(path: &Path) -> bool {
    rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

/// Why `exec` would fail, as far as that can be told without running anything.
pub(super) fn why_unrunnable(path: &Path) -> Option<String> {
    match path.metadata() {
        Err(error) => return Some(format!("cannot be found: {error}")),
        Ok(found) if !found.is_file() => return Some("is not a file".into()),
        Ok(_) if !executable(path) => return Some("is not executable: try chmod +x".into()),
        Ok(_) => {}
    }
    let start = head(&open(path).ok()?, 256).ok()?;
    if start.starts_with("\u{feff}#!".as_bytes()) {
        return Some("has a byte-order mark before its #! line".into());
    }
    let Some(line) = start.strip_prefix(b"#!") else {
        return (!start.contains(&0)).then(|| "is a script with no #! line".into());
    };
    let line = line.split(|byte| *byte == b'\n').next()?;
    if line.ends_with(b"\r") {
        return Some("has CRLF line ends, so its #! line cannot work".into());
    }
    let word = line.split(u8::is_ascii_whitespace).find(|word| !word.is_empty())?;
    let interpreter = Path::new(OsStr::from_bytes(word));
    let missing = interpreter.is_absolute() && !executable(interpreter);
    missing.then(|| format!("needs the missing interpreter {interpreter:?}"))
}
