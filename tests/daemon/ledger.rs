//! A record that tasks keep of their own runs, and the check of the limit against it.
//!
//! Tasks and the test append lines to one file, which puts them in one order:
//!
//! | Line | Written |
//! |---|---|
//! | `limit VERSION WORKERS` | by the test, before it saves that version of `pool.toml` |
//! | `start ID LIFE VERSION` | by a task. `LIFE` counts the daemon's starts; the task's settings name `VERSION` |
//! | `end ID LIFE` | by a task, before it lets the daemon know |
//! | `cancel ID` | by the test, before it cancels |

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use crate::harness::Daemon;

#[derive(Clone)]
pub struct Ledger(pub PathBuf);

#[derive(Default)]
pub struct Audit {
    /// For each task, the life of the daemon in which each of its runs started.
    pub runs: HashMap<String, Vec<u32>>,
    /// The most tasks seen running at once.
    pub peak: usize,
}

impl Ledger {
    pub fn note(&self, line: String) {
        let mut file = File::options().create(true).append(true).open(&self.0).unwrap();
        file.write_all((line + "\n").as_bytes()).unwrap();
    }

    pub fn audit(&self) -> Audit {
        audit(&fs::read_to_string(&self.0).unwrap()).unwrap()
    }
}

/// A task writes `start` some time after the pool started it, so it is held to the highest limit
/// from its own version to the latest. A cancelled task may write no `end`, and is not counted.
fn audit(text: &str) -> Result<Audit, String> {
    let (mut audit, mut limits) = (Audit::default(), Vec::new());
    let (mut running, mut cancelled) = (HashMap::<_, HashSet<_>>::new(), HashSet::new());
    for (number, line) in text.lines().enumerate() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["limit", version, workers] if version.parse() == Ok(limits.len()) => {
                limits.push(workers.parse::<usize>().unwrap());
            }
            ["start", id, life, version] => {
                audit.runs.entry(id.into()).or_default().push(life.parse().unwrap());
                let running = running.entry(life).or_default();
                if !cancelled.contains(id) && !running.insert(id) {
                    return Err(format!("line {number}: {id} runs twice at once"));
                }
                let limit = *limits[version.parse().unwrap()..].iter().max().unwrap();
                if running.len() > limit {
                    return Err(format!("line {number}: {} run, above {limit}", running.len()));
                }
                audit.peak = audit.peak.max(running.len());
            }
            ["end", id, life] => _ = running.entry(life).or_default().remove(id),
            ["cancel", id] => {
                cancelled.insert(id);
                running.values_mut().for_each(|running| _ = running.remove(id));
            }
            _ => return Err(format!("line {number} cannot be read: {line}")),
        }
    }
    Ok(audit)
}

/// Starts the daemon with `LIFE` in its environment, which its tasks inherit.
pub fn serve(daemon: &mut Daemon, life: u32) {
    let mut command = daemon.command(&["serve"]);
    command.env("LIFE", life.to_string());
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
    assert_eq!(audit(&format!("{shrunk}start b 0 1")).err().unwrap(), "line 3: 2 run, above 1");
}
