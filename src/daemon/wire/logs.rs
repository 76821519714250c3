//! What a task has printed.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::task::Task;
pub use crate::daemon::live::Chunk;

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogsQuery {
    /// Go on sending what the task prints, through its retries, until it has ended.
    pub follow: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum LogLine {
    Printed(Chunk),
    /// The last line. It is missing if the daemon stopped first.
    End {
        task: Box<Task>,
    },
}
