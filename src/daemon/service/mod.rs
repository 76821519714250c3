//! The daemon's life as a process: start-up, signals, the service manager and the stop.

mod gates;
mod handover;
mod listen;
mod listener;
mod logging;
pub mod release;
pub mod signals;
pub mod socket;
mod systemd;

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::config::{LogFormat, Mode, Settings};
use crate::reload::{self, Apply, Loaded, PoolChange, Refusal, Reloader};
use anyhow::{Context, anyhow};
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::info;

use self::gates::Gates;
use self::listen::{Accepting, Listeners};
use self::listener::PORT_PATIENCE;
use self::signals::StopSignals;
use self::systemd::Systemd;
use super::access::{Access, owner_secret};
use super::api::Api;
use super::engine::Engine;
use super::monitor::Monitor;

/// With systemd's socket, how long requests already on their way get before submits are refused.
const SETTLE: Duration = Duration::from_millis(250);
/// With systemd's socket, how long new connections are left queued for the next daemon. If the
/// stop takes longer they are answered again, so that clients learn why nothing happens.
const HANDOVER: Duration = Duration::from_secs(2);
/// How long a reload waits for a gate's port, which a gate that has just left may still have.
const RELOAD_PORT_PATIENCE: Duration = Duration::from_millis(100);
/// How long the last answers get to reach their clients.
const LAST_ANSWERS: Duration = Duration::from_secs(3);

/// Runs the daemon until it is told to stop. `json_logs` overrides the file's `log_format`.
pub fn serve(config: &Path, json_logs: bool) -> anyhow::Result<()> {
    // Blocking threads are kept, so that a reload still has one when the machine is out of processes.
    let for_ever = Duration::from_secs(u32::MAX.into());
    let runtime = Builder::new_multi_thread().enable_all().thread_keep_alive(for_ever).build()?;
    let result = runtime.block_on(async {
        // Before anything slow: unhandled, a SIGHUP would end the process.
        let hangup = signal(SignalKind::hangup())?;
        let stop = StopSignals::new()?;
        run(config, json_logs, hangup, stop).await
    });
    runtime.shutdown_background();
    super::stderr::flush();
    result
}

async fn run(
    config: &Path,
    json_logs: bool,
    hangup: Signal,
    mut signals: StopSignals,
) -> anyhow::Result<()> {
    let daemon = tokio::select! {
        daemon = Daemon::start(config, json_logs) => daemon?,
        () = signals.next() => return Ok(()),
    };
    daemon.reloader.reload_on(hangup);
    signals.next().await;
    daemon.stop(signals).await;
    Ok(())
}

struct Daemon {
    engine: Engine,
    reloader: Reloader,
    systemd: Arc<Systemd>,
    api: Arc<Api>,
    gates: Arc<Gates>,
    listeners: Listeners,
    accepting: Accepting,
}

