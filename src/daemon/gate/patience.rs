//! How long a request may wait for a worker, in a pool with no `queue_timeout`. It is told the time.
//!
//! Under lasting overload a queue grows until its clients give up. Each request then starts just
//! before its client leaves, and the upstream works for nobody. So the wait is cut when that is seen.

use std::time::Duration;

use tokio::time::Instant;

const LONGEST: Duration = Duration::from_secs(10);
/// A shorter wait is not what makes a client leave.
pub const SHORTEST: Duration = Duration::from_millis(50);
/// The wait is cut once this many of the last 16 replies have found their clients gone.
const WASTED: u32 = 8;
/// A cut lasts until it has turned no request away for this long.
const CALM: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Patience {
    /// A bit for each of the last replies to requests that had waited, set if its client had left.
    wasted: u16,
    /// The shortened wait, and when it last mattered.
    cut: Option<(Duration, Instant)>,
}

impl Patience {
    pub fn limit(&self, now: Instant) -> Duration {
        self.cut.filter(|(_, used)| now - *used < CALM).map_or(LONGEST, |(limit, _)| limit)
    }

    /// Notes that a request has waited for as long as it may.
    pub fn ran_out(&mut self, now: Instant) {
        self.cut = self.cut.filter(|(_, used)| now - *used < CALM).map(|(limit, _)| (limit, now));
    }

    /// Takes in a reply to a request that had waited, and gives the new limit if it cuts that.
    pub fn replied(&mut self, waited: Duration, has_left: bool, now: Instant) -> Option<Duration> {
        // It started before the last cut, and says nothing of the present limit.
        if waited > self.limit(now) + SHORTEST {
            return None;
        }
        self.wasted = self.wasted << 1 | u16::from(has_left);
        if self.wasted.count_ones() < WASTED {
            return None;
        }
        let limit = SHORTEST.max(waited / 2);
        *self = Self { wasted: 0, cut: Some((limit, now)) };
        Some(limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn the_wait_is_halved_once_replies_go_to_waste_and_returns_after_the_overload() {
        let (mut patience, start) = (Patience::default(), Instant::now());
        let cuts = Vec::from_iter((0..50).filter_map(|_| patience.replied(SECOND, true, start)));
        assert_eq!(cuts, [SECOND / 2]);
        for second in 0..60 {
            patience.ran_out(start + second * SECOND);
        }
        assert_eq!(patience.limit(start + 60 * SECOND), SECOND / 2);
        patience.ran_out(start + 70 * SECOND);
        assert_eq!(patience.limit(start + 70 * SECOND), LONGEST);
    }

    #[test]
    fn a_few_clients_that_leave_cost_the_others_nothing() {
        let (mut patience, now) = (Patience::default(), Instant::now());
        assert!((0..1000).all(|reply| patience.replied(SECOND, reply % 3 == 0, now).is_none()));
    }
}
