//! The downstreams, and the loads on them, that limits are scored on. Times are in seconds.

use fastrand::Rng;

/// What a downstream does with more calls than its capacity.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Excess {
    /// They wait their turn.
    Waits,
    /// All calls share the capacity.
    Shares,
    /// All calls share it, and it shrinks as they crowd in, to a twentieth.
    Collapses,
    /// They are refused.
    Refused,
    /// They are refused once a bucket of starts is empty. It holds 20 run times of them.
    RateLimited,
}

/// How the sizes of tasks are spread about their mean.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sizes {
    /// With this standard deviation of the logarithm.
    LogNormal(f64),
    /// One in ten is a hundred times as long as the others.
    Bimodal,
    /// These shares are ten and a hundred times as long as the others, and each kind is log-normal
    /// with this spread.
    Kinds([f64; 2], f64),
    /// From 5 to 30 parts.
    Uniform,
}

/// One of the equally long parts of a scenario.
#[derive(Debug, Clone, Copy)]
pub struct Stage {
    /// The calls that are served at full speed at once. With 0, every call fails.
    pub capacity: usize,
    /// The time that each call takes besides, which uses no capacity.
    pub delay: f64,
    /// The share of calls that are never answered and use no capacity, as a hang or a stream does.
    pub stuck: f64,
}

#[derive(Debug, Clone)]
pub struct Scenario {
    pub name: String,
    pub seconds: f64,
    pub stages: Vec<Stage>,
    pub excess: Excess,
    pub mean: f64,
    pub sizes: Sizes,
    /// The standard deviation of a drift in the logarithm of `mean`, over some 200 run times.
    pub drift: f64,
    /// The share of calls that fail whatever the load.
    pub errors: f64,
    /// Tasks that are shorter than the mean use no capacity, as when a cache answers them.
    pub cached: bool,
    pub pools: usize,
    /// The `workers` of each pool.
    pub ceiling: usize,
    /// The time from one pool's start to the next one's.
    pub stagger: f64,
    /// How many times as long each pool's tasks are as those of the pool before.
    pub size_step: f64,
    /// The fixed limit of the last pool.
    pub rival: Option<usize>,
    /// Tasks arrive at random, at this share of the first stage's capacity. Otherwise a backlog
    /// never ends.
    pub load: Option<f64>,
    /// Such a task is given up once it has waited this long, as at a gate.
    pub patience: Option<f64>,
    /// A call is given up after this long, though the downstream works on.
    pub timeout: Option<f64>,
    /// A refusal holds its pool for this long.
    pub retry_after: Option<f64>,
    /// The first pool turns adaptive as this stage begins.
    pub turned_on: Option<usize>,
}

impl Scenario {
    /// Ten minutes of one pool with a backlog of 50 ms tasks, of which 32 are served at once.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            seconds: 600.0,
            stages: stages(&[32]),
            excess: Excess::Waits,
            mean: 0.05,
            sizes: Sizes::LogNormal(0.25),
            drift: 0.0,
            errors: 0.0,
            cached: false,
            pools: 1,
            ceiling: 1000,
            stagger: 0.0,
            size_step: 1.0,
            rival: None,
            load: None,
            patience: None,
            timeout: None,
            retry_after: None,
            turned_on: None,
        }
    }

    /// The lowest limit at which each pool gets its share of all the capacity.
    pub fn best_limit(&self, stage: Stage) -> f64 {
        stage.capacity as f64 * (1.0 + stage.delay / self.mean) / self.pools as f64
    }
}

pub fn stages(capacities: &[usize]) -> Vec<Stage> {
    capacities.iter().map(|&capacity| Stage { capacity, delay: 0.0, stuck: 0.0 }).collect()
}

pub fn delays(capacity: usize, delays: &[f64]) -> Vec<Stage> {
    delays.iter().map(|&delay| Stage { capacity, delay, stuck: 0.0 }).collect()
}

macro_rules! scenarios {
    ($($name:literal { $($field:ident: $value:expr),* })*) => {
        vec![$(Scenario { $($field: $value,)* ..Scenario::new($name) }),*]
    };
}

