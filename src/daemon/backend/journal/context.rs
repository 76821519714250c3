//! What all of the journal's pools have in common.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::running::RunningFile;
use super::store::Seq;
use super::writer::Writer;
use crate::daemon::backend::interface::Undelivered;
use crate::daemon::backend::runner::Runner;

pub struct Context {
    pub writer: Arc<Writer>,
    pub runner: Arc<dyn Runner>,
    /// Starts every task's id.
    pub prefix: String,
    pub running: RunningFile,
    /// Tasks up to this one were accepted by an earlier daemon.
    pub recovered_up_to: Seq,
    /// The outcomes that wait, by pool and callback.
    pub undelivered: Mutex<BTreeMap<(String, String), Undelivered>>,
}
