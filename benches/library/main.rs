//! The library beside its peers: `cargo bench --bench library [-- PART_OF_A_ROW'S_NAME]`.

mod contenders;
mod headline;
mod keys;
mod neighbour;
mod shapes;
#[path = "../support/mod.rs"]
mod support;
mod work;

use hotpool::{Pool, Schedule};
use tokio::runtime::Runtime;

use contenders::{Contender, Permits, Size};
use support::{Bench, entrant, heading};

const USUAL: Size = Size { workers: 8, queue: 1024 };

fn millions(rate: f64) -> String {
    format!("{:.2}", rate / 1e6)
}

fn micros(reciprocal: f64) -> String {
    format!("{:.2} µs", 1e6 / reciprocal)
}

impl Bench {
    fn other_shapes(&self) {
        heading("million tasks a second");
        let row = |name, entrants| self.row(name, millions, entrants);
        let with_permits =
            entrant("Semaphore + spawn_blocking", || shapes::closures_with_permits(USUAL, 20_000));
        row(
            "blocking closures",
            vec![entrant("", || shapes::closures(USUAL, 20_000)), with_permits],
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
            let fifo = entrant("fifo", move || shapes::policy(fifo.clone(), 0, 300_000));
            row(
                name,
                vec![entrant("", move || shapes::policy(config.clone(), keys, 300_000)), fifo],
            );
        }
    }

    fn reloads(&self) {
        let pair = |figure: fn((f64, std::time::Duration)) -> f64| {
            let round = |resize| {
                move || async move { figure(shapes::resizing(USUAL, resize, 2_000_000).await) }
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
    // First, while the process has no freed memory to use again.
    if bench.wants("a million keys") {
        bench.runtime.block_on(keys::report());
    }
    headline::run(&bench);
    neighbour::run();
    bench.other_shapes();
    bench.reloads();
}
