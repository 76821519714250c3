//! Keeps the service manager informed. Without one, the messages go nowhere.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::config::{HandlerKind, Settings};
use crate::reload::{self, Reloader};
use sd_notify::NotifyState;

use crate::daemon::engine::Engine;

/// What a stop needs beyond its tasks' time: the last commit and the last answers.
const STOP_MARGIN: Duration = Duration::from_secs(15);
const STATUS_EVERY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Systemd {
    stopping: AtomicBool,
}

impl Systemd {
    /// Reports the daemon ready, then keeps its status line fresh and its watchdog fed.
    pub fn start(self: &Arc<Self>, engine: &Engine, reloader: &Reloader) {
        self.ready(engine, &reloader.status());
        if std::env::var_os("NOTIFY_SOCKET").is_none() {
            return;
        }
        let watchdog = sd_notify::watchdog_enabled();
        let period = watchdog.map_or(STATUS_EVERY, |limit| STATUS_EVERY.min(limit / 4));
        let (engine, reloader) = (engine.clone(), reloader.clone());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(period).await;
                // To get through this, the runtime, each pool's lock and the journal must all work.
                let status = status_line(&engine, &reloader.status());
                send(&[NotifyState::Status(&status)]);
                if watchdog.is_some() {
                    engine.ping().await;
                    send(&[NotifyState::Watchdog]);
                }
            }
        });
    }

    pub fn ready(&self, engine: &Engine, file: &reload::Status) {
        if !self.stopping.load(Ordering::Relaxed) {
            send(&[NotifyState::Ready, NotifyState::Status(&status_line(engine, file))]);
        }
    }

    pub fn reloading(&self) {
        if !self.stopping.load(Ordering::Relaxed) {
            let states = [NotifyState::Reloading].into_iter();
            send(&states.chain(NotifyState::monotonic_usec_now()).collect::<Vec<_>>());
        }
    }

    /// Also asks for as long as a stop can take under these settings.
    pub fn stopping(&self, settings: &Settings) {
        self.stopping.store(true, Ordering::Relaxed);
        let graces =
            settings.pools.values().filter_map(|pool| match &pool.handler.as_ref()?.kind {
                HandlerKind::Command(program) => Some(program.kill_grace),
                HandlerKind::Process(process) => Some(process.program.kill_grace),
                HandlerKind::Url(_) | HandlerKind::OnlyGate => None,
            });
        let limit = settings.service.stop_timeout + graces.max().unwrap_or_default() + STOP_MARGIN;
        // `NotifyState::ExtendTimeoutUsec` cannot say more than 71 minutes.
        let extend = format!("EXTEND_TIMEOUT_USEC={}", limit.as_micros());
        send(&[NotifyState::Stopping, NotifyState::Custom(&extend)]);
    }
}

fn send(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::debug!("cannot notify the service manager: {error}");
    }
}

/// Trouble first, then the busiest pools: `mail: 8/8 running, 412 queued; …`.
fn status_line(engine: &Engine, file: &reload::Status) -> String {
    const SHOWN: usize = 4;
    let mut parts = Vec::from_iter(engine.is_stopping().then(|| "stopping".to_owned()));
    parts.extend(engine.journal_error().map(|error| format!("JOURNAL FAILING: {error}")));
    parts.extend(file.error.as_ref().map(|error| format!("FILE REFUSED: {error}")));
    parts.extend(file.pending.first().map(|first| format!("reloading {}", first.pools.join(", "))));
    let mut pools: Vec<_> = engine.pools().into_iter().map(|v| (v.stats(), v)).collect();
    pools.sort_by_key(|(stats, _)| std::cmp::Reverse(stats.queued + stats.running));
    for (stats, view) in pools.iter().take(SHOWN) {
        let (name, held) = (view.pool.name(), if view.hold.is_some() { ", held" } else { "" });
        let (running, workers, queued) = (stats.running, stats.workers, stats.queued);
        let paused = if view.pool.config().paused { ", paused" } else { "" };
        parts.push(format!("{name}: {running}/{workers} running, {queued} queued{held}{paused}"));
    }
    if pools.len() > SHOWN {
        parts.push(format!("{} more", pools.len() - SHOWN));
    }
    // A line break would start another field of the message.
    format!("{:.1000}", parts.join("; ").replace(char::is_control, " "))
}
