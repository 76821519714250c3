//! The policy against simulated downstreams, on a simulated clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::call::{Call, Signal};
use super::policy::Policy;

const HOUR: f64 = 3600.0;
const REFUSED: Signal = Signal::Refused(None);

/// What a downstream knows as a call arrives.
struct Arrival<'a> {
    task: usize,
    time: f64,
    /// The calls that it has taken and not yet answered.
    busy: usize,
    random: &'a mut fastrand::Rng,
}

/// How a call ends, and after how many seconds.
type Answer = (Signal, f64);

const GOOD: Answer = (Signal::Answered, 0.05);
const ERROR: Answer = (Signal::Failed, 0.002);
const BUSY: Answer = (REFUSED, 0.002);
const HANG: Answer = (Signal::Failed, 30.0);

#[derive(Clone, Copy)]
struct Load {
    workers: usize,
    tasks: usize,
    retries: u32,
    /// The tasks that are there at the start, and the seconds between two arrivals after them.
    at_once: usize,
    every: f64,
    /// When the run is cut off.
    until: f64,
}

fn backlog(workers: usize, tasks: usize) -> Load {
    Load { workers, tasks, retries: 0, at_once: 1, every: 0.0, until: 48.0 * HOUR }
}

#[derive(Debug, Default)]
struct Tally {
    failed: usize,
    refusals: usize,
    calls: usize,
    succeeded: usize,
    first_success: Option<f64>,
    last_success: f64,
    /// The longest time from a task's arrival to its success.
    longest_wait: f64,
    end: f64,
}

/// Runs `load` once for each of a few seeds, and checks that no task is repeated unsafely.
fn simulate<D: FnMut(Arrival) -> Answer>(load: Load, downstream: impl Fn() -> D) -> Vec<Tally> {
    (0..3).map(|seed| run(load, seed, downstream())).collect()
}

fn run(load: Load, seed: u64, mut downstream: impl FnMut(Arrival) -> Answer) -> Tally {
    let (mut policy, mut tally) = (Policy::default(), Tally::default());
    let (mut random, start) = (fastrand::Rng::with_seed(seed), Instant::now());
    let at = |seconds: f64| start + Duration::from_secs_f64(seconds);
    let arrival = |task: usize| (task + 1).saturating_sub(load.at_once) as f64 * load.every;
    let (mut queue, mut running) = (VecDeque::new(), BTreeMap::new());
    let (mut attempts, mut acted) = (vec![0; load.tasks], vec![false; load.tasks]);
    let mut tried = vec![false; load.tasks];
    let (mut now, mut arrived, mut busy) = (start, 0, 0);
    loop {
        while arrived < load.tasks && at(arrival(arrived)) <= now {
            queue.push_back(arrived);
            arrived += 1;
        }
        policy.tick(now);
        let (limits, time) = (policy.limits(), (now - start).as_secs_f64());
        let paused_until = limits.paused_until.filter(|until| *until > now);
        while paused_until.is_none()
            && running.len() < limits.cap.unwrap_or(usize::MAX).min(load.workers)
            && !queue.is_empty()
        {
            let probe = limits.probe_at.and_then(|depth| {
                let untried: Vec<_> = (0..queue.len()).filter(|at| !tried[queue[*at]]).collect();
                Some(untried[(depth * untried.len().checked_sub(1)? as f64).round() as usize])
            });
            let task = queue.remove(probe.unwrap_or(0)).unwrap();
            tried[task] = true;
            assert!(load.retries > 0 || !acted[task], "task {task} was sent again");
            let (signal, took) = downstream(Arrival { task, time, busy, random: &mut random });
            acted[task] |= matches!(signal, Signal::Answered | Signal::Failed);
            busy += usize::from(signal == Signal::Answered);
            tally.calls += 1;
            let ends = now + Duration::from_secs_f64(took * (0.8 + 0.4 * random.f64()));
            running.insert((ends, task), (now, signal));
        }

        let next_end = running.first_key_value().map(|((ends, _), _)| *ends);
        let next_arrival = (arrived < load.tasks).then(|| at(arrival(arrived)));
        let next_tick = limits.cap.map(|_| now + Duration::from_secs(1));
        let wakes = [paused_until, next_tick].map(|wake| wake.filter(|_| !queue.is_empty()));
        let events = [next_end, next_arrival, wakes[0], wakes[1]];
        let Some(next) = events.into_iter().flatten().min() else { break };
        if next > at(load.until) {
            break;
        }
        now = next;
        if next_end != Some(now) {
            continue;
        }
        let (width, repeatable) = (running.len(), load.retries > 0);
        let ((_, task), (began, signal)) = running.pop_first().unwrap();
        let (workers, alone) = (load.workers, width == 1 && queue.is_empty());
        let call = Call {
            task: task as u64,
            began,
            signal,
            repeatable,
            workers,
            running: width,
            alone,
            adaptive: false,
        };
        let excused = policy.settle(&call, now);
        tally.end = (now - start).as_secs_f64();
        tally.refusals += usize::from(matches!(signal, Signal::Refused(_)));
        attempts[task] += u32::from(!excused);
        if signal == Signal::Answered {
            busy -= 1;
            tally.succeeded += 1;
            tally.first_success.get_or_insert(tally.end);
            tally.last_success = tally.end;
            tally.longest_wait = tally.longest_wait.max(tally.end - arrival(task));
        } else if attempts[task] <= load.retries {
            queue.push_back(task);
        } else {
            tally.failed += 1;
        }
    }
    tally
}

