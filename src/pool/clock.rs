//! A pool's clock: tokio's, or a cheaper way to read the same time.
//!
//! Each task is timed three times, and the system's clock would be a third of what a brief one costs.
//! So for some 50 µs after a thread has read that clock, it adds what the processor's time-stamp
//! counter has counted since. No error outlives the next true reading, so nothing drifts.

use std::cell::RefCell;
use std::sync::LazyLock;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::Instant;

use crate::sched::Time;

/// For how many ticks of the counter a reading of the system's clock serves.
const FRESH_TICKS: u64 = 1 << 17;
/// A reading that took more ticks than this was interrupted, so its moment is not known.
const LONGEST_READING: u64 = 1 << 11;
/// The length of a tick is measured over at least so many nanoseconds.
const SHORTEST_BASELINE: u64 = 1_000_000;
/// Lengths of a tick are in nanoseconds, with so many binary places.
const PLACES: u32 = 32;
/// No steady counter is slower than 500 MHz.
const LONGEST_TICK: u64 = 2 << PLACES;

static ORIGIN: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);

thread_local! {
    static ESTIMATOR: RefCell<Estimator> = const { RefCell::new(Estimator::NEW) };
}

pub struct Clock {
    epoch: Instant,
    /// The epoch as a time since [`ORIGIN`], if this clock uses the counter.
    counted_epoch: Option<Time>,
}

impl Clock {
    pub fn new(runtime: &Handle) -> Self {
        // Only a `current_thread` runtime can have its time paused, and nothing tells when it is.
        if runtime.runtime_flavor() == RuntimeFlavor::CurrentThread || !counter::is_steady() {
            return Self { epoch: Instant::now(), counted_epoch: None };
        }
        let since_origin = ORIGIN.elapsed();
        let counted_epoch = Some(Time::default() + since_origin);
        Self { epoch: Instant::from_std(*ORIGIN + since_origin), counted_epoch }
    }

    #[inline]
    pub fn now(&self) -> Time {
        match self.counted_epoch {
            Some(epoch) => Time(since_origin().nanos_since(epoch) as i64),
            None => Time::default() + self.epoch.elapsed(),
        }
    }

    pub fn instant(&self, time: Time) -> Instant {
        self.epoch + time.since(Time::default())
    }
}

#[inline]
fn since_origin() -> Time {
    let ticks = counter::read();
    ESTIMATOR.with_borrow(|estimator| estimator.time_at(ticks)).unwrap_or_else(|| read_anew(ticks))
}

#[inline(never)]
fn read_anew(ticks_before: u64) -> Time {
    let reading = Reading { time: Time::default() + ORIGIN.elapsed(), ticks: counter::read() };
    ESTIMATOR.with_borrow_mut(|estimator| estimator.note(ticks_before, reading));
    reading.time
}

/// What the system's clock said, and the counter just after.
#[derive(Clone, Copy)]
struct Reading {
    time: Time,
    ticks: u64,
}

/// Tells the time from the counter, for one thread.
struct Estimator {
    /// The latest reading and the length of a tick, if that is known.
    latest: Option<(Reading, u64)>,
    /// Where the next measurement of a tick's length starts.
    baseline: Option<Reading>,
}

impl Estimator {
    const NEW: Self = Self { latest: None, baseline: None };

    /// `None` if the system's clock must be read, as it must after any jump of the counter.
    #[inline]
    fn time_at(&self, ticks: u64) -> Option<Time> {
        let (reading, tick) = self.latest?;
        let passed = ticks.wrapping_sub(reading.ticks);
        (passed < FRESH_TICKS).then(|| Time(reading.time.0 + ((passed * tick) >> PLACES) as i64))
    }

