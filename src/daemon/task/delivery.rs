//! How long an outcome is offered to a callback that does not take it.

use std::time::Duration;

use crate::Backoff;

const BACKOFF: Backoff = Backoff { min: Duration::from_secs(1), max: Duration::from_secs(3600) };
/// Long enough for a receiver that breaks on a Friday night.
const PATIENCE: Duration = Duration::from_secs(3 * 86_400);
/// Made however old the outcome is, since the daemon may have been down for most of that time.
const FEWEST_RETRIES: u32 = 10;

/// The wait after try `number` has failed, or `None` if it is time to give up. `age` counts from
/// the first try, `retries` is the callback's own setting, and `jitter` is from 0 to 1.
pub fn next_delivery(
    number: u32,
    age: Duration,
    retries: Option<u32>,
    jitter: f64,
) -> Option<Duration> {
    let goes_on = retries.map_or(age < PATIENCE || number <= FEWEST_RETRIES, |most| number <= most);
    goes_on.then(|| BACKOFF.delay(number, jitter))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tries that are made, and the time from the first to the last.
    fn fail_for_ever(retries: Option<u32>, mut age: Duration) -> (u32, Duration) {
        let (mut number, mut random) = (1, fastrand::Rng::with_seed(1));
        while let Some(delay) = next_delivery(number, age, retries, random.f64()) {
            (number, age) = (number + 1, age + delay);
        }
        (number, age)
    }

    #[test]
    fn an_outcome_is_offered_for_three_days_unless_retries_is_set() {
        let (_, lasted) = fail_for_ever(None, Duration::ZERO);
        assert!((PATIENCE..=PATIENCE + BACKOFF.max).contains(&lasted), "{lasted:?}");
        assert_eq!(fail_for_ever(Some(2), Duration::ZERO).0, 3);
    }

    #[test]
    fn an_outcome_that_outwaited_a_stopped_daemon_still_gets_its_tries() {
        assert_eq!(fail_for_ever(None, 2 * PATIENCE).0, 11);
    }
}
