//! Ends the processes that a killed daemon left behind, before their tasks run again.
//!
//! A process id may have been reused since, so an id alone proves nothing. A group is the old
//! daemon's if its leader has a recorded id and started at the recorded time, or if a member is in
//! the old daemon's session and carries its mark in the environment. The mark covers groups whose
//! leader has exited and spawns that were never recorded; the record covers programs that clear
//! their environment.
//!
//! The file is never synced: no process outlives a crash of the machine.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::time::{ClockId, clock_gettime};

/// The variable that marks a process as started by one run of the daemon.
pub const MARK: &str = "HOTPOOL_RUN";

/// The file is text in lines of this length: one for the machine, one for the daemon, and then one
/// for each group. A line is left in place when its group ends, and overwritten by a later group.
const LINE: usize = 80;
const HEADER_LINES: u64 = 2;

/// For a group that the record does not name.
const DEFAULT_GRACE: Duration = Duration::from_secs(5);

/// How long a process may survive SIGKILL before the daemon starts in spite of it.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

/// The process groups that this daemon has started.
pub struct Record {
    file: File,
    mark: String,
    lines: Mutex<Lines>,
}

struct Lines {
    used: u64,
    free: Vec<u64>,
}

/// A group's line in the record, which is free again once this is dropped.
pub struct Entry(Arc<Record>, u64);

impl Drop for Entry {
    fn drop(&mut self) {
        self.0.lines.lock().free.push(self.1);
    }
}

impl Record {
    /// Ends the groups in the record at `path`, and only then starts a new record there.
    pub async fn take_over(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(path)?;
        let machine = machine()?;
        if let Some(old) = OldRun::parse(&String::from_utf8_lossy(&fs::read(path)?), &machine) {
            end(old.groups()).await;
        }

        let me = Process::myself().ok_or_else(|| io::Error::other("cannot read /proc/self"))?;
        let mark = format!("{:016x}", fastrand::u64(..));
        let lines = Mutex::new(Lines { used: HEADER_LINES, free: Vec::new() });
        let record = Self { file, mark, lines };
        let daemon = format!("{} {} {} {}", me.id, me.started, me.session, record.mark);
        // A full disk must not keep the daemon from starting.
        let written = record.write(0, &machine).and_then(|()| record.write(1, &daemon));
        if let Err(error) = written.and_then(|()| record.file.set_len(HEADER_LINES * LINE as u64)) {
            tracing::warn!("cannot write {}: {error}; tasks may outlive a crash", path.display());
        }
        Ok(record)
    }

    /// The value of [`MARK`] for this run.
    pub fn mark(&self) -> &str {
        &self.mark
    }

    /// Notes a group whose leader started between the time `before` and now.
    pub fn add(self: &Arc<Self>, leader: Pid, before: u64, grace: Duration) -> Entry {
        let line = {
            let mut lines = self.lines.lock();
            lines.free.pop().unwrap_or_else(|| {
                lines.used += 1;
                lines.used - 1
            })
        };
        let text = format!("{} {before} {} {}", leader.as_raw_pid(), now(), grace.as_millis());
        // If the disk is full, the mark still identifies the group.
        let _ = self.write(line, &text);
        Entry(self.clone(), line)
    }

    fn write(&self, line: u64, text: &str) -> io::Result<()> {
        let padded = format!("{text:width$.width$}\n", width = LINE - 1);
        self.file.write_all_at(padded.as_bytes(), line * LINE as u64)
    }
}

/// The time in the unit in which /proc gives a process's start: hundredths of a second since boot.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec as u64 * 100 + time.tv_nsec as u64 / 10_000_000
}

