//! The record of one key: its next task, the holders of its places, its rate and its hold.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::notes::TaskRef;
use super::record::digest;
use super::streams::{LINE, Streams};
use crate::KeyLimits;
use crate::daemon::task::{Result, Timestamp};

/// The most places of one key that its record lists, and so the highest `per_key`.
pub const MOST_HOLDERS: usize = 1000;

/// The subject of a key's line, and of its record.
pub fn line_of(key: &str) -> String {
    format!("{LINE}.{}", digest(key))
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Line {
    pub key: Option<String>,
    /// The last message that was taken from the line.
    pub passed: u64,
    /// The task that has left the line and has yet to start.
    pub next: Option<TaskRef>,
    /// The tasks that run or back off.
    pub holders: Vec<TaskRef>,
    pub spent: Option<Spent>,
    /// When its hold ends, and the machine that was refused.
    pub hold: Option<(Timestamp, u64)>,
}

/// The starts that a key has yet to earn back. They are kept as a count, so a new rate applies to them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Spent {
    starts: f64,
    at: Timestamp,
    /// When they are earned back at the rate of the time.
    until: Timestamp,
}

impl Line {
    /// Changes a key's record, and tries again if another daemon came first.
    pub async fn change(
        streams: &Streams,
        subject: &str,
        change: impl Fn(&mut Self),
    ) -> Result<()> {
        loop {
            let (seq, before) = streams.load::<Self>(subject).await?;
            let mut line = before.clone();
            change(&mut line);
            // A task equals itself at another message, so the records are compared as they are stored.
            let is_same = serde_json::to_vec(&line).ok() == serde_json::to_vec(&before).ok();
            if is_same || streams.save(subject, seq, &line).await?.is_some() {
                return Ok(());
            }
        }
    }

    pub fn forget(&mut self, task: &TaskRef) {
        self.holders.retain(|holder| holder != task);
        self.next.take_if(|next| next == task);
    }

    /// Points to the message that a task has moved to.
    pub fn follow(&mut self, moved: &TaskRef) {
        self.holders.iter_mut().chain(&mut self.next).for_each(|task| _ = task.follow(moved));
    }

    pub fn is_at_cap(&self, limits: &KeyLimits) -> bool {
        limits.per_key.is_some_and(|cap| self.holders.len() >= cap.min(MOST_HOLDERS))
    }

    /// Whether it says no more than the absence of a record would.
    pub fn is_idle(&self, now: Timestamp) -> bool {
        let ends = self.spent.map(|spent| spent.until).max(self.hold.map(|(until, _)| until));
        self.next.is_none() && self.holders.is_empty() && ends.is_none_or(|end| end <= now)
    }

    /// Spends a start, and says how long it must wait.
    pub fn spend(&mut self, limits: &KeyLimits, now: Timestamp) -> Duration {
        let Some(rate) = limits.rate_per_key.map(|rate| rate.starts_per_second()) else {
            self.spent = None;
            return Duration::ZERO;
        };
        let time = |starts: f64| Duration::try_from_secs_f64(starts / rate).unwrap_or_default();
        // A clock that is behind the last writer's finds more spent, and never less.
        let earned = |at: Timestamp| (now.millis() - at.millis()) as f64 / 1000.0 * rate;
        let starts = self.spent.map_or(0.0, |it| (it.starts - earned(it.at)).max(0.0)) + 1.0;
        self.spent = Some(Spent { starts, at: now, until: now + time(starts) });
        time(starts - f64::from(limits.burst_per_key.unwrap_or(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Rate;

    #[test]
    fn a_balance_outlives_a_new_rate_and_a_slow_clock_gains_nothing() {
        let limits = |per_second| KeyLimits {
            rate_per_key: Some(Rate::per_second(per_second)),
            burst_per_key: Some(2),
            ..KeyLimits::default()
        };
        let (mut line, at) = (Line::default(), Timestamp::from_millis);
        assert_eq!([(); 2].map(|()| line.spend(&limits(1), at(5000))), [Duration::ZERO; 2]);
        let wait = |rate, now| line.clone().spend(&limits(rate), at(now)).as_millis();
        assert_eq!([wait(1, 5000), wait(4, 5000), wait(1, 4000)], [1000, 250, 2000]);
        assert_eq!(wait(1, 6000), 0);
        assert!(!line.is_idle(at(6999)) && line.is_idle(at(7000)));
    }
}