/// A downstream that gives `answer` for the first `seconds`, and then works.
fn down_for(seconds: f64, answer: Answer) -> impl FnMut(Arrival) -> Answer {
    move |call| if call.time < seconds { answer } else { GOOD }
}

/// A downstream that takes `per_second` calls a second, and saves up to `burst`.
fn rate_limited(per_second: f64, burst: f64, took: f64) -> impl FnMut(Arrival) -> Answer {
    let (mut tokens, mut then) = (burst, 0.0);
    move |call| {
        (tokens, then) = ((tokens + (call.time - then) * per_second).min(burst), call.time);
        if tokens < 1.0 {
            return BUSY;
        }
        tokens -= 1.0;
        (Signal::Answered, took)
    }
}

macro_rules! expect {
    ($tallies:expr, |$tally:ident| $promise:expr) => {
        for $tally in $tallies {
            assert!($promise, "{}\n{:?}", stringify!($promise), $tally);
        }
    };
}

#[test]
fn an_hour_of_refusals_fails_nothing_and_is_probed_gently() {
    let asked = (Signal::Refused(Some(Duration::from_secs(1))), 0.002);
    for answer in [BUSY, asked, (Signal::Unreachable, 0.001)] {
        for tasks in [2, 1000] {
            expect!(simulate(backlog(8, tasks), || down_for(HOUR, answer)), |it| it.failed == 0
                && it.calls < 1900 + tasks
                && it.end < HOUR + 12.0);
        }
    }
}

#[test]
fn an_hour_of_failures_costs_the_first_wave_and_70_more_and_ends_within_a_minute() {
    for workers in [1, 8, 200] {
        for answer in [ERROR, HANG] {
            for length in [HOUR - 40.0, HOUR - 20.0, HOUR] {
                let tallies = simulate(backlog(workers, 1000), || down_for(length, answer));
                expect!(tallies, |it| it.failed <= workers + 70
                    && it.failed + it.succeeded == 1000
                    && it.first_success < Some(length + 60.0));
            }
        }
    }
}

#[test]
fn with_retries_a_backlog_outlasts_a_day_of_failures() {
    let load = Load { retries: 1, ..backlog(16, 10_000) };
    expect!(simulate(load, || down_for(24.0 * HOUR, ERROR)), |it| it.failed == 0
        && it.first_success < Some(24.0 * HOUR + 6.0));
}

#[test]
fn with_retries_an_hour_of_failures_fails_none_of_500() {
    let load = Load { retries: 1, ..backlog(16, 500) };
    expect!(simulate(load, || down_for(HOUR, ERROR)), |it| it.failed == 0);
}

#[test]
fn a_task_that_is_stuck_keeps_no_other_waiting() {
    for answer in [ERROR, BUSY] {
        let downstream = || {
            let mut others = down_for(2.0, answer);
            move |call: Arrival| if call.task == 0 { (GOOD.0, HOUR) } else { others(call) }
        };
        expect!(simulate(Load { until: 15.0, ..backlog(4, 100) }, downstream), |it| it.succeeded
            + it.failed
            == 99);
    }
}

#[test]
fn a_probe_that_is_stuck_does_not_keep_the_pool_held() {
    for answer in [ERROR, BUSY] {
        for stuck in [1, 3] {
            let downstream = || {
                let (mut others, mut left) = (down_for(2.0, answer), stuck);
                move |call: Arrival| {
                    let hangs = call.time > 1.0 && left > 0;
                    left -= usize::from(hangs);
                    if hangs { (GOOD.0, 24.0 * HOUR) } else { others(call) }
                }
            };
            let load = Load { until: 150.0 * stuck as f64 + 30.0, ..backlog(8, 100) };
            expect!(simulate(load, downstream), |it| it.succeeded + it.failed == 100 - stuck);
        }
    }
}

