//! What to do about a pool: first about any trouble, and only then about its size.

use super::sample::Resize;
use super::shared::Fleet;
use super::slowdown::Slowdown;
use super::trend::Pace;
use crate::daemon::backend::SharedBacklog;
use crate::daemon::handler::Downstream;
use crate::daemon::wire::Pool;
use crate::sched::ADAPTIVE_OWNER;
use crate::{AdaptiveStats, Config};

/// A slowdown in which no attempt has ended for this many seconds is a hang.
const HANG: f64 = 10.0;

/// What is known of a pool beyond its status. Times are in seconds.
#[derive(Default)]
pub struct Findings {
    /// The mean run time of late, and while the pool was healthy.
    pub run: Option<f64>,
    pub usual_run: Option<f64>,
    pub slowdown: Option<Slowdown>,
    /// How long attempts have been running with none ending.
    pub stuck_for: f64,
    /// The length of a recent freeze of the daemon itself.
    pub freeze: Option<f64>,
    /// The paces before and after a grow that did not help.
    pub futile_grow: Option<(Pace, Pace)>,
    pub resize: Option<Resize>,
    pub downstream: Downstream,
    pub adaptive: Option<AdaptiveStats>,
    pub fleet: Fleet,
}

/// What to change. A healthy pool that keeps up gets no advice.
pub fn advise(pool: &Pool, config: &Config, findings: &Findings) -> Vec<String> {
    if config.is_paused() || findings.fleet.total_workers == Some(0) {
        return paused(pool, config, &findings.fleet);
    }
    let mut advice = troubles(pool, config, findings);
    // After a freeze, or in a hang, there is no run time to size or forecast by.
    if let Some(freeze) = findings.freeze {
        advice.push(format!(
            "the daemon itself stood still for about {}, which distorts the recent times",
            time(freeze)
        ));
        return advice;
    }
    if findings.slowdown.is_some() && findings.stuck_for >= HANG {
        let then = match is_only_gate(pool) {
            true => "the upstream hangs, or streams hold the workers; `timeout` ends a hang",
            false => {
                "see `hotpool list --state running`, end those that hang with `hotpool cancel ID`, \
                 and set or lower `timeout`"
            }
        };
        advice.push(format!(
            "no attempt has ended for {}, with {} running; {then}",
            time(findings.stuck_for),
            pool.running,
        ));
        return advice;
    }
    if findings.fleet.is_in_trouble {
        return advice;
    }
    // Failures that come back at once, or hang, say nothing of what the load needs.
    let Pool { recent, .. } = pool;
    let may_grow = findings.slowdown.is_none()
        && pool.limited_by.as_ref().is_none_or(|by| by.owner == ADAPTIVE_OWNER)
        && recent.timed_out_per_second == 0.0
        && recent.failed_per_second <= recent.ended_per_second / 2.0;
    let sizing = sizing(pool, config, findings, may_grow).into_iter();
    advice.extend(sizing.map(|line| line.replace("task", pool.noun())));
    advice
}

fn is_only_gate(pool: &Pool) -> bool {
    pool.handler == "gate"
}

fn paused(pool: &Pool, config: &Config, fleet: &Fleet) -> Vec<String> {
    let why = match pool.workers {
        // Neither can be changed until the pool is in the file again.
        _ if pool.removed => None,
        _ if !config.is_paused() => None,
        0 => Some("workers is 0, so the pool is paused".into()),
        _ => Some(format!(
            "paused, so no {} starts until `hotpool resume {}`",
            pool.noun(),
            pool.name
        )),
    };
    let expiry = config.queue_timeout.map(|most| {
        format!("queue_timeout still counts: tasks expire after {}", time(most.as_secs_f64()))
    });
    let everywhere = (fleet.total_workers == Some(0)).then(|| {
        let (what, place) = match fleet.is_on_its_own {
            true => ("the shared backlog waits", " on a machine that shares the pool"),
            false => ("all machines are paused", ""),
        };
        format!(
            "total_workers is 0, so {what} until `hotpool set {}.total_workers N`{place}",
            pool.name
        )
    });
    why.into_iter().chain(everywhere).chain(expiry).collect()
}

