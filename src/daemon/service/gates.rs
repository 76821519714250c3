//! The gates' listeners, which follow the file.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::handover::Handover;
use super::listen::Listeners;
use super::listener::{Accepted, Listener};
use crate::config::{GateSettings, Listen, ServiceSettings, Settings, UrlSettings};
use crate::daemon::access::Access;
use crate::daemon::engine::Engine;
use crate::daemon::gate::{self, Exposure, Gate, Route, Upstream};
use crate::reload::Refusal;

/// How long waiting requests get to see that the daemon exits, and to say so.
const DISMISSAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Gates {
    /// By pool.
    open: Mutex<BTreeMap<String, Open>>,
    /// The sockets that systemd passed for gates. They are kept for a gate that leaves and returns.
    passed: Vec<Arc<Listener>>,
    /// The accept loops and the connections, also those of gates that have left the file.
    tasks: TaskTracker,
    exiting: CancellationToken,
    handover: Handover,
}

/// A gate that accepts connections. Dropping it lets those finish, and takes no more.
struct Open {
    prepared: Prepared,
    gate: Arc<Gate>,
    _accepting: DropGuard,
}

#[derive(Clone)]
struct Prepared {
    settings: GateSettings,
    listener: Arc<Listener>,
    upstream: Arc<Upstream>,
    /// Whether the pool had all of its files and secrets.
    is_whole: bool,
}

/// By pool, the gates of settings that are not yet in effect. Dropping it closes what it bound.
pub struct Plan(BTreeMap<String, Prepared>);

impl Gates {
    /// Takes its share of systemd's sockets.
    pub fn new(settings: &Settings, inherited: &mut Listeners) -> Self {
        Self {
            passed: inherited.take_for_gates(&Vec::from_iter(addresses(settings))),
            ..Self::default()
        }
    }

    /// Whether a gate's socket is in the state directory, which may have yet to be made.
    pub fn use_state_dir(settings: &Settings) -> bool {
        let state_dir = &settings.service.state_dir;
        addresses(settings)
            .any(|it| matches!(it, Listen::Unix(path) if path.starts_with(state_dir)))
    }

    /// Does all that can fail, and changes nothing. The pools in `restart` get new connections.
    /// An address that is in use is waited for, up to `patience`.
    pub async fn prepare(
        &self,
        new: &Settings,
        restart: &[String],
        patience: Duration,
    ) -> Result<Plan, Refusal> {
        let present = BTreeMap::from_iter(
            self.open.lock().iter().map(|(name, open)| (name.clone(), open.prepared.clone())),
        );
        let mut plan = BTreeMap::new();
        for (name, pool) in &new.pools {
            let Some(settings) = pool.gate.clone() else { continue };
            let refuse = |error| Refusal { pool: Some(name.clone()), cause: format!("{error:#}") };
            let is_whole = pool.missing.is_none();
            let old = present.get(name).filter(|_| !restart.contains(name));
            let upstream = match old.filter(|old| old.settings.upstream == settings.upstream) {
                Some(old) if old.is_whole == is_whole => old.upstream.clone(),
                _ => upstream(name, &settings.upstream, is_whole).map_err(refuse)?,
            };
            let listener =
                self.listener(name, &settings.listen, &present, patience).await.map_err(refuse)?;
            plan.insert(name.clone(), Prepared { settings, listener, upstream, is_whole });
        }
        Ok(Plan(plan))
    }

    /// A socket stays open if its address passes from one pool to another.
    async fn listener(
        &self,
        pool: &str,
        listen: &Listen,
        present: &BTreeMap<String, Prepared>,
        patience: Duration,
    ) -> anyhow::Result<Arc<Listener>> {
        let open = present.iter().filter(|(owner, _)| *owner == pool || !listen.is_any_port());
        let open =
            open.filter(|(_, old)| old.settings.listen == *listen).map(|(_, old)| &old.listener);
        if let Some(listener) = open.chain(self.passed.iter().filter(|it| it.serves(listen))).next()
        {
            return Ok(listener.clone());
        }
        let bound = match listen {
            Listen::Unix(path) => Listener::bind_unix(path, patience).await,
            Listen::Tcp(address) => {
                match present.get(pool).and_then(|old| old.listener.bind_successor(*address)) {
                    Some(bound) => bound,
                    None => Listener::bind_tcp(*address, patience).await,
                }
            }
        };
        bound.map(Arc::new).with_context(|| format!("its gate cannot listen on {listen}"))
    }

