//! The notice that a rebuild lost unfinished tasks. It is a file, so that it outlasts a restart.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::state_dir::private;

pub struct LossNotice {
    path: PathBuf,
    /// Kept here, so that a healthy daemon's status never waits for the disk.
    text: Mutex<Option<String>>,
}

impl LossNotice {
    pub fn beside(journal: &Path) -> Self {
        Self { path: journal.with_extension("lost.txt"), text: Mutex::default() }
    }

    pub fn write(&self, text: &str) -> anyhow::Result<()> {
        let mut file = private(&self.path)?;
        file.set_len(0)?;
        file.write_all(text.as_bytes())?;
        Ok(file.sync_all()?)
    }

    /// Reads the file, after anything that may have written it.
    pub fn load(&self) {
        let text = fs::read_to_string(&self.path).ok();
        *self.text.lock() = text;
    }

    /// What was lost, until the operator deletes the file.
    pub fn text(&self) -> Option<String> {
        let text = self.text.lock().clone().filter(|_| self.path.exists())?;
        Some(format!("{text}\ndelete {} to clear this notice", self.path.display()))
    }
}