fn troubles(pool: &Pool, config: &Config, findings: &Findings) -> Vec<String> {
    let Pool { name, recent, .. } = pool;
    let Findings { slowdown, downstream, .. } = findings;
    let mut advice = Vec::new();
    if downstream.held.is_some() {
        let meanwhile = match (is_only_gate(pool), &pool.gate) {
            (true, _) => "the gate answers 503",
            (false, Some(_)) => "the backlog is kept, and the gate goes on",
            (false, None) => "the backlog is kept",
        };
        advice.push(format!("{meanwhile}; put right what holds the pool, and it resumes"));
    } else if downstream.limited.is_some() && pool.limited_by.is_some() {
        advice.push("the limit rises by itself as calls succeed; do not grow".into());
    }
    let slowdown = slowdown.filter(|_| downstream.held.is_none());
    advice
        .extend(slowdown.map(|slowdown| slow(slowdown, &pool.handler, findings.adaptive, config)));
    advice.extend(crowding(pool, config));
    let window = recent.window_seconds.max(1.0);
    let lately = |per_second: f64| format!("{:.0} in the last {window:.0} s", per_second * window);
    if recent.timed_out_per_second > 0.0 {
        advice.push(format!(
            "attempts timed out, {}: what they call hangs or is overloaded, or timeout is too short",
            lately(recent.timed_out_per_second)
        ));
    }
    if recent.failed_per_second > 0.0 {
        let cause = downstream.last_failure.as_ref().map(|cause| format!(" ({cause})"));
        let failed =
            format!("failed, {}{}", lately(recent.failed_per_second), cause.unwrap_or_default());
        // That command also takes earlier failures, so the latest cause cannot show it to be safe.
        let unsure = match pool.handler.as_str() {
            "url" => Some("timed out or lost its connection"),
            _ => (downstream.timeouts > 0).then_some("timed out"),
        };
        let tasks = if pool.gate.is_some() { "tasks or requests" } else { "tasks" };
        advice.push(match unsure {
            _ if is_only_gate(pool) => format!("requests {failed}"),
            Some(how) => format!(
                "{tasks} {failed}; any that {how} may have been acted on, \
                 so check before `hotpool retry --failed {name}`, which would do it twice"
            ),
            None => format!(
                "{tasks} {failed}; see why with `hotpool list --state failed` before \
                 `hotpool retry --failed {name}`"
            ),
        });
    }
    advice
}

/// Names a key that has nearly all the workers while others wait, as one whose calls hang soon does.
fn crowding(pool: &Pool, config: &Config) -> Option<String> {
    // A shared pool's keys are counted on all machines, and its `running` on this one.
    let is_open = config.per_key.is_none() && pool.shared.is_none() && pool.running >= pool.limit;
    let key = pool.keys.iter().find(|key| key.running > 3 && 4 * key.running > 3 * pool.running)?;
    let others_wait = pool.keys.iter().any(|other| other.key != key.key && other.queued > 0);
    (is_open && others_wait && key.waits_for.is_none()).then(|| {
        format!(
            "key {:?} has {} of the {} running, while other keys wait; set per_key to leave them room",
            key.key, key.running, pool.running
        )
    })
}

/// The sentence on a slowdown, for the status and the log.
pub fn slow(
    Slowdown { usual, now }: Slowdown,
    handler: &str,
    adaptive: Option<AdaptiveStats>,
    config: &Config,
) -> String {
    let who = if matches!(handler, "url" | "gate") {
        "the downstream is"
    } else {
        "the tasks or what they call are"
    };
    let (factor, usual, now) = (rounded(now / usual), time(usual), time(now));
    let then = match adaptive {
        Some(found) if (2..=config.min_workers).contains(&found.limit) => {
            "the limit cannot fall under min_workers, so lower that if the load is the cause"
        }
        Some(_) => "the limit adapts by itself",
        None => "do not grow",
    };
    format!("run time rose {factor}-fold, from {usual} to {now}; {who} slow; {then}")
}

