//! The published rules of Netflix's concurrency-limits and of Vector, with their default bounds.
//! They are written from descriptions, and have not been checked against the originals' output.

use crate::Named;
use crate::measure::Call;
use crate::simulation::rule::Rule;

pub const RULES: [Named; 5] = [
    ("Netflix AIMD", || Box::new(Aimd(20.0))),
    ("Netflix Gradient2", || Box::new(Gradient2 { limit: 20.0, long: 0.0, samples: 0.0 })),
    ("Netflix Vegas", || Box::new(Vegas::new())),
    ("Netflix windowed Vegas", || Box::new(Windowed(Vegas::new(), Batch::default()))),
    ("Vector", || Box::new(Vector { limit: 1.0, past: None, batch: Batch::default() })),
];

/// Netflix's rules do not raise a limit of which under half is used.
fn is_used(limit: f64, call: &Call) -> bool {
    2.0 * call.running as f64 >= limit
}

struct Aimd(f64);

impl Rule for Aimd {
    fn limit(&self) -> usize {
        self.0 as usize
    }

    fn ended(&mut self, _: usize, call: &Call) {
        if call.failed || call.took > 5.0 {
            self.0 = (0.9 * self.0).floor().max(20.0);
        } else if is_used(self.0, call) {
            self.0 = (self.0 + 1.0).min(200.0);
        }
    }
}

struct Gradient2 {
    limit: f64,
    long: f64,
    samples: f64,
}

impl Rule for Gradient2 {
    fn limit(&self) -> usize {
        self.limit as usize
    }

    fn ended(&mut self, _: usize, call: &Call) {
        self.samples += 1.0;
        let weight = if self.samples <= 10.0 { 1.0 / self.samples } else { 2.0 / 601.0 };
        self.long += weight * (call.took - self.long);
        if self.long > 2.0 * call.took {
            self.long *= 0.95;
        }
        if is_used(self.limit, call) {
            let wanted = self.limit * (1.5 * self.long / call.took).clamp(0.5, 1.0) + 4.0;
            self.limit = (0.8 * self.limit + 0.2 * wanted).clamp(20.0, 200.0);
        }
    }
}

struct Vegas {
    limit: f64,
    quickest: f64,
    samples: f64,
    /// `quickest` is forgotten after this many samples for each unit of the limit.
    memory: f64,
    rng: fastrand::Rng,
}

impl Vegas {
    fn new() -> Self {
        let rng = fastrand::Rng::with_seed(0);
        Self { limit: 20.0, quickest: f64::INFINITY, samples: 0.0, memory: 22.0, rng }
    }
}

impl Rule for Vegas {
    fn limit(&self) -> usize {
        self.limit as usize
    }

    fn ended(&mut self, _: usize, call: &Call) {
        self.samples += 1.0;
        if self.samples >= self.memory * self.limit {
            (self.samples, self.quickest) = (0.0, f64::INFINITY);
            self.memory = 15.0 + 15.0 * self.rng.f64();
        }
        if call.took < self.quickest {
            self.quickest = call.took;
            return;
        }
        let unit = self.limit.log10().floor().max(1.0);
        let steps = match (self.limit * (1.0 - self.quickest / call.took)).ceil() / unit {
            _ if call.failed => -1.0,
            _ if !is_used(self.limit, call) => 0.0,
            ..=1.0 => 6.0,
            ..3.0 => 1.0,
            ..=6.0 => 0.0,
            _ => -1.0,
        };
        self.limit = (self.limit + steps * unit).clamp(1.0, 1000.0);
    }
}

/// Calls that are taken together as one.
#[derive(Default)]
struct Batch {
    began: Option<f64>,
    answered: f64,
    seconds: f64,
    most_running: usize,
    failed: bool,
}

impl Batch {
    /// Adds a call, and gives the mean of them all once there are enough, over a long enough time.
    fn add(&mut self, call: &Call, answers: f64, length: f64) -> Option<Call> {
        self.failed |= call.failed;
        self.most_running = self.most_running.max(call.running);
        if !call.failed {
            (self.answered, self.seconds) = (self.answered + 1.0, self.seconds + call.took);
        }
        if call.now - *self.began.get_or_insert(call.now) < length || self.answered < answers {
            return None;
        }
        let Self { answered, seconds, most_running: running, failed, .. } =
            std::mem::replace(self, Self { began: Some(call.now), ..Self::default() });
        Some(Call { now: call.now, took: seconds / answered, running, failed })
    }
}

struct Windowed(Vegas, Batch);

impl Rule for Windowed {
    fn limit(&self) -> usize {
        self.0.limit()
    }

    fn ended(&mut self, id: usize, call: &Call) {
        self.1.add(call, 10.0, 1.0).inspect(|mean| self.0.ended(id, mean));
    }
}

struct Vector {
    limit: f64,
    /// The moving mean and variance of the round-trip time.
    past: Option<(f64, f64)>,
    batch: Batch,
}

impl Rule for Vector {
    fn limit(&self) -> usize {
        self.limit as usize
    }

    fn ended(&mut self, _: usize, call: &Call) {
        let (mean, variance) = self.past.unwrap_or((call.took, 0.0));
        let Some(round) = self.batch.add(call, 1.0, mean) else { return };
        let above = round.took - mean;
        if round.failed || above > 2.5 * variance.sqrt() {
            self.limit = (0.9 * self.limit).floor().max(1.0);
        } else if above <= 0.0 && round.running >= self.limit() {
            self.limit = (self.limit + 1.0).min(200.0);
        }
        self.past = Some((mean + 0.4 * above, 0.6 * (variance + 0.4 * above * above)));
    }
}
