//! Every change of a task's state. Backends store what these decide.
//!
//! ```text
//! new ─▶ Scheduled ─come_due─▶ Queued ─start─▶ Running ─after_attempt─▶ Ended ─revive─▶ Queued
//!            ▲                    ▲               │
//!            └──── a retry ───────┴── put_back ───┘     `cancel` and `abandon` end a waiting task
//! ```

use std::time::Duration;

use super::id::TaskId;
use super::model::{Ending, OutputEnd, Task, TaskState};
use super::options::Options;
use super::time::{Timestamp, Wait};
use crate::{Config, Error, Verdict};

/// Tasks that were running at this many deaths of a daemon in a row take turns to run.
const CRASHES_TO_RUN_ALONE: u32 = 3;
/// A task that was running at this many fails.
const CRASHES_TO_FAIL: u32 = 5;

/// Whether a task that has a worker may begin an attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Now,
    /// It may be what kills the daemon, so no other such task may run beside it.
    Alone,
    /// It has ended.
    Never,
}

/// What came of one attempt.
pub struct AttemptReport {
    pub verdict: Verdict,
    pub error: Option<String>,
    pub stderr: Option<String>,
    pub output_cut: bool,
    pub output_end: Option<Box<OutputEnd>>,
}

impl Task {
    pub fn new(id: TaskId, pool: String, options: Options, wait: Wait) -> Self {
        Self {
            id,
            pool,
            options,
            accepted_at: wait.since,
            state: TaskState::after(wait),
            attempts: 0,
            started_at: None,
            error: None,
            stderr: None,
            output_end: None,
            crashes: 0,
            cancelling: false,
            keep_payload: false,
            input: None,
        }
    }

    /// Ends its delay or backoff.
    pub fn come_due(&mut self) {
        if let TaskState::Scheduled(wait) = self.state {
            self.state = TaskState::Queued { since: wait.due };
        }
    }

    /// Ends a task that has waited past `queue_timeout` where no pool could time it.
    pub fn expire(&mut self, config: &Config, now: Timestamp) {
        let waited = self.state.wait().map(|wait| wait.overdue(now));
        if waited.zip(config.queue_timeout).is_some_and(|(waited, most)| waited > most) {
            self.abandon(&Error::Expired, now);
        }
    }

    pub fn before_attempt(&mut self, now: Timestamp) -> Start {
        if self.cancelling {
            self.cancel(now);
        } else if self.crashes >= CRASHES_TO_FAIL {
            let error =
                format!("the daemon died {CRASHES_TO_FAIL} times in a row while this task ran");
            self.finish(Ending::Failed, Some(error), now);
        }
        match self.crashes {
            _ if self.has_ended() => Start::Never,
            CRASHES_TO_RUN_ALONE.. => Start::Alone,
            _ => Start::Now,
        }
    }

    pub fn start(&mut self, now: Timestamp) {
        let queued_since = self.state.wait().map_or(now, |wait| wait.due);
        self.state = TaskState::Running { since: now, queued_since };
    }

    /// Ends the task or has it wait again, under the settings now in force. Returns the same for
    /// the pool, in which a retry has become `RetryAfter` or `Failed`. `jitter` is from 0 to 1.
    pub fn after_attempt(
        &mut self,
        report: AttemptReport,
        config: &Config,
        jitter: f64,
        now: Timestamp,
    ) -> Verdict {
        let AttemptReport { verdict, error, stderr, output_cut, output_end } = report;
        let TaskState::Running { since, .. } = self.state else { return Verdict::Requeue };
        if verdict == Verdict::Requeue && !self.cancelling {
            self.error = error.or(self.error.take());
            self.put_back();
            return verdict;
        }
        (self.attempts, self.started_at, self.crashes) = (self.attempts + 1, Some(since), 0);
        (self.error, self.stderr) = (error, stderr);
        let has_retry = self.attempts <= self.options.retries.unwrap_or(config.retries);
        let delay = (has_retry && verdict == Verdict::Retry)
            .then(|| config.backoff.delay(self.attempts, jitter));
        let (how, verdict) = match delay {
            _ if verdict == Verdict::Succeeded => (Ending::Succeeded, verdict),
            _ if self.cancelling => {
                self.error = Some(CANCELLED.into());
                (Ending::Cancelled, Verdict::Failed)
            }
            Some(delay) => {
                self.state = TaskState::after(Wait::new(now, delay));
                return Verdict::RetryAfter(delay);
            }
            None => (Ending::Failed, Verdict::Failed),
        };
        self.state = TaskState::Ended { how, at: now, output_cut };
        self.output_end = output_end;
        verdict
    }

    /// Queues a running task again at no cost. Its `queue_timeout` goes on counting.
    pub fn put_back(&mut self) {
        if let TaskState::Running { queued_since, .. } = self.state {
            self.state = TaskState::Queued { since: queued_since };
        }
    }

    /// Takes in that a stop has interrupted its attempt. The time that it ran was no wait, and would
    /// have a long task expire half done.
    pub fn interrupt(&mut self, now: Timestamp) {
        if let TaskState::Running { since, queued_since } = &mut self.state {
            *queued_since = *queued_since + now.since(*since);
        }
    }

