//! A total that is in force, and all the ways in which it changes.

use serde::{Deserialize, Serialize};

use super::messages::{Source, Total, UNLIMITED};

/// A total as the table keeps it. Only [`save`](Self::save) can raise it (rule 4).
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeptTotal {
    pub total: Total,
    /// The machine that made the last save, unless another crossed it or the total has fallen since.
    saver: Option<u64>,
}

impl Default for KeptTotal {
    fn default() -> Self {
        Self { total: Total { value: UNLIMITED, source: None, last_save: 0 }, saver: None }
    }
}

impl KeptTotal {
    /// Takes a change that somebody made on a machine, when the last save that the machine knew of
    /// was in the round `heard`.
    pub fn save(&mut self, value: u64, (machine, name): (u64, &str), heard: u64, round: u64) {
        // Of two saves that knew nothing of each other, either may be the later.
        let has_crossed = self.saver != Some(machine) && heard < self.total.last_save;
        if !has_crossed || value < self.total.value {
            (self.total.value, self.total.source) = (value, Some(Source::Saved(name.into())));
        }
        (self.total.last_save, self.saver) = (round, Some(machine).filter(|_| !has_crossed));
    }

    /// Takes the value that a machine last heard, in case this table replaces one that NATS lost.
    pub fn recall(&mut self, value: u64, name: &str) {
        if self.total.last_save == 0 {
            self.lower(value, || Source::Recalled(name.into()));
        }
    }

    /// Falls to the lowest of the files that no save has overruled. A saved value does so only once
    /// the fleet is being replaced, so that no file has that value any more. Each file comes with its
    /// machine's name, and whether that has joined since the last save.
    pub fn follow<'a>(&mut self, files: impl Iterator<Item = (u64, &'a str, bool)> + Clone) {
        let is_saved = matches!(self.total.source, Some(Source::Saved(_)));
        let is_replaced = files.clone().all(|file| file.0 != self.total.value);
        let lowest = files.filter(|(.., is_new)| *is_new || self.total.last_save == 0).min();
        if let Some((value, name, _)) = lowest.filter(|_| !is_saved || is_replaced) {
            self.lower(value, || Source::File(name.into()));
        }
    }

    fn lower(&mut self, value: u64, source: impl FnOnce() -> Source) {
        if value < self.total.value {
            (self.total.value, self.total.source) = (value, Some(source()));
            self.saver = None;
        }
    }
}
