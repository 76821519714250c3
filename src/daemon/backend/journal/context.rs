//! What all of the journal's pools have in common.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::outcome_memory::{CallbackMemory, OutcomeMemory};
use super::quota::Quota;
use super::recent_keys::RecentKeys;
use super::running::RunningFile;
use super::store::Seq;
use super::writer::Writer;
use crate::daemon::backend::interface::Undelivered;
use crate::daemon::backend::runner::Runner;

pub struct JournalContext {
    pub writer: Writer,
    pub runner: Arc<dyn Runner>,
    /// Starts every task's id.
    pub prefix: String,
    pub running: RunningFile,
    /// Tasks up to this one were accepted by an earlier daemon.
    pub recovered_up_to: Seq,
    /// By pool and callback.
    pub callbacks: Mutex<BTreeMap<(String, String), Callback>>,
    /// `backlog_size`, against which unfinished tasks and waiting deliveries count.
    pub backlog: Arc<Quota>,
    /// The memory for rows of waiting tasks.
    pub cache: Arc<Quota>,
    pub outcome_memory: OutcomeMemory,
    pub recent_keys: RecentKeys,
}

#[derive(Default)]
pub struct Callback {
    pub undelivered: Undelivered,
    pub memory: CallbackMemory,
}

impl JournalContext {
    /// The outcomes that wait for one callback.
    pub fn undelivered(&self, pool: &str, callback: Option<&String>) -> Undelivered {
        let names = callback.map(|callback| (pool.to_owned(), callback.clone()));
        names
            .and_then(|names| Some(self.callbacks.lock().get(&names)?.undelivered))
            .unwrap_or_default()
    }
}
