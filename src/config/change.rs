//! How a setting that differs is found and shown.

use std::fmt;
use std::time::Duration;

use crate::sched::HoldBy;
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

/// Lists a [`Change`] for each field that differs: with its values if it is `shown`, and without if
/// it is `hidden`. The fields under `apart` are left to the caller. A field that is in none of the
/// lists does not compile, so no key can be forgotten.
macro_rules! compare {
    ($old:expr, $new:expr, $type:ident {
        $(shown: $($shown:ident),+;)? $(hidden: $($hidden:ident),+;)? $(apart: $($apart:ident),+;)?
    }) => {{
        use $crate::config::change::Change;
        let $type { $($($shown: _,)+)? $($($hidden: _,)+)? $($($apart: _,)+)? } = $new;
        let mut changes = Vec::new();
        $($(if $old.$shown != $new.$shown {
            changes.push(Change::shown(stringify!($shown), &$old.$shown, &$new.$shown));
        })+)?
        $($(if $old.$hidden != $new.$hidden {
            changes.push(Change::hidden(stringify!($hidden)));
        })+)?
        changes
    }};
}
pub(super) use compare;

impl Change {
    pub(super) fn shown<T: Show>(key: &'static str, old: &T, new: &T) -> Self {
        Self { key, values: Some((old.show(), new.show())) }
    }

    pub(super) fn hidden(key: &'static str) -> Self {
        Self { key, values: None }
    }
}

/// A value, much as the file writes it.
pub(super) trait Show {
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
    &str, bool, u32, u64, usize => |value| value;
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
    HoldBy => |hold_by| match hold_by {
        HoldBy::Pool => "pool",
        HoldBy::Key => "key",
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
