//! Finds a program, and tells whether it can run, without running anything.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::text::{head, open};

pub(super) fn executable(path: &Path) -> bool {
    rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

/// The places where a pool's program may be. An error continues "runs NAME, which …".
pub(super) struct Search<'a> {
    /// The folder of the file.
    folder: &'a Path,
    /// The task's working directory.
    dir: &'a Path,
    /// The task's `PATH`.
    path: OsString,
}

impl<'a> Search<'a> {
    pub fn new(folder: &'a Path, dir: &'a Path, path: Option<&str>) -> Self {
        let path = path.map(OsString::from).or_else(|| std::env::var_os("PATH"));
        Self { folder, dir, path: path.unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into()) }
    }

    pub fn find(&self, name: &str) -> Result<PathBuf, String> {
        let nearby = [self.folder, self.dir].map(|base| PathBuf::from_iter(&base.join(name)));
        let nearby = nearby.into_iter().find(|path| path.exists());
        let path = match nearby {
            Some(path) if name.contains('/') => path,
            None if name.contains('$') => return Err("cannot be found; $ is not expanded".into()),
            None if name.contains('/') => self.folder.join(name),
            nearby => (self.on_path(self.folder, name).or_else(|| self.on_path(self.dir, name)))
                .ok_or_else(|| match nearby {
                    Some(path) if path.is_file() => {
                        "is not on PATH; for the one here, start with ./".into()
                    }
                    _ => format!("is {}", self.not_on_path()),
                })?,
        };
        self.why_unrunnable(&path).map_or(Ok(path), Err)
    }

    fn on_path(&self, base: &Path, name: &str) -> Option<PathBuf> {
        let mut places = std::env::split_paths(&self.path).map(|dir| base.join(dir).join(name));
        places.find(|path| path.is_file() && executable(path))
    }

    fn not_on_path(&self) -> &'static str {
        match self.path.as_bytes().iter().any(|byte| b"$~".contains(byte)) {
            true => "not on PATH, in which ~ and variables other than $PATH are not expanded",
            false => "not on PATH",
        }
    }

    fn why_unrunnable(&self, path: &Path) -> Option<String> {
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
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let interpreter = Path::new(OsStr::from_bytes(words.next()?));
        if !executable(&self.dir.join(interpreter)) {
            return Some(format!("needs the missing interpreter {interpreter:?}"));
        }
        let words = words.map(|word| str::from_utf8(word).ok()).collect::<Option<Vec<_>>>()?;
        interpreter.ends_with("env").then(|| self.why_env_fails(&words))?
    }

    /// For the words after `#!/usr/bin/env`. Any form but the plain ones is left to `env`.
    fn why_env_fails(&self, words: &[&str]) -> Option<String> {
        let is_name =
            |word: &str| !word.starts_with('-') && !word.contains(['=', '$', '"', '\'', '\\']);
        match words {
            [name] | ["-S", name, ..] if is_name(name) => {
                let found = self.on_path(self.dir, name).is_some()
                    || (name.contains('/') && executable(&self.dir.join(name)));
                (!found).then(|| {
                    format!("needs the interpreter {name:?}, and that is {}", self.not_on_path())
                })
            }
            [name, _, ..] if is_name(name) && cfg!(target_os = "linux") => {
                Some(format!("gives {name:?} arguments in its #! line, which needs `env -S`"))
            }
            _ => None,
        }
    }
}
