//! A fixed-size record of how long things took.

use std::time::Duration;

/// Each doubling of time is split in 2^3 buckets, so a quantile is right to within an eighth.
const SPLIT: u32 = 3;
/// Times are counted in units of 2^6 ns.
const UNIT: u32 = 6;
/// Enough for 39 hours; longer times go in the last.
const BUCKETS: usize = 39 << SPLIT;

/// A distribution of times since the pool was built. Swaps do not reset it.
#[derive(Clone, PartialEq, Eq)]
pub struct Histogram {
    counts: Box<[u64; BUCKETS]>,
    nanos: u128,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { counts: Box::new([0; BUCKETS]), nanos: 0 }
    }
}

/// The least time that lies above the buckets before this one.
fn lower_bound(bucket: usize) -> Duration {
    let (doublings, step) = (bucket as u32 >> SPLIT, bucket as u64 % (1 << SPLIT));
    let units = if doublings == 0 { step } else { ((1 << SPLIT) + step) << (doublings - 1) };
    Duration::from_nanos(units << UNIT)
}

impl Histogram {
    #[inline]
    pub(crate) fn record(&mut self, nanos: u64) {
        let units = nanos >> UNIT;
        let shift = (units | 1 << SPLIT).ilog2() - SPLIT;
        let bucket = ((shift as usize) << SPLIT) + (units >> shift) as usize;
        self.counts[bucket.min(BUCKETS - 1)] += 1;
        self.nanos += u128::from(nanos);
    }

    pub(super) fn add(&mut self, other: &Histogram) {
        self.counts.iter_mut().zip(*other.counts).for_each(|(count, more)| *count += more);
        self.nanos += other.nanos;
    }

    /// How many times were recorded.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// All the recorded times together.
    pub fn sum(&self) -> Duration {
        Duration::from_nanos_u128(self.nanos)
    }

    /// The mean, or `None` if nothing was recorded.
    pub fn mean(&self) -> Option<Duration> {
        self.nanos.checked_div(self.count().into()).map(Duration::from_nanos_u128)
    }

    /// The time that the share `q` (0 to 1) of the records stayed under, to within an eighth, or
    /// `None` if nothing was recorded.
    pub fn quantile(&self, q: f64) -> Option<Duration> {
        let rank = (q.min(1.0) * self.count() as f64).ceil().max(1.0) as u64;
        let mut seen = 0;
        let bucket = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank
        })?;
        Some((lower_bound(bucket) + lower_bound(bucket + 1)) / 2)
    }

    /// Each bucket's upper bound and its own count, from short to long.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> + '_ {
        self.counts.iter().enumerate().map(|(bucket, count)| (lower_bound(bucket + 1), *count))
    }

    /// What was recorded after an earlier snapshot of the same histogram.
    #[must_use]
    pub fn since(&self, earlier: &Histogram) -> Histogram {
        let counts = std::array::from_fn(|i| self.counts[i].saturating_sub(earlier.counts[i]));
        Self { counts: Box::new(counts), nanos: self.nanos.saturating_sub(earlier.nanos) }
    }
}

impl std::fmt::Debug for Histogram {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Histogram")
            .field("count", &self.count())
            .field("p50", &self.quantile(0.5))
            .field("p99", &self.quantile(0.99))
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_lands_between_the_bounds_of_its_bucket() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let nanos = random.u64(..1 << 47) >> random.u32(..47);
            let mut histogram = Histogram::default();
            histogram.record(nanos);
            let bucket = histogram.buckets().position(|(_, count)| count == 1).unwrap();
            let time = Duration::from_nanos(nanos);
            assert!((lower_bound(bucket)..lower_bound(bucket + 1)).contains(&time), "{time:?}");
        }
    }

    #[test]
    fn quantiles_are_right_to_within_an_eighth() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.quantile(0.5), None);
        (1..=1000).for_each(|millis| histogram.record(millis * 1_000_000));
        for (q, seconds) in [(0.0, 0.001), (0.5, 0.5), (0.99, 0.99), (1.0, 1.0)] {
            let found = histogram.quantile(q).unwrap().as_secs_f64();
            assert!((found / seconds - 1.0).abs() < 0.125, "{q}: {found}");
        }
        assert_eq!(histogram.mean(), Some(Duration::from_micros(500_500)));
    }
}
