//! Tells failures that the limit causes from those that a downstream has anyway.

use super::measure::Call;

/// The evidence, as a log-likelihood ratio, that makes a burst. Where failures are rare it takes two
/// that are close together, and one under a limit that is on trial.
const BURST: f64 = 7.0;
const BURST_ON_TRIAL: f64 = 4.9;
/// The usual share of failures is an average of so many calls. With fewer, a share of 1% would often
/// be taken for far less, and chance would pass for a burst.
const MEMORY: f64 = 3000.0;
/// The bounds on that share.
const RAREST: f64 = 0.001;
const COMMONEST: f64 = 0.6;
/// A share above this is taken as usual only once halving the limit has not helped, and then fades
/// with each call. Under a rate limit that many pools share, even a low limit meets refusals.
const PLAUSIBLE: f64 = 0.07;
const FADING: f64 = 0.9997;
/// It must also come in this many waves, since a crowd that starts together is refused together.
const WAVES: f64 = 3.0;

/// A cumulative-sum test of each call against the usual share of failures.
#[derive(Debug)]
pub struct Failures {
    usual: f64,
    /// The calls that `usual` rests on.
    calls: f64,
    evidence: f64,
    spell: Option<Spell>,
}

/// The time from a burst until answers have outweighed it.
#[derive(Debug)]
struct Spell {
    /// The pool's level, and the calls that were running, as it began.
    level: f64,
    running: f64,
    /// The calls since then that ended with half as many running, and how many of those failed.
    calls: f64,
    failed: f64,
    /// Those of the failures that began after the one before had ended, and when the last one ended.
    waves: f64,
    wave_at: f64,
}

impl Spell {
    fn new(level: f64, running: f64) -> Self {
        Self { level, running, calls: 0.0, failed: 0.0, waves: 0.0, wave_at: 0.0 }
    }
}

#[derive(Debug, PartialEq)]
pub enum Finding {
    Nothing,
    /// The call failed, and so many others have that the limit may be the cause.
    Burst,
    /// A share of calls fails at half the limit too, so this level was not the cause.
    Unrelated {
        level: f64,
    },
}

impl Failures {
    pub fn new() -> Self {
        Self { usual: 0.03, calls: 30.0, evidence: 0.0, spell: None }
    }

    /// Takes in a call of a pool that is at `level`, and cannot go under `min`.
    pub fn observe(&mut self, call: &Call, level: f64, min: f64, on_trial: bool) -> Finding {
        let (usual, burst, running) = (self.usual, 0.2 + 1.2 * self.usual, call.running as f64);
        let odds = if call.failed { burst / usual } else { (1.0 - burst) / (1.0 - usual) };
        // Where failures are common, so are runs of them, and a wide pool meets more such runs.
        let doubt = 60.0 * usual.min(0.1) + running.ln() * (100.0 * (usual - RAREST)).min(1.0);
        self.evidence = (self.evidence + odds.ln()).clamp(0.0, BURST + doubt);
        self.spell.take_if(|_| self.evidence == 0.0);
        if let Some(spell) = &mut self.spell
            && running <= (spell.running / 2.0).max(min)
        {
            (spell.calls, spell.failed) =
                (spell.calls + 1.0, spell.failed + f64::from(call.failed));
            if call.failed && call.now - call.took >= spell.wave_at {
                (spell.waves, spell.wave_at) = (spell.waves + 1.0, call.now);
            }
            let (share, level) = (spell.failed / spell.calls, spell.level);
            if share > COMMONEST && spell.calls >= 10.0 {
                // This is an outage, or the limit is still far too high.
                *spell = Spell::new(level, running);
            } else if spell.calls - spell.failed >= 30.0
                && spell.failed >= 4.0
                && spell.waves >= WAVES
            {
                *self = Self { usual: share.min(COMMONEST), calls: 100.0, ..Self::new() };
                return Finding::Unrelated { level };
            }
        }
        if !call.failed || self.evidence < doubt + if on_trial { BURST_ON_TRIAL } else { BURST } {
            return Finding::Nothing;
        }
        self.spell.get_or_insert(Spell::new(level, running));
        Finding::Burst
    }

    /// Takes in a call that was made under a limit too low to be the cause of a failure.
    pub fn learn(&mut self, call: &Call) {
        self.calls = (self.calls + 1.0).min(MEMORY);
        let usual = self.usual + (f64::from(u8::from(call.failed)) - self.usual) / self.calls;
        self.usual = usual.clamp(RAREST, PLAUSIBLE.max(self.usual * FADING));
    }

    /// Takes back what made failures look usual, since they have held the pool.
    pub fn doubt_usual(&mut self) {
        self.usual = self.usual.min(Self::new().usual);
        self.spell = self.spell.take().map(|spell| Spell::new(spell.level, spell.running));
    }

    /// Whether the answers since the last burst have outweighed it.
    pub fn have_stopped(&self) -> bool {
        self.spell.is_none()
    }
}
