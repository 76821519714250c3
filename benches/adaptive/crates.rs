//! The Rust crates that adapt a limit, with their default settings but the same ceiling.

use std::collections::HashMap;
use std::fmt::Debug;
use std::time::Duration;

use congestion_limiter::aggregation::Percentile;
use congestion_limiter::limiter::{DefaultLimiter, Limiter, Outcome, Token};
use congestion_limiter::limits::{self, LimitAlgorithm, Windowed};
use tokio::runtime::{Builder, Runtime};
use tower_resilience_adaptive::{Aimd, ConcurrencyAlgorithm, Gradient2, Vegas};

use crate::Named;
use crate::measure::Call;
use crate::simulation::rule::{CEILING, Rule};

/// congestion-limiter's `Gradient` is left out: in 0.1.0 it panics at a call quicker than its average.
pub const RULES: [Named; 6] = [
    ("congestion-limiter AIMD", || Congestion::boxed(|| limits::Aimd::new_with_initial_limit(10))),
    ("congestion-limiter Vegas", || {
        Congestion::boxed(|| limits::Vegas::new_with_initial_limit(10))
    }),
    // This is the use of Vegas that the crate's documentation advises.
    ("congestion-limiter windowed Vegas", || {
        Congestion::boxed(|| {
            Windowed::new(limits::Vegas::new_with_initial_limit(10), Percentile::new(0.9))
        })
    }),
    ("tower-resilience AIMD", || Resilience::boxed(Aimd::builder().max_limit(CEILING).build())),
    ("tower-resilience Gradient2", || {
        Resilience::boxed(Gradient2::builder().max_limit(CEILING).build())
    }),
    ("tower-resilience Vegas", || Resilience::boxed(Vegas::builder().max_limit(CEILING).build())),
];

/// A limiter that times calls itself, on a runtime whose paused clock follows the simulation's.
struct Congestion<A> {
    limiter: DefaultLimiter<A>,
    tokens: HashMap<usize, Token>,
    now: Option<f64>,
    runtime: Runtime,
}

impl<A: LimitAlgorithm + Sync + Debug + 'static> Congestion<A> {
    fn boxed(algorithm: fn() -> A) -> Box<dyn Rule> {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
        let runtime = runtime.expect("a runtime");
        let limiter = runtime.block_on(async { DefaultLimiter::new(algorithm()) });
        Box::new(Self { limiter, tokens: HashMap::new(), now: None, runtime })
    }

    fn advance_to(&mut self, now: f64) {
        let passed = now - self.now.replace(now).unwrap_or(now);
        if passed > 0.0 {
            self.runtime.block_on(tokio::time::advance(Duration::from_secs_f64(passed)));
        }
    }
}

impl<A: LimitAlgorithm + Sync + Debug + 'static> Rule for Congestion<A> {
    fn limit(&self) -> usize {
        self.limiter.state().limit()
    }

    fn admits(&mut self, id: usize, now: f64, _: usize) -> bool {
        self.advance_to(now);
        let token = self.runtime.block_on(self.limiter.try_acquire());
        token.map(|token| self.tokens.insert(id, token)).is_some()
    }

    fn ended(&mut self, id: usize, call: &Call) {
        self.advance_to(call.now);
        let token = self.tokens.remove(&id).expect("a call that was admitted");
        let outcome = if call.failed { Outcome::Overload } else { Outcome::Success };
        let before = self.limit();
        self.runtime.block_on(async {
            // It lowers its limit in a task of its own, which must run before the next start.
            if self.limiter.release(token, Some(outcome)).await < before {
                tokio::task::yield_now().await;
            }
        });
    }
}

/// An algorithm that is told of each call as the crate's own service tells it.
struct Resilience<A>(A);

impl<A: ConcurrencyAlgorithm + 'static> Resilience<A> {
    fn boxed(built: Result<A, impl Debug>) -> Box<dyn Rule> {
        Box::new(Self(built.expect("valid settings")))
    }
}

impl<A: ConcurrencyAlgorithm> Rule for Resilience<A> {
    fn limit(&self) -> usize {
        self.0.limit()
    }

    fn ended(&mut self, _: usize, call: &Call) {
        match call.failed {
            true => self.0.record_failure(),
            false => {
                self.0.record_success_with_load(Duration::from_secs_f64(call.took), call.running)
            }
        }
    }
}
