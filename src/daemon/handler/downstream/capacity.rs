//! Finds how many calls a downstream takes at once, where each call too many costs a pause. It is
//! part of rule 1, does no I/O, and is told the time.

use std::time::{Duration, Instant};

/// The limit rests for so many times the pause, which is about what trials then cost of the time.
const PAUSES_OF_REST: u32 = 10;
const MAX_REST: Duration = Duration::from_secs(600);
/// A pause that comes this long after the last one's rest would have ended is unrelated to it.
const MEMORY: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Capacity(Option<Pause>);

/// The latest pause that a refusal asked for.
struct Pause {
    until: Instant,
    rest_until: Instant,
    /// The calls that the downstream had taken.
    taken: usize,
    /// The limit as it began, if that had risen past what was taken before the previous pause.
    risen_to: Option<usize>,
}

impl Capacity {
    /// Takes in a refusal that asks for a pause, under `limit`, while `taken` other calls run.
    pub fn refused(&mut self, taken: usize, limit: usize, pause: Duration, now: Instant) {
        let (until, rest) = (now + pause, (PAUSES_OF_REST * pause).min(MAX_REST));
        let (until, risen_to) = match self.0.take().filter(|last| now < last.rest_until + MEMORY) {
            Some(same) if now < same.until => (until.max(same.until), same.risen_to),
            Some(last) if limit > last.taken => (until, Some(limit)),
            _ => (until, None),
        };
        self.0 = Some(Pause { until, rest_until: until + rest, taken, risen_to });
    }

    /// The limit that is not to be passed for now, and until when. A downstream that took fewer
    /// than half of what it could have been sent has some other reason, such as a quota.
    pub fn ceiling(&self, now: Instant) -> Option<(usize, Instant)> {
        let Pause { rest_until, taken, risen_to, .. } = *self.0.as_ref()?;
        (now < rest_until && 2 * taken >= risen_to?).then_some((taken, rest_until))
    }
}
