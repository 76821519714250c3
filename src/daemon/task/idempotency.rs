//! How a submit is known again when it is repeated.

use std::time::Duration;

use sha2::{Digest, Sha256};

/// A submit's key, within its pool and its caller, and its payload, both hashed.
#[derive(Clone, Copy)]
pub struct Idempotency {
    pub key: [u8; 32],
    pub digest: [u8; 32],
    /// Whether `key` begins with the second in which it was made.
    pub has_time: bool,
}

impl Idempotency {
    /// A key is remembered for `retain`, and for at least this long.
    pub const SHORTEST_MEMORY: Duration = Duration::from_secs(24 * 3600);
    /// Past this many keys, the oldest are forgotten early.
    pub const MOST_KEYS: i64 = 5_000_000;

    /// The keys that the CLI and the packages make get neighbouring hashes. An index then takes a
    /// batch of them in one or two pages, where scattered hashes would cost it a page each.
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
        // Both lie within the 20 bytes that NATS keeps.
        let time = time_of(name);
        if let Some(seconds) = time {
            key[..4].copy_from_slice(&seconds.to_be_bytes());
        }
        if let Some((_, number)) = line {
            key[16..20].copy_from_slice(&number.to_be_bytes());
        }
        Self { key, digest: Sha256::digest(payload).into(), has_time: time.is_some() }
    }

    /// The key's second, a hash of its run, and its line. Where it has none of these, they are
    /// parts of its hash.
    pub fn parts(&self) -> (u32, u64, u32) {
        let word = |n: usize| u32::from_be_bytes(self.key.as_chunks().0[n]);
        (word(0), u64::from(word(1)) << 32 | u64::from(word(2)), word(4))
    }
}

/// Splits a key of the form `RUN:N`, which the CLI or a package has made for line N of a run.
fn line_of_run(key: &str) -> Option<(&str, u32)> {
    let (run, digits) = key.split_at(key.rfind(':')? + 1);
    let is_own = time_of(run).is_some() && !digits.starts_with(['0', '+']);
    Some((run, digits.parse().ok().filter(|_| is_own)?))
}

/// The time in a key that the CLI or a package has made: `hotpool~TIME~RANDOM`, with 8 and 32 hex
/// digits. Format 1 has a plain hash of every key, so the form must be one that no user had chosen.
fn time_of(key: &str) -> Option<u32> {
    let (time, random) = key.strip_prefix("hotpool~")?.split_once('~')?;
    let is_own = (time.len(), random.trim_end_matches(':').len()) == (8, 32);
    u32::from_str_radix(time, 16).ok().filter(|_| is_own)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_a_user_has_made_keeps_the_hash_that_format_1_gave_it() {
        for key in ["a:1".into(), format!("hotpool-20270104-{:032x}:1", 7)] {
            let plain: [u8; 32] = Sha256::digest(format!("p/{key}")).into();
            assert_eq!(Idempotency::new("p", None, &key, b"").key, plain);
        }
    }

    #[test]
    fn the_keys_of_a_run_lie_in_order_and_no_two_keys_meet() {
        let made_at = |seconds: u32| format!("hotpool~{seconds:08x}~{:032x}", 7);
        assert!((0..300).map(|n| Idempotency::new("p", None, &made_at(n), b"").key).is_sorted());
        let run = made_at(1);
        let hash = |pool, end: &str| Idempotency::new(pool, None, &format!("{run}{end}"), b"").key;
        assert!(
            hash("p", ":1") < hash("p", ":2") && hash("p", ":1")[..16] == hash("p", ":999")[..16]
        );
        let ends = ["", ":", ":1", ":01", ":+1", ":2", ":4294967297", "-1"];
        let all = ["p", "q"].iter().flat_map(|pool| ends.map(|end| hash(pool, end)[..20].to_vec()));
        assert_eq!(std::collections::BTreeSet::from_iter(all).len(), 2 * ends.len());
    }
}
