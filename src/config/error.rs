//! Why a file was refused.

use std::fmt;
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

/// Why a file was refused, written for whoever must fix it:
/// `pool.toml:14: pools.mail.workers is -1, expected 0 or more`. It never holds a secret.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConfigError {
    /// The file, as its path was given.
    pub path: PathBuf,
    /// The line at fault, counted from 1.
    pub line: Option<usize>,
    /// The dotted key at fault.
    pub key: Option<String>,
    /// What is wrong. After a key it continues the sentence: `is -1, expected 0 or more`.
    pub cause: String,
}

impl ConfigError {
    /// A fault of the file as a whole.
    pub fn new(path: &Path, cause: impl fmt::Display) -> Self {
        Self { path: path.into(), line: None, key: None, cause: cause.to_string() }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.path.display())?;
        if let Some(line) = self.line {
            write!(f, "{line}:")?;
        }
        if let Some(key) = &self.key {
            write!(f, " {key}")?;
        }
        write!(f, " {}", self.cause)
    }
}

impl std::error::Error for ConfigError {}

/// What is wrong with a key, before it is traced to a line.
#[derive(Debug)]
pub(crate) struct Fault {
    pub key: Vec<String>,
    pub cause: String,
}

impl Fault {
    pub fn new(key: &str, cause: impl Into<String>) -> Self {
        Self { key: vec![key.into()], cause: cause.into() }
    }

    pub fn needs_restart(key: &str) -> Self {
        Self::new(key, "changed, which needs a restart")
    }

    /// The same fault, seen from the table around its own.
    pub fn under(mut self, table: &str) -> Self {
        self.key.insert(0, table.into());
        self
    }

    /// Finds the key's line. For a key that is missing, that is the line of its table.
    pub fn locate(self, text: &str, path: &Path) -> ConfigError {
        let mut offset = None;
        let document = DeTable::parse(text).ok();
        let mut table = document.as_ref().map(|document| document.get_ref());
        for name in &self.key {
            let Some((key, value)) = table.and_then(|t| t.get_key_value(name.as_str())) else {
                break;
            };
            offset = Some(key.span().start);
            table = DeValue::as_table(value.get_ref());
        }
        let written = self.key.iter().map(|name| match is_name(name) {
            true => name.clone(),
            false => format!("{:?}", name.chars().take(MAX_NAME).collect::<String>()),
        });
        ConfigError {
            line: offset.map(|offset| line_at(text.as_bytes(), offset)),
            key: Some(written.collect::<Vec<_>>().join(".")),
            ..ConfigError::new(path, self.cause)
        }
    }
}

/// Words a syntax error without the parser's own `Display`, which quotes the line and any secret.
pub(super) fn syntax(error: &toml::de::Error, text: &str, path: &Path) -> ConfigError {
    let line = error.span().map(|span| line_at(text.as_bytes(), span.start));
    let written = line.and_then(|line| text.lines().nth(line - 1)).unwrap_or_default();
    // Text pasted from a page brings spaces and quotes that look right and are not.
    let lookalike = |c: &char| (!c.is_ascii() && c.is_whitespace()) || "\u{200b}‘’“”".contains(*c);
    let cause = match written.chars().take_while(|c| !"#\"'".contains(*c)).find(lookalike) {
        Some(c) => format!("it has U+{:04X} in place of a plain space or quote", c as u32),
        None if written.starts_with("```") => "it has a Markdown fence".into(),
        None => error.message().into(),
    };
    ConfigError { line, ..ConfigError::new(path, format!("is not valid TOML: {cause}")) }
}

const MAX_NAME: usize = 64;

/// Whether a name can stand as it is in a key, a URL, a label or a NATS subject.
fn is_name(name: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(plain)
}

/// Refuses `key` unless `name` passes [`is_name`].
pub(super) fn check_name(key: &str, name: &str) -> Result<(), Fault> {
    let cause = || format!("is not a valid name: use 1 to {MAX_NAME} of A-Z, a-z, 0-9, - and _");
    if is_name(name) { Ok(()) } else { Err(Fault::new(key, cause())) }
}

pub(super) fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}
