//! A place in a list of tasks, and its text in a cursor.

use std::fmt;
use std::str::FromStr;

use crate::daemon::task::TaskError;

/// Where a page starts: below this number among the unfinished tasks, or among the finished.
#[derive(Clone, Copy)]
pub enum Position<N> {
    Unfinished(N),
    Finished(N),
}

impl<N: FromStr> FromStr for Position<N> {
    type Err = TaskError;

    fn from_str(text: &str) -> Result<Self, TaskError> {
        match text.split_at_checked(1).map(|(kind, below)| (kind, below.parse())) {
            Some(("l", Ok(below))) => Ok(Self::Unfinished(below)),
            Some(("f", Ok(below))) => Ok(Self::Finished(below)),
            _ => Err(TaskError::BadCursor),
        }
    }
}

impl<N: fmt::Display> fmt::Display for Position<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unfinished(below) => write!(f, "l{below}"),
            Self::Finished(below) => write!(f, "f{below}"),
        }
    }
}
