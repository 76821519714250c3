//! What a daemon remembers, in its state directory, of each pool that it shares or has shared.
//!
//! Only a daemon that has shared a pool may run its backlog, and only this tells an edited file
//! from a stray one after a restart.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::shares::{Recollection, Retention};
use crate::daemon::task::Timestamp;

const FOLDER: &str = "shared";

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub totals: Recollection,
    /// The highest retention that its file has had since the streams were last made to fit.
    pub retention: Retention,
    /// The unfinished tasks at a clean stop.
    pub backlog: Option<u64>,
    /// When it saw the end of the backlog, if it no longer shares the pool.
    pub finished: Option<Timestamp>,
}

pub struct Remembered {
    path: PathBuf,
    /// `None` for a pool that is not shared here, and has no tasks from when it was.
    memory: Mutex<Option<Memory>>,
}

impl Remembered {
    pub fn load(state_dir: &Path, pool: &str) -> Self {
        let path = state_dir.join(FOLDER).join(pool);
        let json = fs::read(&path).ok();
        let memory = json.map(|json| serde_json::from_slice(&json).unwrap_or_default());
        Self { path, memory: Mutex::new(memory) }
    }

    pub fn get(&self) -> Option<Memory> {
        *self.memory.lock()
    }

    pub fn update(&self, change: impl FnOnce(Option<Memory>) -> Option<Memory>) {
        let mut memory = self.memory.lock();
        let new = change(*memory);
        if std::mem::replace(&mut *memory, new) == new {
            return;
        }
        drop(memory);
        if let Err(error) = new.map_or_else(|| fs::remove_file(&self.path), |new| self.write(new)) {
            tracing::warn!("cannot write {}: {error}", self.path.display());
        }
    }

    fn write(&self, memory: Memory) -> std::io::Result<()> {
        let folder = self.path.parent().expect("it is in a folder");
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec(&memory)?)?;
        Ok(file.persist(&self.path).map(drop)?)
    }
}

/// The pools that are remembered, in order.
pub fn pools(state_dir: &Path) -> Vec<String> {
    let files = fs::read_dir(state_dir.join(FOLDER)).into_iter().flatten().flatten();
    let names = files.filter_map(|file| file.file_name().into_string().ok());
    let mut names = Vec::from_iter(names.filter(|name| !name.starts_with('.')));
    names.sort();
    names
}

/// The shared backlogs that a daemon cannot see, since its file has lost `[nats]`.
#[derive(Default)]
pub struct HiddenBacklogs(Vec<(PathBuf, String)>);

impl HiddenBacklogs {
    pub fn find(state_dir: &Path) -> Self {
        let notice = |pool: String| {
            let remembered = Remembered::load(state_dir, &pool);
            remembered.update(|it| it.map(|it| Memory { totals: it.totals.unshared(), ..it }));
            let had = match remembered.get().filter(|it| it.finished.is_none())?.backlog {
                Some(0) => return None,
                Some(tasks) => format!("had a backlog of {tasks} in NATS at the last stop"),
                None => "may have a backlog in NATS".into(),
            };
            let notice = format!(
                "{pool} {had}, and the file has no [nats]; put that back to run it here, or delete \
                 {} to clear this notice",
                remembered.path.display()
            );
            Some((remembered.path, notice))
        };
        Self(pools(state_dir).into_iter().filter_map(notice).collect())
    }

    /// A sentence for each, which begins with its pool's name, until the operator deletes its file.
    pub fn notices(&self) -> Vec<String> {
        self.0.iter().filter(|(path, _)| path.exists()).map(|(_, text)| text.clone()).collect()
    }
}
