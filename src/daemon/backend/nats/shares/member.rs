//! One machine's lease on its share.

use serde::{Deserialize, Serialize};

use super::demand::{Demand, Usage};
use super::messages::{
    Amount, Answer, BOTH, File, Load, Millis, Origin, RATE, Report, Total, UNLIMITED, WORKERS,
};

/// How often a machine that is under a total should look at its pool.
pub const TICK: Millis = 25;
/// How often a machine reports when nothing changes, and before it has had any answer.
const PERIOD: (Millis, Millis) = (1000, 250);
/// A lease lasts for `ack_wait`, but no less than it takes to replace a dead coordinator.
const SHORTEST_LEASE: Millis = 6000;

/// What a machine knows of the totals, which it keeps across restarts.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Recollection {
    /// The totals in its file, while it shares the pool.
    file: Option<Amount>,
    origins: [Origin; 2],
    /// The totals at the last answer, and the rounds of their last saves.
    in_force: Amount,
    last_saves: [u64; 2],
    /// What those rounds were when it began to share the pool.
    #[serde(default)]
    joined_after: [u64; 2],
}

impl Default for Recollection {
    fn default() -> Self {
        let (origins, in_force) = ([Origin::Known; 2], [UNLIMITED; 2]);
        Self { file: None, origins, in_force, last_saves: [0; 2], joined_after: [0; 2] }
    }
}

impl Recollection {
    /// Follows a file that does not share the pool. Such a file cannot have totals, so their
    /// absence from it is no change to them, now or when it shares the pool again.
    pub fn unshared(self) -> Self {
        Self { file: None, origins: [Origin::Known; 2], ..self }
    }
}

pub struct Member {
    id: u64,
    name: String,
    file: File,
    pub known: Recollection,
    /// The totals in the last answer that this run has had.
    pub totals: Option<[Total; 2]>,
    /// When it was made. Adding that to its count of starts tells one run from the next.
    born: Millis,
    demand: Demand,
    /// What it reports as its [arrivals](Report::arrivals).
    pub arrivals: f32,
    /// What it may use. A limited share is good only until `until`, which is 0 without a lease.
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
    pub fn new(id: u64, name: String, known: Recollection, now: Millis) -> Self {
        Self {
            id,
            name,
            file: File { totals: [UNLIMITED; 2], ..File::default() },
            known,
            totals: None,
            born: now,
            demand: Demand::default(),
            arrivals: 0.0,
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
        let (last, was_shared) = (self.known.file, self.file.shared);
        self.file = file;
        if !self.file.shared {
            self.known = self.known.unshared();
            return;
        }
        for kind in BOTH {
            match last {
                None => self.known.origins[kind] = Origin::New,
                Some(last) if last[kind] != self.file.totals[kind] => self.save(now, kind),
                Some(_) if was_shared => continue,
                Some(_) => {}
            }
            self.bind(kind);
        }
        self.known.file = Some(self.file.totals);
    }

    /// Has the value in its file, which must share the pool, become the total of all machines.
    pub fn save(&mut self, now: Millis, kind: usize) {
        self.known.origins[kind] = Origin::Saved { at: now, heard: self.known.last_saves[kind] };
        self.bind(kind);
    }

    fn bind(&mut self, kind: usize) {
        self.share[kind] = match self.share[kind] {
            UNLIMITED if self.is_bound(kind) => 0,
            share => share.min(self.file.totals[kind]),
        };
    }

    fn is_bound(&self, kind: usize) -> bool {
        self.file.totals[kind] != UNLIMITED
            || self.file.shared && self.known.in_force[kind] != UNLIMITED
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

    /// Whether it has turned `shared` off and can expect no share. It then starts no shared task,
    /// and its own tasks run without one. While it only waits its turn they must not, since they
    /// would use up the others' shares.
    pub fn is_on_its_own(&self) -> bool {
        let expects_none = self.share.contains(&0) && (self.until == 0 || self.is_paused());
        !self.file.shared && self.file.totals == [UNLIMITED; 2] && expects_none
    }

    /// When a total was saved here, unless the table is known to have that save.
    pub fn unconfirmed_save(&self, kind: usize) -> Option<Millis> {
        match self.known.origins[kind] {
            Origin::Saved { at, .. } => Some(at),
            Origin::Known | Origin::New => None,
        }
    }

    /// Whether `total_workers` is 0, at the last answer or by a save here since.
    pub fn is_paused(&self) -> bool {
        self.known.in_force[WORKERS] == 0
            || self.unconfirmed_save(WORKERS).is_some() && self.file.totals[WORKERS] == 0
    }

    fn lease(&self) -> Millis {
        self.file.ack_wait.max(SHORTEST_LEASE)
    }

    /// Gives the report to send, if it is time for one. `usage` must have been read after `now`,
    /// with the present share in force. A machine that is `leaving` must start no more shared tasks.
    pub fn tick(&mut self, now: Millis, usage: &Usage, leaving: bool) -> Option<Report> {
        if now >= self.until || leaving {
            self.share = self.share.map(|share| if share == UNLIMITED { share } else { 0 });
            self.until = 0;
        }
        if leaving && !self.is_listed() {
            self.share = BOTH.map(|kind| if self.is_bound(kind) { 0 } else { UNLIMITED });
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
                || self.known.origins != [Origin::Known; 2]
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
            origins: self.known.origins,
            joined_after: self.known.joined_after,
            recalls: self.known.in_force,
            holds,
            load,
            arrivals: self.arrivals,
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
            if is_latest
                && [Origin::Known, report.origins[kind]].contains(&self.known.origins[kind])
            {
                if self.known.origins[kind] == Origin::New {
                    self.known.joined_after[kind] = answer.totals[kind].last_save;
                }
                self.known.origins[kind] = Origin::Known;
                self.booked[kind] = self.booked[kind].max(share);
            } else {
                // Rule 1.
                share = share.min(self.share[kind]);
            }
            self.share[kind] = share;
        }
        self.known.in_force = answer.totals.each_ref().map(|total| total.value);
        self.known.last_saves = answer.totals.each_ref().map(|total| total.last_save);
        self.totals = Some(answer.totals.clone());
        // Rule 3, with a tenth to spare for clocks that run at different speeds.
        self.until = answer.sent + self.lease() / 10 * 9;
        (self.heard, self.balance) = (Some((answer.sent, answer.round)), answer.balance);
    }
}
