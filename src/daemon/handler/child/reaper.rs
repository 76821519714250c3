//! The one place that waits for child processes.
//!
//! The daemon adopts the orphans of its tasks, as PID 1 would. A zombie counts as a member of its
//! process group, so only by reaping them itself can it tell promptly that a group is gone.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Pid, WaitOptions, WaitStatus};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

#[derive(Default)]
pub struct Reaper(Mutex<Children>);

#[derive(Default)]
struct Children {
    waiting: HashMap<Pid, oneshot::Sender<WaitStatus>>,
    /// Spawns begun so far.
    spawns: u64,
    /// The numbers of the spawns that have yet to learn their child's id.
    spawning: BTreeSet<u64>,
    /// Exits that are either an orphan's or that of a child quicker than its spawn, each with
    /// the number of the last spawn that it could belong to.
    unclaimed: Vec<(Pid, WaitStatus, u64)>,
}

impl Reaper {
    pub fn start() -> io::Result<Arc<Self>> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let mut exits = signal(SignalKind::child())?;
        let reaper = Arc::new(Self::default());
        let this = reaper.clone();
        tokio::spawn(async move {
            loop {
                while this.reap_one() {}
                if exits.recv().await.is_none() {
                    break;
                }
            }
        });
        Ok(reaper)
    }

    fn reap_one(&self) -> bool {
        let mut children = self.0.lock();
        let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) else {
            return false;
        };
        if let Some(waiter) = children.waiting.remove(&pid) {
            drop(children);
            let _ = waiter.send(status);
        } else if let Some(&latest) = children.spawning.last() {
            children.unclaimed.push((pid, status, latest));
        }
        true
    }

    /// Starts a child, whose status will come through the channel.
    pub fn spawn(
        &self,
        start: impl FnOnce() -> io::Result<Pid>,
    ) -> io::Result<(Pid, oneshot::Receiver<WaitStatus>)> {
        let number = {
            let mut children = self.0.lock();
            children.spawns += 1;
            let number = children.spawns;
            children.spawning.insert(number);
            number
        };
        let spawned = start();

        let mut children = self.0.lock();
        children.spawning.remove(&number);
        let spawned = spawned.map(|pid| {
            let (waiter, exit) = oneshot::channel();
            match children.unclaimed.iter().find(|exit| exit.0 == pid && exit.2 >= number) {
                Some(&(_, status, _)) => drop(waiter.send(status)),
                None => drop(children.waiting.insert(pid, waiter)),
            }
            (pid, exit)
        });
        let oldest = children.spawning.first().copied().unwrap_or(u64::MAX);
        children.unclaimed.retain(|exit| exit.2 >= oldest);
        spawned
    }
}
