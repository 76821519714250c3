//! What the status says of a pool's worker processes.

#[derive(Debug, Clone, Default)]
pub struct WorkerReport {
    /// Why processes are missing, if they keep failing.
    pub trouble: Option<String>,
    /// The same as a reason for a hold, if none is left.
    pub outage: Option<String>,
    /// Sentences on what else keeps the workers from their work.
    pub notes: Vec<String>,
}
