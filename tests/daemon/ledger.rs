//! A record that tasks keep of their own runs, and the check of the limit against it.
//!
//! Tasks and the test append lines to one file, which puts them in one order:
//!
//! | Line | Written |
//! |---|---|
//! | `limit VERSION WORKERS [GROUP=LIMIT]...` | by the test, before it saves that version of `pool.toml` |
//! | `start ID LIFE VERSION [PAYLOAD]` | by a task. `LIFE` counts the daemon's starts; the task's settings name `VERSION` |
//! | `end ID LIFE` | by a task, before it lets the daemon know |
//! | `cancel ID` | by the test before it cancels, or by a task that is going to time out |
//!
//! A payload that ends in `@GROUP` also counts against the limit of that group, which stands for a
//! key or a `unique` name. A group that no `limit` line names may run one task at a time.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use crate::harness::{Daemon, HOTPOOL};

#[derive(Clone)]
pub struct Ledger(pub PathBuf);

#[derive(Default)]
pub struct Audit {
    /// For each task, the life of the daemon in which each of its runs started.
    pub runs: HashMap<String, Vec<u32>>,
    /// For each group, the life and the payload of each run, in the order in which they started.
    pub groups: HashMap<String, Vec<(u32, String)>>,
    /// The most tasks seen running at once.
    pub peak: usize,
}

impl Ledger {
    pub fn note(&self, line: String) {
        let mut file = File::options().create(true).append(true).open(&self.0).unwrap();
        file.write_all((line + "\n").as_bytes()).unwrap();
    }

    pub fn audit(&self) -> Audit {
        let text = fs::read_to_string(&self.0).unwrap();
        audit(&text).unwrap_or_else(|(number, fault)| {
            let before =
                Vec::from_iter(text.lines().take(number + 1).skip(number.saturating_sub(30)));
            panic!(
                "{}: {fault}, at the last of these lines:\n{}",
                self.0.display(),
                before.join("\n")
            )
        })
    }
}

/// What one version of the file allows.
struct Limits<'a> {
    workers: usize,
    groups: HashMap<&'a str, usize>,
}

/// A task writes `start` some time after the pool started it, so it is held to the highest limit
/// from its own version to the latest. A cancelled task may write no `end`, and is not counted.
/// An error has the number of its line, from 0.
fn audit(text: &str) -> Result<Audit, (usize, String)> {
    let (mut audit, mut limits) = (Audit::default(), Vec::<Limits>::new());
    let (mut running, mut cancelled) = (HashMap::<_, HashMap<_, _>>::new(), HashSet::new());
    for (number, line) in text.lines().enumerate() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["limit", version, workers, ref groups @ ..] if version.parse() == Ok(limits.len()) => {
                let groups = groups.iter().map(|group| group.split_once('=').unwrap());
                let groups = groups.map(|(group, limit)| (group, limit.parse().unwrap())).collect();
                limits.push(Limits { workers: workers.parse().unwrap(), groups });
            }
            ["start", id, life, version, ref payload @ ..] => {
                audit.runs.entry(id.into()).or_default().push(life.parse().unwrap());
                let group = payload.first().and_then(|payload| Some(payload.split_once('@')?.1));
                let running = running.entry(life).or_default();
                if !cancelled.contains(id) && running.insert(id, group).is_some() {
                    return Err((number, format!("{id} runs twice at once")));
                }
                let limits = limits[version.parse().unwrap()..].iter();
                let limit = limits.clone().map(|limits| limits.workers).max().unwrap();
                if running.len() > limit {
                    return Err((number, format!("{} run, above {limit}", running.len())));
                }
                audit.peak = audit.peak.max(running.len());
                let Some(group) = group else { continue };
                let run = (life.parse().unwrap(), payload[0].into());
                audit.groups.entry(group.into()).or_default().push(run);
                let limit = *limits.map(|it| it.groups.get(group).unwrap_or(&1)).max().unwrap();
                let count = running.values().filter(|other| **other == Some(group)).count();
                if count > limit {
                    return Err((number, format!("{count} of {group} run, above {limit}")));
                }
            }
            ["end", id, life] => _ = running.entry(life).or_default().remove(id),
            ["cancel", id] => {
                cancelled.insert(id);
                running.values_mut().for_each(|running| _ = running.remove(id));
            }
            _ => return Err((number, "a line cannot be read".into())),
        }
    }
    Ok(audit)
}

/// Starts the daemon with `LIFE` in its environment, which its tasks inherit.
/// `HOTPOOL_TEST_BINARY` names another build to run, such as an optimised one.
pub fn serve(daemon: &mut Daemon, life: u32) {
    let binary = std::env::var("HOTPOOL_TEST_BINARY").unwrap_or_else(|_| HOTPOOL.into());
    let mut command = daemon.program(std::path::absolute(binary).unwrap().to_str().unwrap());
    command.arg("serve").env("LIFE", life.to_string());
    daemon.spawn(command);
    daemon.wait_ready();
}

/// A size that the environment may raise.
pub fn size(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().expect(variable))
}

#[test]
fn the_audit_catches_a_start_above_a_lowered_limit() {
    let shrunk = "limit 0 2\nstart a 0 0\nlimit 1 1\n";
    assert_eq!(audit(&format!("{shrunk}start b 0 0")).unwrap().peak, 2);
    assert_eq!(audit(&format!("{shrunk}end a 0\nstart b 0 1")).unwrap().peak, 1);
    assert_eq!(audit(&format!("{shrunk}start b 0 1")).err().unwrap(), (3, "2 run, above 1".into()));
}

#[test]
fn the_audit_catches_a_start_above_the_limit_of_a_group() {
    let two = |group| format!("limit 0 5 k=2\nstart a 0 0 1@{group}\nstart b 0 0 2@{group}\n");
    assert_eq!(audit(&two("k")).unwrap().groups["k"].len(), 2);
    assert_eq!(
        audit(&(two("k") + "start c 0 0 3@k")).err().unwrap(),
        (3, "3 of k run, above 2".into())
    );
    assert_eq!(audit(&two("name")).err().unwrap(), (2, "2 of name run, above 1".into()));
}
