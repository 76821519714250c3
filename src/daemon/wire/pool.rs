//! What a pool is doing.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::callback::CallbackStatus;
use crate::daemon::task::Timestamp;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub name: String,
    /// `command`, `process` or `url`, or `gate` for a pool that has only that.
    pub handler: String,
    /// The address or socket of its gate, or null. Its requests count as tasks in every figure.
    pub gate: Option<String>,
    pub generation: u64,
    /// The most tasks that the file lets run at once.
    pub workers: usize,
    /// Whether the file lets no task start, by `paused` or by 0 `workers`.
    #[serde(default)]
    pub paused: bool,
    /// The limit on `running` that is in force.
    #[serde(default)]
    pub limit: usize,
    /// Null unless `limit` is below `workers`.
    pub limited_by: Option<LimitedBy>,
    /// Null unless the pool finds its own limit.
    pub adaptive: Option<Adaptive>,
    /// The limit on `queued`.
    pub queue: usize,
    /// `block`, `reject`, `drop-oldest` or `caller-runs`.
    pub when_full: String,
    /// The largest payload, in bytes.
    pub max_payload: usize,
    /// The most that is kept of an output, in bytes.
    pub max_output: usize,
    /// Tasks running in all generations.
    pub running: usize,
    pub queued: usize,
    /// Of `queued`, the requests in the gate's own queue, which take no room in `queue`. A gate
    /// beside a handler has one while either is in trouble.
    #[serde(default)]
    pub queued_at_gate: usize,
    /// Tasks that are delayed or backing off.
    pub scheduled: usize,
    /// Submitters waiting for room.
    pub blocked: usize,
    /// Tasks running outside `workers`, under `caller-runs`.
    pub caller_running: usize,
    /// Whether the file no longer names the pool, which is finishing its backlog.
    pub removed: bool,
    /// Old generations that still have running tasks.
    pub draining: usize,
    /// Those generations.
    pub old_generations: Vec<Draining>,
    /// Null unless the pool is holding back its starts.
    pub hold: Option<Hold>,
    /// The ten keys with the most tasks, the busiest first.
    #[serde(default)]
    pub keys: Vec<Key>,
    /// The ten keys with the longest holds, the longest first.
    #[serde(default)]
    pub held_keys: Vec<Key>,
    /// How many keys have a task, or a submitter waiting for room.
    #[serde(default)]
    pub key_count: usize,
    /// How many keys are held.
    #[serde(default)]
    pub held_key_count: usize,
    /// Null unless the backlog is shared. `workers`, `running` and `totals` are this machine's.
    pub shared: Option<SharedStatus>,
    pub callbacks: CallbackStatus,
    pub totals: Totals,
    #[serde(default)]
    pub setbacks: Setbacks,
    pub recent: Recent,
    /// What the recent figures say about the pool, most urgent first.
    pub advice: Vec<String>,
}

impl Pool {
    /// What its figures count.
    pub fn noun(&self) -> &'static str {
        if self.handler == "gate" { "request" } else { "task" }
    }

    /// Accepted tasks that have not ended.
    pub fn unfinished(&self) -> u64 {
        let here = (self.running + self.queued + self.scheduled + self.caller_running) as u64;
        self.shared.as_ref().map_or(here, |shared| here.max(shared.backlog))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RoomQuery {
    /// Where keys are kept apart, `queue` less `queued` is then the places that this key may take.
    pub key: Option<String>,
}

/// What a submitter needs to know of a pool to pace itself. It tells nothing of others' tasks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Room {
    /// The most tasks that the file lets run at once.
    pub workers: usize,
    /// The workers that could start a task now.
    pub idle: usize,
    /// The limit on `queued`.
    pub queue: usize,
    /// For a shared pool, the unfinished tasks on all machines.
    pub queued: usize,
    /// Tasks that are delayed or backing off.
    pub scheduled: usize,
    /// Submitters that wait for room.
    #[serde(default)]
    pub blocked: usize,
    /// Tasks that have left the pool since the daemon started, other than by eviction.
    pub ended: u64,
    /// `block`, `reject`, `drop-oldest` or `caller-runs`.
    pub when_full: String,
    /// The largest payload, in bytes.
    pub max_payload: usize,
    /// The most that is kept of an output, in bytes.
    pub max_output: usize,
    /// The bytes that the finished tasks of all pools may take up.
    pub retain_size: u64,
}

impl Room {
    pub fn of(pool: Pool, retain_size: u64) -> Self {
        let Pool { workers, queue, scheduled, when_full, max_payload, max_output, totals, .. } =
            pool;
        Self {
            workers,
            idle: if pool.hold.is_none() { pool.limit.saturating_sub(pool.running) } else { 0 },
            queue,
            queued: pool.shared.map_or(pool.queued, |shared| shared.backlog as usize),
            scheduled,
            blocked: pool.blocked,
            ended: totals.succeeded + totals.failed + totals.cancelled + totals.expired,
            when_full,
            max_payload,
            max_output,
            retain_size,
        }
    }
}

