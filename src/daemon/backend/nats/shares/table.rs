//! The record of a pool's machines and their shares, and how each round changes it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::divide::{divide, parts};
use super::messages::{
    Amount, Answer, BOTH, File, Load, Millis, Origin, PER_SECOND, RATE, Report, Total, UNLIMITED,
    WORKERS,
};
use super::total::KeptTotal;

/// A machine that has been silent for this long keeps what is booked for it, and gets no more.
pub const QUIET: Millis = 3000;
/// A new table adds to no share for this long, in case it replaces one that NATS has lost.
const SETTLING: Millis = 1500;
/// With too few parts to go round, a machine's turn lasts this long, and this for each machine.
const TURN: (Millis, Millis) = (5000, 10);
/// The table of this many machines fits in a NATS message of the default size.
const MOST_MACHINES: usize = 2000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Table {
    pub coordinator: Option<u64>,
    round: u64,
    kept: [KeptTotal; 2],
    settling: Millis,
    /// At least this long has passed since a machine started a task under a share.
    since_start: Millis,
    pub machines: BTreeMap<u64, Entry>,
    /// The files that the machines have, each once.
    files: Vec<File>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    file: usize,
    sent: Millis,
    pub lease: Millis,
    /// At least this long has passed since it sent that report.
    pub silent: Millis,
    pub load: Load,
    #[serde(default)]
    pub arrivals: f32,
    pub share: Amount,
    pub booked: Amount,
    /// When it saved each total, for as long as its reports say so.
    saved: [Option<Millis>; 2],
    /// Whether it is new to the pool since each total was last saved.
    is_new: [bool; 2],
    /// The round in which it went to the back of the line.
    turn: u64,
    /// For how long it has had a share, and its count of starts before that.
    serving: (Millis, u64),
}

impl Entry {
    pub fn is_quiet(&self) -> bool {
        self.silent >= QUIET
    }

    /// A machine that has yet to hear of a total may be using anything. The others wait for it only
    /// while it answers.
    fn counts_for(&self, kind: usize) -> u128 {
        match self.booked[kind] {
            UNLIMITED if self.is_quiet() => [self.load.running, 0][kind].into(),
            booked => booked.into(),
        }
    }
}

impl Default for Table {
    fn default() -> Self {
        Self {
            coordinator: None,
            round: 0,
            kept: Default::default(),
            settling: SETTLING,
            since_start: Millis::MAX,
            machines: BTreeMap::new(),
            files: Vec::new(),
        }
    }
}

impl Table {
    /// Reads a stored table, unless it is of another version or does not hold together.
    pub fn decode(json: &[u8]) -> Option<Self> {
        let table: Self = serde_json::from_slice(json).ok()?;
        table.machines.values().all(|entry| entry.file < table.files.len()).then_some(table)
    }

    /// The totals in force.
    pub fn totals(&self) -> Amount {
        BOTH.map(|kind| self.total(kind).value)
    }

    pub fn total(&self, kind: usize) -> &Total {
        &self.kept[kind].total
    }

    pub fn file_of(&self, entry: &Entry) -> &File {
        &self.files[entry.file]
    }

