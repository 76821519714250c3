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

/// Lists a [`Change`] for each field that differs: with its values if it is `shown` or one of the
/// `sizes`, and without if it is `hidden`. The fields under `apart` are left to the caller. A field
/// that is in none of the lists does not compile, so no key can be forgotten.
macro_rules! compare {
    ($old:expr, $new:expr, $type:ident {
        $(shown: $($shown:ident),+;)? $(sizes: $($size:ident),+;)?
        $(hidden: $($hidden:ident),+;)? $(apart: $($apart:ident),+;)?
    }) => {{
        use $crate::config::change::Change;
        let $type { $($($shown: _,)+)? $($($size: _,)+)? $($($hidden: _,)+)? $($($apart: _,)+)? } = $new;
        let mut changes = Vec::new();
        $($(if $old.$shown != $new.$shown {
            changes.push(Change::shown(stringify!($shown), &$old.$shown, &$new.$shown));
        })+)?
        $($(if $old.$size != $new.$size {
            changes.push(Change::size(stringify!($size), $old.$size, $new.$size));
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

    pub(super) fn size<T: Into<Bytes>>(key: &'static str, old: T, new: T) -> Self {
        Self::shown(key, &old.into().0.map(in_units), &new.into().0.map(in_units))
    }

    pub(super) fn hidden(key: &'static str) -> Self {
        Self { key, values: None }
    }
}

/// A size, if one is set.
pub(super) struct Bytes(Option<u64>);

impl From<Option<u64>> for Bytes {
    fn from(bytes: Option<u64>) -> Self {
        Self(bytes)
    }
}

impl From<u64> for Bytes {
    fn from(bytes: u64) -> Self {
        Self(Some(bytes))
    }
}

impl From<usize> for Bytes {
    fn from(bytes: usize) -> Self {
        Self(Some(bytes as u64))
    }
}

/// A size in the largest unit that gives it exactly, so that two which differ never look alike.
fn in_units(bytes: u64) -> String {
    let powers = [(4, "T"), (3, "G"), (2, "M"), (1, "K")].into_iter();
    let mut units = powers.flat_map(|(power, prefix)| {
        [(1024_u64.pow(power), prefix, "iB"), (1000_u64.pow(power), prefix, "B")]
    });
    match units.find(|(unit, ..)| bytes > 0 && bytes.is_multiple_of(*unit)) {
        Some((unit, prefix, suffix)) => format!("{}{prefix}{suffix}", bytes / unit),
        None => bytes.to_string(),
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
    &str, String, bool, u32, u64, usize => |value| value;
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
