//! A program started in a process group of its own, and the end of that whole group.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use procfs::process::Process;
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitStatus, kill_process, kill_process_group, test_kill_process_group,
};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::context::Context;
use super::leftovers::{self, Entry};
use super::spawn::Spawn;
use crate::daemon::handler::timer;

/// How long the rest of a group gets to finish by itself once its leader has exited. A `tee` in
/// a process substitution, or a child on its way to `setsid`, needs that moment.
pub const LINGER: Duration = Duration::from_millis(250);

/// A running process group. Dropping it before [`end`](Self::end) has returned kills it.
pub struct Group {
    leader: Pid,
    grace: Duration,
    exit: oneshot::Receiver<WaitStatus>,
    status: Option<ExitStatus>,
    was_signalled: bool,
    /// The leader's group, and while it is being ended, those that its descendants made. One is
    /// removed once it is empty, since its id may then belong to someone else.
    groups: Vec<Pid>,
    context: Context,
    _entry: Entry,
}

impl Group {
    /// Blocks until the leader has called exec.
    pub(super) fn start(spawn: &Spawn<'_>, grace: Duration, context: &Context) -> io::Result<Self> {
        let before = leftovers::now();
        let (leader, exit) = context.reaper.spawn(|| spawn.start())?;
        let _entry = context.record.add(leader, before, grace);
        let (groups, context) = (vec![leader], context.clone());
        Ok(Self {
            leader,
            grace,
            exit,
            status: None,
            was_signalled: false,
            groups,
            context,
            _entry,
        })
    }

    pub fn id(&self) -> i32 {
        self.leader.as_raw_pid()
    }

    /// Changes the time from SIGTERM to SIGKILL.
    pub fn set_grace(&mut self, grace: Duration) {
        self.grace = grace;
    }

    /// Waits for the leader alone. Safe to cancel, and to call again.
    pub async fn exited(&mut self) -> ExitStatus {
        if let Some(status) = self.status {
            return status;
        }
        let status = (&mut self.exit).await.expect("the group's context keeps the reaper");
        *self.status.insert(ExitStatus::from_raw(status.as_raw()))
    }

    /// Gives the leader `patience` to exit by itself and the rest up to [`LINGER`] more, then sends
    /// SIGTERM, and after the grace period SIGKILL. Returns the leader's status once no member is
    /// left.
    pub async fn end(&mut self, patience: Duration) -> ExitStatus {
        if !self.is_gone() {
            let hurried = self.context.hurried.clone();
            self.was_signalled = !within(patience, &hurried, self.exited()).await;
            let ended =
                !self.was_signalled && within(patience.min(LINGER), &hurried, self.emptied()).await;
            if !ended {
                self.add_descendant_groups();
                self.signal(Signal::TERM);
                // A stopped process cannot act on SIGTERM.
                self.signal(Signal::CONT);
                if !within(self.grace, &hurried, self.emptied()).await {
                    self.kill_all().await;
                }
            }
        }
        self.exited().await
    }

    /// Whether the leader outlasted the patience of [`end`](Self::end).
    pub fn was_signalled(&self) -> bool {
        self.was_signalled
    }

    async fn kill_all(&mut self) {
        self.kill();
        while timeout(Duration::from_secs(1), self.emptied()).await.is_err() {
            // A zombie whose parent has left the group stays a member, and runs nothing.
            self.groups.retain(|&group| leftovers::group_runs(group));
            self.kill();
        }
    }

    async fn emptied(&mut self) {
        self.exited().await;
        let mut pause = Duration::from_millis(1);
        while !self.is_gone() {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(20));
        }
    }

    /// `timeout` and shell job control put their children in new groups, which are still the
    /// task's work. Only a process that has called `setsid` means to outlive it.
    fn add_descendant_groups(&mut self) {
        // These ids come from /proc because, in a container, they can be 0, which is no `Pid`.
        let Ok(daemon) = Process::myself().and_then(|daemon| daemon.stat()) else { return };
        let is_running = self.status.is_none() && self.exit.is_empty();
        let mut parents = Vec::from_iter(is_running.then_some(self.id()));
        while let Some(parent) = parents.pop() {
            let threads = Process::new(parent).and_then(|parent| parent.tasks());
            let children = threads.into_iter().flatten().flatten().flat_map(|it| it.children());
            let children = children.flatten().flat_map(|id| Process::new(id as i32)?.stat());
            for child in children.filter(|child| child.session == daemon.session) {
                parents.push(child.pid);
                let is_new = |group: &Pid| child.pgrp == child.pid && !self.groups.contains(group);
                let group = Pid::from_raw(child.pgrp).filter(is_new);
                self.groups.extend(group);
            }
        }
    }

    fn is_gone(&mut self) -> bool {
        if self.status.is_some() {
            self.groups.retain(|&group| test_kill_process_group(group) != Err(Errno::SRCH));
        }
        self.groups.is_empty()
    }

    fn signal(&self, signal: Signal) {
        for &group in &self.groups {
            let _ = kill_process_group(group, signal);
        }
    }

    fn kill(&self) {
        self.signal(Signal::KILL);
        // The leader may have moved itself to another group.
        if self.status.is_none() && self.exit.is_empty() {
            let _ = kill_process(self.leader, Signal::KILL);
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Whether `event` comes before the limit, and before the daemon is told to hurry.
async fn within(limit: Duration, hurried: &CancellationToken, event: impl Future) -> bool {
    matches!(hurried.run_until_cancelled(timer::within(limit, event)).await, Some(Some(_)))
}

/// Completes a sentence about a process: "exited with status 3".
pub fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was killed by {}", status.to_string().replace("signal:", "signal")),
    }
}
