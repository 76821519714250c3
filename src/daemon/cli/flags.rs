//! The options of a submit that go with each of its tasks.

use crate::daemon::wire::{Span, SubmitQuery};

#[derive(Clone, clap::Args)]
pub struct TaskFlags {
    /// One of the pool's classes
    #[arg(long)]
    pub class: Option<String>,
    /// Tasks with one key obey the pool's per_key
    #[arg(long)]
    pub key: Option<String>,
    /// Merge with a waiting task of this name, which takes this payload; never run beside one
    #[arg(long, value_name = "NAME")]
    pub unique: Option<String>,
    /// Text to find the task by; give it up to 8 times, or 7 with --lines
    #[arg(long = "label", value_name = "LABEL")]
    pub labels: Vec<String>,
    /// Start no sooner than this from now, such as 30s
    #[arg(long, value_name = "DURATION")]
    pub delay: Option<Span>,
    /// One of the pool's callbacks, which is told the outcome
    #[arg(long, value_name = "NAME")]
    pub callback: Option<String>,
    /// The longest that an attempt may take [default: the pool's]
    #[arg(long, value_name = "DURATION")]
    pub timeout: Option<Span>,
    /// The attempts that may follow one that failed [default: the pool's]
    #[arg(long, value_name = "COUNT")]
    pub retries: Option<u32>,
    /// The longest wait for room; 0s never waits [default: the pool's, and with --lines no limit]
    #[arg(long, value_name = "DURATION")]
    pub submit_timeout: Option<Span>,
    /// Makes the command safe to repeat. With --lines, each line's key is KEY:NUMBER
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    /// The payload's media type, which a url pool passes on
    #[arg(long, value_name = "TYPE")]
    pub content_type: Option<String>,
}

impl TaskFlags {
    /// The flags that travel in a submit's query, or as fields of a batch's line.
    pub fn query(&self) -> SubmitQuery {
        let Self {
            class,
            key,
            unique,
            delay,
            callback,
            timeout,
            retries,
            submit_timeout,
            labels,
            ..
        } = self.clone();
        SubmitQuery {
            class,
            key,
            unique,
            delay,
            callback,
            timeout,
            retries,
            submit_timeout,
            labels,
            wait: None,
        }
    }
}