    /// The files of the machines that share the pool, each once.
    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.files.iter().filter(|file| file.shared)
    }

    /// Enters the reports and divides the totals anew. No more than `elapsed` may have passed since
    /// the last round. Returns the answers to send once the table is stored.
    pub fn round(
        &mut self,
        coordinator: u64,
        elapsed: Millis,
        reports: impl Iterator<Item = Report>,
    ) -> Vec<(u64, Answer)> {
        (self.coordinator, self.round) = (Some(coordinator), self.round + 1);
        self.pass(elapsed);
        let before = self.kept.clone();
        let (mut to_answer, mut unlisted) = (BTreeSet::new(), Vec::new());
        for report in reports {
            let (machine, sent) = (report.machine, report.sent);
            if self.machines.get(&machine).is_some_and(|entry| entry.sent >= sent) {
                continue;
            }
            let has_room =
                self.machines.len() < MOST_MACHINES || self.machines.contains_key(&machine);
            if report.leaving {
                self.remove(|id, _| id == machine);
                self.coordinator.take_if(|coordinator| *coordinator == machine);
                unlisted.push((machine, sent));
            } else if has_room {
                self.enter(report);
                to_answer.insert(machine);
            } else {
                unlisted.push((machine, sent));
            }
        }
        self.remove(|_, entry| entry.silent >= entry.lease);
        self.forget_unused_files();
        BOTH.into_iter().for_each(|kind| self.follow_files(kind));
        if BOTH.into_iter().any(|kind| *self.total(kind) != before[kind].total) {
            // All hear of a change at once, so that a save which follows it is known to be later.
            to_answer.extend(self.machines.keys());
        }
        let line = self.line();
        BOTH.into_iter().for_each(|kind| self.share_out(kind, &line, &mut to_answer));
        self.answers(&to_answer, &unlisted)
    }

    fn pass(&mut self, elapsed: Millis) {
        self.settling = self.settling.saturating_sub(elapsed);
        self.since_start = self.since_start.saturating_add(elapsed);
        for entry in self.machines.values_mut() {
            entry.silent += elapsed;
            let has_share = !entry.share.contains(&0);
            entry.serving = match entry.serving {
                (time, before) if has_share => (time + elapsed, before),
                _ => (0, entry.load.started),
            };
        }
    }

    fn remove(&mut self, is_gone: impl Fn(u64, &Entry) -> bool) {
        for (_, entry) in self.machines.extract_if(.., |id, entry| is_gone(*id, entry)) {
            if entry.booked[RATE] > 0 {
                self.since_start = 0;
            }
        }
    }

    fn enter(&mut self, report: Report) {
        let Report { machine, name, sent, lease, file, origins, recalls, holds, load, .. } = report;
        let fresh = Entry { turn: self.round, load, ..Entry::default() };
        let mut entry = self.machines.remove(&machine).unwrap_or(fresh);
        entry.arrivals = report.arrivals;
        if entry.load.started != load.started {
            self.since_start = 0;
        }
        for kind in BOTH.into_iter().filter(|_| file.shared) {
            // What a machine recalls is news only if it is not simply what its file says.
            if recalls[kind] < file.totals[kind] {
                self.kept[kind].recall(recalls[kind], &name);
            }
            match origins[kind] {
                Origin::Known => {
                    entry.saved[kind] = None;
                    entry.is_new[kind] = report.joined_after[kind] == self.total(kind).last_save;
                }
                Origin::New => entry.is_new[kind] = true,
                // A report is repeated until it is answered, by when there may be a later save.
                Origin::Saved { at, .. } if entry.saved[kind].replace(at) == Some(at) => {}
                Origin::Saved { heard, .. } => {
                    self.kept[kind].save(file.totals[kind], (machine, &name), heard, self.round);
                    let all = self.machines.values_mut().chain([&mut entry]);
                    all.for_each(|entry| entry.is_new[kind] = false);
                }
            }
        }
        let file = self.files.iter().position(|known| *known == file).unwrap_or_else(|| {
            self.files.push(file);
            self.files.len() - 1
        });
        let entry = Entry { name, file, sent, lease, silent: 0, load, booked: holds, ..entry };
        self.machines.insert(machine, entry);
    }

    fn forget_unused_files(&mut self) {
        let used = BTreeSet::from_iter(self.machines.values().map(|entry| entry.file));
        if used.len() < self.files.len() {
            self.files = used.iter().map(|file| self.files[*file].clone()).collect();
            self.machines.values_mut().for_each(|it| it.file = used.range(..it.file).count());
        }
    }

    fn follow_files(&mut self, kind: usize) {
        let files = self.machines.values().map(|entry| (&self.files[entry.file], entry));
        let files = files.filter(|(file, _)| file.shared);
        let files = files.map(|(file, it)| (file.totals[kind], &*it.name, it.is_new[kind]));
        self.kept[kind].follow(files);
    }

    /// The parts of a total that quiet machines do not hold.
    fn parts_to_divide(&self, kind: usize) -> u64 {
        let (count, size) = parts(kind, self.totals()[kind]);
        let quiet = self.machines.values().filter(|entry| entry.is_quiet());
        let held: u128 = quiet.map(|entry| entry.counts_for(kind).div_ceil(size.into())).sum();
        u128::from(count).saturating_sub(held) as u64
    }

    /// The machines that are to have a share. A share is of use only with some of each total, so one
    /// line serves both.
    fn line(&mut self) -> Vec<u64> {
        let limited = BOTH.into_iter().filter(|kind| self.totals()[*kind] != UNLIMITED);
        let Some(places) = limited.map(|kind| self.parts_to_divide(kind) as usize).min() else {
            return Vec::new();
        };
        let totals = self.totals();
        let turn = TURN.0 + TURN.1 * self.machines.len() as Millis;
        let able = self.machines.iter_mut();
        let able = able.filter(|(_, entry)| !entry.is_quiet() && entry.load.most[WORKERS] > 0);
        let mut able = Vec::from_iter(able);
        let is_idle = |entry: &Entry| entry.load.wants[WORKERS] == 0;
        let busy = able.iter().filter(|(_, entry)| !is_idle(entry)).count();
        for (_, entry) in able.iter_mut().filter(|_| busy > places) {
            if entry.serving.0 >= turn && entry.serving.1 != entry.load.started {
                (entry.turn, entry.serving) = (self.round, (0, entry.load.started));
            }
        }
        able.sort_by_key(|(_, it)| (is_idle(it), is_idle(it) && it.share.contains(&0), it.turn));
        // An idle machine is given only what the busy ones do not want.
        let spare = BOTH.into_iter().filter(|kind| totals[*kind] != UNLIMITED).map(|kind| {
            let (count, size) = parts(kind, totals[kind]);
            let wanted = able[..busy].iter().map(|(_, Entry { load, .. })| {
                load.wants[kind].min(load.most[kind]).div_ceil(size).max(1)
            });
            wanted.fold(count, u64::saturating_sub) as usize
        });
        let length = places.min(busy.saturating_add(spare.min().unwrap_or(0)));
        able.into_iter().take(length).map(|(id, _)| *id).collect()
    }

    fn share_out(&mut self, kind: usize, line: &[u64], changed: &mut BTreeSet<u64>) {
        let (total, (_, size)) = (self.totals()[kind], parts(kind, self.totals()[kind]));
        let mut targets = BTreeMap::new();
        if total != UNLIMITED {
            let loads = line.iter().map(|id| self.machines[id].load);
            let needs =
                loads.map(|it| (it.wants[kind].div_ceil(size), it.most[kind].div_ceil(size)));
            let shares = divide(self.parts_to_divide(kind), &Vec::from_iter(needs));
            targets.extend(line.iter().copied().zip(shares));
        }
        let mut booked: u128 = self.machines.values().map(|entry| entry.counts_for(kind)).sum();
        let others = self.machines.keys().filter(|id| !targets.contains_key(*id));
        for id in Vec::from_iter(line.iter().filter(|_| total != UNLIMITED).chain(others).copied())
        {
            let entry = self.machines.get_mut(&id).expect("it was just listed");
            booked -= entry.counts_for(kind);
            // Rule 2.
            let free = u128::from(total).saturating_sub(booked) as u64 / size;
            let mut share = targets.get(&id).map_or(0, |target| free.min(*target) * size);
            if total == UNLIMITED {
                share = UNLIMITED;
            } else if self.settling > 0 {
                share = share.min(entry.booked[kind]);
            }
            if std::mem::replace(&mut entry.share[kind], share) != share {
                changed.insert(id);
            }
            entry.booked[kind] = entry.booked[kind].max(share);
            booked += entry.counts_for(kind);
        }
    }

    fn answers(&self, to: &BTreeSet<u64>, unlisted: &[(u64, Millis)]) -> Vec<(u64, Answer)> {
        let (round, vacant) = (self.round, self.coordinator.is_none());
        // A slow rate goes whole from machine to machine, and with it the wait for the next start.
        let balance = match parts(RATE, self.totals()[RATE]) {
            (1, rate) => self.since_start as f64 / 1000.0 * rate as f64 / PER_SECOND as f64,
            _ => 0.0,
        };
        let answer = |sent, share, rank| Answer {
            sent,
            round,
            totals: BOTH.map(|kind| self.total(kind).clone()),
            share,
            balance: balance.min(1.0),
            rank,
            vacant,
        };
        let (mut answers, mut rank) = (Vec::new(), 0);
        for (id, entry) in &self.machines {
            if vacant || to.contains(id) {
                answers.push((*id, answer(entry.sent, entry.share, rank)));
            }
            rank += usize::from(!entry.is_quiet() && self.coordinator != Some(*id));
        }
        let nothing = self.totals().map(|total| if total == UNLIMITED { total } else { 0 });
        answers.extend(unlisted.iter().map(|(id, sent)| (*id, answer(*sent, nothing, rank))));
        answers
    }
}
