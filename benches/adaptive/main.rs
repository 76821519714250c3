//! Scores the adaptive limit and its peers on simulated downstreams.
//!
//! ```sh
//! cargo bench --no-default-features --bench adaptive [-- WORDS]
//! ```
//!
//! Words choose among the sets (`named`, `mixed`, `hard`, `incidents`, `healthy`, `random`) and among
//! the rules, by a part of their names. `each` prints every scenario. `tuning` takes the seeds that
//! constants may be tuned on, in place of those that are kept for reports.

#![expect(dead_code, reason = "the library uses more of its controller than a simulation does")]

#[path = "../../src/sched/adaptive/bursts.rs"]
mod bursts;
#[path = "../../src/sched/adaptive/controller/mod.rs"]
mod controller;
mod crates;
#[path = "../../src/sched/adaptive/crowd.rs"]
mod crowd;
#[path = "../../src/sched/adaptive/failures.rs"]
mod failures;
#[path = "../../src/sched/adaptive/gauge.rs"]
mod gauge;
#[path = "../../src/sched/adaptive/measure.rs"]
mod measure;
#[path = "../../src/sched/adaptive/overdue.rs"]
mod overdue;
mod published;
#[path = "../../src/sched/adaptive/reason.rs"]
mod reason;
#[path = "../../src/sched/adaptive/simulation"]
mod simulation {
    pub mod rule;
    pub mod scenario;
    pub mod world;
}
#[path = "../../src/sched/adaptive/step.rs"]
mod step;
#[path = "../../src/sched/adaptive/trials.rs"]
mod trials;
#[path = "../../src/sched/adaptive/window.rs"]
mod window;

use simulation::rule::{Fixed, Rule, adaptive};
use simulation::scenario::{self, Scenario};
use simulation::world::{Score, run};

/// Seeds from here on are for reports, and nothing is tuned on them.
const REPORTING: u64 = 4_000_000;
/// The random mixtures, and the runs of each other scenario.
const MIXTURES: u64 = 120;
const RUNS: u64 = 3;

type Named = (&'static str, fn() -> Box<dyn Rule>);
/// Scores one run of a scenario, given its seed.
type Contender = Box<dyn Fn(&Scenario, u64) -> Score>;

fn main() {
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with('-')));
    let has = |word: &str| words.iter().any(|given| given == word);
    let first = if has("tuning") { 0 } else { REPORTING };
    let sets = vec![
        ("named", (scenario::named(), RUNS)),
        ("mixed", (scenario::mixed(), RUNS)),
        ("hard", (scenario::hard(), RUNS)),
        ("incidents", (scenario::incidents(), RUNS)),
        ("healthy", (scenario::healthy(), 10 * RUNS)),
        ("random", ((first..first + MIXTURES).map(scenario::random).collect(), 1)),
    ];
    let (sets, contenders) = (chosen(sets, &words), chosen(contenders(), &words));

    println!(
        "Power: the geometric mean of each set (its worst scenario, and how many are under 0.5)."
    );
    for (name, contender) in &contenders {
        let mut row = format!("{name:40}");
        for (set, (scenarios, runs)) in &sets {
            let powers = Vec::from_iter(scenarios.iter().map(|scenario| {
                let scores = (first..first + runs).map(|seed| contender(scenario, seed));
                summarize(scenario, &Vec::from_iter(scores), has("each"))
            }));
            // A floor keeps one ruinous scenario from deciding a mean.
            let logs: f64 = powers.iter().map(|power| power.max(0.01).ln()).sum();
            let mean = (logs / powers.len() as f64).exp();
            let poor = powers.iter().filter(|power| **power < 0.5).count();
            let worst = powers.into_iter().fold(1.0, f64::min);
            row += &format!("  {set} {mean:.2} ({worst:.2}, {poor})");
        }
        println!("{row}");
    }
}

/// Those that a word names, or all if none does.
fn chosen<T>(mut all: Vec<(&'static str, T)>, words: &[String]) -> Vec<(&'static str, T)> {
    let is_named = |(name, _): &(&str, T)| words.iter().any(|word| name.contains(word.as_str()));
    if all.iter().any(is_named) {
        all.retain(is_named);
    }
    all
}

fn contenders() -> Vec<(&'static str, Contender)> {
    let rules = crates::RULES.into_iter().chain(published::RULES);
    let mut all = Vec::from_iter(rules.map(|(name, make)| -> (_, Contender) {
        (name, Box::new(move |scenario, seed| run(scenario, &|_| make(), seed)))
    }));
    all.insert(0, ("hotpool", Box::new(|scenario, seed| run(scenario, &adaptive, seed))));
    all.insert(1, ("best fixed limit, in hindsight", Box::new(best_fixed)));
    all
}

/// The best of the limits around each stage's best.
fn best_fixed(scenario: &Scenario, seed: u64) -> Score {
    let bests = scenario.stages.iter().map(|stage| scenario.best_limit(*stage));
    let limits = bests.flat_map(|best| [0.9, 1.0, 1.1].map(|near| (near * best).round() as usize));
    let limits = std::collections::BTreeSet::from_iter(limits);
    let scores = limits.into_iter().map(|limit| run(scenario, &|_| Box::new(Fixed(limit)), seed));
    scores.max_by(|a, b| a.power.total_cmp(&b.power)).expect("a scenario has a stage")
}

/// The mean power of these runs.
fn summarize(scenario: &Scenario, scores: &[Score], print: bool) -> f64 {
    let mean = |of: fn(&Score) -> f64| scores.iter().map(of).sum::<f64>() / scores.len() as f64;
    let (power, goodput) = (mean(|score| score.power), mean(|score| score.goodput));
    let (latency, lost) = (mean(|score| score.latency), mean(|score| score.lost));
    if print {
        let name = &scenario.name;
        print!(
            "  {name:30} power {power:.2}  goodput {goodput:.2}  latency {latency:.2}  lost {lost:.3}"
        );
        if scenario.stages.len() == 3 && scenario.pools == 1 {
            let slowest = [1, 2].map(|stage| {
                let times = scores.iter().map(|score| score.found_after[stage]);
                times.map(|time| time.unwrap_or(f64::INFINITY)).fold(0.0, f64::max)
            });
            print!("  changes followed within {slowest:.1?} s");
        }
        println!();
    }
    power
}
