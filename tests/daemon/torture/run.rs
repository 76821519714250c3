//! What the threads of a run share.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use parking_lot::Mutex;
use serde_json::Value;

use crate::harness::{Client, Daemon, Reply, wait_for};
use crate::ledger::{Ledger, serve};

/// The first three have the handler that they are named for, and the last two a gate.
pub const POOLS: [&str; 4] = ["command", "process", "url", "gate"];
pub const PROCESS: usize = 1;
pub const URL: usize = 2;
pub const GATE: usize = 3;

/// What a client was told of one task, and what it did to it.
#[derive(Clone, Default)]
pub struct Told {
    pub pool: usize,
    pub id: String,
    /// After a merge, the newer one.
    pub payload: String,
    pub retries: Option<usize>,
    pub has_callback: bool,
    pub has_token: bool,
    pub is_unique: bool,
    pub cancelled: bool,
    /// Whether it was cancelled and then put back.
    pub retried: bool,
    /// The outcome, if it saw one, and the daemon's life by then.
    pub outcome: Option<(Value, u32)>,
}

pub struct Run {
    pub owner: Client,
    pub dir: PathBuf,
    pub ledgers: [Ledger; 4],
    /// In the order in which the clients' errands ended.
    pub told: Mutex<Vec<Told>>,
    /// The latest version of the file that is known to be in effect.
    pub applied: AtomicU64,
    /// The daemon's TCP address, unless it is being stopped or started.
    address: Mutex<Option<SocketAddr>>,
    life: AtomicU32,
    numbers: AtomicU64,
    events: Mutex<BTreeMap<&'static str, u64>>,
    is_over: AtomicBool,
}

pub struct Ending<'a>(&'a Run);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

impl Run {
    pub fn new(daemon: &Daemon) -> Self {
        let ledgers = POOLS.map(|pool| Ledger(daemon.path(&format!("{pool}.ledger"))));
        let (owner, dir) = (Client::clone(daemon), daemon.dir().into());
        let (told, applied, address, life, numbers, events, is_over) = Default::default();
        Self { owner, dir, ledgers, told, applied, address, life, numbers, events, is_over }
    }

    pub fn start(&self, daemon: &mut Daemon) {
        serve(daemon, self.life());
        *self.address.lock() = Some(daemon.status()["listen"].as_str().unwrap().parse().unwrap());
    }

    pub fn restart(&self, daemon: &mut Daemon, end: impl FnOnce(&mut Daemon)) {
        *self.address.lock() = None;
        end(daemon);
        self.life.fetch_add(1, SeqCst);
        self.start(daemon);
    }

    /// Counts the daemon's starts, from 0.
    pub fn life(&self) -> u32 {
        self.life.load(SeqCst)
    }

    /// The daemon's life, unless it is being stopped or started.
    pub fn serving(&self) -> Option<u32> {
        self.address.lock().map(|_| self.life())
    }

    /// A client of the TCP port, unless the daemon is being stopped or started.
    pub fn with_token(&self, secret: &str) -> Option<Client> {
        self.address.lock().map(|address| Client::Tcp { address, token: Some(secret.into()) })
    }

    pub fn ends_on_drop(&self) -> Ending<'_> {
        Ending(self)
    }

    pub fn is_over(&self) -> bool {
        self.is_over.load(SeqCst)
    }

    /// A number that is higher than all before it.
    pub fn number(&self) -> u64 {
        self.numbers.fetch_add(1, SeqCst)
    }

    pub fn count(&self, event: &'static str) {
        *self.events.lock().entry(event).or_default() += 1;
    }

    pub fn events(&self) -> BTreeMap<&'static str, u64> {
        self.events.lock().clone()
    }

    /// Repeats a request of the owner's until a daemon takes it.
    pub fn insist(&self, method: &str, path: &str, body: &str) -> Reply {
        insist(|| self.owner.try_request(method, path, &[], body).ok())
    }
}

/// Repeats any request until a daemon takes it.
pub fn insist(mut request: impl FnMut() -> Option<Reply>) -> Reply {
    wait_for("a daemon to answer", || request().filter(|reply| reply.status != 503))
}
