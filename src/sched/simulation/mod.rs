//! Drives the scheduler at random, over all policies, and checks its rules after each step against
//! a ledger that knows only what a user would.

mod checks;
mod keys;
mod ledger;
mod nested;
mod steps;

use std::collections::BTreeSet;

use ledger::{TICK, World};

/// `HOTPOOL_SEEDS=100000` makes a long run of it.
#[test]
fn the_rules_hold_after_every_step() {
    let seeds = std::env::var("HOTPOOL_SEEDS").map_or(300, |seeds| seeds.parse().unwrap());
    let mut seen = BTreeSet::new();
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..400).for_each(|_| world.step());

        world.shut_down();
        world.observe(None);
        for _ in 0..1000 {
            world.observe(None);
            world.finish();
            world.observe(None);
            world.advance(world.now + TICK * 10);
            if world.tasks.is_empty() {
                break;
            }
        }
        assert!(world.sched.is_idle() && world.sched.backlog.entries.iter().next().is_none());
        seen.extend(world.seen);
    }
    // Each phase, each end that a waiting task can meet, and the three paths of a plain backlog.
    assert_eq!(seen.len(), 17, "{seen:?}");
}