/// What an adaptive pool's own trials say about its size.
fn by_trials(found: AdaptiveStats, pool: &Pool, may_grow: bool) -> Option<String> {
    let limit = found.limit;
    let binds = pool.limited_by.is_some() && pool.running >= pool.limit;
    Some(if found.wants_fewer {
        format!("min_workers keeps the limit at {limit}, where tasks slow each other; lower it")
    } else if found.wants_more && may_grow {
        format!("workers keeps the limit at {limit}, where there is still room; raise it")
    } else if may_grow && binds && found.moved_ago.is_some() {
        "tasks wait for the adaptive limit, so raising workers would not help; \
         if you know that more at once are safe, set min_workers to that number"
            .into()
    } else {
        return None;
    })
}

/// The total that holds a shared pool back, if one does, with the tasks a second that it allows.
/// `alone` is what this machine could serve but for its share of `total_rate`.
fn binding_total(pool: &Pool, fleet: &Fleet, run: f64, alone: f64) -> Option<(&'static str, f64)> {
    let is_at_share = pool.limited_by.as_ref().is_some_and(|by| by.owner == SharedBacklog::OWNER)
        && pool.running >= pool.limit;
    let workers = fleet.total_workers.filter(|_| is_at_share);
    let rate = fleet.total_rate.filter(|(_, share)| *share < alone);
    let workers = workers.map(|total| ("total_workers", total as f64 / run));
    let rate = rate.map(|(total, _)| ("total_rate", total));
    workers.into_iter().chain(rate).min_by(|a, b| a.1.total_cmp(&b.1))
}

