//! This machine's share of a pool's totals, and the limiter that holds the local pool to it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use super::remembered::Memory;
use super::shares::{
    Amount, Answer, Coordinator, File, Member, PER_SECOND, RATE, Report, UNLIMITED, Usage, WORKERS,
};
use crate::daemon::backend::interface::SharedBacklog;
use crate::sched::{Allowed, Headroom};
use crate::{Limiter, Pool, Rate};

/// A task is pulled this long before a share of the rate lets it start.
const LEAD: Duration = Duration::from_millis(20);

/// Milliseconds since the machine started. It counts a suspend, and goes on across restarts.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

/// Some workers and a rate, either of which may be open.
pub fn amount(workers: Option<usize>, rate: Option<Rate>) -> Amount {
    let rate = rate.map(|rate| rate.starts_per_second() * PER_SECOND as f64);
    let rate = rate.map(|rate| (rate as u64).clamp(1, UNLIMITED / 2));
    [workers.map(|workers| workers as u64), rate].map(|part| part.unwrap_or(UNLIMITED))
}

pub fn workers_of(amount: Amount) -> Option<usize> {
    (amount[WORKERS] != UNLIMITED).then_some(amount[WORKERS] as usize)
}

pub fn per_second_of(amount: Amount) -> Option<f64> {
    (amount[RATE] != UNLIMITED).then(|| amount[RATE] as f64 / PER_SECOND as f64)
}

/// Who this daemon is among the machines.
#[derive(Clone)]
pub struct Identity {
    /// The same only for daemons that take turns at one state directory's lock, so that one may take
    /// over the share of the last.
    pub id: u64,
    pub name: String,
}

impl Identity {
    pub fn new(state_dir: &Path) -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let boot = procfs::sys::kernel::random::boot_id().ok();
        let folder = std::fs::metadata(state_dir).ok().map(|found| (found.dev(), found.ino()));
        let id = boot.zip(folder).map_or_else(
            || fastrand::u64(..),
            |place| xxhash_rust::xxh3::xxh3_64(format!("{host}{place:?}").as_bytes()),
        );
        Self { id, name: format!("{}:{}", host.trim(), std::process::id()) }
    }
}

/// A count, and its peak between two looks.
#[derive(Default)]
pub struct Gauge {
    now: AtomicU64,
    peak: AtomicU64,
}

impl Gauge {
    pub fn set(&self, count: usize) {
        self.now.store(count as u64, Relaxed);
        self.peak.fetch_max(count as u64, Relaxed);
    }

    pub fn look(&self) -> u64 {
        let now = self.now.load(Relaxed);
        self.peak.swap(now, Relaxed).max(now)
    }
}

pub struct Share {
    pub id: u64,
    held: Mutex<Held>,
    pub coordinator: Mutex<Coordinator>,
    /// The workers that are kept for pulled tasks.
    pub busy: Gauge,
    /// The messages in hand.
    pub pulled: Gauge,
}

struct Held {
    member: Member,
    limiter: Option<Limiter>,
}

impl Held {
    /// The pool itself watches the end of the lease, since after a freeze it may run first.
    fn enforce(&self) {
        let (Some(limiter), member) = (&self.limiter, &self.member) else { return };
        let until = Instant::now() + Duration::from_millis(member.until.saturating_sub(now()));
        if member.is_on_its_own() {
            return limiter.lease(None, None, until);
        }
        let allowed = member
            .is_limited()
            .then(|| Allowed { per_second: per_second_of(member.share), balance: member.balance });
        let cap = if member.share[RATE] == 0 { Some(0) } else { workers_of(member.share) };
        limiter.lease(cap, allowed, until);
    }
}

impl Share {
    pub fn new(Identity { id, name }: Identity, memory: Memory) -> Self {
        let member = Member::new(id, name, memory.totals, now());
        let (held, coordinator) = (Held { member, limiter: None }, Coordinator::new(id));
        let (busy, pulled) = Default::default();
        Self { id, held: Mutex::new(held), coordinator: Mutex::new(coordinator), busy, pulled }
    }

    pub fn reconfigure(&self, file: File, pool: Option<Pool>) {
        let mut held = self.held.lock();
        held.member.set_file(now(), file);
        // A pool that has left the file and come back is a new one.
        let limiter = pool.map(|pool| pool.limiter(SharedBacklog::OWNER));
        let old = held.limiter.take();
        let old = old.filter(|old| limiter.as_ref().is_none_or(|new| new.is_beside(old)));
        held.limiter = old.or(limiter);
        held.enforce();
    }

    pub fn member<T>(&self, read: impl FnOnce(&Member) -> T) -> T {
        read(&self.held.lock().member)
    }

    /// Has the file's value of a total hold on all machines, if the file shares the pool.
    pub fn save(&self, kind: usize) {
        let mut held = self.held.lock();
        if held.member.file().shared {
            held.member.save(now(), kind);
            held.enforce();
        }
    }

    pub fn note_arrivals(&self, per_second: f64) {
        self.held.lock().member.arrivals = per_second as f32;
    }

    /// How many more tasks the share lets start about now. Until it is known whether the pool has
    /// a total, that is none.
    pub fn starts(&self) -> usize {
        let held = self.held.lock();
        match &held.limiter {
            _ if !held.member.has_joined() => 0,
            Some(limiter) if held.member.is_limited() => limiter.headroom(LEAD).starts,
            _ => usize::MAX,
        }
    }

    /// Gives the report to send, if it is time for one. `waiting` is the shared backlog's.
    pub fn tick(&self, most: Amount, waiting: u64, is_held: bool, leaving: bool) -> Option<Report> {
        let (mut held, now) = (self.held.lock(), now());
        let headroom = held.limiter.as_ref().map(|limiter| limiter.headroom(LEAD));
        let Headroom { limit, running, waiting: here, started, .. } = headroom.unwrap_or_default();
        let usage = Usage {
            most,
            limit: (limit as u64).min(most[WORKERS]),
            running: running as u64,
            busy: self.busy.look(),
            waiting: waiting + here as u64,
            pulled: self.pulled.look(),
            started,
            is_held,
        };
        let limits = |member: &Member| (member.share, member.is_on_its_own());
        let before = limits(&held.member);
        let report = held.member.tick(now, &usage, leaving);
        if limits(&held.member) != before {
            held.enforce();
        }
        report
    }

    pub fn hear(&self, answer: &Answer) {
        self.coordinator.lock().answered(now(), answer);
        let mut held = self.held.lock();
        held.member.hear(answer);
        held.enforce();
    }
}
