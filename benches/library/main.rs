//! The library beside its peers: `cargo bench --bench library [-- PART_OF_A_ROW'S_NAME]`.

mod contenders;
mod shapes;
#[path = "../support/mod.rs"]
mod support;

use hotpool::{Pool, Schedule};
use tokio::runtime::Runtime;

use contenders::{AsyncChannel, Contender, Flume, Handles, Permits, Size, Tower};
use shapes::{burning, callers, instant, sleeping, submitters, yielding};

use support::{Bench, entrant, heading};

const USUAL: Size = Size { workers: 8, queue: 1024 };
const SIZES: [Size; 3] =
    [USUAL, Size { workers: 3, queue: 50 }, Size { workers: 200, queue: 10_000 }];

macro_rules! entrants {
    ($shape:ident $arguments:tt: $($contender:ty),+) => {
        vec![$(entrant(<$contender>::NAME, move || $shape::<$contender, _> $arguments)),+]
    };
}

fn millions(rate: f64) -> String {
    format!("{:.2}", rate / 1e6)
}

fn micros(reciprocal: f64) -> String {
    format!("{:.2} µs", 1e6 / reciprocal)
}

impl Bench {
    fn against_peers(&self) {
        heading("million tasks a second");
        let mut ratios = Vec::new();
        for size in SIZES {
            let mut row = |shape: &str, entrants| {
                ratios.extend(self.row(
                    &format!("{shape}, {}/{}", size.workers, size.queue),
                    millions,
                    entrants,
                ))
            };
            row(
                "instant, 1 submitter",
                entrants!(submitters(size, 1, 400_000, instant): Pool, Permits<true>, AsyncChannel, Flume),
            );
            row(
                "instant, 8 submitters",
                entrants!(submitters(size, 8, 400_000, instant): Pool, Permits<true>, AsyncChannel, Flume),
            );
            row(
                "yielding, 1 submitter",
                entrants!(submitters(size, 1, 200_000, yielding): Pool, Permits<true>, AsyncChannel, Flume),
            );
            row(
                "256 callers",
                entrants!(callers(size, 256, 200_000, instant): Pool, Permits<true>, AsyncChannel, Flume, Tower),
            );
        }
        println!(
            "| **Geometric mean** | | | **{:.2}** |",
            ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64)
        );
    }

    fn other_shapes(&self) {
        heading("million tasks a second");
        let row = |name, entrants| self.row(name, millions, entrants);
        row(
            "256 callers, against the floor",
            entrants!(callers(USUAL, 256, 400_000, instant): Pool, Permits<false>),
        );
        row(
            "256 callers, yielding",
            entrants!(callers(USUAL, 256, 200_000, yielding): Pool, Permits<true>, AsyncChannel, Flume, Tower),
        );
        row(
            "256 callers, awaiting handles",
            entrants!(callers(USUAL, 256, 200_000, instant): Handles, Permits<true>, AsyncChannel, Flume, Tower),
        );
        let with_permits =
            entrant("Semaphore + spawn_blocking", || shapes::closures_with_permits(USUAL, 20_000));
        row(
            "blocking closures",
            vec![entrant("", || shapes::closures(USUAL, 20_000)), with_permits],
        );
        let cores = self.runtime.metrics().num_workers();
        let all_cores =
            entrant("all cores", move || async move { cores as f64 / shapes::BURN.as_secs_f64() });
        let burn = entrant("", move || {
            submitters::<Pool, _>(Size { workers: cores, ..USUAL }, 1, 5000, burning)
        });
        self.row("50 µs of CPU each", |rate| format!("{:.4}", rate / 1e6), vec![burn, all_cores]);
        let many = Size { workers: 10_000, ..USUAL };
        row(
            "10,000 workers, sleeping 5 ms",
            entrants!(submitters(many, 1, 200_000, sleeping): Pool, Permits<true>),
        );
        let spawned = entrant(Permits::<true>::NAME, || shapes::wake_up::<Permits<true>>(USUAL));
        self.row(
            "wake-up of an idle pool",
            micros,
            vec![entrant("", || shapes::wake_up::<Pool>(USUAL)), spawned],
        );

        let classes = USUAL.config().class("urgent", 8).class("default", 2).class("bulk", 1);
        for (name, config, keys) in [
            ("priority", classes.clone().schedule(Schedule::Priority), 0),
            ("weighted", classes.schedule(Schedule::Weighted), 0),
            ("100 keys", USUAL.config().per_key(1), 100),
            ("100,000 keys", USUAL.config().per_key(1).queue(200_000), 100_000),
        ] {
            let fifo = USUAL.config().queue(config.queue);
            let fifo = entrant("fifo", move || shapes::policy(fifo.clone(), 0, 1_000_000));
            row(
                name,
                vec![entrant("", move || shapes::policy(config.clone(), keys, 1_000_000)), fifo],
            );
        }
    }

    fn reloads(&self) {
        let pair = |figure: fn((f64, std::time::Duration)) -> f64| {
            let round = |resize| {
                move || async move { figure(shapes::resizing(USUAL, resize, 5_000_000).await) }
            };
            vec![entrant("", round(true)), entrant("no resizes", round(false))]
        };
        self.row("ten resizes a second", millions, pair(|(rate, _)| rate));
        self.row(
            "ten resizes a second, p99 wait",
            micros,
            pair(|(_, wait)| 1.0 / wait.as_secs_f64()),
        );
        let backlogs = vec![
            entrant("", || shapes::resizes(1_000_000)),
            entrant("none queued", || shapes::resizes(0)),
        ];
        self.row("one resize, 1,000,000 queued", micros, backlogs);
        if self.wants("no CPU when idle") {
            println!(
                "\nAn idle pool woke a thread {} times in 0.5 s.",
                self.runtime.block_on(shapes::idle_wakeups(USUAL))
            );
        }
    }
}

fn main() {
    let bench = Bench::new(Runtime::new().unwrap(), 9);
    bench.against_peers();
    bench.other_shapes();
    bench.reloads();
}
