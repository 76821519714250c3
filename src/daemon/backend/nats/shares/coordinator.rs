//! Keeps the table for all machines, or stands by to.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::messages::{Answer, Millis, Report};
use super::table::{QUIET, Table};

/// How long reports are gathered for a round, if one is urgent and if not.
const GATHER: (Millis, Millis) = (20, 500);
/// An urgent round waits a millisecond more for every so many machines, whose table is larger.
const MACHINES_PER_MILLISECOND: usize = 4;
/// The first in line takes over after this long without an answer. Each further step of that length
/// doubles the number of machines that try.
const PATIENCE: (Millis, Millis) = (2500, 500);
/// The wait after NATS has failed, or another machine has stored the table first.
const AGAIN: Millis = 250;
/// The most time that one round counts, so that nobody lapses because the coordinator was away.
const LONGEST_ROUND: Millis = 1500;

/// How often each of so many machines may look at something, for a steady load on NATS.
pub fn look_period(machines: usize) -> Millis {
    (100 * machines as Millis).max(1000)
}

/// What to do in NATS. Its result is to be given back before the next step is asked for.
pub enum Step {
    Read,
    /// Store the table if the record still has the number `after`, and then send the answers.
    Write {
        table: Arc<Table>,
        after: u64,
        answers: Vec<(u64, Answer)>,
    },
}

pub struct Coordinator {
    id: u64,
    /// The table as it was last read or stored, and that record's number.
    pub table: Arc<Table>,
    number: u64,
    /// When it first saw that record.
    seen_at: Millis,
    /// While it leads: when its last round began, or when it took over.
    last_round: Option<Millis>,
    reports: BTreeMap<u64, Report>,
    is_urgent: bool,
    read_at: Millis,
    take_over_at: Millis,
    rank: usize,
}

impl Coordinator {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            table: Arc::default(),
            number: 0,
            seen_at: 0,
            last_round: None,
            reports: BTreeMap::new(),
            is_urgent: false,
            read_at: 0,
            take_over_at: Millis::MAX,
            rank: id as usize % 8,
        }
    }

    /// Whether it should be given the other machines' reports. Its own machine's it always needs.
    pub fn is_leading(&self) -> bool {
        self.last_round.is_some()
    }

    /// How long ago it last saw a new table, if that is so long that the table may mislead.
    pub fn staleness(&self, now: Millis) -> Option<Millis> {
        let age = now.saturating_sub(self.seen_at);
        (self.number > 0 && age >= look_period(self.table.machines.len()) + QUIET).then_some(age)
    }

    pub fn hear(&mut self, report: Report) {
        if report.machine == self.id && report.leaving {
            // There may be nobody else left to take it off the table.
            self.read_at = 0;
        }
        if self.reports.get(&report.machine).is_none_or(|known| known.sent < report.sent) {
            self.is_urgent |= report.urgent;
            self.reports.insert(report.machine, report);
        }
    }

    /// Notes an answer to its own machine, which shows that somebody leads.
    pub fn answered(&mut self, now: Millis, answer: &Answer) {
        self.rank = answer.rank;
        self.take_over_at = now + self.stagger() + if answer.vacant { 0 } else { PATIENCE.0 };
    }

    fn stagger(&self) -> Millis {
        (PATIENCE.1 as f64 * (1.0 + self.rank as f64).log2()) as Millis
    }

    /// When the next step is due, unless something is heard before.
    pub fn due(&self) -> Millis {
        let extra = (self.table.machines.len() / MACHINES_PER_MILLISECOND) as Millis;
        match self.last_round {
            None => self.read_at.min(self.take_over_at),
            Some(_) if self.reports.is_empty() => Millis::MAX,
            Some(last) if self.is_urgent => last + GATHER.0 + extra,
            Some(last) => last + GATHER.1,
        }
    }

    pub fn next(&mut self, now: Millis) -> Option<Step> {
        if now < self.due() {
            return None;
        }
        let Some(last) = self.last_round else { return Some(Step::Read) };
        let (mut table, reports) = (Table::clone(&self.table), std::mem::take(&mut self.reports));
        let answers = table.round(self.id, (now - last).min(LONGEST_ROUND), reports.into_values());
        (self.last_round, self.is_urgent) = (Some(now), false);
        Some(Step::Write { table: table.into(), after: self.number, answers })
    }

    /// Takes the record that was read. Where there is none, that is number 0 and a new table.
    pub fn read(&mut self, now: Millis, number: u64, table: Arc<Table>) {
        let has_changed_hands = table.coordinator != self.table.coordinator;
        let is_overdue = now >= self.take_over_at;
        if table.coordinator.is_none_or(|id| id == self.id) || is_overdue && !has_changed_hands {
            self.last_round = Some(now);
        }
        if is_overdue || has_changed_hands {
            self.take_over_at = now + PATIENCE.0 + self.stagger();
        }
        // Machines that started together do not go on reading together.
        let period = look_period(table.machines.len());
        self.read_at = now + period - now.wrapping_add(self.id) % period;
        self.keep(now, number, table);
    }

    pub fn stored(&mut self, now: Millis, number: u64, table: Arc<Table>) {
        if table.coordinator.is_none() {
            self.stand_down(now);
        }
        self.keep(now, number, table);
    }

    fn keep(&mut self, now: Millis, number: u64, table: Arc<Table>) {
        if number != self.number {
            self.seen_at = now;
        }
        (self.number, self.table) = (number, table);
    }

    /// Follows a step that failed, or that may have.
    pub fn stand_down(&mut self, now: Millis) {
        self.reports.retain(|machine, _| *machine == self.id);
        let was_leading = self.last_round.take().is_some();
        // After an outage, the machines do not all come back at once.
        self.read_at = now + AGAIN + if was_leading { 0 } else { self.stagger() };
        self.take_over_at = self.take_over_at.max(self.read_at);
    }
}
