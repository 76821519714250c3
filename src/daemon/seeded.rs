//! The settings of every property test.

use proptest::test_runner::{Config, RngSeed};

/// The same cases in each run, and no file of past failures.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
