//! Outcomes that have not reached their callback.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::daemon::backend::GivenUp;
use crate::daemon::task::Timestamp;

/// How a pool's callbacks are doing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CallbackStatus {
    /// Outcomes that wait to be delivered.
    pub undelivered: u64,
    pub undelivered_bytes: u64,
    /// Deliveries given up since the daemon started.
    pub given_up: u64,
    /// The callbacks whose last delivery failed, each with the cause.
    pub failing: std::collections::BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PageQuery {
    /// The most in the page. Default 100.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<u32>,
    /// The `next` of the page before.
    pub after: Option<String>,
}

/// An outcome whose delivery was given up.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Undelivered {
    /// The task's id.
    pub task: String,
    pub callback: String,
    /// Why the last try failed.
    pub error: String,
    pub given_up_at: Timestamp,
}

impl From<GivenUp> for Undelivered {
    fn from(GivenUp { task, callback, error, at }: GivenUp) -> Self {
        Self { task: task.0, callback, error, given_up_at: at }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UndeliveredPage {
    pub undelivered: Vec<Undelivered>,
    /// The `after` of the next page; null on the last.
    pub next: Option<String>,
}
