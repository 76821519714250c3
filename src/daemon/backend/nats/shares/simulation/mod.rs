//! What the shares promise, in a simulated [`World`]. `HOTPOOL_SEEDS` adds runs with faults.

mod world;

use self::world::{Cost, World};
use super::messages::{PER_SECOND, UNLIMITED, WORKERS};

#[test]
fn no_mix_of_faults_lets_a_task_start_above_a_total_and_all_of_it_is_used_again_after() {
    let seeds = std::env::var("HOTPOOL_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed, [1, 3, 10][seed as usize % 3], [20, 200 * PER_SECOND]);
        for _ in 0..60 {
            let pause = world.rng.u64(1..=60) * 50;
            world.run(pause);
            world.disturb();
        }
        world.network = (2, 0.0);
        for machine in &mut world.machines {
            (machine.is_busy, machine.workers, machine.task_time) = (true, 64, 200);
        }
        world.run(31_000);
        world.save(0, [41, 1000 * PER_SECOND]);
        world.run(4000);
        let (running, _) = world.run(5000);
        assert!(running >= 0.95 * 41.0, "{running} in use: {:?}", world.shares());
    }
}

#[test]
fn a_backlog_uses_all_of_total_workers_however_many_machines_there_are() {
    for (machines, total) in [(1, 20), (3, 20), (10, 20), (10, 4), (1000, 2500), (1000, 20)] {
        let mut world = World::new(1, machines, [total, UNLIMITED]);
        world.run(if machines > 100 { 10_000 } else { 5000 });
        world.cost = Cost::default();
        let (running, _) = world.run(30_000);
        let Cost { messages, writes, reads, bytes } = world.cost;
        let each = [messages, writes, reads, bytes].map(|count| count as f64 / 30.0);
        let used = 100.0 * running / total as f64;
        println!(
            "{machines} machines use {used:.1}% of {total}; a second: {:.0} messages, \
             {:.1} writes, {:.1} reads, {:.0} bytes",
            each[0], each[1], each[2], each[3]
        );
        assert!(used >= 95.0);
        assert!(messages <= 30 * (3 * machines + 10) && writes <= 30 * 8 && reads <= 30 * 30);
    }
}

#[test]
fn one_busy_machine_gets_the_whole_total_and_another_its_half_within_a_second() {
    let mut world = World::new(2, 3, [20, UNLIMITED]);
    world.machines[1..].iter_mut().for_each(|machine| machine.is_busy = false);
    world.run(5000);
    assert_eq!(world.shares(), [20, 0, 0]);
    world.join([20, UNLIMITED]);
    world.run(1000);
    assert_eq!(world.shares(), [10, 0, 0, 10]);
    world.machines[0].is_busy = false;
    world.run(4000);
    assert_eq!(world.shares(), [0, 0, 0, 20]);
}

#[test]
fn total_rate_is_reached_and_never_passed_and_every_machine_has_turns_at_it() {
    for (machines, per_second) in [(1, 50.0), (3, 50.0), (10, 2.5), (3, 0.1)] {
        let mut world =
            World::new(3, machines, [UNLIMITED, (per_second * PER_SECOND as f64) as u64]);
        world.run(5000);
        let (_, rate) = world.run(if per_second < 1.0 { 300_000 } else { 60_000 });
        assert!(rate >= 0.9 * per_second, "{rate} of {per_second}");
        assert!(world.machines.iter().all(|machine| machine.started > 0));
        // Each machine with a share may have saved up one start, and a step's worth of another.
        let saved = per_second.clamp(1.0, machines as f64).floor() + per_second / 100.0;
        let mut balance = saved - 1.0;
        for pair in world.starts.windows(2) {
            balance = saved.min(balance + (pair[1] - pair[0]) as f64 / 1000.0 * per_second) - 1.0;
            assert!(balance >= -0.1, "a start at {} under {per_second}", pair[1]);
        }
    }
}

#[test]
fn a_machine_that_cannot_use_its_part_of_the_rate_leaves_it_to_the_others() {
    let mut world = World::new(4, 2, [UNLIMITED, 100 * PER_SECOND]);
    world.machines[0].workers = 2;
    world.run(10_000);
    assert!(world.run(20_000).1 >= 90.0);
}

/// The `total_workers` that is in force, and all shared out, once the leases of the dead are over.
fn in_force(world: &mut World) -> u64 {
    world.run(15_000);
    let total = world.record.1.totals()[WORKERS];
    assert_eq!(world.shares().iter().sum::<u64>(), total);
    total
}

const FOR_GOOD: u64 = 1 << 40;

#[test]
fn the_lowest_file_holds_until_a_save_and_a_save_until_the_next() {
    let mut world = World::new(5, 2, [20, UNLIMITED]);
    world.join([12, UNLIMITED]);
    world.join([UNLIMITED; 2]);
    assert_eq!(in_force(&mut world), 12);
    world.save(0, [30, UNLIMITED]);
    assert_eq!(in_force(&mut world), 30);
    world.save(1, [20, 1000 * PER_SECOND]);
    world.kill(2, 0);
    world.join([20, UNLIMITED]);
    assert_eq!(in_force(&mut world), 30, "no other key's save, restart or new machine changes it");
    world.set_again(1, WORKERS);
    assert_eq!(in_force(&mut world), 20);
}

