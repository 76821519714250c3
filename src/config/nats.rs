//! `[nats]`: the servers that hold shared pools.

use std::path::PathBuf;
use std::time::Duration;

use super::change::compare;
use super::de::keys;
use super::error::{Fault, check_name};
use super::machine::Machine;
use super::secret::{Secret, SecretTable};
use super::values::{Count, DurationIn, OneOrMore};

keys! {
    #[serde(rename = "Nats")]
    pub(super) struct NatsTable {
        /// A server's address, such as "nats://127.0.0.1:4222", or a list of them.
        url: OneOrMore,
        /// How soon the tasks of a dead machine run elsewhere. Default "30s".
        ack_wait: Option<DurationIn<100, 1>>,
        /// A .creds file.
        credentials: Option<String>,
        /// The user to sign in as, with password.
        user: Option<String>,
        /// Where the user's password is kept, or with no user the server's token.
        password: Option<SecretTable>,
        /// Requires TLS. An empty table trusts the system's certificates.
        tls: Option<TlsTable>,
        /// Copies of each stream. Default: 3 on a cluster, else 1.
        replicas: Option<Count<1, 5>>,
        /// Starts the name of every stream and subject. Default "hotpool".
        prefix: Option<String>,
    }

    #[serde(rename = "Tls")]
    struct TlsTable {
        /// PEM certificates to trust.
        ca_file: Option<String>,
        /// This client's PEM certificate.
        cert_file: Option<String>,
        /// The PEM key of cert_file.
        key_file: Option<String>,
    }
}

/// How to reach the JetStream that holds shared pools. A change needs a restart.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NatsSettings {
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
pub(crate) struct NatsTls {
    /// Certificates to trust.
    pub ca_file: Option<PathBuf>,
    /// This client's certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

pub(super) fn check(table: NatsTable, machine: &Machine) -> Result<NatsSettings, Fault> {
    let usable = |url: &String| {
        let (scheme, host) = url.split_once("://").unwrap_or(("nats", url));
        ["nats", "tls"].contains(&scheme) && !host.is_empty() && !host.contains([' ', ','])
    };
    if !table.url.0.iter().all(usable) {
        return Err(Fault::new("url", r#"must be like "nats://HOST:4222", or a list of those"#));
    }
    if table.url.0.iter().any(|url| url.contains('@')) {
        return Err(Fault::new("url", "must not hold a user or a password: use those keys"));
    }
    if table.user.is_some() && table.password.is_none() {
        return Err(Fault::new("user", "needs password"));
    }
    let password = table.password.map(|source| machine.secret("password", &source));
    let prefix = table.prefix.unwrap_or_else(|| "hotpool".into());
    check_name("prefix", &prefix)?;
    let tls = table.tls.map(|tls| {
        let cert = machine.file("cert_file", tls.cert_file.as_deref())?;
        let identity = match (cert, machine.file("key_file", tls.key_file.as_deref())?) {
            (Some(_), None) => return Err(Fault::new("cert_file", "needs key_file")),
            (None, Some(_)) => return Err(Fault::new("key_file", "needs cert_file")),
            (cert, key) => cert.zip(key),
        };
        Ok(NatsTls { ca_file: machine.file("ca_file", tls.ca_file.as_deref())?, identity })
    });
    Ok(NatsSettings {
        urls: table.url.0,
        ack_wait: table.ack_wait.map_or(Duration::from_secs(30), |span| span.0),
        credentials: machine.file("credentials", table.credentials.as_deref())?,
        user: table.user,
        password: password.transpose()?,
        tls: tls.transpose().map_err(|fault| fault.under("tls"))?,
        replicas: table.replicas.map(|count| count.0),
        prefix,
    })
}

/// Refuses any change, since each needs a restart.
pub(super) fn diff(old: Option<&NatsSettings>, new: Option<&NatsSettings>) -> Result<(), Fault> {
    match (old, new) {
        _ if old == new => Ok(()),
        (Some(old), Some(new)) => {
            let changes = compare!(old, new, NatsSettings {
                hidden: ack_wait, credentials, user, password, tls, replicas, prefix;
                apart: urls;
            });
            Err(Fault::needs_restart(changes.first().map_or("url", |change| change.key))
                .under("nats"))
        }
        _ => Err(Fault::needs_restart("nats")),
    }
}

/// The keys that ought to be alike on all machines of a shared pool, each with its value.
#[cfg(feature = "daemon")]
pub(crate) fn common_keys(
    pool: &super::PoolSettings,
    service: &super::ServiceSettings,
    nats: &NatsSettings,
) -> std::collections::BTreeMap<String, String> {
    use super::change::Show;
    macro_rules! shown {
        ($($from:expr => $($key:ident),+;)+) => {
            [$($((stringify!($key), $from.$key.show())),+),+]
        };
    }
    let keys = shown! {
        pool => total_workers, total_rate, max_payload;
        pool.config => queue, schedule, classes, retries, backoff, timeout, queue_timeout;
        pool.config => per_key, queue_per_key, rate_per_key, burst_per_key, fair_keys, hold_by;
        service => retain;
        nats => ack_wait, replicas;
    };
    let named = xxhash_rust::xxh3::xxh3_64(format!("{:?}", pool.config.keys).as_bytes()) as u16;
    let others = [
        ("retain_size", indicatif::HumanBytes(service.retain_size).to_string()),
        ("keys", format!("{} named, with checksum {named:04x}", pool.config.keys.len())),
        ("the handler", pool.handler.as_ref().map(|handler| handler.kind.key()).show()),
    ];
    keys.into_iter().chain(others).map(|(key, value)| (key.into(), value)).collect()
}
