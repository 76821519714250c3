//! What the file refers to on this machine: paths, programs and secrets.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::error::Fault;
use super::file::Source;
use super::{Mode, Secret};

const MAX_SECRET: usize = 64 << 10;

/// Opens a regular file. A pipe or a device, which could block for ever, is refused.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

/// The first bytes of a file: one more than `limit`, if it is larger than that.
pub(crate) fn head(file: &File, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(super) struct Machine {
    /// The absolute folder of the file.
    pub folder: PathBuf,
    pub mode: Mode,
}

impl Machine {
    fn looks(&self) -> bool {
        self.mode == Mode::Daemon
    }

    pub fn path(&self, key: &str, written: &str) -> Result<PathBuf, Fault> {
        if written.is_empty() || written.contains(char::is_control) {
            return Err(Fault::new(key, "is empty or holds a control character, expected a path"));
        }
        if written == "~" || written.starts_with("~/") {
            return Err(Fault::new(
                key,
                "starts with ~, which is not expanded: give the full path",
            ));
        }
        Ok(self.folder.join(written).components().collect())
    }

    /// A file that can be read, if one is named.
    pub fn file(&self, key: &str, written: Option<&str>) -> Result<Option<PathBuf>, Fault> {
        let Some(written) = written else { return Ok(None) };
        let path = self.path(key, written)?;
        if self.looks() {
            open(&path).map_err(|error| unreadable(key, &path, &error))?;
        }
        Ok(Some(path))
    }

    pub fn dir(&self, key: &str, written: Option<&str>) -> Result<PathBuf, Fault> {
        let Some(written) = written else { return Ok(self.folder.clone()) };
        let path = self.path(key, written)?;
        if self.looks() && !(path.is_dir() && executable(&path)) {
            return Err(Fault::new(key, format!("names {path:?}, which is no folder to work in")));
        }
        Ok(path)
    }

    /// The executable that `name` stands for. `search` is the pool's own `PATH`, if it sets one.
    pub fn program(
        &self,
        key: &str,
        name: &str,
        search: Option<&Secret>,
    ) -> Result<PathBuf, Fault> {
        let direct = self.path(key, name)?;
        if !self.looks() {
            return Ok(direct);
        }
        let refuse = |why: &str| {
            // What follows a space is arguments put in the wrong place, and they may be secret.
            let cause = match name.split_once(' ') {
                None => format!("runs {name:?}, which {why}"),
                Some((first, _)) => format!(
                    "runs \"{first} …\", which {why}; each argument needs a string of its own"
                ),
            };
            Fault::new(key, cause)
        };
        let path = if name.contains('/') {
            direct
        } else {
            let search = search.map(|search| search.expose().into());
            let search = search.or_else(|| std::env::var_os("PATH"));
            let search = search.unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
            let mut places =
                std::env::split_paths(&search).map(|dir| self.folder.join(dir).join(name));
            places.find(|path| path.is_file() && executable(path)).ok_or_else(|| {
                match direct.is_file() {
                    true => refuse("is not on PATH; for the one beside this file, start with ./"),
                    false => refuse("is not on PATH"),
                }
            })?
        };
        match why_unrunnable(&path) {
            Some(why) => Err(refuse(&why)),
            None => Ok(path),
        }
    }

    pub fn secret(&self, key: &str, source: &Source) -> Result<Secret, Fault> {
        let refuse = |cause: String| Fault::new(key, cause);
        let text = match (&source.env, &source.file) {
            (Some(_), Some(_)) | (None, None) => {
                return Err(refuse("needs exactly one of env and file".into()));
            }
            _ if !self.looks() => return Ok(Secret::default()),
            (Some(name), None) => std::env::var(name).map_err(|_| {
                // Anything else may be the secret itself, pasted in by mistake.
                let usual = name.bytes().all(|b| matches!(b, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
                let name = if usual { format!("${name}") } else { "a variable".into() };
                refuse(format!("comes from {name}, which is not set to text"))
            })?,
            (None, Some(written)) => {
                let path = self.path(key, written)?;
                let bytes = open(&path).and_then(|file| head(&file, MAX_SECRET));
                let bytes = bytes.map_err(|error| unreadable(key, &path, &error))?;
                let text = String::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_SECRET);
                text.ok_or_else(|| refuse(format!("names {path:?}, expected text of up to 64KiB")))?
            }
        };
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Err(refuse("comes from a variable or file that is empty".into())),
            text => Ok(Secret::new(source.prefix.clone().unwrap_or_default() + text)),
        }
    }
}

fn unreadable(key: &str, path: &Path, error: &io::Error) -> Fault {
    Fault::new(key, format!("names {path:?}, which cannot be read: {error}"))
}

fn executable(path: &Path) -> bool {
    rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

/// Why `exec` would fail, as far as that can be told without running anything.
fn why_unrunnable(path: &Path) -> Option<String> {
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
