//! The lines of `hotpool status` on a shared pool and its machines.

use super::term;
use crate::daemon::wire::{Machine, SharedStatus};

/// The most machines that get a line each.
const MOST_LISTED: usize = 20;

pub fn notes(shared: &SharedStatus) -> Vec<String> {
    let (heard, silent): (Vec<&Machine>, Vec<&Machine>) =
        shared.machines.iter().partition(|machine| machine.silent_seconds.is_none());
    let running: usize = heard.iter().map(|machine| machine.running).sum();
    let workers = shared.total_workers.map(|total| match silent.len() {
        0 => format!("{running}/{total} running in all"),
        count => format!(
            "{running}/{total} running, not counting {}",
            term::count(count as u64, "silent machine")
        ),
    });
    let rate = shared.total_rate.map(|total| format!("total_rate {}", per_second(total)));
    let limits = match Vec::from_iter(workers.into_iter().chain(rate)) {
        totals if totals.is_empty() => "workers and rate are per machine".into(),
        totals => totals.join(", "),
    };
    let away = if shared.connected { "" } else { "; NATS CANNOT BE REACHED" };
    let backlog = term::count(shared.backlog, "task");
    // A daemon that starts without NATS knows neither the backlog nor the totals in force.
    let is_unknown = !shared.connected && shared.backlog == 0 && shared.machines.is_empty();
    let mut notes = vec![match is_unknown {
        true => format!("shared backlog of unknown size{away}"),
        false => format!("shared backlog of {backlog}; {limits}{away}"),
    }];
    notes.extend(shared.error.iter().map(|error| format!("FAILING: {error}")));
    let mut machines = Vec::from_iter(&shared.machines);
    machines
        .sort_by_key(|machine| (!machine.this, machine.silent_seconds.is_none(), !machine.held));
    notes.extend(machines.iter().take(MOST_LISTED).map(|machine| line(machine)));
    let more = machines.len().saturating_sub(MOST_LISTED);
    notes.extend((more > 0).then(|| format!("  and {more} more; --json lists them all")));
    notes.extend(shared.differences.iter().map(|what| format!("SETTINGS DIFFER: {what}")));
    notes
}

fn line(machine: &Machine) -> String {
    let Machine { name, running, workers, .. } = machine;
    let this = if machine.this { " (this one)" } else { "" };
    let share = machine.share.map(|share| share.to_string());
    let share = Vec::from_iter(share.into_iter().chain(machine.rate_share.map(per_second)));
    let share =
        if share.is_empty() { String::new() } else { format!(", share {}", share.join(" and ")) };
    if let Some(silent) = machine.silent_seconds.map(term::seconds) {
        let kept = machine.reserved_seconds.map(term::seconds);
        let kept = kept.map(|left| format!(", which the others get in {left}")).unwrap_or_default();
        return format!("  {name}: SILENT for {silent}; it had {running} running{share}{kept}");
    }
    // The machines do not tell each other why.
    let workers = match workers {
        0 => "starts nothing (paused, stopping or workers 0)".into(),
        workers => format!("workers {workers}"),
    };
    let held = if machine.held { "; HELD" } else { "" };
    format!("  {name}{this}: {running} running{share}, {workers}{held}")
}

fn per_second(rate: f64) -> String {
    let (count, unit) = match rate {
        0.0 | 1.0.. => (rate, "s"),
        _ if rate * 60.0 >= 1.0 => (rate * 60.0, "m"),
        _ => (rate * 3600.0, "h"),
    };
    format!("{}/{unit}", (count * 100.0).round() / 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_that_has_never_been_seen_is_not_called_empty() {
        let line = |connected| notes(&SharedStatus { connected, ..Default::default() }).concat();
        assert_eq!(line(false), "shared backlog of unknown size; NATS CANNOT BE REACHED");
        assert!(line(true).starts_with("shared backlog of 0 tasks"));
    }
}
