//! The calls that ended under one limit, and how they compare with those under another.
//!
//! Where short and long tasks share a pool, an average mostly tells how many long ones happened to
//! end. So calls that fall into two kinds are compared kind by kind.

use std::ops::{Add, Sub};
use std::time::Duration;

use super::measure::{Call, GRAIN, duration};

/// Run times are sorted into bins of this width, which reach from `GRAIN` to hours.
const BIN: f64 = 0.5;
const BINS: usize = 40;
/// Two kinds are at least this far apart, and this many times the spread within them. Few calls
/// leave gaps by chance, so the distance grows by this over their number.
const APART: f64 = 1.0;
const APART_SPREADS: f64 = 4.0;
const FEW_APART: f64 = 10.0;
/// The least spread that is believed of a kind, and the fewest calls that measure one.
const LEAST_SPREAD: f64 = 0.05;
const KIND_CALLS: f64 = 6.0;
/// The standard errors by which the share of long calls may differ by chance.
const CHANCE: f64 = 3.0;
/// The standard errors by which the short calls alone, or the slow ones alone, show a rise.
const SHORT_SURE: f64 = 2.0;
const SLOW_SURE: f64 = 1.5;
/// The standard error that is added where the long calls cannot be compared.
const MISSING: f64 = 0.1;
/// The first calls to end are the short ones. So a window says nothing of long calls unless it was
/// watched for this share of their length.
const SEEN: f64 = 0.4;

/// A pool is full if this share of its calls, and so many, end with every worker busy.
const FULL: f64 = 0.35;
const FULL_CALLS: f64 = 4.0;

/// The count, the sum and the sum of squares of some logarithms of run times.
#[derive(Debug, Clone, Copy, Default)]
struct Logs(f64, f64, f64);

impl Logs {
    fn mean(self) -> f64 {
        self.1 / self.0
    }

    /// The sum of the squared distances from the mean.
    fn scatter(self) -> f64 {
        (self.2 - self.1 * self.1 / self.0.max(1.0)).max(0.0)
    }
}

impl Add for Logs {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1, self.2 + other.2)
    }
}

impl Sub for Logs {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0, self.1 - other.1, self.2 - other.2)
    }
}

/// A window that is still being filled.
#[derive(Debug)]
pub struct Tally {
    pub so_far: Window,
    bins: [Logs; BINS],
}

impl Default for Tally {
    fn default() -> Self {
        Self { so_far: Window::default(), bins: [Logs::default(); BINS] }
    }
}

impl Tally {
    /// Takes in a call that ended under this limit, with the size of its crowd if any.
    pub fn add(&mut self, call: &Call, crowd: usize, limit: usize) {
        self.so_far.crowded += f64::from(crowd >= limit);
        self.so_far.running += call.running as f64;
        self.so_far.full += f64::from(call.running >= limit);
        if call.failed {
            self.so_far.failed += 1.0;
        } else {
            self.add_answers(call.took, 1.0);
        }
    }

    /// Takes in so many calls of one length.
    pub fn add_answers(&mut self, took: f64, count: f64) {
        let (window, time) = (&mut self.so_far, took + GRAIN);
        let log = time.ln();
        let bin = &mut self.bins[(((log - GRAIN.ln()) / BIN) as usize).min(BINS - 1)];
        let logs = Logs(count, count * log, count * log * log);
        (*bin, window.all) = (*bin + logs, window.all + logs);
        let ([a, b], [c, d, e], time, square) =
            (window.times, window.squares, count * time, count * time * time);
        window.times = [a + time, b + time * log];
        window.squares = [c + square, d + square * log, e + square * log * log];
    }

    /// Adds to the time for which calls have been watched.
    pub fn watch(&mut self, seconds: f64) {
        self.so_far.seconds += seconds;
    }

    /// Makes the answers so far count for this share of what they did.
    #[cfg(feature = "daemon")]
    pub fn fade(&mut self, kept: f64) {
        let Window { all, times, squares, .. } = &mut self.so_far;
        let logs = self.bins.iter_mut().chain([all]).flat_map(|Logs(a, b, c)| [a, b, c]);
        logs.chain(times).chain(squares).for_each(|sum| *sum *= kept);
    }

