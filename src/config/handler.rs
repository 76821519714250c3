//! Checks a pool's handler and callbacks.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::de::TextOr;
use super::error::{Fault, check_name};
use super::file::{Callback, Pool, Source};
use super::machine::Machine;
use super::settings::*;

/// Each worker of a `process` pool is started up front, so a slip here would flood the machine.
const MAX_PROCESSES: usize = 1024;
pub(super) const DEFAULT_MAX_BYTES: usize = 1 << 20;

pub(super) fn handler(pool: &Pool, machine: &Machine) -> Result<HandlerSettings, Fault> {
    let kind = match (&pool.command, &pool.process, &pool.url) {
        (Some(argv), None, None) => {
            refuse_keys_of_others(pool, "command")?;
            HandlerKind::Command(program(pool, "command", &argv.0, machine)?)
        }
        (None, Some(argv), None) => {
            refuse_keys_of_others(pool, "process")?;
            HandlerKind::Process(process(pool, &argv.0, machine)?)
        }
        (None, None, Some(address)) => {
            refuse_keys_of_others(pool, "url")?;
            HandlerKind::Url(UrlSettings {
                ca_file: ca_file(address, pool.ca_file.as_deref(), machine)?,
                url: url(address)?,
                headers: headers(pool, machine).map_err(|fault| fault.under("headers"))?,
                max_hold: pool.max_hold.as_ref().map_or(Duration::from_secs(300), |span| span.0),
            })
        }
        (None, None, None) => {
            let cause = "has no handler: give it one of command, process and url".into();
            return Err(Fault { key: Vec::new(), cause });
        }
        _ => {
            let key = if pool.url.is_some() { "url" } else { "process" };
            return Err(Fault::new(
                key,
                "is a second handler: keep one of command, process and url",
            ));
        }
    };
    let max_output = pool.max_output.as_ref().map_or(DEFAULT_MAX_BYTES, |size| size.0 as usize);
    Ok(HandlerSettings { kind, max_output })
}

fn refuse_keys_of_others(pool: &Pool, handler: &str) -> Result<(), Fault> {
    for (key, given, handlers) in [
        ("env", pool.env.is_some(), "command and process"),
        ("dir", pool.dir.is_some(), "command and process"),
        ("kill_grace", pool.kill_grace.is_some(), "command and process"),
        ("max_tasks", pool.max_tasks.is_some(), "process"),
        ("ready_timeout", pool.ready_timeout.is_some(), "process"),
        ("headers", pool.headers.is_some(), "url"),
        ("ca_file", pool.ca_file.is_some(), "url"),
        ("max_hold", pool.max_hold.is_some(), "url"),
    ] {
        if given && !handlers.contains(handler) {
            return Err(Fault::new(
                key,
                format!("is for {handlers} pools, and this has {handler}"),
            ));
        }
    }
    Ok(())
}

fn program(pool: &Pool, key: &str, argv: &[String], machine: &Machine) -> Result<Program, Fault> {
    for (index, argument) in argv.iter().enumerate() {
        let cause = match argument.contains(Program::PAYLOAD) {
            true if key == "process" => "holds {payload}, but a process reads payloads from stdin",
            true if index == 0 => "starts with {payload}, which would run whatever is submitted",
            true if argument != Program::PAYLOAD => {
                r#"holds {payload} inside a longer argument; it must stand alone, as in ["sh", "-c", "wc -l < \"$1\"", "sh", "{payload}"]"#
            }
            _ => continue,
        };
        return Err(Fault::new(key, cause));
    }
    let env = env(pool, machine).map_err(|fault| fault.under("env"))?;
    Ok(Program {
        path: machine.program(key, &argv[0], env.get("PATH"))?,
        argv: argv.to_vec(),
        env,
        dir: machine.dir("dir", pool.dir.as_deref())?,
        kill_grace: pool.kill_grace.as_ref().map_or(Duration::from_secs(5), |span| span.0),
    })
}

fn process(pool: &Pool, argv: &[String], machine: &Machine) -> Result<ProcessSettings, Fault> {
    let workers = pool.workers.0;
    if workers > MAX_PROCESSES {
        let cause = format!("is {workers}, expected at most {MAX_PROCESSES} for a process pool");
        return Err(Fault::new("workers", cause));
    }
    if matches!(pool.when_full, Some(super::file::WhenFull::CallerRuns)) {
        let cause = r#"is "caller-runs", but a process pool has no process beyond its workers"#;
        return Err(Fault::new("when_full", cause));
    }
    Ok(ProcessSettings {
        program: program(pool, "process", argv, machine)?,
        max_tasks: pool.max_tasks.as_ref().map(|count| count.0 as u64),
        ready_timeout: pool.ready_timeout.as_ref().map_or(Duration::from_secs(30), |span| span.0),
    })
}

