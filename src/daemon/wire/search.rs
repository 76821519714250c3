//! Choosing tasks by a filter: to list, count, cancel or retry them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use time::OffsetDateTime;
use time::format_description::well_known::{Iso8601, Rfc3339};
use utoipa::{IntoParams, ToSchema};

use super::problem::{Code, Problem};
use super::task::Task;
use super::time::Span;
use crate::daemon::backend::{self, Filter, States};
use crate::daemon::task::{StateName, Timestamp};

/// Written with commas between them.
impl Serialize for States {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&Vec::from_iter(self.iter().map(StateName::as_str)).join(","))
    }
}

impl<'de> Deserialize<'de> for States {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let states = text.split(',').map(|name| StateName::deserialize(name.into_deserializer()));
        Ok(Self::of(&states.collect::<Result<Vec<_>, D::Error>>()?))
    }
}

/// A time such as `2027-01-04T14:00:00Z` or `2027-01-04T15:00:00+01:00`, a date for the start of that
/// day in UTC, or a duration such as `15m` for that long ago.
#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
#[schema(value_type = String, examples("15m"))]
pub struct Moment(pub Timestamp);

impl FromStr for Moment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ago = text.parse().ok().map(|Span(ago)| Timestamp::now() - ago);
        let parse = |text: &str| {
            let time = OffsetDateTime::parse(text, &Rfc3339)
                .or_else(|_| OffsetDateTime::parse(text, &Iso8601::DEFAULT));
            Some(SystemTime::from(time.ok()?).into())
        };
        // In a query, a `+` that was not escaped arrives as a space.
        let with_plus = text.rsplit_once(' ').map(|(time, offset)| format!("{time}+{offset}"));
        let forms = [text.into(), format!("{text}T00:00:00Z")].into_iter().chain(with_plus);
        ago.into_iter().chain(forms.filter_map(|form| parse(&form))).next().map(Self).ok_or(
            "expected a duration such as 15m, a date such as 2027-01-04, or a time with its zone \
             such as 2027-01-04T14:00:00Z or 2027-01-04T15:00:00+01:00",
        )
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'de> Deserialize<'de> for Moment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// Defines a query that has a filter's keys beside its own. With serde's `flatten`, a mistyped key
/// would be ignored, and a cancel would take more than was meant.
macro_rules! query_with_filter {
    ($(#[$about:meta])* $name:ident, $states:literal, { $($own:tt)* }) => {
        $(#[$about])*
        #[derive(Debug, Clone, Default, Deserialize, IntoParams)]
        #[serde(deny_unknown_fields)]
        #[into_params(parameter_in = Query)]
        pub struct $name {
            #[doc = $states]
            #[param(value_type = Option<Vec<StateName>>, style = Form, explode = false, min_items = 1)]
            state: Option<States>,
            /// Only tasks that have this label.
            #[param(min_length = 1)]
            label: Option<String>,
            /// Only tasks that have this key.
            key: Option<String>,
            /// Only tasks that ended at this time or later or, if unfinished, were accepted then.
            since: Option<Moment>,
            /// The same for before this time.
            until: Option<Moment>,
            $($own)*
        }

        impl $name {
            /// `states` count if the query names none.
            pub fn filter(&self, states: States) -> Result<Filter, Problem> {
                if self.label.as_deref() == Some("") {
                    return Err(Problem::new(Code::BadRequest, "in the query, label is empty"));
                }
                Ok(Filter {
                    states: self.state.unwrap_or(states),
                    label: self.label.clone(),
                    key: self.key.clone(),
                    since: self.since.map(|since| since.0),
                    until: self.until.map(|until| until.0),
                    ..Filter::default()
                })
            }
        }
    };
}

query_with_filter!(ListQuery, "Only tasks in one of these states.", {
    pub pool: Option<String>,
    /// The most tasks in the page. Default 100.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<u32>,
    /// The `next` of the page before.
    pub after: Option<String>,
    /// Whether to count all the tasks that match, on every page.
    pub count: Option<bool>,
    /// Give only about so many bytes from the end of each task's `stderr`.
    pub max_stderr: Option<usize>,
});

query_with_filter!(CancelQuery, "Default: scheduled, queued and running.", {
    /// Hold the answer up to this long for the running tasks to stop.
    pub wait: Option<Span>,
});

query_with_filter!(RetryQuery, "Of failed, cancelled, dropped and expired. Default: failed.", {
    /// Answer after about this long, with what has been retried by then.
    pub wait: Option<Span>,
    /// The `next` of the answer before, to go on from there with the same filter.
    pub after: Option<String>,
    /// Whether to name the tasks. It then answers after 10,000 at the latest.
    pub ids: Option<bool>,
});

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct TaskPage {
    pub tasks: Vec<Task>,
    /// The `after` of the next page; null on the last. A page may be short and still have a next.
    pub next: Option<String>,
    /// Present, and true, if shared pools were left out because NATS is away.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
    /// Present if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<Count>,
    /// With a count, the daemon's time as it began. As `until`, it leaves out tasks that came later.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counted_at: Option<Timestamp>,
    /// With a count, the moment that `since` stood for, if that was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counted_since: Option<Timestamp>,
}

/// How many tasks match a filter.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Count {
    pub total: u64,
    /// By state, of those that the filter names.
    pub states: BTreeMap<String, u64>,
    /// False if there may be more, since a shared pool has too many tasks to read in two seconds.
    pub exact: bool,
}

impl Count {
    pub fn new(count: backend::Count, states: States) -> Self {
        let states = states.iter().map(|state| (state.to_string(), count.of(state))).collect();
        Self { total: count.total(), states, exact: !count.is_partial }
    }
}

/// What became of the tasks that were to be cancelled. Any others ended by themselves first.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Cancelled {
    /// Tasks that have ended as cancelled.
    pub cancelled: u64,
    /// Running tasks that have been told to stop. None of them starts again.
    pub stopping: u64,
}

/// What became of the tasks that were to be retried.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Retried {
    /// Tasks put back in the queue.
    pub retried: u64,
    /// Tasks that are left, for want of room or time.
    pub remaining: u64,
    /// Tasks that somebody else retried first, or whose `unique` name has a newer unfinished task.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skipped: u64,
    /// The `after` that goes on with those remaining, and takes no task twice. Absent if none remain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    /// The tasks that were put back, if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ids: Option<Vec<String>>,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_may_have_an_offset_or_be_a_date() {
        for text in [
            "2027-01-04",
            "2027-01-04T00:00:00Z",
            "2027-01-04T00:00Z",
            "2027-01-04T05:30:00+05:30",
            "2027-01-04T05:30:00 05:30",
            "2027-01-04 05:30:00+05:30",
            "2027-01-03T16:00:00.000-08:00",
        ] {
            let moment = text.parse::<Moment>().map(|moment| moment.to_string());
            assert_eq!(moment.as_deref(), Ok("2027-01-04T00:00:00.000Z"), "{text}");
        }
    }

    #[test]
    fn a_time_of_day_with_no_zone_is_refused() {
        for text in ["2027-01-04T14:00:00", "2027-01-04 14:00", "2027-02-30", "2027", "14:00", ""] {
            assert!(text.parse::<Moment>().is_err(), "{text}");
        }
    }
}