    /// Puts a plan into effect, once the engine has its pools.
    pub fn commit(
        &self,
        Plan(plan): Plan,
        engine: &Engine,
        access: &Arc<Access>,
        service: &ServiceSettings,
    ) {
        let mut open = self.open.lock();
        if self.tasks.is_closed() {
            return;
        }
        let mut before = std::mem::take(&mut *open);
        let left = before.iter().filter(|(name, _)| !plan.contains_key(*name));
        let came = plan.keys().filter(|name| !before.contains_key(*name));
        self.handover.note(
            left.map(|(_, old)| old.gate.route.load().member()).collect(),
            came.filter_map(|name| engine.member(name)).collect(),
        );
        for (name, prepared) in plan {
            let Some(member) = engine.member(&name) else { continue };
            let address = prepared.listener.to_string();
            if member.resources.lasting.gate.address.lock().replace(address.clone())
                != Some(address.clone())
            {
                tracing::info!(pool = name, "{name}: the gate listens on {address}");
            }
            let (upstream, exiting) = (prepared.upstream.clone(), self.exiting.clone());
            let route = Arc::new(Route::new(member, &prepared.settings, upstream, exiting));
            // Requests may still wait at an address that the gate leaves.
            before.get(&name).inspect(|old| old.gate.route.store(route.clone()));
            let has_socket = |old: &Open| Arc::ptr_eq(&old.prepared.listener, &prepared.listener);
            let kept = before.extract_if(.., |_, old| has_socket(old)).next();
            let gate = match kept {
                Some((_, old)) => {
                    old.gate.route.store(route);
                    Open { prepared, ..old }
                }
                None => {
                    let gate =
                        Gate::new(route, exposure(&prepared.listener), (engine, access), service);
                    self.accept(prepared, gate)
                }
            };
            open.insert(name, gate);
        }
    }

    fn accept(&self, prepared: Prepared, gate: Arc<Gate>) -> Open {
        let (stop, listener) = (CancellationToken::new(), prepared.listener.clone());
        let open = Open { prepared, gate: gate.clone(), _accepting: stop.clone().drop_guard() };
        let is_passed = self.passed.iter().any(|passed| Arc::ptr_eq(passed, &listener));
        let tasks = self.tasks.clone();
        self.tasks.spawn(async move {
            let admit = |accepted| admit(gate.clone(), accepted, tasks.clone());
            let closing = async {
                stop.cancelled().await;
                gate.connections.close();
            };
            tokio::join!(listener.accept(admit, &stop), closing);
            // Closing a socket resets the connections in its queue. systemd's keeps them.
            if !is_passed {
                let queued = listener.take_queued();
                drop(listener);
                for accepted in queued {
                    admit(accepted).await;
                }
            }
        });
        open
    }

    /// Takes no more connections. The future ends once those that are open have.
    pub fn close(&self) -> impl Future<Output = ()> + use<> {
        let mut open = self.open.lock();
        open.clear();
        self.tasks.close();
        let tasks = self.tasks.clone();
        async move { tasks.wait().await }
    }

    /// Refuses the requests that still wait, so that their clients know that they were never sent.
    pub async fn dismiss(&self) {
        self.exiting.cancel();
        let _ = tokio::time::timeout(DISMISSAL, self.close()).await;
    }
}

fn addresses(settings: &Settings) -> impl Iterator<Item = &Listen> {
    settings.pools.values().filter_map(|pool| Some(&pool.gate.as_ref()?.listen))
}

async fn admit(gate: Arc<Gate>, accepted: Accepted, tasks: TaskTracker) {
    match accepted {
        Accepted::Unix(stream) => gate::admit(gate, stream, &tasks).await,
        Accepted::Tcp(stream) => gate::admit(gate, stream, &tasks).await,
    }
}

/// A pool that lacks a file or a secret is held, so its gate needs only a stand-in.
fn upstream(pool: &str, settings: &UrlSettings, is_whole: bool) -> anyhow::Result<Arc<Upstream>> {
    let mut settings = settings.clone();
    if !is_whole {
        settings.url = settings.url.replacen("https:", "http:", 1);
        (settings.ca_file, settings.health) = (None, None);
    }
    Upstream::new(pool, &settings).map(Arc::new)
}

fn exposure(listener: &Listener) -> Exposure {
    match listener.address() {
        Some(Listen::Unix(_)) => Exposure::Unix,
        Some(Listen::Tcp(address)) if address.ip().to_canonical().is_loopback() => {
            Exposure::Loopback
        }
        _ => Exposure::Network,
    }
}
