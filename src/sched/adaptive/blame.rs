//! Keeps failures that belong to a key, or to the tasks themselves, from lowering the limit for all.

use std::collections::VecDeque;

/// The most keys that are blamed at once.
const SUSPECTS: usize = 4;
/// The failures of those keys that one answer for another key excuses.
const EXCUSES: u32 = 100;
/// The failures at the lowest limit which show that tasks fail by their own fault.
const OWN_FAULT: u32 = 8;

/// What a task's call says about the load on whatever it called, for an
/// [adaptive](crate::Config::adaptive) pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feedback {
    /// It was dealt with, even if the answer was no. Its run time counts.
    Answered,
    /// It was refused, timed out or found nobody there. A burst of these lowers the limit, and keeps
    /// it low for as long as they last.
    Overloaded,
    /// It failed, perhaps by its own fault. This counts as `Overloaded`, but as `Answered` once most
    /// tasks have gone on failing at the lowest limit.
    Failed,
    /// It says nothing, as when its own client hung up.
    Unrelated,
}

#[derive(Debug, Default)]
pub struct Blame {
    /// The keys that failed last, and how many more of their failures are theirs alone.
    suspects: VecDeque<u64>,
    excuses: u32,
    /// The recent share of [`Feedback::Failed`], and how many came at the lowest limit while it was high.
    failing: f64,
    failed_at_lowest: u32,
}

impl Blame {
    /// Whether the call counts as a failure, or `None` if it does not count at all.
    pub fn judge(&mut self, feedback: Feedback, key: Option<u64>, at_lowest: bool) -> Option<bool> {
        let failed = match feedback {
            Feedback::Unrelated => return None,
            Feedback::Overloaded => true,
            Feedback::Answered => self.counts_failure(false, at_lowest),
            Feedback::Failed => self.counts_failure(true, at_lowest),
        };
        let is_suspect = key.is_some_and(|key| self.suspects.contains(&key));
        match (failed, is_suspect) {
            (false, false) => self.excuses = EXCUSES,
            (false, true) => {}
            (true, true) if self.excuses > 0 => {
                self.excuses -= 1;
                return None;
            }
            (true, true) => {}
            (true, false) => {
                self.suspects.extend(key);
                self.suspects.drain(..self.suspects.len().saturating_sub(SUSPECTS));
                self.excuses = 0;
            }
        }
        Some(failed)
    }

    fn counts_failure(&mut self, failed: bool, at_lowest: bool) -> bool {
        self.failing += (f64::from(u8::from(failed)) - self.failing) / 20.0;
        if self.failing < 0.1 {
            self.failed_at_lowest = 0;
        } else if failed && at_lowest && self.failing > 0.5 {
            self.failed_at_lowest = self.failed_at_lowest.saturating_add(1);
        }
        failed && self.failed_at_lowest < OWN_FAULT
    }
}