#[test]
fn probes_that_take_minutes_to_time_out_cost_no_more_than_quick_ones() {
    for timeout in [90.0, 600.0] {
        let load = Load { until: timeout + HOUR, ..backlog(32, 1000) };
        expect!(simulate(load, || move |_| (Signal::Failed, timeout)), |it| it.calls <= 36 + 70);
    }
}

#[test]
fn a_trickle_is_held_after_a_few() {
    let load = Load { every: 0.05, ..backlog(8, 400) };
    expect!(simulate(load, || down_for(10.0, ERROR)), |it| it.failed <= 10 && it.end < 21.0);
}

#[test]
fn slow_calls_that_end_well_do_not_hide_an_outage() {
    let downstream = || |call: Arrival| if call.time < 20.0 { (GOOD.0, 5.0) } else { ERROR };
    let load = Load { until: 80.0, ..backlog(200, 10_000) };
    expect!(simulate(load, downstream), |it| it.failed <= 20);
}

#[test]
fn good_tasks_get_past_a_run_of_bad_ones_within_seconds() {
    for answer in [ERROR, (Signal::Failed, 0.05)] {
        for (tasks, good, seconds) in [(600, 100, 10.0), (1300, 300, 60.0)] {
            let downstream = || {
                move |call: Arrival| {
                    if (500..500 + good).contains(&call.task) { GOOD } else { answer }
                }
            };
            let load = Load { until: 100.0, ..backlog(16, tasks) };
            expect!(simulate(load, downstream), |it| it.succeeded == good
                && it.last_success < seconds);
        }
    }
}

#[test]
fn most_good_tasks_get_round_a_run_of_refused_ones_and_the_rest_follow() {
    let downstream = || |call: Arrival| if call.task < 500 { BUSY } else { GOOD };
    expect!(simulate(Load { until: 15.0, ..backlog(16, 600) }, downstream), |it| it.succeeded > 50);
    expect!(simulate(Load { until: HOUR, ..backlog(16, 600) }, downstream), |it| it.succeeded
        == 100);
}

#[test]
fn tasks_that_are_refused_while_others_succeed_fail_in_the_end() {
    let asked = (Signal::Refused(Some(Duration::from_secs(1))), 0.002);
    for answer in [BUSY, asked] {
        for (bad, every) in [(1, 0.0), (1, 0.1), (3, 0.0), (8, 0.5)] {
            let downstream = || move |call: Arrival| if call.task < bad { answer } else { GOOD };
            expect!(simulate(Load { every, ..backlog(8, 300) }, downstream), |it| it.failed == bad
                && it.end < 300.0 * every + 90.0);
        }
    }
}

#[test]
fn a_few_bad_tasks_spend_their_retries_and_hold_nothing() {
    let load = Load { retries: 9, ..backlog(4, 4) };
    expect!(simulate(load, || |_| ERROR), |it| it.calls == 40 && it.end < 0.1);
    let load = Load { retries: 3, ..backlog(1, 8) };
    expect!(simulate(load, || |_| ERROR), |it| it.failed == 8 && it.end < 300.0);
}

#[test]
fn bad_tasks_among_good_ones_spend_their_retries_and_hold_nothing() {
    for one_in in [40, 4] {
        let downstream =
            || move |call: Arrival| if call.task.is_multiple_of(one_in) { ERROR } else { GOOD };
        let bad = 400 / one_in;
        expect!(simulate(Load { retries: 3, ..backlog(8, 400) }, downstream), |it| it.failed
            == bad
            && it.calls == 400 + 3 * bad
            && it.end < 10.0);
    }
}

#[test]
fn new_tasks_do_not_wait_behind_bad_ones_which_fail_in_the_end() {
    for (answer, retries, bad) in [(ERROR, 3, 8), (ERROR, 3, 30), (BUSY, 0, 30)] {
        let downstream =
            || move |call: Arrival| if (20..20 + bad).contains(&call.task) { answer } else { GOOD };
        let load = Load { retries, at_once: 20 + bad, every: 5.0, ..backlog(8, 60 + bad) };
        expect!(simulate(Load { until: 210.0, ..load }, downstream), |it| it.failed == bad
            && it.succeeded == 60
            && it.longest_wait < 15.0);
    }
}