/// Names the scope in which process ids and start times mean anything.
fn machine() -> io::Result<String> {
    let boot = procfs::sys::kernel::random::boot_id().map_err(io::Error::other)?;
    Ok(format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/pid")?.display()))
}

/// What an earlier daemon recorded.
struct OldRun {
    session: i32,
    mark: String,
    leaders: Vec<(i32, RangeInclusive<u64>, Duration)>,
}

impl OldRun {
    /// `None` if nothing that the record names can be a leftover.
    fn parse(text: &str, machine: &str) -> Option<Self> {
        fn fields(line: &str) -> Option<[&str; 4]> {
            line.split_whitespace().collect::<Vec<_>>().try_into().ok()
        }
        let mut lines = text.lines();
        lines.next().filter(|line| line.trim_end() == machine)?;
        let [id, started, session, mark] = fields(lines.next()?)?;
        // A copy of a live daemon's state must not end that daemon's tasks.
        if Process::with_id(id.parse().ok()?)
            .is_some_and(|daemon| started.parse() == Ok(daemon.started))
        {
            return None;
        }
        let leaders = lines.filter_map(|line| {
            let [id, from, to, grace] = fields(line)?;
            let started = from.parse().ok()?..=to.parse().ok()?;
            Some((id.parse().ok()?, started, Duration::from_millis(grace.parse().ok()?)))
        });
        let (session, mark) = (session.parse().ok()?, mark.to_owned());
        Some(Self { session, mark, leaders: leaders.collect() })
    }

    /// The groups that are still running, each with its grace period.
    fn groups(&self) -> HashMap<i32, Duration> {
        let ours = Process::myself().map(|daemon| daemon.group);
        let mut groups = HashMap::new();
        for process in Process::all().filter(|p| p.session == self.session && Some(p.group) != ours)
        {
            let mut recorded = self.leaders.iter().filter(|leader| leader.0 == process.group);
            let grace = recorded.clone().map(|leader| leader.2).max().unwrap_or(DEFAULT_GRACE);
            let leads =
                recorded.any(|(id, at, _)| *id == process.id && at.contains(&process.started));
            if process.group > 1 && (leads || process.has_mark(&self.mark)) {
                groups.insert(process.group, grace);
            }
        }
        groups
    }
}

async fn end(mut groups: HashMap<i32, Duration>) {
    if groups.is_empty() {
        return;
    }
    tracing::warn!("ending {} process groups that the last run left behind", groups.len());
    let signal = |group, signal| Pid::from_raw(group).map(|id| kill_process_group(id, signal));
    for &group in groups.keys() {
        signal(group, Signal::TERM);
        signal(group, Signal::CONT);
    }
    let began = Instant::now();
    while !groups.is_empty() {
        tokio::time::sleep(Duration::from_millis(20)).await;
        let running = Process::all().filter_map(|process| groups.remove_entry(&process.group));
        groups = running.collect();
        groups.retain(|&group, &mut grace| {
            let Some(overdue) = began.elapsed().checked_sub(grace) else { return true };
            signal(group, Signal::KILL);
            if overdue > KILL_PATIENCE {
                tracing::error!("process group {group} has survived SIGKILL; starting regardless");
            }
            overdue <= KILL_PATIENCE
        });
    }
}

/// Whether a group has a member that is not a zombie.
pub fn group_runs(group: Pid) -> bool {
    // Without a descriptor to spare nothing can be seen, which must not pass for an empty group.
    let mut processes = Process::all().peekable();
    processes.peek().is_none() || processes.any(|process| process.group == group.as_raw_pid())
}

/// A process that is not a zombie, as /proc describes it.
struct Process {
    id: i32,
    group: i32,
    session: i32,
    started: u64,
}

impl Process {
    fn all() -> impl Iterator<Item = Self> {
        procfs::process::all_processes().into_iter().flatten().filter_map(Self::read)
    }

    fn myself() -> Option<Self> {
        Self::read(procfs::process::Process::myself())
    }

    fn with_id(id: i32) -> Option<Self> {
        Self::read(procfs::process::Process::new(id))
    }

    fn read(process: procfs::ProcResult<procfs::process::Process>) -> Option<Self> {
        let stat = process.ok()?.stat().ok()?;
        // A process whose first thread has ended shows as a zombie while the others run.
        let has_ended = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
        let (id, group, session, started) = (stat.pid, stat.pgrp, stat.session, stat.starttime);
        (!has_ended).then_some(Self { id, group, session, started })
    }

    fn has_mark(&self, mark: &str) -> bool {
        let env = procfs::process::Process::new(self.id).and_then(|process| process.environ());
        env.is_ok_and(|env| env.get(OsStr::new(MARK)).is_some_and(|value| value == mark))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_group_is_a_leftover_only_if_its_start_time_or_its_mark_says_so() {
        let before = now();
        let mut cat = Command::new("cat");
        cat.env(MARK, "ours").stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut cat = cat.spawn().unwrap();
        let (id, after) = (cat.id(), now());
        // An echo shows that exec is over, and the environment in place.
        io::Write::write_all(cat.stdin.as_mut().unwrap(), b"x").unwrap();
        io::Read::read_exact(cat.stdout.as_mut().unwrap(), &mut [0]).unwrap();

        let me = Process::myself().unwrap();
        let found = |machine: &str, daemon_started: u64, mark: &str, from: u64, to: u64| {
            let daemon = format!("{} {daemon_started} {} {mark}", me.id, me.session);
            let text = format!("{machine}\n{daemon}\n\0\0torn\n{id} {from} {to} 1000\n");
            OldRun::parse(&text, "here").is_some_and(|old| old.groups().contains_key(&(id as i32)))
        };
        assert!(found("here", 0, "other", before, after), "by its start time");
        assert!(found("here", 0, "ours", 0, before - 1), "by its mark");
        assert!(!found("here", 0, "other", 0, before - 1), "the id was reused");
        assert!(!found("another boot", 0, "ours", before, after));
        assert!(!found("here", me.started, "ours", before, after), "its daemon is alive");

        drop(cat.stdin.take());
        cat.wait().unwrap();
    }
}