/// By Little's law, workers needed = tasks a second × seconds a task.
fn sizing(pool: &Pool, config: &Config, findings: &Findings, may_grow: bool) -> Vec<String> {
    let Pool { workers, running, queued, recent, .. } = pool;
    let Findings { run, usual_run, slowdown, futile_grow, .. } = *findings;
    let futile_grow = futile_grow.filter(|_| findings.adaptive.is_none());
    let mut advice = Vec::from_iter(futile_grow.map(|(before, now)| {
        format!(
            "going from {} to {} workers raised run time ({} to {}) and not throughput ({} to {}); \
             the bottleneck is elsewhere, so go back to {0}",
            before.workers,
            now.workers,
            time(before.run()),
            time(now.run()),
            rate(before.per_second()),
            rate(now.per_second()),
        )
    }));
    let pressed = *queued > 0 || pool.blocked > 0 || recent.rejected_per_second > 0.0;
    // Just after a change, the recent mean still holds the quicker tasks from before it.
    let run = match findings.resize {
        Some(Resize::Measured(since)) => Some(since.as_secs_f64()),
        _ => run,
    };
    let run = slowdown.map(|slow| slow.now).or(futile_grow.map(|(_, now)| now.run())).or(run);
    // A hold explains the backlog, and skews the times.
    let Some(run) = run.filter(|_| pressed && pool.hold.is_none()) else { return advice };

    let demand = recent.accepted_per_second + recent.rejected_per_second;
    let demand = demand + findings.fleet.arrivals_elsewhere;
    // A run time that is rising is never a reason for more workers.
    let sized_for = usual_run.filter(|usual| run > 1.25 * usual).unwrap_or(run);
    let needed = (demand * sized_for - 0.005).ceil();
    let by_workers = pool.limit.max(1) as f64 / run;
    let by_rate = config.rate.map_or(f64::INFINITY, |rate| rate.starts_per_second());
    let key_limit = match pool.keys.iter().find_map(|key| key.waits_for.as_deref()) {
        Some("hold") => Some("their key's hold"),
        limit => limit.or(config.per_key.map(|_| "per_key")),
    };
    // A client that paces itself, as `submit --lines` does, shows only in a queue that stays full.
    let is_paced = pool.when_full == "block" && *queued >= pool.queue;
    let is_holding_submitters = pool.blocked > 0 || is_paced && recent.rejected_per_second == 0.0;
    let (fleet, alone) = (&findings.fleet, by_workers.min(by_rate));
    let total = binding_total(pool, fleet, run, alone);
    let all_workers = workers + fleet.others.iter().map(|peer| peer.workers).sum::<usize>();
    let is_alone = fleet.others.is_empty() && fleet.arrivals_elsewhere == 0.0;
    let on_all = if is_alone { "" } else { " on all machines" };
    if let Some((key, allowed)) = total {
        let allowed = rate(allowed);
        advice.push(format!(
            "{key} allows {allowed} on all machines together, so more workers here would not help"
        ));
    } else if by_rate < by_workers {
        advice.push(format!("rate allows {}, so more workers would not help", rate(by_rate)));
    } else if let Some(limit) = key_limit.filter(|_| *running < pool.limit && *queued > 0) {
        advice.push(format!("the queued tasks wait for {limit}, so more workers would not help"));
        return advice;
    } else if let Some(found) = findings.adaptive {
        advice.extend(by_trials(found, pool, may_grow));
    } else if futile_grow.is_some() || !may_grow {
        // Little's law would ask for more of what is doing the harm.
    } else if is_holding_submitters && running >= workers {
        // Blocked submitters send only as fast as tasks end, so the demand cannot be seen.
        advice.push(format!(
            "at {} a task, {all_workers} workers{on_all} serve {}, and submitters are waiting for more",
            time(run),
            rate(by_workers + fleet.served_by_others(run)),
        ));
    } else if needed > all_workers as f64 {
        let (demand, run) = (rate(demand), time(sized_for));
        advice.push(format!(
            "{demand} at {run} need {needed} workers; you have {all_workers}{on_all}"
        ));
    }
    // More workers may slow each other, so the old run time would promise too much.
    let is_known = findings.resize != Some(Resize::Unmeasured) || by_rate < by_workers;
    // A gate ends a wait long before its queue would.
    if *queued > 0 && is_known && !is_only_gate(pool) {
        // The queue of a shared pool is that of all its machines.
        let by_shares = fleet.total_workers.map_or(f64::INFINITY, |total| total as f64 / run);
        let by_shares = by_shares.min(fleet.total_rate.map_or(f64::INFINITY, |(total, _)| total));
        let served = (alone + fleet.served_by_others(run)).min(by_shares);
        let wait = |tasks: usize| time(tasks as f64 / served);
        let full = format!("a full queue of {} means a wait of {}", pool.queue, wait(pool.queue));
        let now =
            (*queued < pool.queue).then(|| format!("{queued} queued take {}; ", wait(*queued)));
        advice.push(now.unwrap_or_default() + &full);
    }
    advice
}

/// To two figures or so: these are estimates.
fn rounded(value: f64) -> f64 {
    if value < 10.0 { (value * 10.0).round() / 10.0 } else { value.round() }
}

pub fn time(seconds: f64) -> String {
    let (value, unit) = match seconds {
        ..0.001 => (seconds * 1e6, "µs"),
        ..1.0 => (seconds * 1e3, "ms"),
        ..120.0 => (seconds, "s"),
        ..7200.0 => (seconds / 60.0, "min"),
        _ => (seconds / 3600.0, "h"),
    };
    format!("{} {unit}", rounded(value))
}

fn rate(per_second: f64) -> String {
    let (seconds, unit) = match per_second * 60.0 {
        ..1.0 => (3600.0, "h"),
        ..60.0 => (60.0, "min"),
        _ => (1.0, "s"),
    };
    format!("{} tasks/{unit}", rounded(per_second * seconds))
}

