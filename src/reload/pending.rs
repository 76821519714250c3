//! The saves that have been accepted and are not yet in effect.
//!
//! Each applies whole, once all that it changed is ready, and waits for no other save. The values
//! that it applies are always those of the latest file, so the order of two does not matter.
//! Only its tokens go ahead of a save that waits or is refused, since they may revoke one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use super::report::Trigger;
use crate::config::{ConfigError, Settings};

/// What one save changed, or the pools of one request for a restart.
pub(super) struct PendingSave {
    pub id: u64,
    pub trigger: Trigger,
    /// The hash of the file that it came with.
    pub hash: String,
    pub since: SystemTime,
    /// The pools that it adds, changes, removes or restarts.
    pub pools: BTreeSet<String>,
    pub is_restart: bool,
    /// Those that it restarts, until some save has given them a new generation.
    pub restart: BTreeSet<String>,
    /// Scheduling keys of pools whose other changes belong to an earlier save.
    keys: BTreeMap<String, Vec<&'static str>>,
    service: bool,
    /// It changes tokens, and no other save has taken that over.
    tokens: bool,
    pub stage: Stage,
}

pub(super) enum Stage {
    New,
    /// For these pools to be ready. The log has been `told` once that took a while.
    Waiting {
        pools: Vec<String>,
        told: bool,
    },
    /// It is tried again whenever the file is read.
    Refused(ConfigError),
}

impl PendingSave {
    /// One that changes nothing yet.
    pub fn new(id: u64, trigger: Trigger, hash: String) -> Self {
        let (pools, restart, keys) = Default::default();
        let (since, stage) = (SystemTime::now(), Stage::New);
        Self {
            id,
            trigger,
            hash,
            since,
            pools,
            restart,
            keys,
            is_restart: false,
            service: false,
            tokens: false,
            stage,
        }
    }

    /// Takes on the difference between two files, which follow the `earlier` saves.
    pub fn changing(mut self, old: &Settings, new: &Settings, earlier: &[Self]) -> Self {
        self.service = old.service != new.service;
        self.tokens = old.service.tokens != new.service.tokens;
        for name in old.pools.keys().chain(new.pools.keys()) {
            let (old, new) = (old.pools.get(name), new.pools.get(name));
            if old == new {
                continue;
            }
            let is_pending = earlier.iter().any(|save| save.pools.contains(name));
            match old.zip(new).filter(|_| is_pending).and_then(|(old, new)| old.retuned_keys(new)) {
                Some(keys) => drop(self.keys.insert(name.clone(), keys)),
                None => drop(self.pools.insert(name.clone())),
            }
        }
        self
    }

    /// Hands its tokens to a save of their own, if it changes both them and pools.
    pub fn part_with_tokens(&mut self, id: u64, hash: &str) -> Option<Self> {
        let parts = !self.pools.is_empty() && std::mem::take(&mut self.tokens);
        parts.then(|| Self { tokens: true, ..Self::new(id, self.trigger, hash.into()) })
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.stage, Stage::Refused(_))
    }

    /// Whether it changes all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.pools.is_superset(&other.pools)
            && other.keys.is_empty()
            && (self.service || !other.service)
            && (self.service || self.tokens || !other.tokens)
    }

    /// The settings in effect, with this save's part of the latest file.
    pub fn onto(&self, applied: &Settings, latest: &Settings) -> Settings {
        let mut next = applied.clone();
        if self.service {
            next.service = latest.service.clone();
        } else if self.tokens {
            next.service.tokens = latest.service.tokens.clone();
        }
        for name in &self.pools {
            match latest.pools.get(name) {
                Some(pool) => next.pools.insert(name.clone(), pool.clone()),
                None => next.pools.remove(name),
            };
        }
        for (name, keys) in &self.keys {
            if let Some((pool, latest)) = next.pools.get_mut(name).zip(latest.pools.get(name)) {
                pool.copy_keys(latest, keys);
            }
        }
        next.secret_variables.extend(latest.secret_variables.iter().cloned());
        next.found.extend(&latest.found);
        next
    }
}
