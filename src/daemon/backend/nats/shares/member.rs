//! One machine's lease on its share.

use super::demand::{Demand, Usage};
use super::messages::{
    Amount, Answer, BOTH, File, Load, Millis, Origin, RATE, Report, UNLIMITED, WORKERS,
};

/// How often a machine that is under a total should look at its pool.
pub const TICK: Millis = 25;
/// How often a machine reports when nothing changes, and before it has had any answer.
const PERIOD: (Millis, Millis) = (1000, 250);
/// A lease lasts for `ack_wait`, but no less than it takes to replace a dead coordinator.
const SHORTEST_LEASE: Millis = 6000;

pub struct Member {
    id: u64,
    name: String,
    file: File,
    origins: [Origin; 2],
    /// The totals in its file when the pool was last shared, if it ever was.
    last_totals: Option<Amount>,
    /// Whether each total was in force at the last answer, in this run or an earlier one.
    pub in_force: [bool; 2],
    /// When it was made. Adding that to its count of starts tells one run from the next.
    born: Millis,
    demand: Demand,
    /// What it may use. A limited share is good only until `until`.
    pub share: Amount,
    pub until: Millis,
    /// The part of a start that came with the last answer.
    pub balance: f64,
    /// The most that the table may have booked for it.
    booked: Amount,
    report: Option<Report>,
    /// The report and the round of the latest answer.
    heard: Option<(Millis, u64)>,
}

impl Member {
    pub fn new(
        id: u64,
        name: String,
        (last_totals, in_force): (Option<Amount>, [bool; 2]),
        now: Millis,
    ) -> Self {
        Self {
            id,
            name,
            file: File { totals: [UNLIMITED; 2], ..File::default() },
            origins: [Origin::Known; 2],
            last_totals,
            in_force,
            born: now,
            demand: Demand::default(),
            share: [UNLIMITED; 2],
            until: 0,
            balance: 0.0,
            booked: [0; 2],
            report: None,
            heard: None,
        }
    }

    /// Takes on a file. A total that it lowers or brings in binds this machine at once, as does one
    /// that was in force when it last shared the pool.
    pub fn set_file(&mut self, now: Millis, file: File) {
        let heard = self.heard.map(|(_, round)| round).or(self.file.shared.then_some(0));
        for kind in BOTH.into_iter().filter(|_| file.shared) {
            let total = file.totals[kind];
            match self.last_totals.map(|last| last[kind]) {
                None => self.origins[kind] = Origin::New,
                Some(last) if last != total => {
                    self.origins[kind] = Origin::Saved { at: now, heard }
                }
                Some(_) if self.file.shared => continue,
                Some(_) => {}
            }
            let is_bound = total != UNLIMITED || self.in_force[kind];
            let share = &mut self.share[kind];
            *share = if *share == UNLIMITED && is_bound { 0 } else { total.min(*share) };
        }
        self.last_totals = Some(file.totals).filter(|_| file.shared).or(self.last_totals);
        self.file = file;
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Whether it has learnt if there is a total, which may be in another machine's file only.
    pub fn has_joined(&self) -> bool {
        self.heard.is_some()
    }

    /// Whether the table may have an entry for it.
    pub fn is_listed(&self) -> bool {
        self.report.is_some()
    }

    pub fn is_limited(&self) -> bool {
        self.share != [UNLIMITED; 2]
    }

    /// The totals in its file, once the table has them.
    pub fn told_totals(&self) -> Option<Amount> {
        self.last_totals.filter(|_| self.origins == [Origin::Known; 2])
    }

    fn lease(&self) -> Millis {
        self.file.ack_wait.max(SHORTEST_LEASE)
    }

    /// Gives the report to send, if it is time for one. `usage` must have been read after `now`,
    /// with the present share in force. A machine that is `leaving` must start no more shared tasks.
    pub fn tick(&mut self, now: Millis, usage: &Usage, leaving: bool) -> Option<Report> {
        if now >= self.until || leaving {
            self.share = self.share.map(|share| if share == UNLIMITED { share } else { 0 });
        }
        if leaving && !self.is_listed() {
            let is_bound = |kind: usize| {
                self.file.totals[kind] != UNLIMITED || self.file.shared && self.in_force[kind]
            };
            self.share = BOTH.map(|kind| if is_bound(kind) { 0 } else { UNLIMITED });
            return None;
        }
        let load = self.demand.observe(now, usage, self.share);
        let load = Load { started: load.started.wrapping_add(self.born << 20), ..load };
        let holds = [self.share[WORKERS].max(usage.running), self.share[RATE]];
        let mut urgent = true;
        if let Some(last) = &self.report {
            let is_answered = self.heard.is_some_and(|(sent, _)| sent == last.sent);
            let has_news = BOTH.into_iter().any(|kind| {
                let wants_more = load.wants[kind] > last.load.wants[kind].max(self.share[kind]);
                wants_more || holds[kind] < self.booked[kind]
            });
            let has_news = has_news
                || (load.most, leaving) != (last.load.most, last.leaving)
                || self.origins != [Origin::Known; 2]
                || self.file != last.file;
            let period = match () {
                () if has_news && is_answered || leaving && !last.leaving => 1,
                () if self.has_joined() && !leaving => PERIOD.0,
                () => PERIOD.1,
            };
            if now < last.sent + period {
                return None;
            }
            urgent = has_news || !is_answered;
        }
        self.booked = holds;
        self.report = Some(Report {
            machine: self.id,
            name: self.name.clone(),
            sent: now,
            lease: self.lease(),
            file: self.file.clone(),
            origins: self.origins,
            holds,
            load,
            urgent,
            leaving,
        });
        self.report.clone()
    }

    pub fn hear(&mut self, answer: &Answer) {
        let Some(report) = &self.report else { return };
        // An answer may be meant for the daemon that ran here before, or have been overtaken.
        if answer.sent < self.born || self.heard >= Some((answer.sent, answer.round)) {
            return;
        }
        let is_latest = answer.sent == report.sent;
        if is_latest && report.leaving {
            (self.report, self.heard) = (None, None);
            return;
        }
        for kind in BOTH {
            let mut share = answer.share[kind];
            // The answer knows nothing of a save that came after the report.
            if is_latest && [Origin::Known, report.origins[kind]].contains(&self.origins[kind]) {
                self.origins[kind] = Origin::Known;
                self.booked[kind] = self.booked[kind].max(share);
            } else {
                // Rule 1.
                share = share.min(self.share[kind]);
            }
            self.share[kind] = share;
        }
        self.in_force = answer.share.map(|share| share != UNLIMITED);
        // Rule 3, with a tenth to spare for clocks that run at different speeds.
        self.until = answer.sent + self.lease() / 10 * 9;
        (self.heard, self.balance) = (Some((answer.sent, answer.round)), answer.balance);
    }
}
