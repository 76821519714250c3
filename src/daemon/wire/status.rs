//! The daemon as a whole, and its reloads.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::pool::Pool;
use crate::daemon::task::Timestamp;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub started_at: Timestamp,
    pub stopping: bool,
    /// The TCP address that the daemon is bound to, if any.
    pub listen: Option<String>,
    /// Whether that address speaks TLS.
    #[serde(default)]
    pub tls: bool,
    /// The file that holds the owner's token for `listen`.
    pub token_file: Option<String>,
    /// The bytes that finished tasks may take up.
    pub retain_size: u64,
    /// The bytes of the journal's unfinished tasks and undelivered callbacks.
    pub backlog_bytes: u64,
    /// The limit on those, at which submits get 429.
    pub backlog_size: u64,
    /// Log lines that were lost, since stderr was not read fast enough.
    pub log_lines_dropped: u64,
    /// Null unless the journal cannot be written, in which case submits get 503.
    pub journal_error: Option<String>,
    /// Null unless damage to the journal cost unfinished tasks. It says how to clear it.
    pub journal_loss: Option<String>,
    /// A sentence for each shared backlog that is out of sight, since the file has lost `[nats]` or
    /// its pool.
    #[serde(default)]
    pub hidden_backlogs: Vec<String>,
    pub config: ConfigStatus,
    /// By name.
    pub pools: std::collections::BTreeMap<String, Pool>,
    /// Journalled tasks of pools that the file does not name. They run if the pool returns.
    pub orphaned: Vec<Orphaned>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct ConfigStatus {
    pub path: String,
    /// Its exact bytes, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_base64: Option<String>,
    /// The SHA-256 of the applied file, in hex.
    pub hash: String,
    /// Null unless the file now on disk was refused.
    pub error: Option<String>,
    /// The latest reloads, applied or refused, oldest first.
    pub reloads: Vec<Reload>,
    /// A sentence for each reload that is waiting for new workers.
    pub pending: Vec<String>,
    /// What is amiss in the file, although it was accepted.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Orphaned {
    pub pool: String,
    /// Its unfinished tasks.
    pub tasks: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ReloadRequest {
    /// Pools that get a new generation, and new processes, although their settings are the same.
    #[serde(default)]
    pub restart: Vec<String>,
}

/// One reading of the file.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Reload {
    pub at: Timestamp,
    /// What asked for it: `file`, `signal` or `request`.
    pub trigger: String,
    /// The hash of the file, if it was applied; else empty.
    pub hash: String,
    /// Null unless the file was refused.
    pub error: Option<String>,
    /// Empty if the settings were the same.
    pub changes: Vec<Change>,
    /// What is amiss in the file, although it was accepted.
    pub warnings: Vec<String>,
}

/// What a reload did, or would do, to one pool or to `[service]`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Change {
    /// Null for `[service]`.
    pub pool: Option<String>,
    /// The line that the log has for it: `mail: workers 8 -> 16, generation 3, …`.
    pub summary: String,
    /// The generation that it made, if any.
    pub generation: Option<u64>,
}

/// What a reload of the given text would change.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Check {
    pub changes: Vec<Change>,
    /// What is amiss in the file, although it would be accepted.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Health {
    /// Always `ok`: a daemon that is stopping or cannot store tasks answers 503.
    pub status: String,
}
