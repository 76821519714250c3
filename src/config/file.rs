//! The file as it is written. The doc comments here are the descriptions in the JSON Schema.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::de::TextOr;
use super::values::{Address, Argv, Count, OneOrMore, Pace, Size, Span, Workers};
use crate::Config;

type Wait = Span<0, 365>;
type Limit = Span<1, 365>;
type Places<const MIN: usize> = Count<MIN, { Config::MAX_QUEUE }>;
type Tries = Count<0, 1_000_000>;

/// Declares tables, which refuse unknown keys, and choices.
macro_rules! schema {
    ($($item:item)*) => {$(
        #[derive(Deserialize)]
        #[cfg_attr(feature = "daemon", derive(schemars::JsonSchema))]
        #[serde(deny_unknown_fields)]
        $item
    )*};
}

schema! {
    /// The settings of hotpool. Relative paths start from this file's folder.
    #[serde(rename = "pool.toml")]
    pub(super) struct File {
        /// The daemon's own settings.
        pub service: Option<Service>,
        /// The NATS JetStream servers that hold shared pools. A change needs a restart.
        pub nats: Option<Nats>,
        /// The pools, by name.
        pub pools: Option<BTreeMap<String, Pool>>,
    }

    #[derive(Default)]
    pub(super) struct Service {
        /// Holds the journal, socket and token. Default: $STATE_DIRECTORY, else ".hotpool". A change needs a restart.
        pub state_dir: Option<String>,
        /// A TCP address to serve on, beside the Unix socket. Default: none. A change needs a restart.
        pub listen: Option<Address>,
        /// A file with the token that TCP clients need. Default: "token" in state_dir. A change needs a restart.
        pub token_file: Option<String>,
        /// How log lines are written. Default "text". A change needs a restart.
        pub log_format: Option<LogFormat>,
        /// Clients that may be connected at once. Default 1024. A change needs a restart.
        pub max_connections: Option<Count<1, 1_000_000>>,
        /// How long a client may stay silent. Default "60s". A change needs a restart.
        pub client_timeout: Option<Limit>,
        /// How long running tasks get to finish when the daemon stops. Default "60s".
        pub stop_timeout: Option<Wait>,
        /// How long a finished task is kept. Default "7d".
        pub retain: Option<Span<1000, 3650>>,
        /// The space that finished tasks may take up. Default "1GiB".
        pub retain_size: Option<Size<{ 1 << 30 }>>,
    }

    #[serde(rename_all = "kebab-case")]
    pub(super) enum LogFormat {
        Text,
        Json,
    }

    pub(super) struct Nats {
        /// A server's address, such as "nats://127.0.0.1:4222", or a list of them.
        pub url: OneOrMore,
        /// How soon the tasks of a dead machine run elsewhere. Default "30s".
        pub ack_wait: Option<Span<100, 1>>,
        /// A .creds file.
        pub credentials: Option<String>,
        /// The user to sign in as, with password.
        pub user: Option<String>,
        /// Where the user's password is kept, or with no user the server's token.
        pub password: Option<Source>,
        /// Requires TLS. An empty table trusts the system's certificates.
        pub tls: Option<Tls>,
        /// Copies of each stream. Default: 3 on a cluster, else 1.
        pub replicas: Option<Count<1, 5>>,
        /// Starts the name of every stream and subject. Default "hotpool".
        pub prefix: Option<String>,
    }

    pub(super) struct Tls {
        /// PEM certificates to trust.
        pub ca_file: Option<String>,
        /// This client's PEM certificate.
        pub cert_file: Option<String>,
        /// The PEM key of cert_file.
        pub key_file: Option<String>,
    }

    pub(super) struct Pool {
        /// Tasks that may run at once, or "4x" for four a core. 0 pauses the pool, which still accepts.
        pub workers: Workers,
        /// Tasks that may wait for a worker. Default 1024.
        pub queue: Option<Places<0>>,
        /// What a submit does when the queue is full. Default "block".
        pub when_full: Option<WhenFull>,
        /// Which waiting task starts next. Default "fifo".
        pub schedule: Option<Schedule>,
        /// Each class's rank (higher first) or share of the workers. "default" is 1 unless listed.
        pub classes: Option<BTreeMap<String, Count<1, 1_000_000>>>,
        /// Under "priority", a task that waited this long goes next. Default "30s".
        pub promote_after: Option<Wait>,
        /// Tasks with one key that may run at once. Default: no cap.
        pub per_key: Option<Count<1, { Config::MAX_WORKERS }>>,
        /// How often tasks may start, retries included. Default: no limit.
        pub rate: Option<Pace>,
        /// Starts that an idle pool may save up under rate. Default 1.
        pub burst: Option<Places<1>>,
        /// The longest wait for room. Default "5s" in the daemon, none in the library.
        pub submit_timeout: Option<Wait>,
        /// The longest wait for a worker, after which a task expires. Default: none.
        pub queue_timeout: Option<Wait>,
        /// The longest attempt. Default: none, but "30s" for url.
        pub timeout: Option<Wait>,
        /// Further attempts after a failure. Default 0.
        pub retries: Option<Tries>,
        /// The wait before each retry, which doubles from min to max.
        pub backoff: Option<Backoff>,
        /// Submitters that may wait for room at once. Default: half of max_connections in the
        /// daemon, 10000 in the library.
        pub max_waiters: Option<Places<0>>,
        /// Tasks that may be delayed or backing off. Default 100000.
        pub max_scheduled: Option<Places<1>>,
        /// A program to run for each task, with no shell. The payload is on stdin; an element "{payload}" passes it as one argument.
        pub command: Option<Argv>,
        /// A long-lived program that takes one JSON line for each task.
        pub process: Option<Argv>,
        /// An address that gets each payload in a POST.
        pub url: Option<String>,
        /// For command and process: variables added to the daemon's environment.
        pub env: Option<BTreeMap<String, TextOr<Source>>>,
        /// For command and process: the working directory. Default: this file's folder.
        pub dir: Option<String>,
        /// For command and process: the time from SIGTERM to SIGKILL. Default "5s".
        pub kill_grace: Option<Wait>,
        /// For process: tasks after which a process is replaced. Default: no limit.
        pub max_tasks: Option<Places<1>>,
        /// For process: how long a new process may take to report ready. Default "30s".
        pub ready_timeout: Option<Limit>,
        /// For url: headers for every request.
        pub headers: Option<BTreeMap<String, TextOr<Source>>>,
        /// For url: PEM certificates to trust.
        pub ca_file: Option<String>,
        /// For url: the longest hold that a Retry-After can ask for. Default "5m".
        pub max_hold: Option<Limit>,
        /// The largest payload. Default "1MiB".
        pub max_payload: Option<Size<256>>,
        /// The most that is kept of a task's output. Default "1MiB".
        pub max_output: Option<Size<256>>,
        /// Places to send results, by the name that a submit gives.
        pub callbacks: Option<BTreeMap<String, Callback>>,
        /// Keeps the backlog in NATS JetStream, where several daemons share it. Default false.
        pub shared: Option<bool>,
    }

    #[serde(rename_all = "kebab-case")]
    pub(super) enum WhenFull {
        /// Wait for room, within submit_timeout.
        Block,
        /// Refuse the task.
        Reject,
        /// Evict the oldest task of the lowest class.
        DropOldest,
        /// Run the task at once, on the submitter's time and outside workers.
        CallerRuns,
    }

    #[serde(rename_all = "kebab-case")]
    pub(super) enum Schedule {
        /// The oldest task.
        Fifo,
        /// The oldest task of the highest class.
        Priority,
        /// A task of a class that holds less than its share of the workers.
        Weighted,
    }

    pub(super) struct Backoff {
        /// The shortest wait. Default "1s".
        pub min: Option<Wait>,
        /// The longest wait. Default "5m".
        pub max: Option<Wait>,
    }

    pub(super) struct Callback {
        /// The address that gets each result in a POST.
        pub url: String,
        /// The key that signs each delivery, as Standard Webhooks specifies.
        pub secret: Source,
        /// Further deliveries after one that fails. Default 10.
        pub retries: Option<Tries>,
        /// PEM certificates to trust.
        pub ca_file: Option<String>,
    }

    /// Where a secret is kept: give env or file.
    pub(super) struct Source {
        /// A variable of the daemon's environment.
        pub env: Option<String>,
        /// A file. Space around its text is dropped.
        pub file: Option<String>,
        /// Text to put before the secret, such as "Bearer ".
        pub prefix: Option<String>,
    }
}

/// The JSON Schema of `pool.toml`, with which editors complete and check the file.
#[cfg(feature = "daemon")]
pub fn schema() -> serde_json::Value {
    use schemars::transform::RecursiveTransform;

    // TOML has no null: an optional key is just absent.
    let without_null = |schema: &mut schemars::Schema| {
        for key in ["type", "anyOf"] {
            let Some(value) = schema.get_mut(key) else { continue };
            let Some(kinds) = value.as_array_mut() else { continue };
            kinds.retain(|kind| kind != "null" && kind["type"] != "null");
            if key == "type" && kinds.len() == 1 {
                *value = kinds.remove(0);
            }
        }
    };
    let settings = schemars::generate::SchemaSettings::draft07();
    let generator = settings.with_transform(RecursiveTransform(without_null)).into_generator();
    generator.into_root_schema_for::<File>().into()
}
