//! The time limits of a request, on one timer that lasts as long as its connection.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// How often a request that waits looks at what cannot wake it.
pub const CHECK: Duration = Duration::from_millis(250);

/// The time that a client earns with each byte, so one that stays below 500 bytes a second runs out.
const EARNED_BY_BYTE: Duration = Duration::from_millis(2);

/// A daemon that was frozen wakes to find a limit passed, and has yet to read what came meanwhile.
const LAST_LOOK: Duration = Duration::from_millis(20);

/// It is set again only for an earlier deadline or once it has rung, so most requests never touch
/// the runtime's timers.
pub struct Alarm(Pin<Box<Sleep>>);

impl Alarm {
    pub fn new() -> Self {
        Self(Box::pin(sleep(CHECK)))
    }

    pub fn poll_until(&mut self, deadline: Instant, cx: &mut Context<'_>) -> Poll<()> {
        if deadline < self.0.deadline() {
            self.0.as_mut().reset(deadline);
        }
        ready!(self.0.as_mut().poll(cx));
        if self.0.deadline() == deadline {
            return Poll::Ready(());
        }
        self.0.as_mut().reset(deadline);
        self.0.as_mut().poll(cx)
    }
}

/// Who keeps a request waiting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Party {
    Client,
    Upstream,
}

/// Charges each wait to whoever caused it. It is told the time.
pub struct Clock {
    /// How long the upstream may be silent.
    pub upstream_limit: Duration,
    client_limit: Duration,
    /// How long the client has kept the gate waiting, less what it has earned.
    pub client_debt: Duration,
    /// The time that says nothing of the upstream's speed.
    idle_time: Duration,
    /// Whether all time is such from now on, as within an event stream.
    is_endless: bool,
    awaited: Party,
    last_note: Instant,
    last_progress: Instant,
    last_look: Option<Instant>,
}

impl Clock {
    pub fn new(upstream_limit: Duration, client_limit: Duration, now: Instant) -> Self {
        Self {
            upstream_limit,
            client_limit,
            client_debt: Duration::ZERO,
            idle_time: Duration::ZERO,
            is_endless: false,
            awaited: Party::Upstream,
            last_note: now,
            last_progress: now,
            last_look: None,
        }
    }

    /// Whether the request is not waiting for the upstream to do its work.
    pub fn is_idle(&self) -> bool {
        self.is_endless || self.awaited == Party::Client
    }

    /// How long it has been [idle](Self::is_idle) in all, the present wait included.
    pub fn idle_time(&self, now: impl FnOnce() -> Instant) -> Duration {
        self.idle_time + if self.is_idle() { now() - self.last_note } else { Duration::ZERO }
    }

    /// Takes in the head of a reply that may never end, and may be silent for `limit`.
    pub fn begin_endless(&mut self, limit: Duration, now: Instant) {
        self.note(0, self.awaited, now);
        (self.is_endless, self.upstream_limit) = (true, self.upstream_limit.max(limit));
    }

    /// Takes in the bytes that have `moved` since the last call, and who is awaited now. It gives
    /// the time to ask again, or `None` if the awaited party is out of time.
    pub fn note(&mut self, moved: usize, awaited: Party, now: Instant) -> Option<Instant> {
        if self.awaited == Party::Client {
            self.client_debt += now - self.last_note;
        }
        self.idle_time = self.idle_time(|| now);
        if moved > 0 || awaited != self.awaited {
            let earned = EARNED_BY_BYTE.saturating_mul(moved.try_into().unwrap_or(u32::MAX));
            self.client_debt = self.client_debt.saturating_sub(earned);
            self.last_progress = now;
        }
        (self.awaited, self.last_note) = (awaited, now);
        let deadline = match awaited {
            Party::Client => now + self.client_limit.saturating_sub(self.client_debt),
            Party::Upstream => self.last_progress + self.upstream_limit,
        };
        if now < deadline {
            self.last_look = None;
            return Some(deadline);
        }
        Some(*self.last_look.get_or_insert(now + LAST_LOOK)).filter(|look| now < *look)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The second in which time runs out, if so many bytes move in each.
    fn runs_out(awaited: Party, bytes: usize) -> Option<u32> {
        let start = Instant::now();
        let mut clock = Clock::new(30 * SECOND, 60 * SECOND, start);
        (0..1000).find(|second| {
            let now = start + *second * SECOND;
            clock.note(bytes, awaited, now);
            clock.note(0, awaited, now + LAST_LOOK).is_none()
        })
    }

    #[test]
    fn a_client_that_stalls_or_trickles_runs_out_of_time_and_a_steady_one_does_not() {
        assert_eq!(runs_out(Party::Client, 0), Some(60));
        assert_eq!(runs_out(Party::Client, 1), Some(61));
        assert_eq!(runs_out(Party::Client, 500), None);
    }

    #[test]
    fn the_upstream_runs_out_of_time_only_by_silence() {
        assert_eq!(runs_out(Party::Upstream, 0), Some(30));
        assert_eq!(runs_out(Party::Upstream, 1), None);
    }
}