#[test]
fn one_success_in_the_middle_of_an_outage_costs_no_backlog() {
    for answer in [ERROR, BUSY] {
        for (at_once, every) in [(600, 0.0), (500, 30.0)] {
            let downstream = || {
                let (mut others, mut lucky) = (down_for(HOUR, answer), true);
                move |call: Arrival| match call.time > 3000.0 && std::mem::take(&mut lucky) {
                    true => GOOD,
                    false => others(call),
                }
            };
            let load = Load { retries: 3, at_once, every, ..backlog(16, 650) };
            expect!(simulate(load, downstream), |it| it.failed == 0);
        }
    }
}

#[test]
fn a_wrong_address_fails_the_first_lone_tasks_and_a_known_one_fails_none() {
    let (unreachable, load) = ((Signal::Unreachable, 0.001), Load { every: 1.0, ..backlog(4, 20) });
    expect!(simulate(load, || down_for(60.0, unreachable)), |it| it.failed == 4);
    let restarts =
        || |call: Arrival| if (0.5..60.0).contains(&call.time) { unreachable } else { GOOD };
    expect!(simulate(load, restarts), |it| it.succeeded == 20);
}

#[test]
fn failures_that_load_does_not_cause_leave_the_pool_at_full_width() {
    for (share, slack) in [(0.01, 1.05), (0.05, 1.35), (0.1, 1.35), (0.3, 1.35), (0.5, 2.0)] {
        for (workers, took) in [(8, 0.05), (200, 0.05), (50, 5.0)] {
            let flaky = || {
                move |call: Arrival| match call.random.f64() < share {
                    true => ERROR,
                    false => (Signal::Answered, took),
                }
            };
            let tasks = 400 * workers;
            let ideal = 400.0 * (took * (1.0 - share) + ERROR.1 * share);
            expect!(simulate(backlog(workers, tasks), flaky), |it| it.end < slack * ideal);
        }
    }
}

#[test]
fn a_downstream_that_refuses_above_a_concurrency_is_kept_full_and_not_hammered() {
    for (workers, capacity) in [(8, 1), (32, 4), (200, 10), (200, 100)] {
        let limited = || move |call: Arrival| if call.busy < capacity { GOOD } else { BUSY };
        let tasks = 400 * capacity;
        expect!(simulate(backlog(workers, tasks), limited), |it| it.failed == 0
            && it.end < 1.2 * 20.0
            && it.refusals < workers + tasks / 6);
    }
}

#[test]
fn a_downstream_that_asks_for_a_pause_above_a_concurrency_is_seldom_made_to() {
    for (workers, capacity) in [(100, 10), (11, 10), (8, 1), (200, 100)] {
        for (pause, took) in [(10.0, 0.4), (1.0, 0.05), (30.0, 3.0)] {
            let asks = (Signal::Refused(Some(Duration::from_secs_f64(pause))), 0.002);
            let limited =
                || move |call: Arrival| if call.busy < capacity { (GOOD.0, took) } else { asks };
            let tasks = (50.0 * pause / took) as usize * capacity;
            expect!(simulate(backlog(workers, tasks), limited), |it| it.failed == 0
                && it.end < 1.25 * 50.0 * pause);
        }
    }
}

#[test]
fn a_quota_that_asks_for_a_pause_is_still_used() {
    for (quota, took) in [(100, 0.05), (100, 0.4), (1000, 0.4), (10, 2.0)] {
        let downstream = || {
            let mut used = BTreeMap::new();
            move |call: Arrival| {
                let used = used.entry((call.time / 10.0) as u64).or_insert(0);
                *used += 1;
                let left = Duration::from_secs_f64(10.0 - call.time % 10.0);
                if *used <= quota { (GOOD.0, took) } else { (Signal::Refused(Some(left)), 0.002) }
            }
        };
        expect!(simulate(backlog(64, 30 * quota), downstream), |it| it.failed == 0
            && it.end < 1.25 * 300.0);
    }
}

#[test]
fn one_pause_that_was_asked_for_leaves_no_limit_behind() {
    let asks = (Signal::Refused(Some(Duration::from_secs(10))), 0.002);
    let downstream = || {
        let mut once = Some(asks);
        move |call: Arrival| once.take_if(|_| call.busy == 1).unwrap_or(GOOD)
    };
    expect!(simulate(backlog(2, 2000), downstream), |it| it.end < 10.0 + 1.05 * 50.0);
}

#[test]
fn a_share_of_calls_that_hang_keeps_no_other_waiting() {
    let downstream = || |call: Arrival| if call.task % 10 == 9 { HANG } else { GOOD };
    let load = Load { every: 0.1, until: 300.0, ..backlog(100, 3000) };
    expect!(simulate(load, downstream), |it| it.succeeded == 2700 && it.longest_wait < 1.0);
}

