//! What the process does as PID 1 of a container.
//!
//! PID 1 inherits every orphan and must reap it. Reaping any child inside the daemon would steal
//! its tasks' exit statuses, so PID 1 only reaps and passes on signals, and its child serves.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{self, SignalKind};

use super::StopSignals;

/// Returns only if the daemon cannot be started: otherwise the process exits as the daemon did.
pub async fn supervise(mut hangup: unix::Signal, mut stop: StopSignals) -> anyhow::Result<()> {
    let mut child_ended = unix::signal(SignalKind::child())?;
    // In a group of its own, or a terminal's Ctrl-C would reach it twice.
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).process_group(0);
    let daemon = Pid::from_child(&command.spawn().context("cannot start the daemon under PID 1")?);
    loop {
        while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
            if pid == daemon {
                let by_signal = status.terminating_signal().map(|signal| 128 + signal);
                std::process::exit(status.exit_status().or(by_signal).unwrap_or(1));
            }
        }
        tokio::select! {
            _ = child_ended.recv() => {}
            _ = hangup.recv() => kill_process(daemon, Signal::HUP)?,
            () = stop.next() => kill_process(daemon, Signal::TERM)?,
        }
    }
}
