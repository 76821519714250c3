//! The headline: what a pool adds to the cost of tasks that wait and compute.

use hotpool::Pool;

use crate::contenders::{AsyncChannel, Contender, Flume, Handles, Permits, Size, Tower};
use crate::shapes::{Cost, callers, floor, submitters};
use crate::support::{Bench, Entrant, entrant, median};
use crate::work::{asking, computing, echoing, instant, sleeping, yielding};

const USUAL: Size = Size { workers: 48, queue: 700 };
/// So many that the pool, and not the timer's resolution, sets the pace.
const WIDE: Size = Size { workers: 4000, queue: 700 };
/// An overhead below this many nanoseconds is noise, and counts as this much in a ratio.
const LEAST_OVERHEAD: f64 = 20.0;

/// hotpool, then its peers, then the floor.
macro_rules! entrants {
    ($shape:ident($size:expr, $senders:expr, $tasks:expr, $task:expr): $($contender:ty),+) => {
        vec![
            $(entrant(<$contender>::NAME, || $shape::<$contender, _>($size, $senders, $tasks, $task))),+,
            entrant("floor", || floor($size, $tasks, $task)),
        ]
    };
    ($shape:ident $arguments:tt) => {
        entrants!($shape $arguments: Pool, Permits<true>, AsyncChannel, Flume)
    };
}

pub fn run(bench: &Bench) {
    println!(
        "\n| Shape | Floor | hotpool | Fastest peer | Speed | Least overhead | Overhead |\n\
         |---|---|---|---|---|---|---|"
    );
    let shapes = [
        ("instant, 1 submitter", entrants!(submitters(USUAL, 1, 120_000, instant))),
        ("instant, 6 submitters", entrants!(submitters(USUAL, 6, 120_000, instant))),
        ("yields once", entrants!(submitters(USUAL, 1, 72_000, yielding))),
        ("2 µs of arithmetic", entrants!(submitters(USUAL, 1, 36_000, computing))),
        ("request and reply, detached", entrants!(submitters(USUAL, 1, 60_000, asking))),
        (
            "request and reply, 200 callers with handles",
            entrants!(callers(USUAL, 200, 60_000, asking): Handles, Permits<true>, AsyncChannel, Flume),
        ),
        (
            "request and reply, 200 callers with `run`",
            entrants!(callers(USUAL, 200, 60_000, asking): Pool, Permits<false>, AsyncChannel, Flume, Tower),
        ),
        ("TCP round trip", entrants!(submitters(USUAL, 1, 12_000, echoing))),
        ("1 ms timer, 4,000 workers", entrants!(submitters(WIDE, 1, 80_000, sleeping))),
    ];
    let ratios = shapes.into_iter().filter_map(|(name, entrants)| row(bench, name, entrants));
    let (speeds, overheads): (Vec<_>, Vec<_>) = ratios.unzip();
    let mean = |ratios: Vec<f64>| ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
    println!(
        "| **Geometric mean** | | | | **{:.2}** | | **{:.2}** |",
        mean(speeds),
        mean(overheads)
    );
}

/// Prints nanoseconds a task, by the clock and of CPU. Returns hotpool's speed over that of the
/// fastest peer, and its CPU beyond the floor over the least of any peer's.
fn row(bench: &Bench, name: &str, entrants: Vec<Entrant<Cost>>) -> Option<(f64, f64)> {
    let results = bench.interleave(&format!("headline: {name}"), entrants)?;
    let costs = Vec::from_iter(results.into_iter().map(|(name, rounds)| {
        let of = |part: fn(&Cost) -> f64| median(rounds.iter().map(part).collect());
        (name, Cost { clock: of(|cost| cost.clock), cpu: of(|cost| cost.cpu) })
    }));
    let [(_, ours), peers @ .., (_, floor)] = &costs[..] else {
        println!("| {name} | | {} |", costs[0].1);
        return None;
    };
    let least =
        |part: fn(&Cost) -> f64| peers.iter().min_by(|a, b| part(&a.1).total_cmp(&part(&b.1)));
    let ((fastest, fastest_cost), (leanest, leanest_cost)) =
        least(|cost| cost.clock).zip(least(|cost| cost.cpu))?;
    let overhead = |cost: &Cost| (cost.cpu - floor.cpu).max(LEAST_OVERHEAD);
    let ratios = (fastest_cost.clock / ours.clock, overhead(ours) / overhead(leanest_cost));
    println!(
        "| {name} | {floor} | {ours} | {fastest} {fastest_cost} | {:.2} | {leanest} {:.0} | {:.2} |",
        ratios.0,
        overhead(leanest_cost),
        ratios.1
    );
    Some(ratios)
}
