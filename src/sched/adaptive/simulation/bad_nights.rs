//! Incidents with calls of seconds, of which few end, and with the default timeouts of a gate.

use super::super::reason::{Comparison, LimitReason};
use super::rule::{Fixed, adaptive};
use super::scenario::{Excess, Scenario, Sizes, Stage, delays, stages};
use super::world::{Score, run};

/// Five minutes of like tasks in stages of 20 s, the last of which goes on to the end.
fn night(mut stages: Vec<Stage>, mean: f64) -> Scenario {
    stages.resize(15, stages[stages.len() - 1]);
    let (sizes, timeout) = (Sizes::LogNormal(0.06), Some(30.0));
    Scenario { seconds: 300.0, stages, mean, sizes, timeout, ceiling: 200, ..Scenario::new("") }
}

/// Ten requests a second, which take 50 ms at first and wait for at most 10 s.
fn gate(stages: Vec<Stage>) -> Scenario {
    let load = Some(10.0 * 0.05 / stages[0].capacity as f64);
    Scenario { load, patience: Some(10.0), ..night(stages, 0.05) }
}

fn runs(scenario: &Scenario) -> impl Iterator<Item = Score> {
    (0..20).map(|seed| run(scenario, &adaptive, seed))
}

/// The limits from so many seconds into a night.
fn limits_from(score: &Score, seconds: f64) -> &[usize] {
    &score.limits[(seconds / 1.5) as usize..]
}

fn count_after(times: &[f64], seconds: f64) -> usize {
    times.iter().filter(|at| **at > seconds).count()
}

/// What a failed check shows.
fn story(score: &Score) -> String {
    let lines = score.reasons.iter().map(|(at, reason)| format!("{at:.1} s: {reason}\n"));
    let (expired, lost) = (score.expired_at.len(), score.lost_at.len());
    format!("{expired} expired, {lost} lost\n{}{:?}", String::from_iter(lines), score.limits)
}

fn slower_by(delay: f64) -> Scenario {
    gate(delays(1000, &[0.0, delay]))
}

fn collapse() -> Scenario {
    Scenario { excess: Excess::Collapses, ..night(stages(&[20, 20, 2]), 0.6) }
}

fn some_stuck(stuck: &[f64]) -> Scenario {
    gate(stuck.iter().map(|&stuck| Stage { capacity: 1000, delay: 0.0, stuck }).collect())
}

#[test]
fn a_downstream_that_is_slower_at_any_load_gets_the_workers_that_it_needs() {
    for (delay, most_expired) in [(0.7, 0), (2.0, 60), (5.0, 400)] {
        for spread in [0.06, 0.3] {
            let scenario = Scenario { sizes: Sizes::LogNormal(spread), ..slower_by(delay) };
            for score in runs(&scenario) {
                assert!(score.expired_at.len() <= most_expired, "{}", story(&score));
                assert_eq!(count_after(&score.expired_at, 100.0), 0, "{}", story(&score));
            }
        }
    }
}

#[test]
fn turning_it_on_in_an_overload_brings_the_limit_down_within_half_a_minute() {
    for (workers, capacity, mean) in [(100, 10, 0.5), (50, 15, 2.0), (200, 4, 0.1)] {
        let scenario =
            Scenario { ceiling: workers, turned_on: Some(1), ..night(stages(&[capacity]), mean) };
        for score in (0..20).map(|seed| run(&scenario, &|it| Box::new(Fixed(it)), seed)) {
            let is_near = |limit: &usize| (capacity / 2..=capacity * 3 / 2).contains(limit);
            assert!(limits_from(&score, 50.0).iter().all(is_near), "{}", story(&score));
        }
    }
}

#[test]
fn turning_it_on_in_a_healthy_pool_soon_gives_the_workers_back() {
    let scenario = Scenario { ceiling: 50, turned_on: Some(1), ..night(stages(&[100]), 0.5) };
    for score in (0..20).map(|seed| run(&scenario, &|it| Box::new(Fixed(it)), seed)) {
        assert!(limits_from(&score, 26.0).iter().all(|limit| *limit >= 40), "{}", story(&score));
    }
}

