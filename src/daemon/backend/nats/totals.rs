//! Sets a pool's totals on request, and says in words what they are and where they came from.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::backlog::Backlog;
use super::machines::Machines;
use super::shares::{BOTH, Member, PER_SECOND, RATE, Source, Total, UNLIMITED, WORKERS};
use crate::daemon::backend::interface::{TotalChange, TotalKey};

/// The key of each kind of total.
pub const KEYS: [&str; 2] = ["total_workers", "total_rate"];
/// The longest wait for an answer. It outlasts the replacement of a dead coordinator.
const PATIENCE: Duration = Duration::from_secs(6);

fn shown(kind: usize, value: u64) -> String {
    match (kind, value) {
        (_, UNLIMITED) => "none".into(),
        (WORKERS, workers) => workers.to_string(),
        (_, rate) => format!("{}/s", rate as f64 / PER_SECOND as f64),
    }
}

/// A total and its source, such as "2 (set on web1:4242)".
pub fn describe(kind: usize, total: &Total) -> String {
    let value = shown(kind, total.value);
    match &total.source {
        None => value,
        Some(Source::Saved(name)) => format!("{value} (set on {name})"),
        Some(Source::File(name)) => format!("{value} (from the file of {name})"),
        Some(Source::Recalled(name)) => format!("{value} (as {name} remembers it)"),
    }
}

/// Logs each total that has changed, or that is in force at a daemon's first answer.
pub fn log_changes(pool: &str, before: Option<&[Total; 2]>, after: &[Total; 2]) {
    for kind in BOTH {
        let was = match before.map(|before| before[kind].value) {
            None if after[kind].source.is_some() => String::new(),
            Some(was) if was != after[kind].value => format!("; it was {}", shown(kind, was)),
            _ => continue,
        };
        let (key, now) = (KEYS[kind], describe(kind, &after[kind]));
        tracing::info!(pool, "{pool}: {key} of all machines is {now}{was}");
    }
}

/// Makes the value in this machine's file the total of all, and waits to hear that it is. It gives
/// `None` if this machine does not share the pool.
pub async fn set(backlog: &Backlog, machines: &Machines, key: TotalKey) -> Option<TotalChange> {
    let kind = if key == TotalKey::Workers { WORKERS } else { RATE };
    let (share, pool, key) = (&backlog.share, backlog.name(), KEYS[kind]);
    let asked = share.member(|it| it.file().shared.then_some(it.file().totals[kind]))?;
    let is_connected = || backlog.streams().connection.is_connected();
    let deadline = Instant::now() + PATIENCE;
    let wait = |is_done: fn(&Member, usize) -> bool| async move {
        while !share.member(|it| is_done(it, kind)) && is_connected() && Instant::now() < deadline {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let in_force = |member: &Member| member.totals.as_ref().map(|totals| totals[kind].clone());

    // A save counts as the later of two only if its machine had heard of the other.
    wait(|member, _| member.has_joined()).await;
    let before = share.member(in_force).filter(|before| before.value != asked);
    share.save(kind);
    machines.remember_totals();
    machines.changed.notify_one();
    wait(|member, kind| member.unconfirmed_save(kind).is_none()).await;

    let after = share.member(|it| in_force(it).filter(|_| it.unconfirmed_save(kind).is_none()));
    let value = shown(kind, asked);
    Some(match after {
        Some(after) if after.value == asked => {
            let was = before.map(|before| format!("; it was {}", describe(kind, &before)));
            let was = was.unwrap_or_default();
            TotalChange::InForce(format!("{pool}: {key} of all machines is {value}{was}"))
        }
        Some(after) => TotalChange::Overruled(format!(
            "{pool}: {key} of all machines is {}, not {value}, since two changes crossed; set it \
             again to replace that",
            describe(kind, &after)
        )),
        None => {
            let (cause, verb) = match is_connected() {
                true => ("NATS has not answered", "may have"),
                false => ("NATS cannot be reached", "has"),
            };
            TotalChange::Unconfirmed(format!(
                "{pool}: {cause}, so the change of {key} {verb} reached no other machine yet; \
                 this daemon keeps trying"
            ))
        }
    })
}
