//! Measures process groups for `max_memory`.
//!
//! The resident size is cheap to read, but counts a page once for each process that shares it. So
//! it only picks the groups whose proportional size, which takes a walk of their pages, is read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use procfs::process::{Process, all_processes};
use tokio::runtime::Runtime;

/// The time between two samples.
const PERIOD: Duration = Duration::from_millis(200);

/// Completes a sentence about a process.
pub const EXCEEDED: &str = "used more than max_memory";

/// By leader, each member's id and resident bytes.
type Groups = HashMap<i32, Vec<(i32, u64)>>;

/// One look at /proc serves every group that is watched.
pub struct Meter {
    threads: &'static Runtime,
    sample: Mutex<Option<(Instant, Groups)>>,
}

impl Meter {
    /// It reads /proc on the blocking threads of `threads`.
    pub fn new(threads: &'static Runtime) -> Self {
        Self { threads, sample: Mutex::default() }
    }

    /// Returns what `limit` gives at the moment when a group uses more bytes than that.
    pub async fn exceeded(self: &Arc<Self>, leader: i32, limit: impl Fn() -> Option<u64>) -> u64 {
        loop {
            // A limit can arrive with a reload.
            tokio::time::sleep(if limit().is_some() { PERIOD } else { 10 * PERIOD }).await;
            if let Some(limit) = limit()
                && self.is_past(leader, limit).await
            {
                return limit;
            }
        }
    }

    /// Whether a group uses more than `limit` bytes.
    pub async fn is_past(self: &Arc<Self>, leader: i32, limit: u64) -> bool {
        let this = self.clone();
        let look = self.threads.spawn_blocking(move || exceeds(&this.members(leader), limit));
        look.await.unwrap_or(false)
    }

    fn members(&self, leader: i32) -> Vec<(i32, u64)> {
        let mut sample = self.sample.lock();
        sample.take_if(|(taken, _)| taken.elapsed() >= PERIOD);
        let (_, groups) = sample.get_or_insert_with(|| (Instant::now(), groups()));
        groups.get(&leader).cloned().unwrap_or_default()
    }
}

/// Whether a group's leader is past the limit by itself. It is quick enough to ask after each task.
pub fn leader_exceeds(leader: i32, limit: u64) -> bool {
    let pages = Process::new(leader).and_then(|leader| leader.statm());
    pages.is_ok_and(|it| it.resident.saturating_sub(it.shared) * procfs::page_size() > limit)
}

fn exceeds(members: &[(i32, u64)], limit: u64) -> bool {
    let sizes = members.iter().map(|&(id, resident)| proportional(id).unwrap_or(resident));
    members.iter().map(|(_, resident)| resident).sum::<u64>() > limit && sizes.sum::<u64>() > limit
}

fn proportional(id: i32) -> Option<u64> {
    let rollup = Process::new(id).and_then(|process| process.smaps_rollup()).ok()?;
    rollup.memory_map_rollup.0.first()?.extension.map.get("Pss").copied()
}

/// A process counts for the group of its ancestor that is the daemon's child, which covers the
/// groups that `timeout` makes. One that has called `setsid` counts for none.
fn groups() -> Groups {
    let all = all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok());
    let all: HashMap<_, _> = all.map(|stat| (stat.pid, stat)).collect();
    let mut groups = Groups::new();
    let Some(daemon) = all.get(&(std::process::id() as i32)) else { return groups };
    for process in all.values().filter(|process| process.session == daemon.session) {
        let ancestors = std::iter::successors(Some(process), |child| all.get(&child.ppid));
        if let Some(top) = ancestors.take(all.len()).find(|it| it.ppid == daemon.pid) {
            let member = (process.pid, process.rss * procfs::page_size());
            groups.entry(top.pgrp).or_default().push(member);
        }
    }
    groups
}
