//! The latest progress of running tasks, here and on other machines.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The bytes kept of a message.
const MAX_MESSAGE: usize = 256;

/// What a running task's worker last reported. It is kept in memory, and only for that attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Progress {
    /// From 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fraction: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl Progress {
    /// Brings both within their bounds. `None` if there is neither.
    pub fn new(fraction: Option<f64>, message: Option<&str>) -> Option<Self> {
        let fraction = fraction.map(|fraction| fraction.clamp(0.0, 1.0));
        let message = message.map(|text| text[..text.floor_char_boundary(MAX_MESSAGE)].to_owned());
        (fraction.is_some() || message.is_some()).then_some(Self { fraction, message })
    }
}

impl std::fmt::Display for Progress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let percent = self.fraction.map(|fraction| format!("{:.0}%", 100.0 * fraction));
        f.write_str(&Vec::from_iter(percent.into_iter().chain(self.message.clone())).join(" "))
    }
}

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