#[test]
fn a_total_does_not_rise_when_the_machine_that_it_came_from_is_gone() {
    let mut world = World::new(9, 3, [20, UNLIMITED]);
    world.join([12, UNLIMITED]);
    world.run(5000);
    world.kill(3, FOR_GOOD);
    assert_eq!(in_force(&mut world), 12);
    world.save(0, [2, UNLIMITED]);
    world.run(1000);
    world.join([20, UNLIMITED]);
    world.kill(0, FOR_GOOD);
    assert_eq!(in_force(&mut world), 2);
    world.lose_table();
    assert_eq!(in_force(&mut world), 2, "the machines remember what NATS has lost");
}

#[test]
fn turning_shared_off_and_on_changes_no_total() {
    let mut world = World::new(10, 3, [3, UNLIMITED]);
    world.run(5000);
    for totals in [[UNLIMITED; 2], [20, UNLIMITED]] {
        world.share_again(0, totals);
        assert_eq!(in_force(&mut world), 3);
    }
}

#[test]
fn a_replaced_fleet_falls_to_its_files_by_itself_and_rises_to_them_on_request() {
    for (saved, unasked) in [(50, 20), (5, 5)] {
        let mut world = World::new(11, 1, [10, UNLIMITED]);
        world.save(0, [saved, UNLIMITED]);
        world.run(5000);
        world.join([20, UNLIMITED]);
        world.kill(0, FOR_GOOD);
        assert_eq!(in_force(&mut world), unasked);
        world.set_again(1, WORKERS);
        assert_eq!(in_force(&mut world), 20);
    }
}

#[test]
fn a_machine_that_joined_since_a_save_still_counts_as_such_after_an_absence() {
    for (saves_again, total) in [(false, 10), (true, 20)] {
        let mut world = World::new(14, 1, [40, UNLIMITED]);
        world.save(0, [30, UNLIMITED]);
        world.run(5000);
        world.join([10, UNLIMITED]);
        world.run(5000);
        world.kill(1, 15_000);
        world.run(12_000);
        if saves_again {
            world.set_again(0, WORKERS);
        }
        assert_eq!(in_force(&mut world), 30);
        world.join([20, UNLIMITED]);
        world.kill(0, FOR_GOOD);
        assert_eq!(in_force(&mut world), total);
    }
}

#[test]
fn a_file_that_a_save_has_overruled_does_not_bring_its_total_back() {
    let mut world = World::new(13, 2, [20, UNLIMITED]);
    world.run(5000);
    for (at, total) in [(0, 0), (1, 30)] {
        world.save(at, [total, UNLIMITED]);
        world.run(2000);
    }
    world.join([20, UNLIMITED]);
    world.kill(1, FOR_GOOD);
    assert_eq!(in_force(&mut world), 20);
}

#[test]
fn a_save_that_reached_nobody_outlasts_a_restart_but_does_not_lift_a_later_one() {
    for (meanwhile, total) in [(20, 50), (2, 2)] {
        let mut world = World::new(12, 2, [20, UNLIMITED]);
        world.run(5000);
        world.machines[0].cut_until = world.now + 12_000;
        world.save(0, [50, UNLIMITED]);
        world.kill(0, 0);
        world.save(1, [meanwhile, UNLIMITED]);
        world.run(10_000);
        assert_eq!(in_force(&mut world), total);
    }
}

#[test]
fn a_restarted_daemon_takes_over_its_own_share_without_waiting_for_the_lease() {
    let mut world = World::new(6, 1, [20, UNLIMITED]);
    world.run(5000);
    world.kill(0, 0);
    world.run(500);
    assert_eq!(world.shares(), [20]);
}

#[test]
fn the_others_keep_their_shares_while_a_dead_coordinator_is_replaced() {
    let mut world = World::new(7, 3, [21, UNLIMITED]);
    world.run(5000);
    world.kill(world.record.1.coordinator.unwrap() as usize, FOR_GOOD);
    assert!(world.run(7000).0 >= 0.99 * 14.0);
    world.run(7000);
    assert_eq!(world.shares().iter().sum::<u64>(), 21);
}

#[test]
fn of_two_saves_that_cross_the_lower_holds_and_one_that_follows_another_replaces_it() {
    for (cut_off, elsewhere, length) in [(50, 5, 4000), (5, 50, 4000), (50, 5, 20_000)] {
        let mut world = World::new(8, 3, [20, UNLIMITED]);
        world.run(5000);
        let [a, b] = [1, 2].map(|n| (world.record.1.coordinator.unwrap() as usize + n) % 3);
        world.machines[a].cut_until = world.now + length;
        world.save(a, [cut_off, UNLIMITED]);
        world.run(1000);
        world.save(b, [elsewhere, UNLIMITED]);
        world.run(length + 5000);
        assert_eq!(world.record.1.totals()[WORKERS], 5);
        for (at, total) in [(a, 60), (b, 70), (a, 80)] {
            world.save(at, [total, UNLIMITED]);
            world.run(100);
            assert_eq!(world.record.1.totals()[WORKERS], total);
        }
    }
}
