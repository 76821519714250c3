//! The latest progress of running tasks, here and on other machines.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::daemon::task::Progress;

/// By id, the running tasks that have reported any.
#[derive(Default)]
pub struct Reports {
    here: Mutex<HashMap<Arc<str>, Progress>>,
    /// Each with the time when it was heard.
    elsewhere: Mutex<HashMap<String, (Progress, Instant)>>,
}

impl Reports {
    pub fn set(&self, id: Arc<str>, progress: Progress) {
        self.here.lock().insert(id, progress);
    }

    pub fn clear(&self, id: &str) {
        self.here.lock().remove(id);
    }

    pub fn get(&self, id: &str) -> Option<Progress> {
        let here = self.here.lock().get(id).cloned();
        here.or_else(|| self.elsewhere.lock().get(id).map(|(progress, _)| progress.clone()))
    }

    /// Those of the tasks that run here, and whose ids are `wanted`.
    pub fn here(&self, wanted: impl Fn(&str) -> bool) -> Vec<(String, Progress)> {
        let here = self.here.lock();
        let chosen = here.iter().filter(|(id, _)| wanted(id));
        chosen.map(|(id, progress)| (id.to_string(), progress.clone())).collect()
    }

    /// Notes what another machine has said of its tasks.
    pub fn hear(&self, reports: Vec<(String, Progress)>) {
        let now = Instant::now();
        self.elsewhere.lock().extend(reports.into_iter().map(|(id, it)| (id, (it, now))));
    }

    /// Forgets what no machine has repeated for this long.
    pub fn forget_older_than(&self, age: Duration) {
        self.elsewhere.lock().retain(|_, (_, heard)| heard.elapsed() < age);
    }
}
