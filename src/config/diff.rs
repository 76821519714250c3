//! The difference between two sets of settings.

use std::fmt;
use std::time::Duration;

use super::error::Fault;
use super::settings::*;
use crate::{Backoff, Rate, Schedule, WhenFull};

/// One setting that differs. It displays as `workers 8 -> 16`, or as `headers changed`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The key, within its table.
    pub key: &'static str,
    /// The old and the new value, unless they may hold a secret.
    pub values: Option<(String, String)>,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.values {
            Some((old, new)) => write!(f, "{} {old} -> {new}", self.key),
            None => write!(f, "{} changed", self.key),
        }
    }
}

/// Adds a [`Change`] for each field that differs, with its values if they are `shown`.
macro_rules! compare {
    ($changes:ident, $old:expr, $new:expr, shown: $($shown:ident)*, hidden: $($hidden:ident)*) => {{
        $(if $old.$shown != $new.$shown {
            let values = Some(($old.$shown.show(), $new.$shown.show()));
            $changes.push(Change { key: stringify!($shown), values });
        })*
        $(if $old.$hidden != $new.$hidden {
            $changes.push(Change { key: stringify!($hidden), values: None });
        })*
    }};
}

/// The settings of a pool that differ.
pub fn diff(old: &PoolSettings, new: &PoolSettings) -> Vec<Change> {
    let mut changes = Vec::new();
    compare!(changes, old.config, new.config,
        shown: workers queue when_full schedule classes promote_after per_key rate burst
            submit_timeout queue_timeout timeout retries backoff max_waiters max_scheduled,
        hidden:);
    compare!(changes, old, new, shown: shared max_payload, hidden: callbacks);
    let (Some(old), Some(new)) = (&old.handler, &new.handler) else { return changes };
    compare!(changes, old, new, shown: max_output, hidden:);
    let key = new.kind.key();
    let (old, new) = match (&old.kind, &new.kind) {
        (HandlerKind::Command(old), HandlerKind::Command(new)) => (old, new),
        (HandlerKind::Process(old), HandlerKind::Process(new)) => {
            compare!(changes, old, new, shown: max_tasks ready_timeout, hidden:);
            (&old.program, &new.program)
        }
        (HandlerKind::Url(old), HandlerKind::Url(new)) => {
            compare!(changes, old, new, shown: max_hold, hidden: url headers ca_file);
            return changes;
        }
        (old, _) => {
            changes.push(Change { key: "handler", values: Some((old.key().into(), key.into())) });
            return changes;
        }
    };
    if (&old.path, &old.argv) != (&new.path, &new.argv) {
        changes.push(Change { key, values: None });
    }
    compare!(changes, old, new, shown: kill_grace, hidden: env dir);
    changes
}

/// The changes under `[service]`, unless one of them, or one under `[nats]`, needs a restart.
pub(crate) fn diff_service(old: &Settings, new: &Settings) -> Result<Vec<Change>, Fault> {
    const CAUSE: &str = "changed, which needs a restart";
    let mut fixed = Vec::new();
    compare!(fixed, old.service, new.service, shown:,
        hidden: state_dir listen token_file log_format max_connections client_timeout);
    if let Some(change) = fixed.first() {
        return Err(Fault::new(change.key, CAUSE).under("service"));
    }
    if let (Some(old), Some(new)) = (&old.nats, &new.nats) {
        compare!(fixed, old, new, shown:, hidden: ack_wait credentials user password tls replicas prefix);
        if old != new {
            let key = fixed.first().map_or("url", |change| change.key);
            return Err(Fault::new(key, CAUSE).under("nats"));
        }
    } else if old.nats != new.nats {
        return Err(Fault::new("nats", CAUSE));
    }
    let mut changes = Vec::new();
    compare!(changes, old.service, new.service, shown: stop_timeout retain retain_size, hidden:);
    Ok(changes)
}

/// A value, much as the file writes it.
trait Show {
    fn show(&self) -> String;
}

macro_rules! show {
    ($($($ty:ty),+ => |$value:ident| $text:expr;)*) => {$($(
        impl Show for $ty {
            fn show(&self) -> String {
                let $value = self;
                $text.to_string()
            }
        }
    )+)*};
}

show! {
    bool, u32, u64, usize => |value| value;
    Duration => |span| humantime::format_duration(*span);
    Backoff => |backoff| format!("{}..{}", backoff.min.show(), backoff.max.show());
    Rate => |rate| {
        let per = rate.per.show();
        let unit = per.strip_prefix('1').filter(|unit| unit.chars().all(char::is_alphabetic));
        format!("{}/{}", rate.starts, unit.unwrap_or(&per))
    };
    std::collections::BTreeMap<String, u32> => |classes| {
        let entries: Vec<_> = classes.iter().map(|(name, n)| format!("{name} = {n}")).collect();
        format!("{{{}}}", entries.join(", "))
    };
    WhenFull => |policy| policy.as_str();
    Schedule => |schedule| match schedule {
        Schedule::Fifo => "fifo",
        Schedule::Priority => "priority",
        Schedule::Weighted => "weighted",
    };
}

impl<T: Show> Show for Option<T> {
    fn show(&self) -> String {
        self.as_ref().map_or_else(|| "none".into(), T::show)
    }
}
