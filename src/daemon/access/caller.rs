//! Whoever sent a request, and the rights that they have.

use std::collections::BTreeSet;

use sha2::{Digest as _, Sha256};

use crate::config::{OWNER, Right, TokenSettings};
use crate::daemon::task::{Scope, Timestamp};
use crate::daemon::wire::{Code, Problem};

/// Secrets are kept and compared as hashes, so the time of a lookup says nothing of their text.
pub(super) type Digest = [u8; 32];

pub(super) fn digest(secret: &str) -> Digest {
    Sha256::digest(secret).into()
}

#[derive(Clone)]
pub struct Caller {
    /// The token's name.
    pub name: String,
    pub rights: BTreeSet<Right>,
    /// `None` for all.
    pub pools: Option<BTreeSet<String>>,
    /// Only for a sign-in to the dashboard that was made with the token.
    pub sign_in_ends: Option<Timestamp>,
    /// The secret that let it in, or that its sign-in was made with.
    pub(super) secret: Digest,
}

impl Caller {
    pub(super) fn owner(secret: &str) -> Self {
        let allow = [Right::Submit, Right::Read, Right::Operate, Right::Metrics].into();
        Self::of_token(OWNER, &TokenSettings { secrets: Vec::new(), allow, pools: None }, secret)
    }

    pub(super) fn of_token(name: &str, token: &TokenSettings, secret: &str) -> Self {
        let (rights, pools) = (token.allow.clone(), token.pools.clone());
        Self { name: name.into(), rights, pools, sign_in_ends: None, secret: digest(secret) }
    }

    /// The same caller in the dashboard, which neither submits nor scrapes.
    pub(super) fn signed_in(&self, read_only: bool, until: Timestamp) -> Self {
        let mut rights = self.rights.clone();
        rights.retain(|right| *right == Right::Read || (*right == Right::Operate && !read_only));
        Self { rights, sign_in_ends: Some(until), ..self.clone() }
    }

    pub fn is_sign_in(&self) -> bool {
        self.sign_in_ends.is_some()
    }

    pub fn has_expired(&self) -> bool {
        self.sign_in_ends.is_some_and(|end| end <= Timestamp::now())
    }

    /// Whether it is the same token, and may do all that `other` may.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let has_pools =
            |own: &BTreeSet<_>| other.pools.as_ref().is_some_and(|p| own.is_superset(p));
        self.name == other.name
            && self.rights.is_superset(&other.rights)
            && self.pools.as_ref().is_none_or(has_pools)
    }

    pub fn may(&self, right: Right) -> bool {
        self.rights.contains(&right)
    }

    /// Refuses a caller that has none of these rights.
    pub fn require(&self, any_of: &[Right]) -> Result<(), Problem> {
        if any_of.iter().any(|right| self.may(*right)) {
            return Ok(());
        }
        let names = Vec::from_iter(any_of.iter().map(|right| format!("`{right}`")));
        Err(self.refuse(&format!("lacks the right {}", names.join(" or "))))
    }

    /// Refuses a pool that is not among its own, in the same words whether or not it exists.
    pub fn require_pool(&self, pool: &str) -> Result<(), Problem> {
        if self.pools.as_ref().is_none_or(|pools| pools.contains(pool)) {
            return Ok(());
        }
        Err(self.refuse(&format!("may not use pool {pool:.64?}")))
    }

    pub fn require_all_pools(&self) -> Result<(), Problem> {
        match self.pools {
            None => Ok(()),
            Some(_) => Err(self.refuse("is for some pools, and this request concerns them all")),
        }
    }

    pub fn refuse(&self, why: &str) -> Problem {
        let kind = if self.is_sign_in() { "this sign-in with the token" } else { "the token" };
        Problem::new(Code::Forbidden, format!("{kind} {} {why}", self.name))
    }

    /// The tasks that it may see.
    pub fn scope(&self) -> Scope {
        let caller = (!self.may(Right::Read)).then(|| self.name.clone());
        Scope { pools: self.pools.clone(), caller }
    }

    /// What its tasks are marked with.
    pub fn mark(&self) -> Option<String> {
        (self.name != OWNER).then(|| self.name.clone())
    }
}
