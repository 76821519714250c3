//! The `command` and `process` handlers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::change::{Change, compare};
use super::de::{TextOr, keys};
use super::error::Fault;
use super::machine::Machine;
use super::secret::{Secret, SecretTable};
use super::values::{Argv, Places, TimeLimit, WaitTime};
use crate::{Config, WhenFull};

/// Each worker of a `process` pool is started up front, so a slip here would flood the machine.
const MAX_PROCESSES: usize = 1024;

keys! {
    pub(super) struct CommandKeys {
        /// A program to run for each task, with no shell. The payload is on stdin; an element "{payload}" passes it as one argument.
        pub command: Option<Argv>,
    }

    pub(super) struct ProcessKeys {
        /// A long-lived program that takes one JSON line for each task.
        pub process: Option<Argv>,
        /// For process: tasks after which a process is replaced. Default: no limit.
        max_tasks: Option<Places<1>>,
        /// For process: how long a new process may take to report ready. Default "30s".
        ready_timeout: Option<TimeLimit>,
    }

    pub(super) struct ProgramKeys {
        /// For command and process: variables added to the daemon's environment.
        env: Option<BTreeMap<String, TextOr<SecretTable>>>,
        /// For command and process: the working directory. Default: this file's folder.
        dir: Option<String>,
        /// For command and process: the time from SIGTERM to SIGKILL. Default "5s".
        kill_grace: Option<WaitTime>,
    }
}

/// A program to start.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Program {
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
pub(crate) struct ProcessSettings {
    /// The worker.
    pub program: Program,
    /// Tasks after which a process is replaced.
    pub max_tasks: Option<u64>,
    /// How long a new process may take to report ready.
    pub ready_timeout: Duration,
}

/// `key` is `command` or `process`.
pub(super) fn check(
    keys: &ProgramKeys,
    key: &str,
    argv: &[String],
    machine: &Machine,
) -> Result<Program, Fault> {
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
    let env = machine.within("env", || env(keys, machine))?;
    let dir = machine.dir("dir", keys.dir.as_deref())?;
    Ok(Program {
        path: machine.program(key, &argv[0], env.get("PATH"), &dir)?,
        argv: argv.to_vec(),
        env,
        dir,
        kill_grace: keys.kill_grace.as_ref().map_or(Duration::from_secs(5), |span| span.0),
    })
}

pub(super) fn check_process(
    keys: &ProcessKeys,
    program: Program,
    config: &Config,
) -> Result<ProcessSettings, Fault> {
    let workers = config.workers;
    if workers > MAX_PROCESSES {
        let cause = format!("is {workers}, expected at most {MAX_PROCESSES} for a process pool");
        return Err(Fault::new("workers", cause));
    }
    if config.when_full == WhenFull::CallerRuns {
        let cause = r#"is "caller-runs", but a process pool has no process beyond its workers"#;
        return Err(Fault::new("when_full", cause));
    }
    Ok(ProcessSettings {
        program,
        max_tasks: keys.max_tasks.as_ref().map(|count| count.0 as u64),
        ready_timeout: keys.ready_timeout.as_ref().map_or(Duration::from_secs(30), |span| span.0),
    })
}

fn env(keys: &ProgramKeys, machine: &Machine) -> Result<BTreeMap<String, Secret>, Fault> {
    let variables = keys.env.iter().flatten().map(|(name, value)| {
        let value = match value {
            TextOr::Text(text) => Secret::new(with_inherited(name, text)),
            TextOr::Table(source) => machine.secret(name, source)?,
        };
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

/// Reads `PATH = "/opt/bin:$PATH"` as a shell would: in a list, the variable's own name stands for
/// the daemon's value.
fn with_inherited(name: &str, list: &str) -> String {
    let own = [format!("${name}"), format!("${{{name}}}")];
    let parts = list.split(':').filter_map(|part| match own.iter().any(|own| own == part) {
        true => std::env::var_os(name).map(|value| value.display().to_string()),
        false => Some(part.into()),
    });
    parts.collect::<Vec<_>>().join(":")
}

/// `key` is `command` or `process`.
pub(super) fn diff(key: &'static str, old: &Program, new: &Program) -> Vec<Change> {
    let replaced = (&old.path, &old.argv) != (&new.path, &new.argv);
    let mut changes = Vec::from_iter(replaced.then(|| Change::hidden(key)));
    changes.extend(compare!(old, new, Program {
        shown: kill_grace;
        hidden: env, dir;
        apart: path, argv;
    }));
    changes
}

pub(super) fn diff_process(old: &ProcessSettings, new: &ProcessSettings) -> Vec<Change> {
    let mut changes = compare!(old, new, ProcessSettings {
        shown: max_tasks, ready_timeout;
        apart: program;
    });
    changes.extend(diff("process", &old.program, &new.program));
    changes
}
