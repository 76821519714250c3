//! A limit in bytes that all pools share, and of which no pool can take everything.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A part of the limit is kept for the pools in equal shares. The rest goes to whoever is first.
pub struct Quota {
    /// One in so many bytes is in a share.
    shared_one_in: u64,
    limit: AtomicU64,
    pools: AtomicU64,
    used: AtomicU64,
}

impl Quota {
    pub fn new(shared_one_in: u64) -> Arc<Self> {
        Arc::new(Self { shared_one_in, limit: 0.into(), pools: 1.into(), used: 0.into() })
    }

    pub fn set(&self, limit: u64, pools: usize) {
        self.limit.store(limit, Relaxed);
        self.pools.store(pools.max(1) as u64, Relaxed);
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn account(self: &Arc<Self>) -> Arc<Account> {
        Arc::new(Account { quota: self.clone(), used: 0.into() })
    }
}

/// One pool's use of a quota.
pub struct Account {
    quota: Arc<Quota>,
    used: AtomicU64,
}

impl Account {
    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// The bytes that it may still take.
    pub fn room(&self) -> u64 {
        let (limit, pools) = (self.quota.limit(), self.quota.pools.load(Relaxed));
        let share = limit / self.quota.shared_one_in / pools;
        let common = (limit - share * (pools - 1)).saturating_sub(self.quota.used());
        common.max(share.saturating_sub(self.used()))
    }

    pub fn add(&self, bytes: u64) {
        self.used.fetch_add(bytes, Relaxed);
        self.quota.used.fetch_add(bytes, Relaxed);
    }

    pub fn remove(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
        self.quota.used.fetch_sub(bytes, Relaxed);
    }

    /// Counts bytes whether there is room or not.
    pub fn charge(self: &Arc<Self>, bytes: u32) -> Charge {
        self.add(bytes.into());
        Charge { account: self.clone(), bytes }
    }

    /// A pool that holds nothing always has room, so that no limit can stop it for good.
    pub fn try_charge(self: &Arc<Self>, bytes: u32) -> Option<Charge> {
        (self.used() == 0 || self.room() >= bytes.into()).then(|| self.charge(bytes))
    }
}

/// Bytes that count until this is dropped.
pub struct Charge {
    account: Arc<Account>,
    pub bytes: u32,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.remove(self.bytes.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pool_gets_its_share_and_all_together_keep_the_limit() {
        let quota = Quota::new(8);
        quota.set(80_000, 10);
        let accounts = [(); 10].map(|()| quota.account());
        let fill =
            |account| Vec::from_iter(std::iter::from_fn(|| Account::try_charge(account, 100)));
        let charges = Vec::from_iter(accounts.iter().map(fill));
        assert_eq!((accounts[0].used(), accounts[9].used()), (71_000, 1000));
        assert_eq!(quota.used(), 80_000);
        drop(charges);
        assert_eq!(quota.used(), 0);
    }
}