#[cfg(test)]
mod tests {
    use crate::Rate;

    use super::super::shared::Peer;
    use super::*;
    use crate::daemon::wire::{Hold, Key, LimitedBy, Recent};

    /// Four busy workers, offered 100 tasks a second.
    fn overloaded() -> Pool {
        let recent =
            Recent { accepted_per_second: 40.0, rejected_per_second: 60.0, ..Recent::default() };
        Pool {
            workers: 4,
            limit: 4,
            running: 4,
            queue: 400,
            queued: 400,
            recent,
            ..Pool::default()
        }
    }

    fn at_100_ms(pool: &Pool, config: Config) -> Vec<String> {
        advise(pool, &config, &Findings { run: Some(0.1), ..Findings::default() })
    }

    /// The advice on a machine with two others like it, whose tasks take 100 ms.
    fn among_three(pool: &Pool, config: Config, fleet: Fleet) -> Vec<String> {
        let rate = fleet.total_rate.map_or(f64::INFINITY, |(_, share)| share);
        let peer = || Peer { workers: pool.workers, usable: pool.limit, rate };
        let fleet = Fleet { others: vec![peer(), peer()], ..fleet };
        advise(pool, &config, &Findings { run: Some(0.1), fleet, ..Findings::default() })
    }

    #[test]
    fn a_shared_queue_is_measured_against_all_machines() {
        assert_eq!(
            among_three(&overloaded(), Config::new(4), Fleet::default()),
            ["a full queue of 400 means a wait of 3.3 s"]
        );
    }

    #[test]
    fn a_total_that_binds_is_named_in_place_of_this_machines_limits() {
        let limited_by = Some(LimitedBy { owner: SharedBacklog::OWNER.into(), reason: None });
        let at_share = Pool { limit: 2, running: 2, limited_by, ..overloaded() };
        let fleet = Fleet { total_workers: Some(6), ..Fleet::default() };
        assert_eq!(
            among_three(&at_share, Config::new(4), fleet),
            [
                "total_workers allows 60 tasks/s on all machines together, so more workers here \
                 would not help",
                "a full queue of 400 means a wait of 6.7 s"
            ]
        );
        let fleet = Fleet { total_rate: Some((6.0, 2.0)), ..Fleet::default() };
        let idling = Pool { running: 0, ..overloaded() };
        let advice = among_three(&idling, Config::new(4).per_key(1), fleet);
        assert!(advice[0].starts_with("total_rate allows 6 tasks/s"), "{advice:?}");
        assert!(advice[1].ends_with("a wait of 67 s"), "{advice:?}");
    }

    #[test]
    fn a_fleet_that_is_paused_or_without_nats_gets_no_forecast() {
        let (idling, config) = (Pool { running: 0, ..overloaded() }, || Config::new(4).per_key(1));
        let away = Fleet { is_in_trouble: true, ..Fleet::default() };
        assert_eq!(among_three(&idling, config(), away), [""; 0]);
        let paused = Fleet { total_workers: Some(0), ..Fleet::default() };
        let advice = among_three(&idling, config(), paused);
        assert!(matches!(&advice[..], [only] if only.contains("all machines are paused")));
    }

    #[test]
    fn refused_tasks_count_as_demand() {
        assert_eq!(
            at_100_ms(&overloaded(), Config::new(4)),
            [
                "100 tasks/s at 100 ms need 10 workers; you have 4",
                "a full queue of 400 means a wait of 10 s"
            ]
        );
    }

    #[test]
    fn a_forecast_after_a_resize_waits_for_the_run_time_at_the_new_size() {
        let after = |resize| {
            let findings = Findings { run: Some(0.1), resize: Some(resize), ..Findings::default() };
            advise(&overloaded(), &Config::new(4), &findings).concat()
        };
        assert!(!after(Resize::Unmeasured).contains("a wait of"));
        let slower = std::time::Duration::from_millis(400);
        assert!(after(Resize::Measured(slower)).contains("a wait of 40 s"));
    }

