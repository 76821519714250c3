//! How a submit is known again when it is repeated.

use std::time::Duration;

use sha2::{Digest, Sha256};

/// A submit's key, within its pool and its caller, and its payload, both hashed.
#[derive(Clone, Copy)]
pub struct Idempotency {
    pub key: [u8; 32],
    pub digest: [u8; 32],
}

impl Idempotency {
    /// A key is remembered for `retain`, and for at least this long.
    pub const SHORTEST_MEMORY: Duration = Duration::from_secs(24 * 3600);
    /// Past this many keys, the oldest are forgotten early.
    pub const MOST_KEYS: i64 = 5_000_000;

    /// The lines of one run of the CLI get neighbouring hashes. An index then takes a batch of them
    /// in one or two pages, where scattered hashes would cost it a page each.
    pub fn new(pool: &str, caller: Option<&str>, key: &str, payload: &[u8]) -> Self {
        let line = line_of_run(key);
        let name = line.map_or(key, |(run, _)| run);
        let mut hash = Sha256::new().chain_update(pool);
        // No name of a pool or a token holds either mark.
        if let Some(caller) = caller {
            hash = hash.chain_update("@").chain_update(caller);
        }
        let hash = hash.chain_update("/").chain_update(name);
        let mut key: [u8; 32] = hash.finalize().into();
        if let Some((_, number)) = line {
            // Within the 20 bytes that NATS keeps.
            key[16..20].copy_from_slice(&number.to_be_bytes());
        }
        Self { key, digest: Sha256::digest(payload).into() }
    }
}

/// Splits a key of the form `cli-HEX:N`, which the CLI makes for line N of a run.
fn line_of_run(key: &str) -> Option<(&str, u32)> {
    let (run, digits) = key.split_at_checked("cli-".len() + 32 + ":".len())?;
    let is_own = run.starts_with("cli-") && run.ends_with(':') && !digits.starts_with(['0', '+']);
    Some((run, digits.parse().ok().filter(|_| is_own)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_of_a_run_lie_in_order_and_no_two_keys_meet() {
        let run = format!("cli-{:032x}", 7);
        let hash = |pool, end: &str| Idempotency::new(pool, None, &format!("{run}{end}"), b"").key;
        assert!(
            hash("p", ":1") < hash("p", ":2") && hash("p", ":1")[..16] == hash("p", ":999")[..16]
        );
        let ends = ["", ":", ":1", ":01", ":+1", ":2", ":4294967297", "-1"];
        let all = ["p", "q"].iter().flat_map(|pool| ends.map(|end| hash(pool, end)[..20].to_vec()));
        assert_eq!(std::collections::BTreeSet::from_iter(all).len(), 2 * ends.len());
    }
}
