//! How long writes that somebody waits for may wait for others to share their sync.
//!
//! Clients that send their next task once the last is acknowledged fall into two groups, each of
//! which sits out the other's sync. A short wait for those just answered makes them one group.

use std::time::{Duration, Instant};

/// A commit that answers fewer is followed by no wait, so a light load never has one.
const FEWEST: usize = 8;
/// After a wait in vain, this many commits are followed by none.
const REST: u32 = 4;

pub struct Company {
    /// The urgent writes that have come since the last commit began.
    present: usize,
    /// How many are worth waiting for, and until when.
    expected: usize,
    until: Instant,
    resting: u32,
}

impl Company {
    pub fn new() -> Self {
        Self { present: 0, expected: 0, until: Instant::now(), resting: 0 }
    }

    /// Counts an urgent write, and says whether that changes when to commit.
    pub fn arrive(&mut self) -> bool {
        self.present += 1;
        self.present == 1 || self.present == self.expected
    }

    /// The time by which to commit, if somebody waits.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        (self.present > 0).then_some(if self.present < self.expected { self.until } else { now })
    }

    /// Notes that a commit begins, and gives the number that it will answer.
    pub fn leave(&mut self) -> usize {
        let was_in_vain = self.present < std::mem::take(&mut self.expected);
        self.resting = if was_in_vain { REST } else { self.resting.saturating_sub(1) };
        std::mem::take(&mut self.present)
    }

    /// Notes a commit that has answered so many, and whose sync took so long.
    pub fn expect(&mut self, answered: usize, sync: Duration, now: Instant) {
        if self.resting == 0 && answered >= FEWEST {
            (self.expected, self.until) = (self.present + answered * 2 / 3, now + 2 * sync);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYNC: Duration = Duration::from_millis(1);

    /// Commits so many writes, and says whether one that comes right afterwards has to wait.
    fn is_followed_by_wait(company: &mut Company, writes: usize, now: Instant) -> bool {
        (1..writes).for_each(|_| _ = company.arrive());
        let answered = company.leave();
        company.expect(answered, SYNC, now);
        company.arrive();
        company.due(now) != Some(now)
    }

    #[test]
    fn only_a_crowd_is_waited_for_and_only_while_it_comes_back() {
        let (mut company, now) = (Company::new(), Instant::now());
        let mut waits = |writes| is_followed_by_wait(&mut company, writes, now);
        assert!(!waits(1) && !waits(FEWEST - 1));
        assert!(waits(60) && waits(60) && waits(40));
        assert!((0..REST).all(|_| !waits(20)));
        assert!(waits(30));

        assert_eq!(company.due(now), Some(now + 2 * SYNC));
        let wakes = (1..20).filter(|_| company.arrive()).count();
        assert_eq!((wakes, company.due(now)), (1, Some(now)));
    }
}