    #[test]
    fn a_pool_that_keeps_up_or_is_held_gets_no_advice() {
        let recent = Recent { accepted_per_second: 30.0, ..Recent::default() };
        assert!(at_100_ms(&Pool { queued: 0, recent, ..overloaded() }, Config::new(4)).is_empty());
        let hold = Some(Hold { reason: "503".into(), remaining_seconds: None });
        assert!(at_100_ms(&Pool { hold, ..overloaded() }, Config::new(4)).is_empty());
    }

    #[test]
    fn trouble_is_named_and_never_answered_with_more_workers() {
        let advice = |recent, findings| {
            let pool = Pool { handler: "url".into(), name: "api".into(), recent, ..overloaded() };
            advise(&pool, &Config::new(4), &Findings { run: Some(0.1), ..findings })
        };
        let recent = || Recent { window_seconds: 10.0, ..overloaded().recent };
        let slowdown = Some(Slowdown { usual: 0.05, now: 2.5 });
        let downstream =
            Downstream { last_failure: Some("HTTP 500".into()), ..Downstream::default() };
        for (advice, first) in [
            (
                advice(recent(), Findings { slowdown, ..Findings::default() }),
                "run time rose 50-fold, from 50 ms to 2.5 s; the downstream is slow; do not grow",
            ),
            (
                advice(Recent { timed_out_per_second: 0.4, ..recent() }, Findings::default()),
                "attempts timed out, 4 in the last 10 s",
            ),
            (
                advice(
                    Recent { failed_per_second: 3.0, ..recent() },
                    Findings { downstream, ..Findings::default() },
                ),
                "tasks failed, 30 in the last 10 s (HTTP 500)",
            ),
            (advice(recent(), Findings { usual_run: Some(0.03), ..Findings::default() }), "a full"),
        ] {
            assert!(
                advice[0].starts_with(first) && !advice.concat().contains("need"),
                "{advice:?}"
            );
        }
    }

    #[test]
    fn advice_to_retry_warns_only_where_an_outcome_may_be_unknown() {
        for (handler, timeouts, warns) in
            [("url", 0, true), ("command", 1, true), ("command", 0, false)]
        {
            let recent = Recent { failed_per_second: 1.0, ..Recent::default() };
            let pool = Pool { handler: handler.into(), recent, ..overloaded() };
            let downstream = Downstream { timeouts, ..Downstream::default() };
            let findings = Findings { downstream, ..Findings::default() };
            let advice = advise(&pool, &Config::new(4), &findings).concat();
            assert!(advice.contains("retry --failed"), "{advice}");
            assert_eq!(advice.contains("may have been acted on"), warns, "{advice}");
        }
    }

    #[test]
    fn a_pool_with_only_a_gate_is_sent_to_no_command_for_tasks() {
        let recent = Recent { failed_per_second: 1.0, ..Recent::default() };
        let pool = Pool { handler: "gate".into(), recent, ..overloaded() };
        let downstream = Downstream { held: Some("HTTP 500".into()), ..Downstream::default() };
        let slowdown = Some(Slowdown { usual: 0.2, now: 80.0 });
        let findings = Findings { slowdown, stuck_for: 80.0, downstream, ..Findings::default() };
        let advice = advise(&pool, &Config::new(4), &findings).concat();
        assert!(advice.contains("answers 503") && advice.contains("requests failed"), "{advice}");
        assert!(!advice.contains("`hotpool") && !advice.contains("backlog"), "{advice}");
    }