/// Everyday downstreams.
pub fn named() -> Vec<Scenario> {
    scenarios! {
        "queue" {}
        "sharing" { excess: Excess::Shares }
        "collapse" { excess: Excess::Collapses }
        "capacity falls tenfold" { stages: stages(&[60, 6, 60]) }
        "latency rises tenfold" { stages: delays(16, &[0.0, 0.225, 0.0]), mean: 0.025 }
        "429 by concurrency" { excess: Excess::Refused }
        "429 by rate" { excess: Excess::RateLimited }
        "fast and slow calls" { sizes: Sizes::Bimodal, mean: 0.0545 }
        "long tail" { sizes: Sizes::LogNormal(1.0) }
        "3 pools" { pools: 3, stages: stages(&[60]), mean: 0.1, stagger: 20.0 }
        "slow tasks" { sizes: Sizes::Uniform, mean: 17.5, seconds: 7200.0 }
        "2% errors" { errors: 0.02 }
        "capacity 4" { stages: stages(&[4]) }
        "capacity 300" { stages: stages(&[300]), mean: 0.4 }
        "drifting sizes" { drift: 0.4 }
        "10 pools" { pools: 10, stages: stages(&[100]), mean: 0.2, stagger: 5.0 }
    }
}

/// Pools on one downstream whose tasks differ sixteenfold in size.
pub fn mixed() -> Vec<Scenario> {
    scenarios! {
        "3 pools of mixed sizes" { pools: 3, stages: stages(&[60]), size_step: 4.0 }
        "5 pools of mixed sizes" { pools: 5, stages: stages(&[60]), size_step: 2.0 }
    }
}

/// A minute of 50 tasks a second, with 64 workers and a downstream that has room for them all.
pub fn healthy() -> Vec<Scenario> {
    let kinds = |name: &str, mean: f64, sizes| Scenario {
        seconds: 60.0,
        stages: stages(&[1000]),
        load: Some(50.0 * mean / 1000.0),
        ceiling: 64,
        mean,
        sizes,
        ..Scenario::new(name)
    };
    vec![
        kinds("20 ms, and a tenth take 2 s", 0.218, Sizes::Kinds([0.0, 0.1], 0.0)),
        kinds("20 ms, and one in 50 takes 2 s", 0.06, Sizes::Kinds([0.0, 0.02], 0.2)),
        kinds("10 ms, and half take 1 s", 0.505, Sizes::Kinds([0.0, 0.5], 0.2)),
        kinds("50 ms, and a third take 0.5 s", 0.2, Sizes::Kinds([0.33, 0.0], 0.5)),
        kinds("20 ms, 200 ms and 2 s", 0.272, Sizes::Kinds([0.3, 0.1], 0.4)),
        kinds("from 1 ms to 10 s", 0.3, Sizes::LogNormal(1.5)),
        kinds("all take 0.8 s", 0.8, Sizes::LogNormal(0.0)),
    ]
}

/// The incident of `benches/gate`: 300 tasks a second, and a capacity that goes and returns.
pub fn short_collapse() -> Scenario {
    Scenario {
        seconds: 90.0,
        stages: stages(&[40, 4, 40]),
        excess: Excess::Collapses,
        mean: 0.1,
        load: Some(0.75),
        ceiling: 200,
        ..Scenario::new("a collapse of 30 s")
    }
}

/// A capacity that falls tenfold for good, after one of so many stages.
fn lasting_fall(capacity: usize, count: usize) -> Vec<Stage> {
    stages(&[vec![capacity], vec![capacity / 10; count - 1]].concat())
}

/// Five minutes of quick tasks, whose downstream collapses after 5 s and stays so.
pub fn lasting_collapse() -> Scenario {
    Scenario {
        seconds: 300.0,
        stages: lasting_fall(200, 60),
        excess: Excess::Collapses,
        mean: 0.01,
        ..Scenario::new("a lasting collapse")
    }
}

/// An hour in which, after the first minute, a seventh call at once holds the pool for 30 s.
pub fn lasting_refusals() -> Scenario {
    Scenario {
        seconds: 3600.0,
        stages: lasting_fall(60, 60),
        excess: Excess::Refused,
        mean: 0.2,
        retry_after: Some(30.0),
        ..Scenario::new("lasting refusals")
    }
}

