//! What the file refers to on this machine: paths, programs and secrets.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use super::de::TextOr;
use super::error::Fault;
use super::executable::{Search, executable};
use super::lookups::{Lookups, Missing};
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

pub(super) struct Machine<'a> {
    /// The absolute folder of the file.
    pub folder: PathBuf,
    pub mode: Mode,
    pub lookups: Lookups<'a>,
    /// The variables that secrets have been taken from.
    pub secret_variables: RefCell<BTreeSet<String>>,
    /// The tables around the key that is being checked.
    tables: RefCell<Vec<String>>,
}

impl<'a> Machine<'a> {
    pub fn new(folder: PathBuf, mode: Mode, missing: Missing<'a>) -> Self {
        let (secret_variables, tables) = Default::default();
        Self { folder, mode, lookups: Lookups::new(missing), secret_variables, tables }
    }

    /// Checks the keys of an inner table.
    pub fn within<T>(
        &self,
        table: &str,
        check: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.tables.borrow_mut().push(table.into());
        let checked = check();
        self.tables.borrow_mut().pop();
        checked.map_err(|fault| fault.under(table))
    }

    fn full_key(&self, key: &str) -> Vec<String> {
        self.tables.borrow().iter().cloned().chain([key.into()]).collect()
    }

    /// Notes something that is allowed, and is likely not what was meant.
    pub fn warn(&self, key: &str, cause: &str) {
        let warning = Fault { key: self.full_key(key), cause: cause.into() };
        self.lookups.warnings.borrow_mut().push(warning);
    }

    /// Looks for something, if this mode does. `asked` is all of the file that the answer rests on.
    pub fn look<T: Into<OsString>>(
        &self,
        key: &str,
        asked: impl std::fmt::Debug,
        find: impl FnOnce() -> Result<T, String>,
    ) -> Result<Option<OsString>, Fault> {
        if self.mode != Mode::Daemon {
            return Ok(None);
        }
        let found =
            self.lookups.look(self.full_key(key), format!("{asked:?}"), || find().map(T::into));
        found.map_err(|cause| Fault::new(key, cause))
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
        self.look(key, &path, || open(&path).map(|_| &path).map_err(|e| unreadable(&path, &e)))?;
        Ok(Some(path))
    }

    pub fn dir(&self, key: &str, written: Option<&str>) -> Result<PathBuf, Fault> {
        let Some(written) = written else { return Ok(self.folder.clone()) };
        let path = self.path(key, written)?;
        self.look(key, &path, || match path.is_dir() && executable(&path) {
            true => Ok(&path),
            false => Err(format!("names {path:?}, which is no folder to work in")),
        })?;
        Ok(path)
    }

    /// The executable that `name` stands for. `path` is the pool's own `PATH`, if it sets one.
    pub fn program(
        &self,
        key: &str,
        name: &str,
        path: Option<&Secret>,
        dir: &Path,
    ) -> Result<PathBuf, Fault> {
        let (direct, path) = (self.path(key, name)?, path.map(Secret::expose));
        let found = self.look(key, (name, path, dir), || {
            // What follows a space is arguments put in the wrong place, and they may be secret.
            Search::new(&self.folder, dir, path).find(name).map_err(|why| {
                match name.split_once(' ') {
                    None => format!("runs {name:?}, which {why}"),
                    Some((first, _)) => format!(
                        "runs \"{first} …\", which {why}; each argument needs a string of its own"
                    ),
                }
            })
        })?;
        Ok(found.map_or(direct, PathBuf::from))
    }

    pub fn text(&self, key: &str, value: &TextOr<SecretTable>) -> Result<Secret, Fault> {
        match value {
            TextOr::Text(text) => Ok(Secret::new(text)),
            TextOr::Table(source) => self.secret(key, source),
        }
    }

    /// A secret, which is empty if it is not looked for or was never found.
    pub fn secret(&self, key: &str, source: &SecretTable) -> Result<Secret, Fault> {
        self.checked_secret(key, source, |_| Ok(()))
    }

    /// The same, where one that `check` refuses counts as missing.
    pub fn checked_secret(
        &self,
        key: &str,
        source: &SecretTable,
        check: fn(&str) -> Result<(), String>,
    ) -> Result<Secret, Fault> {
        let usable = |text: &str| trimmed(text).and_then(|text| check(&text).map(|()| text));
        self.secret_variables.borrow_mut().extend(source.env.clone());
        let found = match (&source.env, &source.file) {
            (Some(name), None) => self.look(key, name, || usable(&variable(name)?))?,
            (None, Some(written)) => {
                let path = self.path(key, written)?;
                self.look(key, &path, || usable(&secret_file(&path)?))?
            }
            _ => return Err(Fault::new(key, "needs exactly one of env and file")),
        };
        let prefix = source.prefix.as_deref().unwrap_or_default();
        Ok(found.map(|text| Secret::new(format!("{prefix}{}", text.display()))).unwrap_or_default())
    }
}

fn variable(name: &str) -> Result<String, String> {
    std::env::var(name).map_err(|_| {
        // Anything else may be the secret itself, pasted in by mistake.
        let usual = name.bytes().all(|b| matches!(b, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
        let name = if usual { format!("${name}") } else { "a variable".into() };
        format!("comes from {name}, which is not set to text")
    })
}

pub(super) fn secret_file(path: &Path) -> Result<String, String> {
    let bytes = open(path).and_then(|file| head(&file, MAX_SECRET));
    let bytes = bytes.map_err(|error| unreadable(path, &error))?;
    let text = String::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_SECRET);
    text.ok_or_else(|| format!("names {path:?}, expected text of up to 64KiB"))
}

fn trimmed(secret: &str) -> Result<String, String> {
    match secret.trim_start_matches('\u{feff}').trim() {
        "" => Err("comes from a variable or file that is empty".into()),
        text => Ok(text.into()),
    }
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    format!("names {path:?}, which cannot be read: {error}")
}
