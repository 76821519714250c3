//! What the file refers to on this machine: paths, programs and secrets.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::de::TextOr;
use super::error::Fault;
use super::executable::{executable, why_unrunnable};
use super::secret::{Secret, SecretTable};
use super::text::{head, open};

const MAX_SECRET: usize = 64 << 10;

/// Who will use the settings, which decides the defaults and what is checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// A program that runs its own tasks. The daemon's keys (`[service]`, `[nats]`, handlers and
    /// callbacks) must be well formed, and are otherwise ignored.
    Library,
    /// The daemon. Each pool needs a handler; programs are looked up and secrets are read.
    Daemon,
    /// A client of the daemon, whose user and environment may differ. Like `Daemon`, but programs
    /// and files are not looked up, and secrets are left empty.
    Client,
}

pub(super) struct Machine {
    /// The absolute folder of the file.
    pub folder: PathBuf,
    pub mode: Mode,
    /// The variables that secrets have been taken from.
    pub secret_variables: RefCell<BTreeSet<String>>,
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

    pub fn text(&self, key: &str, value: &TextOr<SecretTable>) -> Result<Secret, Fault> {
        match value {
            TextOr::Text(text) => Ok(Secret::new(text)),
            TextOr::Table(source) => self.secret(key, source),
        }
    }

    pub fn secret(&self, key: &str, source: &SecretTable) -> Result<Secret, Fault> {
        let refuse = |cause: String| Fault::new(key, cause);
        self.secret_variables.borrow_mut().extend(source.env.clone());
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
