//! Keeps the tasks of a batch in order, if those that are refused are sent again.

use std::collections::HashMap;
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::daemon::task::TaskError;

/// The most keys that are refused in one batch while the others go on.
const MAX_KEYS: usize = 256;

/// Once a task is refused for want of room or storage, so is every later one. If only its key
/// lacked room, that goes for the later ones of that key.
#[derive(Default)]
pub struct BatchOrder {
    for_all: OnceLock<TaskError>,
    by_key: Mutex<HashMap<String, TaskError>>,
}

impl BatchOrder {
    /// The refusal that a further task of this key gets.
    pub fn refusal(&self, key: Option<&str>) -> Option<TaskError> {
        self.for_all.get().cloned().or_else(|| self.by_key.lock().get(key?).cloned())
    }

    pub fn note(&self, key: Option<&str>, error: &TaskError) {
        if let (Some(key), TaskError::KeyFull(why)) = (key, error) {
            let mut by_key = self.by_key.lock();
            by_key.entry(key.into()).or_insert_with(|| error.clone());
            if by_key.len() >= MAX_KEYS {
                self.for_all.get_or_init(|| TaskError::Full(why.clone()));
            }
        } else if error.is_transient() {
            self.for_all.get_or_init(|| error.clone());
        }
    }
}
