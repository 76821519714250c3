//! The caps and holds that sit beside a pool's settings, one of each for each owner.

use super::time::Time;
use super::tuning::ADAPTIVE_OWNER;

/// The name under which the daemon limits a pool whose downstream is in trouble.
#[cfg(feature = "daemon")]
pub const DOWNSTREAM_OWNER: &str = "downstream";

/// Tells apart the owners of one pool's caps and holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OwnerId(u64);

impl OwnerId {
    /// The owner behind `Pool::cap` and `Pool::hold`, which every pool has.
    pub const BUILT_IN: Self = Self(0);
}

struct Owner {
    id: OwnerId,
    name: &'static str,
    cap: Option<usize>,
    held_until: Option<Time>,
    probe_depth: Option<f64>,
    is_probing: bool,
}

pub struct Limits {
    owners: Vec<Owner>,
    next_id: u64,
    /// The setting `paused`, which is a cap of 0.
    pub paused: bool,
}

impl Limits {
    pub fn new(paused: bool) -> Self {
        let mut limits = Self { owners: Vec::new(), next_id: OwnerId::BUILT_IN.0, paused };
        limits.add("program");
        limits
    }

    pub fn add(&mut self, name: &'static str) -> OwnerId {
        let id = OwnerId(self.next_id);
        self.next_id += 1;
        let (cap, held_until, probe_depth, is_probing) = Default::default();
        self.owners.push(Owner { id, name, cap, held_until, probe_depth, is_probing });
        id
    }

    pub fn remove(&mut self, id: OwnerId) {
        self.owners.retain(|owner| owner.id != id);
    }

    pub fn set_cap(&mut self, id: OwnerId, cap: Option<usize>) {
        self.owner(id).cap = cap;
    }

    pub fn set_hold(&mut self, id: OwnerId, until: Option<Time>) {
        self.owner(id).held_until = until;
    }

    #[cfg(any(test, feature = "daemon"))]
    pub fn set_probe_depth(&mut self, id: OwnerId, depth: Option<f64>) {
        self.owner(id).probe_depth = depth;
    }

    #[cfg(feature = "daemon")]
    pub fn set_probing(&mut self, id: OwnerId, is_probing: bool) {
        self.owner(id).is_probing = is_probing;
    }

    /// How far along the queue the next task should be taken from, if not from its head.
    pub fn probe_depth(&self) -> Option<f64> {
        self.owners.iter().find_map(|owner| owner.probe_depth).filter(|depth| *depth > 0.0)
    }

    fn owner(&mut self, id: OwnerId) -> &mut Owner {
        self.owners.iter_mut().find(|owner| owner.id == id).expect("an owner that was added")
    }

    /// The lowest cap, and who set it.
    pub fn cap(&self) -> Option<(usize, &'static str)> {
        // An adaptive limit falls below the calls that hang, and only a probe can end the hold.
        let is_probing = self.owners.iter().any(|owner| owner.is_probing);
        let owners = self.owners.iter().filter(|owner| !is_probing || owner.name != ADAPTIVE_OWNER);
        let caps = owners.filter_map(|owner| Some((owner.cap?, owner.name)));
        self.paused.then_some((0, "pause")).into_iter().chain(caps).min_by_key(|(cap, _)| *cap)
    }

    /// The lower of `workers` and the lowest cap.
    pub fn lowest(&self, workers: usize) -> usize {
        self.cap().map_or(workers, |(cap, _)| cap.min(workers))
    }

    /// How many tasks may run now under the owners that bind them, apart from `beside`.
    #[cfg(feature = "daemon")]
    pub fn room(&self, binds: impl Fn(&str) -> bool, beside: Option<OwnerId>, now: Time) -> usize {
        let owners = self.owners.iter().filter(|it| binds(it.name) && Some(it.id) != beside);
        let caps = owners.filter_map(|it| if it.held_until > Some(now) { Some(0) } else { it.cap });
        if self.paused { 0 } else { caps.min().unwrap_or(usize::MAX) }
    }

    /// Whether the owners that bind it let one more start beside those that are `running`.
    #[cfg(feature = "daemon")]
    pub fn allow(&self, binds: impl Fn(&str) -> bool, running: usize, now: Time) -> bool {
        running < self.room(binds, None, now)
    }

    /// The end of the latest hold that has yet to pass, but for the downstream's.
    #[cfg(feature = "daemon")]
    pub fn hold_past_downstream(&self, now: Time) -> Option<Time> {
        let others = self.owners.iter().filter(|owner| owner.name != DOWNSTREAM_OWNER);
        others.filter_map(|owner| owner.held_until).max().filter(|until| *until > now)
    }

    /// The end of the latest hold that has yet to pass, and who set it.
    pub fn hold(&self, now: Time) -> Option<(Time, &'static str)> {
        let holds = self.owners.iter().filter_map(|owner| Some((owner.held_until?, owner.name)));
        holds.filter(|(until, _)| *until > now).max_by_key(|(until, _)| *until)
    }
}