    fn note(&mut self, ticks_before: u64, reading: Reading) {
        let mut tick = self.latest.map(|(_, tick)| tick);
        if reading.ticks.wrapping_sub(ticks_before) > LONGEST_READING {
            return;
        }
        let baseline = self.baseline.get_or_insert(reading);
        let nanos = reading.time.nanos_since(baseline.time);
        if nanos >= SHORTEST_BASELINE {
            let ticks = reading.ticks.wrapping_sub(baseline.ticks);
            let measured = (u128::from(nanos) << PLACES).checked_div(ticks.into());
            tick = measured.filter(|tick| *tick <= LONGEST_TICK.into()).map(|tick| tick as u64);
            *baseline = reading;
        }
        self.latest = tick.map(|tick| (reading, tick));
    }
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
mod counter {
    use std::arch::x86_64::__cpuid;
    use std::sync::LazyLock;

    pub use safe_arch::read_timestamp_counter as read;

    /// Whether the processor says that its counter keeps one rate at any speed, and while asleep.
    pub fn is_steady() -> bool {
        const POWER_MANAGEMENT: u32 = 0x8000_0007;
        const INVARIANT_TSC: u32 = 1 << 8;
        static IS_STEADY: LazyLock<bool> = LazyLock::new(|| {
            let last_leaf = __cpuid(0x8000_0000).eax;
            last_leaf >= POWER_MANAGEMENT && __cpuid(POWER_MANAGEMENT).edx & INVARIANT_TSC != 0
        });
        *IS_STEADY
    }
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
mod counter {
    pub fn read() -> u64 {
        unreachable!("there is no steady counter")
    }

    pub fn is_steady() -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads the clock at this time, with a counter of 4 GHz that is so many ticks ahead.
    fn read(estimator: &mut Estimator, nanos: i64, ahead: u64) -> u64 {
        let ticks = 4 * nanos as u64 + ahead;
        estimator.note(ticks.saturating_sub(100), Reading { time: Time(nanos), ticks });
        ticks
    }

    fn calibrated() -> (Estimator, u64) {
        let mut estimator = Estimator::NEW;
        for nanos in [0, 900_000] {
            let ticks = read(&mut estimator, nanos, 0);
            assert_eq!(estimator.time_at(ticks), None, "the length of a tick is not known yet");
        }
        let ticks = read(&mut estimator, 1_000_000, 0);
        (estimator, ticks)
    }

    #[test]
    fn the_counter_tells_the_time_only_just_after_a_reading() {
        let (estimator, ticks) = calibrated();
        assert_eq!(estimator.time_at(ticks + 4000), Some(Time(1_001_000)));
        assert_eq!(estimator.time_at(ticks + FRESH_TICKS), None);
        assert_eq!(estimator.time_at(ticks - 1), None);
    }

    #[test]
    fn a_reading_that_was_interrupted_is_not_built_on() {
        let (mut estimator, ticks) = calibrated();
        let after = ticks + 40_000_000;
        estimator.note(ticks + FRESH_TICKS, Reading { time: Time(1_040_000), ticks: after });
        assert_eq!(estimator.time_at(after), None);
    }

    #[test]
    fn a_counter_that_jumps_or_stands_still_misleads_only_until_the_next_baseline() {
        let (mut estimator, ticks) = calibrated();
        estimator.note(ticks, Reading { time: Time(5_000_000), ticks: ticks + 1 });
        assert_eq!(estimator.time_at(ticks + 2), None);
        read(&mut estimator, 6_000_000, 1 << 50);
        let ticks = read(&mut estimator, 7_000_000, 1 << 50);
        assert_eq!(estimator.time_at(ticks + 4000), Some(Time(7_001_000)));
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn the_clock_agrees_with_the_systems() {
        const SLACK: std::time::Duration = std::time::Duration::from_micros(20);
        let (clock, began) = (Clock::new(&Handle::current()), Instant::now());
        while began.elapsed().as_millis() < 20 {
            let (before, now, after) = (Instant::now(), clock.instant(clock.now()), Instant::now());
            assert!((before - SLACK..after + SLACK).contains(&now), "{before:?}, {now:?}");
        }
    }
}
