//! Scores the controller on simulated downstreams. `benches/adaptive` does so at length.

mod scenario;
mod world;

use self::scenario::Scenario;
use self::world::{Score, adaptive, run};

/// Runs a scenario for at most 3,000 run times.
fn briefly(scenario: &Scenario) -> Score {
    let seconds = scenario.seconds.min(3000.0 * scenario.mean);
    run(&Scenario { seconds, ..scenario.clone() }, &adaptive, 1)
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
        // By Little's law, 50 tasks a second keep this many workers busy.
        let needed = 50.0 * scenario.mean;
        let is_starved = |seed: &u64| {
            let late = &run(&scenario, &adaptive, *seed).limits[100..];
            (late.iter().sum::<usize>() as f64) < 1.3 * needed * late.len() as f64
        };
        let starved = Vec::from_iter((0..10).filter(is_starved));
        assert!(starved.len() <= 1, "{}: {starved:?}", scenario.name);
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
fn the_limit_does_not_grow_without_demand() {
    let score = briefly(&Scenario { load: Some(0.1), ..Scenario::new("three tasks at once") });
    assert!(score.limits.iter().all(|limit| *limit <= 12), "{:?}", score.limits);
}
