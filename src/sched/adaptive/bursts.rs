//! A burst of failures, the lone failure that counts as one, and the rest from trials that follows.

use super::measure::Call;

/// After a trial that brought failures, none runs for this many times as long as they lasted, up to
/// so many seconds. They last long where each is answered with a Retry-After.
const RESPITE: f64 = 20.0;
const LONGEST_RESPITE: f64 = 600.0;
/// The same factor for a pool that is far under its earlier level.
const RESPITE_AFTER_FALL: f64 = 4.0;
/// A pool that runs nothing for so many seconds after a failure was held by it.
const HELD: f64 = 0.5;

#[derive(Debug, Clone, Copy)]
pub struct Burst {
    /// The calls that were running as it began, and whether that was more than is proven.
    pub running: usize,
    pub on_trial: bool,
    pub first_at: f64,
    pub last_at: f64,
}

impl Burst {
    pub fn new(call: &Call, on_trial: bool) -> Self {
        Self { running: call.running, on_trial, first_at: call.now, last_at: call.now }
    }

    /// The seconds without a trial, after one brought this burst and it is over `now`.
    pub fn respite(&self, now: f64, has_fallen: bool) -> f64 {
        let factor = if has_fallen { RESPITE_AFTER_FALL } else { RESPITE };
        (factor * (now - self.first_at)).min(LONGEST_RESPITE)
    }
}

/// One refusal with a Retry-After stops the pool before there can be a burst, so it counts as one.
#[derive(Debug, Default)]
pub struct Holds {
    /// A failure in a full pool or on trial, until a call that began after it has ended.
    suspect: Option<Burst>,
    last_end: f64,
}

impl Holds {
    /// Takes in a call. If it is the first after a hold, gives the failure that brought the hold.
    pub fn observe(&mut self, call: &Call, limit: usize, on_trial: bool) -> Option<Burst> {
        let began = call.now - call.took;
        let stood_still = began - std::mem::replace(&mut self.last_end, call.now) > HELD;
        let cause = self.suspect.take_if(|it| began >= it.first_at).filter(|_| stood_still);
        if call.failed && (on_trial || call.running >= limit) {
            self.suspect.get_or_insert(Burst::new(call, on_trial));
        }
        cause
    }
}