    /// Queues a task again if it was running on a daemon that has died.
    pub fn recover(&mut self, now: Timestamp) {
        if let TaskState::Running { .. } = self.state {
            (self.state, self.crashes) = (TaskState::Queued { since: now }, self.crashes + 1);
        }
    }

    /// Ends a waiting task. A running one is marked, for its attempt to be stopped.
    pub fn cancel(&mut self, now: Timestamp) {
        match self.state {
            TaskState::Running { .. } => self.cancelling = true,
            _ => self.abandon(&Error::Cancelled, now),
        }
    }

    /// Ends a task that its pool has given up, unless it has ended.
    pub fn abandon(&mut self, why: &Error, now: Timestamp) {
        let (how, error) = match why {
            _ if self.has_ended() => return,
            Error::Cancelled => (Ending::Cancelled, CANCELLED.into()),
            Error::Dropped => (Ending::Dropped, "dropped to make room for a newer task".into()),
            Error::Expired => {
                let last = self.error.as_ref().map(|error| format!("; the last try: {error}"));
                let last = last.unwrap_or_default();
                (Ending::Expired, format!("waited longer than queue_timeout{last}"))
            }
            why => (Ending::Failed, why.to_string()),
        };
        self.finish(how, Some(error), now);
    }

    /// Fails a task that cannot be run as it was submitted, since what is stored of it is damaged.
    pub fn fail_damaged(&mut self, now: Timestamp) {
        let error = "what was stored of this task is damaged, so it cannot run; submit it again";
        self.finish(Ending::Failed, Some(error.into()), now);
    }

    /// Has a task that has ended say that its output is missing, and why. Its outcome stands.
    pub fn lose_output(&mut self, why: &str) {
        if let TaskState::Ended { output_cut, .. } = &mut self.state {
            *output_cut = true;
            self.error.get_or_insert_with(|| why.into());
        }
    }

    /// The task queued afresh with all its retries, if it ended without success.
    pub fn revive(self, now: Timestamp) -> Option<Self> {
        let (can, wait) = (self.can_be_retried(), Wait::new(now, Duration::ZERO));
        let Self { id, pool, options, accepted_at, input, .. } = self;
        can.then(|| Self { accepted_at, input, ..Self::new(id, pool, options, wait) })
    }

    fn finish(&mut self, how: Ending, error: Option<String>, at: Timestamp) {
        (self.state, self.error) = (TaskState::Ended { how, at, output_cut: false }, error);
    }
}

const CANCELLED: &str = "cancelled";

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_millis(1000 * seconds)
    }

    fn queued() -> Task {
        let wait = Wait::new(at(0), Duration::ZERO);
        Task::new(TaskId::local("a", 1), "p".into(), Options::default(), wait)
    }

    fn attempt(task: &mut Task, verdict: Verdict, from: i64, to: i64) -> Verdict {
        task.start(at(from));
        let error = (verdict != Verdict::Succeeded).then(|| "broken".into());
        let report =
            AttemptReport { verdict, error, stderr: None, output_cut: false, output_end: None };
        task.after_attempt(report, &Config::new(1).retries(1), 0.5, at(to))
    }

    #[test]
    fn only_attempts_that_count_use_up_retries() {
        let mut task = queued();
        assert_eq!(attempt(&mut task, Verdict::Requeue, 1, 2), Verdict::Requeue);
        assert!(matches!(attempt(&mut task, Verdict::Retry, 3, 4), Verdict::RetryAfter(_)));
        assert_eq!(attempt(&mut task, Verdict::Retry, 9, 10), Verdict::Failed);
        assert_eq!((task.attempts, task.end()), (2, Some((Ending::Failed, at(10)))));
        assert_eq!(task.revive(at(11)).map(|task| (task.attempts, task.error)), Some((0, None)));
    }

    #[test]
    fn a_task_that_is_put_back_still_expires_and_says_why() {
        let (mut task, config) = (queued(), Config::new(1).queue_timeout(Duration::from_secs(15)));
        attempt(&mut task, Verdict::Requeue, 2, 10);
        task.expire(&config, at(15));
        assert!(!task.has_ended());
        task.expire(&config, at(16));
        assert_eq!(task.end(), Some((Ending::Expired, at(16))));
        assert!(task.error.unwrap().ends_with("broken"));
    }

    #[test]
    fn the_time_that_an_interrupted_task_ran_is_no_wait() {
        let (mut task, config) = (queued(), Config::new(1).queue_timeout(Duration::from_secs(15)));
        task.start(at(5));
        task.interrupt(at(100));
        task.put_back();
        task.expire(&config, at(110));
        assert!(!task.has_ended());
        task.expire(&config, at(111));
        assert!(task.has_ended());
    }

    #[test]
    fn a_cancel_loses_only_to_a_success() {
        for verdict in [Verdict::Succeeded, Verdict::Failed, Verdict::Retry, Verdict::Requeue] {
            let mut task = Task { cancelling: true, ..queued() };
            attempt(&mut task, verdict, 1, 2);
            let how =
                if verdict == Verdict::Succeeded { Ending::Succeeded } else { Ending::Cancelled };
            assert_eq!(task.end(), Some((how, at(2))));
            task.abandon(&Error::Expired, at(3));
            assert_eq!(task.end(), Some((how, at(2))), "a task has one outcome");
        }
    }
}
