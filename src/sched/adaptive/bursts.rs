//! A burst of failures, the lone failure that counts as one, and the rest from trials that follows.

use super::measure::Call;

/// After a trial that brought failures, none runs for this many times as long as they lasted, up to
/// so many seconds. They last long where each is answered with a Retry-After.
const RESPITE: f64 = 20.0;
const LONGEST_RESPITE: f64 = 600.0;
/// The same factor for a pool that is far under its earlier level.
const RESPITE_AFTER_FALL: f64 = 4.0;
/// The most lags that it takes a busy pool to see that a burst is over.
const AFTERMATH: f64 = 5.0;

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

    /// How long it cost the pool, if it is seen to be over `now`. An idle time after it is left out.
    pub fn seconds(&self, now: f64, lag: f64) -> f64 {
        now.min(self.last_at + AFTERMATH * lag) - self.first_at
    }
}

/// The seconds without a trial, after one brought a burst of so many.
pub fn respite(seconds: f64, has_fallen: bool) -> f64 {
    let factor = if has_fallen { RESPITE_AFTER_FALL } else { RESPITE };
    (factor * seconds).min(LONGEST_RESPITE)
}

/// One refusal with a Retry-After stops the pool before there can be a burst, so it counts as one.
#[derive(Debug, Default)]
pub struct Holds {
    /// A failure in a full pool or on trial, until a call that began after it has ended.
    suspect: Option<Burst>,
    /// When the last hold that a failure brought ends.
    pub until: f64,
}

impl Holds {
    pub fn observe(&mut self, call: &Call, limit: usize, on_trial: bool) {
        self.suspect.take_if(|it| call.now - call.took >= it.first_at);
        if call.failed && (on_trial || call.running >= limit) {
            self.suspect = Some(Burst::new(call, on_trial));
        }
    }

    /// The failure that brought a hold which has just begun, if any did.
    pub fn take_cause(&mut self) -> Option<Burst> {
        self.suspect.take()
    }
}
