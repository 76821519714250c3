//! Interleaved rounds and median ratios, for every benchmark.

use std::pin::Pin;

use tokio::runtime::Runtime;

type Round<T> = Box<dyn Fn() -> Pin<Box<dyn Future<Output = T> + Send>>>;

/// A name, and one round of it. For a [row](Bench::row), that gives a figure of which more is better.
pub struct Entrant<T = f64>(&'static str, Round<T>);

pub fn entrant<T, F>(name: &'static str, round: impl Fn() -> F + 'static) -> Entrant<T>
where
    F: Future<Output = T> + Send + 'static,
{
    Entrant(name, Box::new(move || Box::pin(round())))
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub struct Bench {
    pub runtime: Runtime,
    rounds: usize,
    filter: String,
}

impl Bench {
    /// The first argument picks rows by part of their name. `ROUNDS` overrides `rounds`, and `ALONE`
    /// leaves out the peers, for a profile.
    pub fn new(runtime: Runtime, rounds: usize) -> Self {
        let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
        let rounds = std::env::var("ROUNDS").map_or(rounds, |rounds| rounds.parse().unwrap());
        Self { runtime, rounds, filter: filter.unwrap_or_default() }
    }

    pub fn wants(&self, row: &str) -> bool {
        row.contains(&self.filter)
    }

    /// Each entrant's name and its rounds, in which they took turns. `None` if the row is not wanted.
    pub fn interleave<T: Send + 'static>(
        &self,
        name: &str,
        mut entrants: Vec<Entrant<T>>,
    ) -> Option<Vec<(&'static str, Vec<T>)>> {
        if !self.wants(name) {
            return None;
        }
        if std::env::var_os("ALONE").is_some() {
            entrants.truncate(1);
        }
        let mut figures = Vec::from_iter(entrants.iter().map(|entrant| (entrant.0, Vec::new())));
        for round in 0..self.rounds {
            for turn in 0..entrants.len() {
                let index = (round + turn) % entrants.len();
                let figure = self.runtime.block_on(self.runtime.spawn(entrants[index].1()));
                figures[index].1.push(figure.unwrap());
            }
        }
        Some(figures)
    }

    /// Prints the first entrant's median, and each other's with the median of the rounds' ratios
    /// to it. Returns the lowest of those ratios.
    pub fn row(&self, name: &str, show: fn(f64) -> String, entrants: Vec<Entrant>) -> Option<f64> {
        let (names, figures): (Vec<_>, Vec<_>) =
            self.interleave(name, entrants)?.into_iter().unzip();
        let figure = |index: usize| show(median(figures[index].clone()));
        let ratio = |index: usize| {
            median(
                figures[0]
                    .iter()
                    .zip(&figures[index])
                    .map(|(ours, theirs)| ours / theirs)
                    .collect(),
            )
        };
        let others = 1..names.len();
        let beside = others
            .clone()
            .map(|index| format!("{} {} ({:.2}×)", names[index], figure(index), ratio(index)));
        let lowest = others.map(ratio).min_by(f64::total_cmp);
        let shown = lowest.map(|lowest| format!("{lowest:.2}")).unwrap_or_default();
        println!("| {name} | {} | {} | {shown} |", figure(0), Vec::from_iter(beside).join(", "));
        lowest
    }
}

pub fn heading(unit: &str) {
    println!(
        "\n| Shape | hotpool, {unit} | Beside (hotpool's ratio to it) | Lowest ratio |\n|---|---|---|---|"
    );
}
