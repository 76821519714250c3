//! From the file as written to settings: fills in defaults and refuses what cannot be honoured.

use std::collections::BTreeMap;
use std::time::Duration;

use super::error::{Fault, check_name};
use super::handler::{DEFAULT_MAX_BYTES, callbacks, handler};
use super::machine::Machine;
use super::settings::*;
use super::{MAX_POOLS, Mode, file};
use crate::{Config, Schedule, WhenFull};

pub(super) fn settings(file: file::File, machine: &Machine) -> Result<Settings, Fault> {
    let daemon = machine.mode != Mode::Library;
    let service = service(file.service.filter(|_| daemon).unwrap_or_default(), machine);
    let service = service.map_err(|fault| fault.under("service"))?;
    let nats = file.nats.filter(|_| daemon).map(|table| nats(table, machine)).transpose();
    let nats = nats.map_err(|fault| fault.under("nats"))?;
    let Some(tables) = file.pools else {
        return Err(Fault::new("pools", "is missing: add a table such as [pools.NAME]"));
    };
    if tables.len() > MAX_POOLS {
        let cause = format!("has {} entries, expected at most {MAX_POOLS}", tables.len());
        return Err(Fault::new("pools", cause));
    }
    let pools = tables.iter().map(|(name, table)| {
        check_name(name, name)?;
        let mut settings =
            pool(table, nats.is_some(), machine).map_err(|fault| fault.under(name))?;
        if daemon && table.max_waiters.is_none() {
            // Each waiter holds a connection, and one full pool must not take them all.
            settings.config.max_waiters = service.max_connections.div_ceil(2);
        }
        Ok((name.clone(), settings))
    });
    let pools = pools.collect::<Result<_, Fault>>().map_err(|fault| fault.under("pools"))?;
    Ok(Settings { service, nats, pools })
}

fn service(table: file::Service, machine: &Machine) -> Result<ServiceSettings, Fault> {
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
        log_format: match table.log_format {
            Some(file::LogFormat::Json) => LogFormat::Json,
            Some(file::LogFormat::Text) | None => LogFormat::Text,
        },
        max_connections: table.max_connections.map_or(1024, |count| count.0),
        client_timeout: table.client_timeout.map_or(Duration::from_secs(60), |span| span.0),
        stop_timeout: table.stop_timeout.map_or(Duration::from_secs(60), |span| span.0),
        retain: table.retain.map_or(Duration::from_secs(7 * 86_400), |span| span.0),
        retain_size: table.retain_size.map_or(1 << 30, |size| size.0),
    })
}

fn nats(table: file::Nats, machine: &Machine) -> Result<NatsSettings, Fault> {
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

fn pool(table: &file::Pool, has_nats: bool, machine: &Machine) -> Result<PoolSettings, Fault> {
    let mut pool = PoolSettings {
        config: config(table)?,
        handler: None,
        callbacks: BTreeMap::new(),
        shared: false,
        max_payload: DEFAULT_MAX_BYTES,
    };
    if machine.mode == Mode::Library {
        return Ok(pool);
    }
    pool.config.submit_timeout.get_or_insert(Duration::from_secs(5));
    if table.url.is_some() {
        pool.config.timeout.get_or_insert(Duration::from_secs(30));
    }
    pool.handler = Some(handler(table, machine)?);
    pool.callbacks = callbacks(table, machine)?;
    pool.max_payload = table.max_payload.as_ref().map_or(pool.max_payload, |size| size.0 as usize);
    pool.shared = table.shared == Some(true);
    if pool.shared {
        check_shared(&pool.config, has_nats)?;
    }
    Ok(pool)
}

fn config(table: &file::Pool) -> Result<Config, Fault> {
    let mut config = Config::new(table.workers.0);
    macro_rules! copy {
        ($($key:ident $(as $ty:ty)?),*) => {$(
            if let Some(value) = &table.$key {
                config = config.$key(value.0 $(as $ty)?);
            }
        )*};
    }
    copy!(queue, promote_after, per_key, rate, burst as u32, retries as u32);
    copy!(submit_timeout, queue_timeout, timeout, max_waiters, max_scheduled);
    config.when_full = match table.when_full {
        Some(file::WhenFull::Block) | None => WhenFull::Block,
        Some(file::WhenFull::Reject) => WhenFull::Reject,
        Some(file::WhenFull::DropOldest) => WhenFull::DropOldest,
        Some(file::WhenFull::CallerRuns) => WhenFull::CallerRuns,
    };
    config.schedule = match table.schedule {
        Some(file::Schedule::Fifo) | None => Schedule::Fifo,
        Some(file::Schedule::Priority) => Schedule::Priority,
        Some(file::Schedule::Weighted) => Schedule::Weighted,
    };
    for (name, weight) in table.classes.iter().flatten() {
        check_name(name, name).map_err(|fault| fault.under("classes"))?;
        config.classes.insert(name.clone(), weight.0 as u32);
    }
    if let Some(file::Backoff { min, max }) = &table.backoff {
        // The end that is left out gives way to the one that is given.
        let (min, max) = (min.as_ref().map(|span| span.0), max.as_ref().map(|span| span.0));
        let usual = config.backoff;
        config.backoff.min = min.unwrap_or(usual.min.min(max.unwrap_or(usual.max)));
        config.backoff.max = max.unwrap_or(usual.max.max(config.backoff.min));
    }
    config.check().map_err(|invalid| Fault::new(invalid.key, invalid.problem))?;
    Ok(config)
}

/// Refuses the settings that cannot keep their meaning across machines.
fn check_shared(config: &Config, has_nats: bool) -> Result<(), Fault> {
    let (key, cause) = if !has_nats {
        ("shared", "needs a [nats] table with a url")
    } else if config.per_key.is_some() {
        ("per_key", "cannot hold in a shared pool: two machines could run one key at once")
    } else if config.when_full == WhenFull::DropOldest {
        ("when_full", r#"is "drop-oldest", but a shared backlog never discards accepted work"#)
    } else if config.when_full == WhenFull::CallerRuns {
        ("when_full", r#"is "caller-runs", but a shared task must be stored before it runs"#)
    } else if config.queue == 0 {
        ("queue", "is 0, but every task of a shared pool passes through its backlog")
    } else {
        return Ok(());
    };
    Err(Fault::new(key, cause))
}