/// One key's part of a pool.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Key {
    pub key: String,
    pub running: usize,
    pub queued: usize,
    /// Tasks that are delayed or backing off.
    pub scheduled: usize,
    /// Submitters waiting for room.
    pub blocked: usize,
    /// The limit on `queued`: its `queue_per_key`, if it has one.
    pub queue: Option<usize>,
    /// What would keep its next task from a free worker: `hold`, `per_key` or `rate_per_key`.
    pub waits_for: Option<String>,
    /// Null unless it is held.
    pub hold: Option<Hold>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Draining {
    pub generation: u64,
    pub running: usize,
    /// How long its oldest task has run.
    pub oldest_seconds: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Adaptive {
    /// The limit that the pool has set itself. It steps a little down and up at times, to measure.
    pub limit: usize,
    pub min_workers: usize,
    /// One sentence on why it last moved.
    pub reason: String,
    /// Null if it has not moved yet.
    pub moved_seconds_ago: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LimitedBy {
    /// Who set the limit, such as `pause`, `downstream`, `adaptive`, `handler` or `share`.
    pub owner: String,
    /// What they were, such as `HTTP 429 Too Many Requests`.
    pub reason: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Hold {
    pub reason: String,
    /// Until the next start; null while a task or the health check probes.
    pub remaining_seconds: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Shared)]
pub struct SharedStatus {
    /// Whether NATS can be reached.
    pub connected: bool,
    /// Unfinished tasks on all machines, when last seen. It is 0 until NATS has first been reached.
    pub backlog: u64,
    /// Null unless tasks are refused or do not start although NATS answers, as when it is full.
    pub error: Option<String>,
    /// The limit on running tasks that is in force for all machines together, if any.
    pub total_workers: Option<usize>,
    /// The limit on starts a second that is in force for all machines together, if any.
    pub total_rate: Option<f64>,
    /// The daemons that work on the pool, by name.
    #[serde(default)]
    pub machines: Vec<Machine>,
    /// A sentence for each way in which their files differ, from each other or from what NATS keeps.
    #[serde(default)]
    pub differences: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Machine {
    /// Its host name and the daemon's process id, such as `web1:4242`.
    pub name: String,
    /// Whether it is the daemon that answers.
    pub this: bool,
    /// Its own `workers`, or 0 while it is paused or stopping.
    pub workers: usize,
    /// Its share of `total_workers`; null if there is no such limit.
    pub share: Option<usize>,
    /// Its share of `total_rate`, in starts a second; null if there is no such limit.
    pub rate_share: Option<f64>,
    pub running: usize,
    /// Whether it holds back its starts, since its downstream is failing.
    #[serde(default)]
    pub held: bool,
    /// Null unless there is no news of it. Its other figures are then from its last report.
    pub silent_seconds: Option<f64>,
    /// Null unless it is silent, and its share is kept from the others for this much longer.
    pub reserved_seconds: Option<f64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TotalQuery {
    /// `total_workers` or `total_rate`.
    pub key: String,
}

/// What became of a request to set a total.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TotalSet {
    pub state: TotalState,
    /// A sentence that says so.
    pub summary: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TotalState {
    InForce,
    /// NATS is not known to have it yet, and the daemon keeps trying.
    Unconfirmed,
    /// A change on another machine crossed it.
    Overruled,
    /// This machine does not share the pool, and so has no say.
    NotShared,
}

/// Counts since the daemon started. Reloads do not reset them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Totals {
    pub accepted: u64,
    pub rejected: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub dropped: u64,
    pub expired: u64,
    /// Attempts that were followed by another.
    pub retried: u64,
    pub caller_runs: u64,
}

/// How much those `totals` that mean trouble have grown in the last five minutes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Setbacks {
    pub rejected: u64,
    pub failed: u64,
    pub dropped: u64,
    pub expired: u64,
    pub retried: u64,
}

/// Rates and times over a recent window.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Recent {
    pub window_seconds: f64,
    pub accepted_per_second: f64,
    pub rejected_per_second: f64,
    /// Tasks that ended, in any state.
    pub ended_per_second: f64,
    pub failed_per_second: f64,
    /// Attempts that ran past `timeout`.
    #[serde(default)]
    pub timed_out_per_second: f64,
    /// The wait for a worker; null if no task started.
    pub wait: Option<Latency>,
    /// An attempt's run time; null if none ended.
    pub run: Option<Latency>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Latency {
    pub mean_seconds: f64,
    pub p50_seconds: f64,
    pub p99_seconds: f64,
}

#[derive(Debug, Clone, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    /// Give only so many of the newest points.
    pub last: Option<usize>,
}

/// A pool's last five minutes, a point a second, oldest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct History {
    pub points: Vec<Point>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Point {
    pub at: Timestamp,
    pub generation: u64,
    pub workers: usize,
    pub limit: usize,
    pub running: usize,
    pub queued: usize,
    /// The figures since the point before.
    pub recent: Recent,
}