fn text(key: &str, value: &TextOr<Source>, machine: &Machine) -> Result<Secret, Fault> {
    match value {
        TextOr::Text(text) => Ok(Secret::new(text)),
        TextOr::Table(source) => machine.secret(key, source),
    }
}

fn env(pool: &Pool, machine: &Machine) -> Result<BTreeMap<String, Secret>, Fault> {
    let variables = pool.env.iter().flatten().map(|(name, value)| {
        let value = text(name, value, machine)?;
        let cause = if name.is_empty() || name.contains(['=', '\0']) {
            "is not a variable's name"
        } else if ["HOTPOOL_TASK_ID", "HOTPOOL_ATTEMPT", "HOTPOOL_POOL"].contains(&name.as_str()) {
            "is set by hotpool"
        } else if value.expose().contains('\0') {
            "holds a NUL, which no variable can"
        } else {
            return Ok((name.clone(), value));
        };
        Err(Fault::new(name, cause))
    });
    variables.collect()
}

fn headers(pool: &Pool, machine: &Machine) -> Result<BTreeMap<String, Secret>, Fault> {
    let token = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    let mut headers = BTreeMap::new();
    for (name, value) in pool.headers.iter().flatten() {
        let (lower, value) = (name.to_ascii_lowercase(), text(name, value, machine)?);
        let cause = if !(1..=256).contains(&name.len()) || !name.bytes().all(token) {
            "is not a header's name"
        } else if ["connection", "content-length", "transfer-encoding"].contains(&lower.as_str()) {
            "is set by hotpool"
        } else if value.expose().contains(|c: char| c.is_control() && c != '\t') {
            "holds a line break or a control character, which no header can"
        } else if headers.insert(lower, value).is_some() {
            "is given twice"
        } else {
            continue;
        };
        return Err(Fault::new(name, cause));
    }
    Ok(headers)
}

/// Checks an address without quoting it, since its query may hold a secret.
fn url(address: &str) -> Result<String, Fault> {
    let refuse = |cause| Err(Fault::new("url", cause));
    let Some(rest) = address.strip_prefix("http://").or(address.strip_prefix("https://")) else {
        return refuse("must start with http:// or https://");
    };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (authority, "80"),
    };
    let name = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    let valid_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(ip) => ip.parse::<std::net::Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.bytes().all(name),
    };
    if authority.contains('@') {
        refuse("holds a user name: send an Authorization header from a file or the environment")
    } else if !valid_host || !port.parse::<u16>().is_ok_and(|port| port > 0) {
        refuse("has no valid host and port")
    } else if rest.contains(Program::PAYLOAD) {
        refuse("holds {payload}, but the payload is sent as the body")
    } else if rest.bytes().any(|byte| !byte.is_ascii_graphic() || b"\"<>\\`".contains(&byte)) {
        refuse("holds a space or another character that must be percent-encoded")
    } else {
        Ok(address.into())
    }
}

fn ca_file(url: &str, written: Option<&str>, machine: &Machine) -> Result<Option<PathBuf>, Fault> {
    if written.is_some() && url.starts_with("http://") {
        return Err(Fault::new("ca_file", "is for https, and the url is plain http"));
    }
    machine.file("ca_file", written)
}

pub(super) fn callbacks(
    pool: &Pool,
    machine: &Machine,
) -> Result<BTreeMap<String, CallbackSettings>, Fault> {
    let check = |callback: &Callback| {
        Ok(CallbackSettings {
            url: url(&callback.url)?,
            secret: machine.secret("secret", &callback.secret)?,
            retries: callback.retries.as_ref().map_or(10, |count| count.0 as u32),
            ca_file: ca_file(&callback.url, callback.ca_file.as_deref(), machine)?,
        })
    };
    let callbacks = pool.callbacks.iter().flatten().map(|(name, callback)| {
        check_name(name, name)?;
        Ok((name.clone(), check(callback).map_err(|fault: Fault| fault.under(name))?))
    });
    callbacks.collect::<Result<_, Fault>>().map_err(|fault| fault.under("callbacks"))
}
