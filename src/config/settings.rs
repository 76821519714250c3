//! What a checked `pool.toml` says: plain data, with defaults filled in and absolute paths.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::Config;

/// A whole file.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The `[service]` table.
    pub service: ServiceSettings,
    /// The `[nats]` table.
    pub nats: Option<NatsSettings>,
    /// The `[pools.NAME]` tables. A name holds only ASCII letters, digits, `-` and `_`.
    pub pools: BTreeMap<String, PoolSettings>,
}

/// The daemon's own settings. A reload changes `stop_timeout`, `retain` and `retain_size`, and
/// refuses a change to any other.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ServiceSettings {
    /// Holds the journal, the socket and the token.
    pub state_dir: PathBuf,
    /// The TCP address to serve on, beside the Unix socket.
    pub listen: Option<SocketAddr>,
    /// A file with the token that TCP clients need, in place of the one in `state_dir`.
    pub token_file: Option<PathBuf>,
    /// How log lines are written.
    pub log_format: LogFormat,
    /// Clients that may be connected at once.
    pub max_connections: usize,
    /// How long a client may stay silent, within a request or between two.
    pub client_timeout: Duration,
    /// How long running tasks get to finish when the daemon stops.
    pub stop_timeout: Duration,
    /// How long a finished task is kept.
    pub retain: Duration,
    /// The bytes that finished tasks may take up.
    pub retain_size: u64,
}

impl ServiceSettings {
    /// The Unix socket in `state_dir`.
    pub fn socket(&self) -> PathBuf {
        self.state_dir.join("hotpool.sock")
    }

    /// The file that holds the token: `token_file`, else `token` in `state_dir`.
    pub fn token_path(&self) -> PathBuf {
        self.token_file.clone().unwrap_or_else(|| self.state_dir.join("token"))
    }
}

/// How log lines are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum LogFormat {
    /// For people.
    #[default]
    Text,
    /// One object a line.
    Json,
}

/// How to reach the JetStream that holds shared pools. A change needs a restart.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct NatsSettings {
    /// One or more servers.
    pub urls: Vec<String>,
    /// How soon the tasks of a dead machine run elsewhere.
    pub ack_wait: Duration,
    /// A `.creds` file.
    pub credentials: Option<PathBuf>,
    /// The user that `password` belongs to.
    pub user: Option<String>,
    /// The user's password, or with no user the server's token.
    pub password: Option<Secret>,
    /// Present when TLS is required.
    pub tls: Option<NatsTls>,
    /// Copies of each stream. `None` means 3 on a cluster and 1 otherwise.
    pub replicas: Option<usize>,
    /// Starts the name of every stream and subject.
    pub prefix: String,
}

/// PEM files for TLS to NATS.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct NatsTls {
    /// Certificates to trust.
    pub ca_file: Option<PathBuf>,
    /// This client's certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

/// One pool.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct PoolSettings {
    /// Its limits and policies, which have passed [`Config::check`].
    pub config: Config,
    /// What runs its tasks. Always present for the daemon, and never for the library.
    pub handler: Option<HandlerSettings>,
    /// Where results may be sent, by the name that a submit gives.
    pub callbacks: BTreeMap<String, CallbackSettings>,
    /// Whether the backlog is in JetStream. If so, [`Settings::nats`] is present.
    pub shared: bool,
    /// The largest payload, in bytes.
    pub max_payload: usize,
}

/// What runs a pool's tasks. Equal settings, secrets included, mean that a handler can be kept.
#[derive(Debug, Clone, PartialEq)]
pub struct HandlerSettings {
    /// Which handler.
    pub kind: HandlerKind,
    /// The bytes kept of a task's output.
    pub max_output: usize,
}

/// The three handlers.
#[derive(Debug, Clone, PartialEq)]
pub enum HandlerKind {
    /// One process for each task.
    Command(Program),
    /// Long-lived processes that take one JSON line for each task.
    Process(ProcessSettings),
    /// One POST for each task.
    Url(UrlSettings),
}

impl HandlerKind {
    /// The key that chooses it: `command`, `process` or `url`.
    pub fn key(&self) -> &'static str {
        match self {
            Self::Command(_) => "command",
            Self::Process(_) => "process",
            Self::Url(_) => "url",
        }
    }
}

/// A program to start.
#[derive(Debug, Clone, PartialEq)]
pub struct Program {
    /// The executable that `argv[0]` named when the file was read. Symlinks are not resolved.
    pub path: PathBuf,
    /// The arguments as written, from the program's name on. Never empty, and free of NUL. Only
    /// in a `command`, and never first, an element may be [`Program::PAYLOAD`].
    pub argv: Vec<String>,
    /// Variables added to the daemon's environment.
    pub env: BTreeMap<String, Secret>,
    /// The working directory.
    pub dir: PathBuf,
    /// The time from SIGTERM to SIGKILL.
    pub kill_grace: Duration,
}

impl Program {
    /// The element of `argv` that stands for the payload.
    pub const PAYLOAD: &str = "{payload}";
}

/// The `process` handler.
#[derive(Debug, Clone, PartialEq)]
pub struct ProcessSettings {
    /// The worker.
    pub program: Program,
    /// Tasks after which a process is replaced.
    pub max_tasks: Option<u64>,
    /// How long a new process may take to report ready.
    pub ready_timeout: Duration,
}

/// The `url` handler.
#[derive(Debug, Clone, PartialEq)]
pub struct UrlSettings {
    /// An `http` or `https` address with no user name. Its query may be secret.
    pub url: String,
    /// Headers for every request. Names are in lower case; names and values are valid in HTTP.
    pub headers: BTreeMap<String, Secret>,
    /// PEM certificates to trust.
    pub ca_file: Option<PathBuf>,
    /// The longest hold that a `Retry-After` can ask for.
    pub max_hold: Duration,
}

/// A place to send results.
#[derive(Debug, Clone, PartialEq)]
pub struct CallbackSettings {
    /// An `http` or `https` address with no user name. Its query may be secret.
    pub url: String,
    /// The signing secret as given: `whsec_` and base64, or else the key's own bytes.
    pub secret: Secret,
    /// Further deliveries after one that fails.
    pub retries: u32,
    /// PEM certificates to trust.
    pub ca_file: Option<PathBuf>,
}

/// Text that is never shown: it has no `Display`, and `Debug` hides it.
#[derive(Clone, PartialEq, Eq, Default)]
pub struct Secret(String);

impl Secret {
    /// Wraps a value.
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into())
    }

    /// The value, for the one place that needs it.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}