    /// The window, split where that leaves the least scatter if its calls are of two kinds.
    pub fn window(&self) -> Window {
        let (all, mut short) = (self.so_far.all, Logs::default());
        let splits = self.bins.iter().filter(|bin| bin.0 > 0.0).map(|bin| {
            short = short + *bin;
            [short, all - short]
        });
        let scatter = |[short, long]: &[Logs; 2]| short.scatter() + long.scatter();
        let best = splits
            .filter(|[_, long]| long.0 > 0.5)
            .min_by(|a, b| scatter(a).total_cmp(&scatter(b)));
        let kinds = best.filter(|kinds @ [short, long]| {
            long.mean() - short.mean()
                > (APART + FEW_APART / all.0).max(APART_SPREADS * (scatter(kinds) / all.0).sqrt())
        });
        Window { kinds, ..self.so_far }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Window {
    all: Logs,
    /// The short calls and the long ones, if there is a gap between them.
    kinds: Option<[Logs; 2]>,
    failed: f64,
    /// Sums of the time, and of its square, multiplied by rising powers of its logarithm.
    times: [f64; 2],
    squares: [f64; 3],
    running: f64,
    /// The calls that ended with every worker busy.
    full: f64,
    /// Those that were running when the limit turned a task away.
    crowded: f64,
    /// How long the calls were watched for.
    pub seconds: f64,
}

/// The logarithm of a ratio of run times, and its standard error.
#[derive(Debug, Clone, Copy)]
pub struct Change {
    pub rise: f64,
    pub error: f64,
}

impl Change {
    /// The rise, less so many standard errors.
    pub fn at_least(self, errors: f64) -> f64 {
        self.rise - errors * self.error
    }
}

impl Window {
    pub fn answered(&self) -> f64 {
        self.all.0
    }

    pub fn calls(&self) -> f64 {
        self.answered() + self.failed
    }

    pub fn log_time(&self) -> f64 {
        self.all.mean()
    }

    /// Like [`Self::log_time`], but of the short kind alone.
    pub fn short_log_time(&self) -> f64 {
        self.kinds.map_or(self.all, |[short, _]| short).mean()
    }

    /// The typical run time in seconds, if each call counts by its length.
    pub fn lag(&self) -> f64 {
        self.weighted().0.exp()
    }

    /// The variance of the logarithms of the run times.
    pub fn variance(&self) -> f64 {
        self.all.scatter() / self.answered()
    }

    /// Whether there are two kinds, and enough of each to know its run time within this error.
    pub fn has_both_kinds(&self, error: f64) -> bool {
        let is_known = |kind: &Logs| kind.0 >= KIND_CALLS && kind.scatter().sqrt() / kind.0 < error;
        self.kinds.is_some_and(|kinds| kinds.iter().all(is_known))
    }

    /// How many ran at once, on average.
    pub fn running(&self) -> f64 {
        self.running / self.calls()
    }

    /// The share of the busy workers' time that went to these calls. By Little's law it is 1, unless
    /// workers are sinking into longer calls that have yet to end.
    pub fn share_of_time(&self) -> f64 {
        self.times[0] / (self.seconds * self.running())
    }

    /// Whether the limit often kept a task waiting, or turned any away.
    pub fn is_full(&self) -> bool {
        self.full >= (FULL * self.calls()).max(FULL_CALLS) || self.crowded >= FULL_CALLS
    }

    /// Whether most of its calls ran while a task was turned away.
    pub fn is_crowded(&self) -> bool {
        2.0 * self.crowded > self.calls()
    }

    /// Whether it has only the first calls of a crowd, which are the quickest.
    pub fn has_part_of_crowd(&self) -> bool {
        self.crowded > 0.0 && self.calls() < self.running()
    }

    /// How many ran at once and how long they took, for people.
    pub fn summary(&self) -> (usize, Duration) {
        (self.running().round() as usize, duration(self.log_time()))
    }

    /// How much longer these calls took than the others. Calls are known to have this variance.
    pub fn slower_than(&self, other: &Self, variance: f64) -> Change {
        self.by_kind(other).unwrap_or_else(|| Change {
            rise: self.log_time() - other.log_time(),
            error: variance.max(self.variance()).sqrt() * self.sampling(other),
        })
    }

    /// The standard error of a difference between the two windows, for each unit of spread.
    fn sampling(&self, other: &Self) -> f64 {
        (1.0 / self.answered() + 1.0 / other.answered()).sqrt()
    }

    /// How much worse these calls fared than the others, by their run times and their failures.
    pub fn worse_than(&self, other: &Self, variance: f64) -> Change {
        let mut change = self.slower_than(other, variance);
        if self.by_kind(other).is_none() && other.seconds > SEEN * self.lag() {
            // Where quick calls never queue and slow ones do, only the slow ones show it.
            let ((ours, our_variance), (theirs, variance)) = (self.weighted(), other.weighted());
            let variance = variance.max(our_variance * self.answered() / other.answered());
            change.rise =
                change.rise.max(ours - theirs - SLOW_SURE * (our_variance + variance).sqrt());
        }

        // Failures count double, but only those that chance does not explain.
        let tries = |it: &Self| (it.calls() / it.answered()).ln();
        let variance = |it: &Self| it.failed / it.calls() / it.answered();
        let failing = tries(self) - tries(other);
        if failing > 2.0 * (variance(self) + variance(other)).sqrt() {
            change.rise += 2.0 * failing;
        }
        change
    }

    /// The change in the mean run time, had both windows the same mix of short and long calls. There
    /// is none unless their mixes are alike, since an overload can itself make some calls long.
    fn by_kind(&self, other: &Self) -> Option<Change> {
        let (ours, mut theirs) = (self.kinds_like(other)?, other.kinds_like(self)?);
        let (count, other_count) = (self.answered(), other.answered());
        let share = (ours[1].0 + theirs[1].0) / (count + other_count);
        let chance = CHANCE * (share * (1.0 - share)).sqrt() * self.sampling(other);
        let long_times = other.seconds / ours[1].mean().exp();
        let came_first = theirs[1].0 == 0.0 && ours[1].0 < 2.0 * ours[0].0 && long_times < 2.0;
        if (ours[1].0 / count - theirs[1].0 / other_count).abs() > chance && !came_first {
            return None;
        }
        if theirs[0].0 * ours[0].0 > 0.0 && long_times < SEEN {
            theirs[1] = Logs::default();
        }

        let scatter: f64 = ours.iter().chain(&theirs).map(|kind| kind.scatter()).sum();
        let pooled = (scatter / (count + other_count - 4.0).max(1.0)).max(LEAST_SPREAD.powi(2));
        // Each kind's change, and the time that its calls took in all.
        let [short, long] = [0, 1].map(|kind| {
            let (ours, theirs, both) = (ours[kind], theirs[kind], ours[kind] + theirs[kind]);
            let variance = (ours.scatter() + theirs.scatter() + 2.0 * pooled) / both.0;
            let error = (variance * (1.0 / ours.0 + 1.0 / theirs.0)).sqrt();
            let change = Change { rise: ours.mean() - theirs.mean(), error };
            (ours.0 * theirs.0 > 0.0).then(|| (change, both.0 * both.mean().exp()))
        });
        let Some(((short, short_time), (long, long_time))) = short.zip(long) else {
            let (only, _) = short.or(long)?;
            let missing = if long.is_none() { MISSING } else { 0.0 };
            return Some(Change { error: only.error.hypot(missing), ..only });
        };
        let weight = long_time / (short_time + long_time);
        let rise = (1.0 - weight) * short.rise + weight * long.rise;
        let error = ((1.0 - weight) * short.error).hypot(weight * long.error);
        // Short calls that wait behind long ones pass for long, and so hide the rise of that kind.
        let is_waiting = short.rise > rise && short.at_least(SHORT_SURE) > 0.0;
        Some(if is_waiting { short } else { Change { rise, error } })
    }

    /// The two kinds, or else all the calls as the one of the other window's that they resemble.
    fn kinds_like(&self, other: &Self) -> Option<[Logs; 2]> {
        self.kinds.or_else(|| {
            let [short, long] = other.kinds?.map(Logs::mean);
            let spread = self.variance().sqrt();
            let mut kinds = [Logs::default(); 2];
            kinds[usize::from(2.0 * self.log_time() > short + long)] = self.all;
            (APART_SPREADS * spread < long - short).then_some(kinds)
        })
    }

    /// The logarithm of [`Self::lag`], and the variance of that estimate.
    fn weighted(&self) -> (f64, f64) {
        let ([time, log_time], [square, log_square, log_log_square]) = (self.times, self.squares);
        let mean = log_time / time;
        let spread = log_log_square - 2.0 * mean * log_square + mean * mean * square;
        (mean, spread.max(0.0) / (time * time))
    }
}
