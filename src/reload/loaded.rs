//! Reads and checks the file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::report::Report;
use super::source::{self, FileReader, Reading};
use crate::config::{ConfigError, Missing, Mode, Settings};

/// The SHA-256 of a file's text in hex, as [`Status`](super::Status) and [`Report`] give it.
pub fn hash(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The text of a file, blocking for up to two seconds while a writer has it open.
pub fn read_whole(path: &Path) -> Result<String, ConfigError> {
    source::text(FileReader::new(path.into()).read(), path)
}

/// Where a file is, and who reads it.
#[derive(Clone)]
pub(super) struct Origin {
    /// For messages.
    pub(super) given: PathBuf,
    /// For reading, whatever the working directory becomes.
    pub(super) absolute: PathBuf,
    mode: Mode,
    /// The table that holds the pools, in a file that is a program's own.
    section: Option<String>,
}

impl Origin {
    fn parse(&self, text: &str, missing: Missing) -> Result<Settings, ConfigError> {
        let as_given = |error| ConfigError { path: self.given.clone(), ..error };
        let mut settings =
            Settings::parse_with(text, &self.absolute, self.mode, missing, self.section.as_deref())
                .map_err(as_given)?;
        settings.warnings = settings.warnings.into_iter().map(as_given).collect();
        Ok(settings)
    }

    /// The settings in `text` if they can follow `old`, and a report that lacks only the pools.
    pub fn judge(&self, text: &str, old: &Settings) -> Result<(Settings, Report), ConfigError> {
        let new = self.parse(text, Missing::RefuseIfNew(&old.found))?;
        let service = old.diff_service(&new).map_err(|f| f.locate(text, &self.given))?;
        let warnings = new.warnings.clone();
        Ok((new, Report { hash: hash(text), service, pools: Vec::new(), warnings }))
    }
}

/// Runs work that reads files.
pub(super) async fn blocking<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce() -> Result<T, ConfigError> + Send + 'static,
) -> Result<T, ConfigError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ConfigError::new(path, error))?
}

/// A file that was read whole and passed its checks.
pub struct Loaded {
    pub(super) origin: Origin,
    pub(super) source: FileReader,
    pub(super) reading: Reading,
    pub(super) text: String,
    pub(super) settings: Arc<Settings>,
}

impl Loaded {
    /// Reads and checks a file, waiting up to two seconds for a writer that has it open.
    pub async fn read(path: impl AsRef<Path>, mode: Mode) -> Result<Self, ConfigError> {
        Self::read_section(path.as_ref(), mode, None).await
    }

    pub(super) async fn read_section(
        path: &Path,
        mode: Mode,
        section: Option<String>,
    ) -> Result<Self, ConfigError> {
        let given = path.to_owned();
        blocking(path, move || {
            let absolute = std::path::absolute(&given).map_err(|e| ConfigError::new(&given, e))?;
            let mut source = FileReader::new(absolute.clone());
            let origin = Origin { given, absolute, mode, section };
            let reading = source.read();
            let text = source::text(reading.clone(), &origin.given)?;
            let settings = Arc::new(origin.parse(&text, Missing::HoldPool)?);
            Ok(Self { origin, source, reading, text, settings })
        })
        .await
    }

    /// What the file says.
    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }
}