/// Three tasks at once, of widely spread sizes, until the downstream serves only two.
pub fn light_then_slow() -> Scenario {
    Scenario {
        seconds: 60.0,
        stages: stages(&[30, 2]),
        sizes: Sizes::LogNormal(1.0),
        load: Some(0.1),
        ..Scenario::new("a light load, then a slowdown")
    }
}

/// Cases that are chosen to be hard.
pub fn hard() -> Vec<Scenario> {
    scenarios! {
        "40 pools" { pools: 40, stages: stages(&[200]), mean: 0.4, stagger: 1.0 }
        "10 pools, long tail" { pools: 10, stages: stages(&[100]), mean: 0.2, sizes: Sizes::LogNormal(1.0) }
        "10 pools, 429" { pools: 10, stages: stages(&[100]), mean: 0.2, excess: Excess::Refused }
        "a rival fixed at 64" { pools: 2, rival: Some(64) }
        "20% errors" { errors: 0.2 }
        "capacity 1" { stages: stages(&[1]) }
        "very long tail" { sizes: Sizes::LogNormal(2.0) }
        "quick calls never queue" { sizes: Sizes::Bimodal, cached: true }
        "capacity flips every 15 s" { stages: stages(&[60, 15].repeat(20)) }
        "slow tasks, first 10 min" { sizes: Sizes::Uniform, mean: 17.5 }
    }
}

/// Pools with no backlog, timeouts, outages and Retry-After.
pub fn incidents() -> Vec<Scenario> {
    let fall = || stages(&[60, 6, 60]);
    scenarios! {
        "no backlog, 10% load" { load: Some(0.1) }
        "no backlog, 80% load" { load: Some(0.8) }
        "no backlog, then collapse" { load: Some(0.5), stages: fall(), excess: Excess::Collapses }
        "timeouts" { timeout: Some(0.25), stages: fall() }
        "timeouts and collapse" { timeout: Some(1.0), stages: fall(), excess: Excess::Collapses }
        "outage" { stages: stages(&[32, 0, 32]) }
        "429, capacity falls tenfold" { stages: fall(), excess: Excess::Refused }
        "Retry-After by rate" { excess: Excess::RateLimited, retry_after: Some(1.0) }
        "Retry-After by concurrency" { excess: Excess::Refused, retry_after: Some(1.0) }
    }
}

/// A mixture of the traits of the named scenarios, which lasts for 6,000 run times.
pub fn random(seed: u64) -> Scenario {
    use {Excess::*, Sizes::*};
    let mut rng = Rng::with_seed(seed);
    let mut between = |low: f64, high: f64| low * (high / low).powf(rng.f64());
    let (mean, capacity, factor) = (between(0.02, 2.0), between(4.0, 200.0), between(2.0, 10.0));
    let (spread, delay) = (between(0.1, 1.2), mean * between(0.1, 3.0));
    let excess = [Waits, Waits, Shares, Collapses, Refused, RateLimited][rng.usize(..6)];
    let sizes = [LogNormal(spread), LogNormal(spread), Bimodal, Uniform][rng.usize(..4)];
    let pools = [1, 1, 1, 2, 3, 8][rng.usize(..6)].min(capacity as usize / 4);
    // Delay is left out where a call that takes no capacity would not count towards a refusal.
    let delay = if rng.bool() && !matches!(excess, Refused | RateLimited) { delay } else { 0.0 };
    let usual = Stage { capacity: capacity as usize, delay, stuck: 0.0 };
    let changed = match rng.u8(..4) {
        0 => Stage { capacity: ((capacity / factor) as usize).max(pools), ..usual },
        1 => Stage { delay: delay + mean * (factor - 1.0) / 2.0, ..usual },
        _ => usual,
    };
    Scenario {
        seconds: 6000.0 * (mean + delay),
        stages: vec![usual, changed, usual],
        drift: if rng.u8(..4) == 0 { 0.3 } else { 0.0 },
        errors: [0.0, 0.0, 0.01, 0.05][rng.usize(..4)],
        stagger: 100.0 * mean * rng.f64(),
        excess,
        mean,
        sizes,
        pools,
        ..Scenario::new(&format!("mixture {seed}"))
    }
}