    #[test]
    fn a_hang_or_a_freeze_is_named_and_draws_no_forecast() {
        let slowdown = Some(Slowdown { usual: 0.2, now: 80.0 });
        let hang = Findings { slowdown, stuck_for: 80.0, ..Findings::default() };
        let freeze = Findings { freeze: Some(35.0), run: Some(2.0), ..Findings::default() };
        for (findings, words) in
            [(hang, "`hotpool cancel ID`"), (freeze, "stood still for about 35 s")]
        {
            let advice = advise(&overloaded(), &Config::new(4), &findings).concat();
            assert!(advice.contains(words), "{advice}");
            assert!(!advice.contains("need") && !advice.contains("a wait of"), "{advice}");
        }
    }

    #[test]
    fn a_key_that_keeps_the_others_from_the_workers_is_named() {
        let key = |name: &str, running, queued| Key {
            key: name.into(),
            running,
            queued,
            ..Key::default()
        };
        for (keys, config, is_named) in [
            ([key("a", 4, 0), key("b", 0, 9)], Config::new(4), true),
            ([key("a", 4, 9), key("b", 0, 0)], Config::new(4), false),
            ([key("a", 2, 9), key("b", 2, 9)], Config::new(4), false),
            ([key("a", 4, 0), key("b", 0, 9)], Config::new(4).per_key(2), false),
        ] {
            let advice = at_100_ms(&Pool { keys: keys.into(), ..overloaded() }, config).concat();
            assert_eq!(advice.contains(r#"key "a" has 4 of the 4 running"#), is_named, "{advice}");
        }
    }

    #[test]
    fn an_adaptive_pool_is_sized_by_its_own_trials_alone() {
        let (reason, moved_ago) = (crate::LimitReason::Edited, Some(Default::default()));
        for (limit, wants_more, wants_fewer, words) in [
            (4, true, false, "workers keeps the limit at 4"),
            (2, false, true, "min_workers keeps the limit at 2"),
            (3, false, false, "raising workers would not help"),
        ] {
            let adaptive = Some(AdaptiveStats {
                limit,
                uncounted: 0,
                is_on_trial: false,
                reason,
                moved_ago,
                wants_more,
                wants_fewer,
            });
            let findings = Findings { run: Some(0.1), adaptive, ..Findings::default() };
            let limited_by =
                (limit < 4).then(|| LimitedBy { owner: ADAPTIVE_OWNER.into(), reason: None });
            let pool = Pool { limited_by, ..overloaded() };
            let advice = advise(&pool, &Config::new(4), &findings).concat();
            assert!(advice.contains(words) && !advice.contains("need"), "{advice}");
            // Refusals with workers free, as of a held key, are not the limit's doing.
            let roomy = Pool { running: 1, queued: 0, ..pool };
            assert!(!advise(&roomy, &Config::new(4), &findings).concat().contains("wait for"));

            let slowdown = Slowdown { usual: 0.1, now: 1.0 };
            let advice = slow(slowdown, "url", adaptive, &Config::new(4).min_workers(2));
            assert_eq!(advice.contains("min_workers"), limit == 2, "{advice}");
        }
    }

    #[test]
    fn more_workers_are_not_advised_where_they_would_not_help() {
        let idling = Pool { running: 1, queued: 60, ..overloaded() };
        assert_eq!(
            at_100_ms(&idling, Config::new(4).rate(Rate::per_minute(30))),
            [
                "rate allows 30 tasks/min, so more workers would not help",
                "60 queued take 2 min; a full queue of 400 means a wait of 13 min"
            ]
        );
        assert!(at_100_ms(&idling, Config::new(4).per_key(1))[0].contains("wait for per_key"));

        let pace =
            |workers| Pace { workers, seconds: 1.0, attempts: 40.0, run_seconds: workers as f64 };
        let findings = Findings { futile_grow: Some((pace(1), pace(4))), ..Findings::default() };
        let advice = advise(&overloaded(), &Config::new(4), &findings);
        assert_eq!(
            advice[0],
            "going from 1 to 4 workers raised run time (25 ms to 100 ms) and not throughput \
             (40 tasks/s to 40 tasks/s); the bottleneck is elsewhere, so go back to 1"
        );
        assert!(!advice.concat().contains("need"));
    }
}