#[test]
fn a_collapse_is_cut_before_any_call_ends_and_is_not_climbed_back_into() {
    for score in runs(&collapse()) {
        let is_cut = |(at, reason): &(f64, LimitReason)| {
            (40.0..50.0).contains(at) && reason.as_str() == "slowdown"
        };
        assert!(score.reasons.iter().any(is_cut), "{}", story(&score));
        // The calls that were running as it began cannot be saved, nor can the few that look for its
        // end while the downstream still works on those.
        assert!(count_after(&score.lost_at, 76.0) <= 4, "{}", story(&score));
        assert!(limits_from(&score, 75.0).iter().all(|limit| *limit <= 8), "{}", story(&score));
    }
}

#[test]
fn a_level_that_drew_a_retry_after_is_not_passed_after_the_hold() {
    let (excess, retry_after) = (Excess::Refused, Some(30.0));
    for score in runs(&Scenario { excess, retry_after, ..night(stages(&[10]), 0.4) }) {
        assert_eq!(count_after(&score.lost_at, 10.0), 0, "{}", story(&score));
        assert!(limits_from(&score, 40.0).iter().all(|limit| *limit == 10), "{}", story(&score));
    }
}

#[test]
fn a_minority_of_calls_that_hang_keeps_no_other_waiting() {
    for stuck in [0.1, 0.3] {
        for score in runs(&some_stuck(&[0.0, stuck])) {
            assert!(score.expired_at.is_empty(), "{}", story(&score));
        }
        // A pool that has known nothing else must first see some time out.
        for score in runs(&some_stuck(&[stuck])) {
            assert_eq!(count_after(&score.expired_at, 60.0), 0, "{}", story(&score));
        }
    }
}

#[test]
fn streams_keep_no_other_call_waiting() {
    for score in runs(&Scenario { timeout: None, ..some_stuck(&[0.0, 0.3, 0.0]) }) {
        assert!(score.expired_at.is_empty(), "{}", story(&score));
    }
}

#[test]
fn long_tasks_that_are_the_load_are_not_taken_for_hangs() {
    let sizes = Sizes::Kinds([0.0, 0.1], 0.2);
    let (excess, stages) = (Excess::Shares, stages(&[16]));
    let scenario =
        Scenario { seconds: 900.0, mean: 2.0, sizes, excess, stages, ..Scenario::new("") };
    for score in runs(&scenario) {
        assert!(score.limits.iter().all(|limit| *limit <= 48), "{}", story(&score));
    }
}

#[test]
fn short_calls_that_have_slowed_do_not_make_a_collapse_pass_for_hangs() {
    let (sizes, excess, stages) = (Sizes::Bimodal, Excess::Collapses, stages(&[4, 1]));
    let scenario = Scenario { seconds: 300.0, sizes, excess, stages, ..Scenario::new("") };
    let is_high = |score: &Score| limits_from(score, 200.0).iter().all(|limit| *limit > 4);
    let high = Vec::from_iter(runs(&scenario).filter(is_high).map(|score| story(&score)));
    assert!(high.is_empty(), "{} runs, such as {}", high.len(), high[0]);
}

#[test]
fn the_figures_in_a_reason_bear_it_out() {
    for scenario in [slower_by(0.7), slower_by(5.0), collapse(), some_stuck(&[0.0, 0.1])] {
        for score in runs(&scenario) {
            for (_, reason) in &score.reasons {
                let slowing = |it: &Comparison| it.more.1.div_duration_f64(it.fewer.1);
                let crowding = |it: &Comparison| it.more.0 as f64 / it.fewer.0 as f64;
                let is_true = match reason {
                    LimitReason::Room(it) => crowding(it) > 1.0 && slowing(it) < crowding(it),
                    LimitReason::Queueing(it) => crowding(it) > 1.0 && slowing(it) > 1.0,
                    _ => true,
                };
                assert!(is_true, "{reason}");
            }
        }
    }
}
