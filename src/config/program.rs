//! The `command` and `process` handlers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::change::{Change, Show, compare};
use super::de::{TextOr, keys};
use super::error::Fault;
use super::machine::Machine;
use super::placeholder;
use super::secret::{Secret, SecretTable};
use super::values::{Argv, Count, Places, Size, TimeLimit, WaitTime};
use crate::{Config, WhenFull};

keys! {
    pub(super) struct CommandKeys {
        /// A program to run for each task, with no shell. The payload is on stdin; an element "{payload}" passes it as one argument, and "{payload.FIELD}" one field of it.
        pub command: Option<Argv>,
        /// For command: exit statuses that are not worth a retry. Default: none.
        final_exits: Option<Vec<Count<1, 255>>>,
    }

    pub(super) struct ProcessKeys {
        /// A long-lived program that takes one JSON line for each task.
        pub process: Option<Argv>,
        /// For process: the tasks that one process has at once. Default 1.
        per_process: Option<Count<1, 10_000>>,
        /// For process: whether new workers start beside the old, or one at a time in their place. Default "overlap".
        rollout: Option<Rollout>,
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
        /// For command and process: the most memory for one process and its children. Default: no limit.
        max_memory: Option<Size<{ 1 << 30 }>>,
    }
}

/// A program to start.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Program {
    /// The executable that `argv[0]` named when the file was read. Symlinks are not resolved.
    pub path: PathBuf,
    /// The arguments as written, from the program's name on. Never empty, and free of NUL. Only
    /// in a `command`, and never first, an element may be a [placeholder](placeholder::Placeholder).
    pub argv: Vec<String>,
    /// Variables added to the daemon's environment.
    pub env: BTreeMap<String, Secret>,
    /// The working directory.
    pub dir: PathBuf,
    /// The time from SIGTERM to SIGKILL.
    pub kill_grace: Duration,
    /// The most bytes that its process group may use.
    pub max_memory: Option<u64>,
    /// The exit statuses of a `command` that are not worth a retry.
    pub final_exits: Vec<i32>,
}

#[cfg(feature = "daemon")]
impl Program {
    /// Whether a process that was started as the one will do for the other.
    pub fn starts_as(&self, other: &Self) -> bool {
        let Self { path, argv, env, dir, kill_grace: _, max_memory: _, final_exits: _ } = self;
        (path, argv, env, dir) == (&other.path, &other.argv, &other.env, &other.dir)
    }
}

/// The `process` handler.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ProcessSettings {
    /// The worker.
    pub program: Program,
    /// The tasks that one process has at once.
    pub per_process: usize,
    pub rollout: Rollout,
    /// Tasks after which a process is replaced.
    pub max_tasks: Option<u64>,
    /// How long a new process may take to report ready.
    pub ready_timeout: Duration,
}

impl ProcessSettings {
    /// Every process is started up front, so a slip in `workers` would flood the machine.
    pub const MAX_PROCESSES: usize = 1024;
}

/// How new workers take over from old ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "daemon", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Rollout {
    Overlap,
    Replace,
}

impl Show for Rollout {
    fn show(&self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// `key` is `command` or `process`.
pub(super) fn check(
    keys: &ProgramKeys,
    key: &str,
    argv: &[String],
    machine: &Machine,
) -> Result<Program, Fault> {
    placeholder::check(key, argv, machine)?;
    let max_memory = keys.max_memory.as_ref().map(|size| size.0);
    if let Some(bytes) = max_memory.filter(|bytes| *bytes < 1 << 20) {
        let cause =
            format!(r#"is {bytes} bytes, expected at least 1MiB, with a unit as in "512MiB""#);
        return Err(Fault::new("max_memory", cause));
    }
    let env = machine.within("env", || env(keys, machine))?;
    let dir = machine.dir("dir", keys.dir.as_deref())?;
    Ok(Program {
        path: machine.program(key, &argv[0], env.get("PATH"), &dir)?,
        argv: argv.to_vec(),
        env,
        dir,
        kill_grace: keys.kill_grace.as_ref().map_or(Duration::from_secs(5), |span| span.0),
        max_memory,
        final_exits: Vec::new(),
    })
}

pub(super) fn check_command(keys: &CommandKeys, program: Program) -> Program {
    let final_exits = keys.final_exits.iter().flatten().map(|code| code.0 as i32).collect();
    Program { final_exits, ..program }
}

pub(super) fn check_process(
    keys: &ProcessKeys,
    program: Program,
    config: &Config,
) -> Result<ProcessSettings, Fault> {
    let per_process = keys.per_process.as_ref().map_or(1, |count| count.0);
    let (workers, most) = (config.workers, per_process * ProcessSettings::MAX_PROCESSES);
    if workers > most {
        let cause = format!(
            "is {workers}, expected at most {most} for a process pool with per_process = {per_process}"
        );
        return Err(Fault::new("workers", cause));
    }
    if config.when_full == WhenFull::CallerRuns {
        let cause = r#"is "caller-runs", but a process pool has no process beyond its workers"#;
        return Err(Fault::new("when_full", cause));
    }
    Ok(ProcessSettings {
        program,
        per_process,
        rollout: keys.rollout.unwrap_or(Rollout::Overlap),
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
        sizes: max_memory;
        hidden: env, dir, final_exits;
        apart: path, argv;
    }));
    changes
}

pub(super) fn diff_process(old: &ProcessSettings, new: &ProcessSettings) -> Vec<Change> {
    let mut changes = compare!(old, new, ProcessSettings {
        shown: per_process, rollout, max_tasks, ready_timeout;
        apart: program;
    });
    changes.extend(diff("process", &old.program, &new.program));
    changes
}
