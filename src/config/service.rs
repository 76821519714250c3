//! `[service]`: the daemon's own settings.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::change::{Change, compare};
use super::de::keys;
use super::error::Fault;
use super::machine::Machine;
use super::secret::Secret;
use super::tokens::{self, Tokens};
use super::values::{Address, Count, DurationIn, Size, TimeLimit, WaitTime};

keys! {
    #[derive(Default)]
    #[serde(rename = "Service")]
    pub(super) struct ServiceTable {
        /// Holds the journal, socket and token. Default: $STATE_DIRECTORY, else ".hotpool". A change needs a restart.
        state_dir: Option<String>,
        /// A TCP address to serve on, beside the Unix socket. Default: none. A change needs a restart.
        listen: Option<Address>,
        /// A file with the token that TCP clients need. Default: "token" in state_dir. A change needs a restart.
        token_file: Option<String>,
        /// The certificate and key with which TCP speaks TLS. Default: none.
        tls: Option<TlsTable>,
        /// How log lines are written. Default "text". A change needs a restart.
        log_format: Option<LogFormat>,
        /// Clients that may be connected at once. Default 1024. A change needs a restart.
        max_connections: Option<Count<1, 1_000_000>>,
        /// How long a client may stay silent. Default "60s". A change needs a restart.
        client_timeout: Option<TimeLimit>,
        /// How long running tasks get to finish when the daemon stops. Default "60s".
        stop_timeout: Option<WaitTime>,
        /// How long a finished task is kept. Default "7d".
        retain: Option<DurationIn<1000, 3650>>,
        /// The space that finished tasks may take up. Default "1GiB".
        retain_size: Option<Size<{ 1 << 30 }>>,
        /// The space that unfinished tasks and undelivered callbacks may take up. Default "10GiB".
        backlog_size: Option<Size<{ 1 << 30 }>>,
    }

    #[serde(rename = "ServiceTls")]
    struct TlsTable {
        /// The certificate, and then its intermediates, in PEM.
        cert_file: String,
        /// Its private key, in PEM and not encrypted.
        key_file: String,
    }
}

/// The daemon's own settings.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ServiceSettings {
    /// Holds the journal, the socket and the token.
    pub state_dir: PathBuf,
    /// The TCP address to serve on, beside the Unix socket.
    pub listen: Option<SocketAddr>,
    /// A file with the token that TCP clients need, in place of the one in `state_dir`.
    pub token_file: Option<PathBuf>,
    /// The certificate and key with which TCP speaks TLS.
    pub tls: Option<Secret>,
    /// The `[tokens.NAME]` tables, which a reload applies along with this one.
    pub tokens: Tokens,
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
    /// The bytes that unfinished tasks and undelivered callbacks may take up.
    pub backlog_size: u64,
}

#[cfg(feature = "daemon")]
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
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, serde::Deserialize)]
#[cfg_attr(feature = "daemon", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum LogFormat {
    /// For people.
    #[default]
    Text,
    /// One object a line.
    Json,
}

pub(super) fn check(table: ServiceTable, machine: &Machine) -> Result<ServiceSettings, Fault> {
    let from_systemd = std::env::var_os("STATE_DIRECTORY").filter(|dirs| !dirs.is_empty());
    let state_dir = match (&table.state_dir, from_systemd) {
        (Some(written), _) => machine.path("state_dir", written)?,
        (None, Some(dirs)) => {
            machine.folder.join(std::env::split_paths(&dirs).next().unwrap_or_default())
        }
        (None, None) => machine.folder.join(".hotpool"),
    };
    Ok(ServiceSettings {
        state_dir,
        listen: table.listen.map(|address| address.0),
        token_file: machine.file("token_file", table.token_file.as_deref())?,
        tls: table.tls.map(|table| read_tls(&table, machine)).transpose()?,
        tokens: Tokens::new(),
        log_format: table.log_format.unwrap_or_default(),
        max_connections: table.max_connections.map_or(1024, |count| count.0),
        client_timeout: table.client_timeout.map_or(Duration::from_secs(60), |span| span.0),
        stop_timeout: table.stop_timeout.map_or(Duration::from_secs(60), |span| span.0),
        retain: table.retain.map_or(Duration::from_secs(7 * 86_400), |span| span.0),
        retain_size: table.retain_size.map_or(1 << 30, |size| size.0),
        backlog_size: table.backlog_size.map_or(10 << 30, |size| size.0),
    })
}

fn read_tls(table: &TlsTable, machine: &Machine) -> Result<Secret, Fault> {
    let path = |key, written| machine.within("tls", || machine.path(key, written));
    match (path("cert_file", &table.cert_file)?, path("key_file", &table.key_file)?) {
        #[cfg(feature = "daemon")]
        (cert_file, key_file) => super::tls::read(&cert_file, &key_file, machine),
        #[cfg(not(feature = "daemon"))]
        _ => Ok(Secret::default()),
    }
}

/// The changes, unless one of them needs a restart.
pub(super) fn diff(old: &ServiceSettings, new: &ServiceSettings) -> Result<Vec<Change>, Fault> {
    // The hidden keys are those that need a restart.
    let mut changes = compare!(old, new, ServiceSettings {
        shown: stop_timeout, retain;
        sizes: retain_size, backlog_size;
        hidden: state_dir, listen, token_file, log_format, max_connections, client_timeout;
        apart: tls, tokens;
    });
    if let Some(change) = changes.iter().find(|change| change.values.is_none()) {
        return Err(Fault::needs_restart(change.key));
    }
    changes.extend((old.tls != new.tls).then(|| match (&old.tls, &new.tls) {
        (Some(_), Some(_)) => Change::hidden("tls"),
        (old, new) => Change::shown("tls", &old.is_some(), &new.is_some()),
    }));
    changes.extend(tokens::diff(&old.tokens, &new.tokens));
    Ok(changes)
}