#[test]
fn a_downstream_that_refuses_above_a_rate_is_kept_busy_and_not_hammered() {
    for (per_second, burst) in [(100.0, 100.0), (100.0, 10.0), (1000.0, 100.0), (5.0, 5.0)] {
        for took in [0.002, 0.05] {
            let tasks = (per_second * 30.0) as usize;
            let tallies = simulate(backlog(64, tasks), || rate_limited(per_second, burst, took));
            expect!(tallies, |it| it.failed == 0
                && it.end < 1.3 * 30.0
                && it.refusals < 64 + tasks * 3 / 2);
        }
    }
}

#[test]
fn a_quota_fails_nothing_however_seldom_it_is_renewed() {
    for (quota, tasks, every) in [(1, 50, 0.0), (100, 101, 0.0), (100, 203, 0.0), (10, 300, 20.0)] {
        let downstream = || {
            let mut used = BTreeMap::new();
            move |call: Arrival| {
                let used = used.entry((call.time / 300.0) as u64).or_insert(0);
                *used += 1;
                if *used <= quota { GOOD } else { BUSY }
            }
        };
        expect!(simulate(Load { every, ..backlog(16, tasks) }, downstream), |it| it.succeeded
            == tasks);
    }
}

#[test]
fn a_downstream_that_fails_above_a_concurrency_costs_few_tasks() {
    for (workers, capacity) in [(32, 4), (200, 10), (200, 100)] {
        let sheds = || move |call: Arrival| if call.busy < capacity { GOOD } else { ERROR };
        let tasks = 2000 * capacity;
        expect!(simulate(backlog(workers, tasks), sheds), |it| it.failed < workers + tasks / 100
            && it.end < 2.2 * 100.0);
    }
}

#[test]
fn a_downstream_that_the_full_width_knocks_over_gets_room_to_work() {
    let fragile = || {
        let mut down_until = 0.0;
        move |call: Arrival| {
            if call.busy >= 20 {
                down_until = call.time + 5.0;
            }
            if call.time < down_until { ERROR } else { GOOD }
        }
    };
    expect!(simulate(backlog(200, 50_000), fragile), |it| it.failed < 200 + 150 && it.end < 450.0);
}

#[test]
fn any_mixture_of_troubles_ends_every_task_and_leaves_no_limit_behind() {
    let answers = [GOOD, ERROR, BUSY, HANG, (Signal::Unreachable, 0.001), (Signal::Answered, 2.5)];
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let phases: Vec<_> = (0..6).map(|_| (answers[random.usize(..6)], random.f64())).collect();
        let (workers, retries) = (random.usize(1..40), random.u32(..3));
        let mut widest = 0;
        let load = Load { retries, every: 0.15, ..backlog(workers, 2000) };
        let tally = run(load, seed, |call| match phases.get((call.time / 10.0) as usize) {
            Some((answer, share)) if call.random.f64() < share * 2.0 => *answer,
            // The last calls are slow, so that they need every worker.
            None if call.time > 240.0 => {
                widest = widest.max(call.busy + 1);
                (Signal::Answered, 10.0)
            }
            _ => GOOD,
        });
        assert_eq!((tally.failed + tally.succeeded, widest), (2000, workers), "seed {seed}");
    }
}

#[test]
fn calls_that_outlast_a_hold_are_not_replaced_as_they_end() {
    // The first calls hang, and a few fail. Calls after the probe last, so none raises the limit.
    let (mut has_probed, mut later) = (false, 0);
    run(Load { until: 40.0, ..backlog(200, 1000) }, 0, |call| match call.time {
        0.0 if call.task < 190 => HANG,
        ..0.2 => ERROR,
        _ if !std::mem::replace(&mut has_probed, true) => GOOD,
        _ => {
            later += 1;
            (GOOD.0, HOUR)
        }
    });
    assert!((1..15).contains(&later), "{later}");
}

#[test]
fn refusals_beside_calls_that_outlast_a_hold_are_not_repeated_without_a_pause() {
    let downstream = || {
        let mut has_probed = false;
        move |call: Arrival| match call.time {
            0.0 if call.task < 10 => (GOOD.0, HOUR),
            ..0.2 => ERROR,
            _ if !std::mem::replace(&mut has_probed, true) => GOOD,
            _ => BUSY,
        }
    };
    expect!(simulate(Load { until: 20.0, ..backlog(20, 100) }, downstream), |it| it.refusals < 30);
}