impl Daemon {
    async fn start(config: &Path, json_logs: bool) -> anyhow::Result<Self> {
        let mut listeners = Listeners::inherit().context("cannot use systemd's sockets")?;
        let config = &release::through_links(config);
        let loaded = Loaded::read(config, Mode::Daemon).await?;
        let mut settings = Settings::clone(loaded.settings());
        release::check_state_dir(config, &settings.service.state_dir)?;
        // The state stays where it is, whatever becomes of the links on the way to it.
        settings.service.state_dir = release::real(&settings.service.state_dir);
        let service = &settings.service;
        logging::init(if json_logs { LogFormat::Json } else { service.log_format })?;
        settings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

        // What is likely to fail comes before the backlog starts. The state directory is touched
        // only after the engine has locked it against a second daemon.
        let gates = Arc::new(Gates::new(&settings, &mut listeners));
        listeners.bind_tcp(service.listen).await?;
        let plan_gates = async || {
            let plan = gates.prepare(&settings, &[], PORT_PATIENCE).await;
            plan.map_err(|it| anyhow!("pools.{}: {}", it.pool.unwrap_or_default(), it.cause))
        };
        let early_plan =
            if Gates::use_state_dir(loaded.settings()) { None } else { Some(plan_gates().await?) };
        let load_access = || Access::new(&owner_secret(service)?, service);
        let early_access = service.token_file.is_some().then(load_access).transpose()?;
        let engine = Engine::open(&settings).await?;
        let in_state_dir = async {
            listeners.bind_unix(&service.socket())?;
            let access = early_access.map_or_else(load_access, Ok)?;
            let plan = if let Some(plan) = early_plan { plan } else { plan_gates().await? };
            anyhow::Ok((access, plan))
        };
        let (access, plan) = match in_state_dir.await {
            Ok(opened) => opened,
            Err(error) => {
                engine.stop(async {}).await;
                return Err(error);
            }
        };

        // A full disk must not keep the backlog from running, which is what makes room.
        if let Err(error) = release::note_served(config, &service.state_dir) {
            tracing::warn!("cannot note the file's path in the state directory: {error}");
        }

        engine.await_quick_starts().await;
        let monitor = Monitor::start(engine.clone());
        gates.commit(plan, &engine, &access, service);
        let systemd = Arc::new(Systemd::default());
        let hooks = Hooks {
            engine: engine.clone(),
            monitor: monitor.clone(),
            systemd: systemd.clone(),
            access: access.clone(),
            gates: gates.clone(),
        };
        let reloader = Reloader::start(loaded, hooks);
        let api = Api::new(engine.clone(), reloader.clone(), monitor, access, listeners.tcp());
        let accepting = listeners.accept(&api);
        let pools = settings.pools.iter().map(|(name, pool)| match pool.config.workers {
            _ if pool.config.paused => format!("{name} (paused)"),
            1 => format!("{name} (1 worker)"),
            workers => format!("{name} ({workers} workers)"),
        });
        let pools = pools.collect::<Vec<_>>().join(", ");
        let places = listeners.describe(service.tls.is_some());
        info!("hotpool {} is ready on {places}; pools: {pools}", env!("CARGO_PKG_VERSION"));
        systemd.start(&engine, &reloader);
        Ok(Self { engine, reloader, systemd, api, gates, listeners, accepting })
    }

    async fn stop(self, mut signals: StopSignals) {
        let Self { engine, reloader, systemd, api, gates, listeners, accepting } = self;
        systemd.stopping(&reloader.settings());
        reloader.stop();
        api.connections.close();
        engine.finish_before_stop(gates.close());
        let mut accepting = Some(accepting);
        if let Some(accepting) = accepting.take_if(|_| listeners.outlive_us()) {
            accepting.stop().await;
            api.connections.closed(SETTLE).await;
        }

        let mut stopped = pin!(engine.stop(async {
            signals.next().await;
            info!("a second signal: interrupting what still runs");
        }));
        if tokio::time::timeout(HANDOVER, &mut stopped).await.is_err() {
            accepting.get_or_insert_with(|| listeners.accept(&api));
            stopped.await;
        }

        if let Some(accepting) = accepting {
            accepting.stop().await;
        }
        drop(listeners);
        gates.dismiss().await;
        api.connections.closed(LAST_ANSWERS).await;
        super::flood::flush();
        info!("stopped");
    }
}

/// Applies reloads to the engine, and tells those who follow them.
struct Hooks {
    engine: Engine,
    monitor: Arc<Monitor>,
    systemd: Arc<Systemd>,
    access: Arc<Access>,
    gates: Arc<Gates>,
}

impl Apply for Hooks {
    async fn apply(
        &mut self,
        new: &Arc<Settings>,
        restart: &[String],
    ) -> Result<Vec<PoolChange>, Refusal> {
        let credentials = self.access.prepare(&new.service);
        let credentials = credentials.map_err(|cause| Refusal { pool: None, cause })?;
        let plan = self.gates.prepare(new, restart, RELOAD_PORT_PATIENCE).await?;
        let commit = || self.gates.commit(plan, &self.engine, &self.access, &new.service);
        let changes = self.engine.apply(new, restart, commit).await?;
        self.access.commit(credentials);
        self.monitor.follow(&self.engine.pools());
        Ok(changes)
    }

    fn prepare(
        &mut self,
        new: &Settings,
        pool: &str,
        restart: bool,
        waker: &Waker,
    ) -> Poll<Result<(), String>> {
        self.engine.prepare(new, pool, restart, waker)
    }

    fn abandon(&mut self, pool: &str) {
        self.engine.abandon(pool);
    }

    fn reloading(&mut self) {
        self.systemd.reloading();
    }

    fn reloaded(&mut self, file: &reload::Status) {
        self.systemd.ready(&self.engine, file);
    }
}
