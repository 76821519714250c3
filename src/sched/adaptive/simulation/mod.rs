//! Scores the controller on simulated downstreams. `benches/adaptive` does so at length.

mod bad_nights;
mod rule;
mod scenario;
mod world;

use self::rule::{Fixed, adaptive};
use self::scenario::{Excess, Scenario, Sizes, delays, stages};
use self::world::{Score, run};
use super::controller::Controller;
use super::measure::Call;

/// Runs a scenario for at most 3,000 run times.
fn briefly(scenario: &Scenario) -> Score {
    let seconds = scenario.seconds.min(3000.0 * scenario.mean);
    run(&Scenario { seconds, ..scenario.clone() }, &adaptive, 1)
}

fn mean(limits: &[usize]) -> f64 {
    limits.iter().sum::<usize>() as f64 / limits.len() as f64
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn assert_power(scenarios: &[Scenario], mean: f64, least: f64) {
    let powers = Vec::from_iter(scenarios.iter().map(|scenario| briefly(scenario).power));
    let logs = powers.iter().map(|power| power.ln()).sum::<f64>();
    assert!((logs / powers.len() as f64).exp() >= mean, "{powers:.2?}");
    for (scenario, power) in scenarios.iter().zip(powers) {
        assert!(power >= least, "{}: {power:.2}", scenario.name);
    }
}

#[test]
fn everyday_downstreams_are_run_near_their_best() {
    let mut steady = scenario::named();
    steady.retain(|scenario| scenario.stages.len() == 1);
    assert_power(&steady, 0.88, 0.7);
}

#[test]
fn pools_with_tasks_of_mixed_sizes_do_not_swamp_their_downstream() {
    // In full, since these pools take minutes to find their shares.
    for scenario in scenario::mixed() {
        let power = run(&scenario, &adaptive, 1).power;
        assert!(power >= 0.6, "{}: {power:.2}", scenario.name);
    }
}

#[test]
fn no_hard_case_makes_the_limit_run_away_or_stick() {
    assert_power(&scenario::hard(), 0.55, 0.2);
}

#[test]
fn light_loads_timeouts_outages_and_pauses_are_got_through() {
    assert_power(&scenario::incidents(), 0.75, 0.55);
}

#[test]
fn random_mixtures_are_run_near_their_best() {
    assert_power(&Vec::from_iter((0..8).map(scenario::random)), 0.7, 0.45);
}

#[test]
fn a_tenfold_change_is_followed_within_15_seconds() {
    for scenario in scenario::named().iter().filter(|scenario| scenario.stages.len() > 1) {
        let found = run(&Scenario { seconds: 120.0, ..scenario.clone() }, &adaptive, 1).found_after;
        assert!(found.iter().all(|after| after.is_some_and(|after| after <= 15.0)), "{found:?}");
    }
}

#[test]
fn short_and_long_tasks_get_their_workers_on_a_healthy_downstream() {
    for scenario in scenario::healthy() {
        let runs = Vec::from_iter((0..10).map(|seed| run(&scenario, &adaptive, seed)));
        // By Little's law, 50 tasks a second keep this many workers busy.
        let needed = 50.0 * scenario.mean;
        let starved = runs.iter().filter(|run| mean(&run.limits[100..]) < 1.3 * needed).count();
        assert!(starved <= 1, "{}: {starved}", scenario.name);

        // A limit can be above that and still keep tasks waiting, as the first one does.
        let waited = |run: &Score| run.latency - 1.0;
        let unmoved =
            median((0..10).map(|seed| waited(&run(&scenario, &|_| Box::new(Fixed(6)), seed))));
        let moved = median(runs.iter().map(waited));
        assert!(moved < unmoved / 4.0, "{}: {moved:.2} against {unmoved:.2}", scenario.name);
    }
}

#[test]
fn the_limit_is_soon_back_after_a_collapse_with_no_backlog() {
    let runs = Vec::from_iter((0..9).map(|seed| run(&scenario::short_collapse(), &adaptive, seed)));
    let mut back = Vec::from_iter(runs.iter().map(|run| run.found_after[2].unwrap_or(f64::MAX)));
    back.sort_by(f64::total_cmp);
    assert!(back[4] <= 6.0 && back[8] <= 15.0, "{back:.1?}");
}

#[test]
fn a_lasting_collapse_is_accepted_within_minutes() {
    for seed in 0..2 {
        let late = &run(&scenario::lasting_collapse(), &adaptive, seed).limits[150..];
        let astray = late.iter().filter(|limit| !(17..=21).contains(*limit)).count();
        assert!(astray <= late.len() / 5, "{late:?}");
    }
}

#[test]
fn a_fall_that_is_over_does_not_keep_trials_wide() {
    let (stages, excess) = (delays(64, &[0.0, 0.15, 0.0]), Excess::Collapses);
    let sizes = Sizes::LogNormal(0.7);
    let scenario = Scenario { seconds: 180.0, stages, excess, sizes, ..Scenario::new("") };
    let far_under = (0..5).map(|seed| {
        run(&scenario, &adaptive, seed).limits[160..].iter().filter(|limit| **limit < 48).count()
    });
    let far_under = Vec::from_iter(far_under);
    assert!(far_under.iter().sum::<usize>() <= 20, "{far_under:?}");
}

#[test]
fn lasting_refusals_with_a_long_retry_after_seldom_hold_the_pool() {
    for seed in 0..10 {
        let goodput = run(&scenario::lasting_refusals(), &adaptive, seed).goodput;
        assert!(goodput >= 0.82, "seed {seed}: {goodput:.2}");
    }
}

#[test]
fn the_limit_is_soon_back_once_refusals_end() {
    let (stages, excess) = (stages(&[60, 6, 60]), Excess::Refused);
    let scenario = Scenario { seconds: 120.0, stages, excess, ..Scenario::new("40 s of 429") };
    for seed in 0..4 {
        let back = run(&scenario, &adaptive, seed).found_after[2];
        assert!(back.is_some_and(|after| after <= 15.0), "seed {seed}: {back:?}");
    }
}

#[test]
fn a_lightly_loaded_pool_does_not_double_into_a_slowdown() {
    let has_grown = |seed: &u64| {
        let limits = run(&scenario::light_then_slow(), &adaptive, *seed).limits;
        limits[100..].iter().any(|limit| *limit > limits[99])
    };
    let grown = Vec::from_iter((0..20).filter(has_grown));
    assert!(grown.len() <= 3, "{grown:?}");
}

#[test]
fn a_downstream_that_serves_one_at_a_time_is_seldom_given_two() {
    let scenario = Scenario { stages: stages(&[1]), ..Scenario::new("capacity 1") };
    for seed in 0..3 {
        let power = run(&scenario, &adaptive, seed).power;
        assert!(power >= 0.83, "seed {seed}: {power:.2}");
    }
}

#[test]
fn a_trial_lapses_when_the_pool_goes_idle() {
    let (mut controller, mut now) = (Controller::new(1, 4, 0), 0.0);
    while !controller.is_on_trial(now) {
        assert!(now < 60.0, "no trial began");
        now += 0.01;
        controller.observe(&Call { now, took: 0.04, running: controller.limit(), failed: false });
    }
    assert!(!controller.is_on_trial(now + 1.0));
}

#[test]
fn a_failure_before_an_idle_time_does_not_end_a_climb() {
    let (mut controller, mut now) = (Controller::new(1, 200, 0), 0.0);
    let mut call = |controller: &mut Controller, gap: f64, failed| {
        now += gap + 0.05 / controller.limit() as f64;
        controller.observe(&Call { now, took: 0.05, running: controller.limit(), failed });
    };
    while controller.limit() < 24 {
        call(&mut controller, 0.0, false);
    }
    call(&mut controller, 0.0, true);
    call(&mut controller, 60.0, false);
    (0..3000).for_each(|_| call(&mut controller, 0.0, false));
    assert_eq!(controller.level(), 200);
}

#[test]
fn the_limit_does_not_grow_without_demand() {
    let score = briefly(&Scenario { load: Some(0.1), ..Scenario::new("three tasks at once") });
    assert!(score.limits.iter().all(|limit| *limit <= 12), "{:?}", score.limits);
}
