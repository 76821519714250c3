//! Many machines and a NATS, on simulated time.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

use super::super::coordinator::{Coordinator, Step};
use super::super::demand::Usage;
use super::super::member::{Member, TICK};
use super::super::messages::{
    Amount, Answer, BOTH, File, Millis, PER_SECOND, RATE, Report, UNLIMITED, WORKERS,
};
use super::super::table::Table;

/// How long a request to NATS waits for an answer that was lost.
const TIMEOUT: Millis = 2000;

enum Event {
    Report(Report),
    Answer(usize, Answer),
    /// A step reaches NATS, from a machine in one of its lives.
    Step(usize, u32, Step),
    Done(usize, u32, Done),
}

enum Done {
    Read(u64, Arc<Table>),
    Stored(u64, Arc<Table>, Vec<(u64, Answer)>),
    Failed,
}

struct Task {
    ends: Millis,
    /// Whether its machine's lease ran out under it, which is the manual's one exception.
    is_excused: bool,
}

pub struct Machine {
    member: Member,
    coordinator: Coordinator,
    is_in_a_step: bool,
    life: u32,
    /// Its clock's offset, and its milliseconds in a thousand true ones.
    clock: (Millis, u64),
    file: File,
    pub workers: u64,
    /// Whether it has tasks to start, and how long each takes on average.
    pub is_busy: bool,
    pub task_time: Millis,
    running: Vec<Task>,
    pub started: u64,
    balance: f64,
    last_tick: Millis,
    /// The round that its share rests on.
    round: u64,
    pub cut_until: Millis,
    frozen_until: Millis,
    dead_until: Millis,
}

impl Machine {
    fn time(&self, now: Millis) -> Millis {
        self.clock.0 + now * self.clock.1 / 1000
    }

    fn has_lease(&self, now: Millis) -> bool {
        now >= self.dead_until && self.time(now) < self.member.until
    }
}

#[derive(Debug, Default)]
pub struct Cost {
    pub messages: usize,
    pub writes: usize,
    pub reads: usize,
    pub bytes: usize,
}

pub struct World {
    pub rng: Rng,
    pub now: Millis,
    step: Millis,
    /// The longest that a message takes, and the part that is lost.
    pub network: (Millis, f64),
    pub machines: Vec<Machine>,
    /// The machines that were leading when this step began.
    listening: Vec<usize>,
    /// The bytes of a report, which are much the same for all.
    report_size: Option<usize>,
    events: BTreeMap<(Millis, u64), Event>,
    sent: u64,
    pub record: (u64, Arc<Table>),
    /// The totals of each round that was stored.
    totals: Vec<Amount>,
    /// The values that somebody has saved for each total, and that it has not yet risen to.
    saves: [Vec<u64>; 2],
    down_until: Millis,
    pub starts: Vec<Millis>,
    pub cost: Cost,
}

fn file(totals: Amount) -> File {
    File { shared: true, totals, ack_wait: 8000, ..File::default() }
}

fn size(value: &impl serde::Serialize) -> usize {
    serde_json::to_vec(value).unwrap().len()
}

impl World {
    pub fn new(seed: u64, machines: usize, totals: Amount) -> Self {
        let mut world = Self {
            rng: Rng::with_seed(seed),
            now: 0,
            step: if machines > 100 { TICK } else { 5 },
            network: (2, 0.0),
            machines: Vec::new(),
            listening: Vec::new(),
            report_size: None,
            events: BTreeMap::new(),
            sent: 0,
            record: Default::default(),
            totals: vec![totals],
            saves: Default::default(),
            down_until: 0,
            starts: Vec::new(),
            cost: Cost::default(),
        };
        (0..machines).for_each(|_| world.join(totals));
        world
    }

    pub fn join(&mut self, totals: Amount) {
        let id = self.machines.len() as u64;
        let clock = (self.rng.u64(1..1 << 32), self.rng.u64(960..=1040));
        let time = clock.0 + self.now * clock.1 / 1000;
        let mut member = Member::new(id, format!("machine-{id}:12345"), Default::default(), time);
        member.set_file(time, file(totals));
        self.machines.push(Machine {
            member,
            coordinator: Coordinator::new(id),
            is_in_a_step: false,
            life: 0,
            clock,
            file: file(totals),
            workers: 64,
            is_busy: true,
            task_time: 200,
            running: Vec::new(),
            started: 0,
            balance: 0.0,
            last_tick: self.now.saturating_sub(self.rng.u64(..TICK)),
            round: 0,
            cut_until: 0,
            frozen_until: 0,
            dead_until: 0,
        });
    }

    pub fn save(&mut self, at: usize, totals: Amount) {
        let machine = &mut self.machines[at];
        for kind in BOTH.into_iter().filter(|kind| totals[*kind] != machine.file.totals[*kind]) {
            self.saves[kind].push(totals[kind]);
        }
        machine.file = file(totals);
        machine.member.set_file(machine.time(self.now), file(totals));
    }

    /// Does what `hotpool set` does with a value that the file already has.
    pub fn set_again(&mut self, at: usize, kind: usize) {
        let machine = &mut self.machines[at];
        self.saves[kind].push(machine.file.totals[kind]);
        machine.member.save(machine.time(self.now), kind);
    }

    /// Turns `shared` off, which takes the totals out of the file, and on again with these.
    pub fn share_again(&mut self, at: usize, totals: Amount) {
        let machine = &mut self.machines[at];
        let time = machine.time(self.now);
        machine.member.set_file(time, File { shared: false, ..file([UNLIMITED; 2]) });
        machine.file = file(totals);
        machine.member.set_file(time, file(totals));
    }

    /// Has NATS come back without the table.
    pub fn lose_table(&mut self) {
        self.record = Default::default();
        self.machines.iter_mut().for_each(|machine| machine.round = 0);
    }

    /// Kills a daemon with its tasks, and starts it again after a while.
    pub fn kill(&mut self, at: usize, pause: Millis) {
        let (machine, back) = (&mut self.machines[at], self.now + pause + 10);
        let time = machine.time(back);
        machine.member = Member::new(at as u64, "again".into(), machine.member.known, time);
        machine.member.set_file(time, machine.file.clone());
        (machine.coordinator, machine.is_in_a_step) = (Coordinator::new(at as u64), false);
        (machine.dead_until, machine.life, machine.started) = (back, machine.life + 1, 0);
        machine.running.clear();
    }

    fn is_reachable(&self, at: usize) -> bool {
        self.now >= self.down_until.max(self.machines[at].cut_until)
    }

    fn after(&mut self, delay: Millis, event: Event) {
        self.sent += 1;
        self.events.insert((self.now + delay, self.sent), event);
    }

    fn send(&mut self, from: usize, event: Event) {
        let delay = self.rng.u64(1..=self.network.0);
        if self.is_reachable(from) && self.rng.f64() >= self.network.1 {
            self.after(delay, event);
        } else if let Event::Step(at, life, _) | Event::Done(at, life, _) = event {
            self.after(TIMEOUT, Event::Done(at, life, Done::Failed));
        }
    }

    fn deliver(&mut self, event: Event) {
        let now = self.now;
        match event {
            Event::Report(report) => {
                for at in self.listening.clone() {
                    if self.machines[at].coordinator.is_leading() && self.is_reachable(at) {
                        self.machines[at].coordinator.hear(report.clone());
                    }
                }
            }
            Event::Answer(at, _) | Event::Done(at, ..) if now < self.machines[at].frozen_until => {
                self.after(self.machines[at].frozen_until - now, event);
            }
            Event::Answer(at, _)
                if !self.is_reachable(at) || now < self.machines[at].dead_until => {}
            Event::Answer(at, answer) => {
                let machine = &mut self.machines[at];
                let before = (machine.member.share, machine.member.until);
                machine.coordinator.answered(machine.time(now), &answer);
                machine.member.hear(&answer);
                if before != (machine.member.share, machine.member.until) {
                    machine.round = answer.round;
                }
                if before.0[RATE] == 0 {
                    machine.balance = machine.member.balance;
                }
            }
            Event::Step(at, life, step) => {
                let done = self.serve(step);
                self.send(at, Event::Done(at, life, done));
            }
            Event::Done(at, life, _) if life != self.machines[at].life => {}
            Event::Done(at, _, done) => {
                let machine = &mut self.machines[at];
                let time = machine.time(now);
                machine.is_in_a_step = false;
                match done {
                    Done::Failed => machine.coordinator.stand_down(time),
                    Done::Read(number, table) => machine.coordinator.read(time, number, table),
                    Done::Stored(number, table, answers) => {
                        machine.coordinator.stored(time, number, table);
                        self.cost.messages += answers.len();
                        self.cost.bytes += answers.first().map_or(0, size) * answers.len();
                        for (to, answer) in answers {
                            self.send(at, Event::Answer(to as usize, answer));
                        }
                    }
                }
            }
        }
    }

    fn serve(&mut self, step: Step) -> Done {
        let entry = self.record.1.machines.first_key_value();
        self.cost.bytes += entry.map_or(0, |entry| size(&entry)) * self.record.1.machines.len();
        let Step::Write { table, after, answers } = step else {
            self.cost.reads += 1;
            return Done::Read(self.record.0, self.record.1.clone());
        };
        self.cost.writes += 1;
        if after != self.record.0 {
            return Done::Failed;
        }
        self.check_rises(table.totals());
        self.totals.push(table.totals());
        self.record = (after + 1, table.clone());
        Done::Stored(after + 1, table, answers)
    }

    /// Checks that a total rises only to what somebody saved, and only once for each save.
    fn check_rises(&mut self, new: Amount) {
        let old = self.record.1.totals();
        for kind in BOTH.into_iter().filter(|kind| new[*kind] > old[*kind]) {
            let save = self.saves[kind].iter().position(|value| *value == new[kind]);
            let save = save.unwrap_or_else(|| panic!("{old:?} rose to {new:?} at {}", self.now));
            self.saves[kind].swap_remove(save);
        }
    }

    /// Checks a start against the highest total since the machine last heard of it.
    fn check_start(&self, at: usize) {
        let since = &self.totals[self.machines[at].round as usize..];
        let most = BOTH.map(|kind| since.iter().map(|totals| totals[kind]).max().unwrap());
        let tasks = self.machines.iter().flat_map(|machine| &machine.running);
        let running = tasks.filter(|task| !task.is_excused && task.ends > self.now).count();
        assert!((running as u64) < most[WORKERS], "a start beside {running} at {}", self.now);
        let leased = self.machines.iter().filter(|machine| machine.has_lease(self.now));
        let rate = leased.map(|machine| machine.member.share[RATE]).fold(0, u64::saturating_add);
        assert!(rate <= most[RATE], "shares of the rate add up to {rate} at {}", self.now);
    }

    fn run_machine(&mut self, at: usize) {
        let (now, machine) = (self.now, &mut self.machines[at]);
        let (time, has_lease) = (machine.time(now), machine.has_lease(now));
        if !has_lease {
            machine.running.iter_mut().for_each(|task| task.is_excused = true);
        }
        if now < machine.frozen_until.max(machine.dead_until) {
            return;
        }
        machine.running.retain(|task| task.ends > now);
        let share = machine.member.share;
        let gain = share[RATE] as f64 / PER_SECOND as f64 * self.step as f64 / 1000.0;
        machine.balance = (machine.balance + gain).min(1.0 + gain);
        while let machine = &self.machines[at]
            && (has_lease && machine.is_busy && machine.balance >= 1.0 && share[RATE] > 0)
            && (machine.running.len() as u64) < share[WORKERS].min(machine.workers)
        {
            // A check walks all the machines, so of a thousand only some starts are checked.
            if self.machines.len() <= 100 || self.starts.len().is_multiple_of(100) {
                self.check_start(at);
            }
            let ends = now + self.rng.u64(machine.task_time / 2..=machine.task_time * 3 / 2);
            let machine = &mut self.machines[at];
            machine.running.push(Task { ends, is_excused: false });
            (machine.started, machine.balance) = (machine.started + 1, machine.balance - 1.0);
            self.starts.push(now);
        }
        let machine = &mut self.machines[at];
        if now >= machine.last_tick + TICK {
            machine.last_tick = now;
            let usage = Usage {
                most: [machine.workers, UNLIMITED],
                limit: machine.workers,
                running: machine.running.len() as u64,
                waiting: if machine.is_busy { 1000 } else { 0 },
                started: machine.started,
                ..Usage::default()
            };
            if let Some(report) = machine.member.tick(time, &usage, false) {
                machine.coordinator.hear(report.clone());
                self.cost.messages += 1;
                self.cost.bytes += *self.report_size.get_or_insert_with(|| size(&report));
                self.send(at, Event::Report(report));
            }
        }
        let machine = &mut self.machines[at];
        if !machine.is_in_a_step
            && let Some(step) = machine.coordinator.next(time)
        {
            let life = machine.life;
            machine.is_in_a_step = true;
            self.send(at, Event::Step(at, life, step));
        }
    }

    /// Lets time pass, and gives the mean number of running tasks and of starts a second.
    pub fn run(&mut self, time: Millis) -> (f64, f64) {
        let (steps, starts, mut running) = (time / self.step, self.starts.len(), 0);
        for _ in 0..steps {
            self.now += self.step;
            let is_leading = |at: &usize| self.machines[*at].coordinator.is_leading();
            self.listening = (0..self.machines.len()).filter(is_leading).collect();
            while let Some(due) = self.events.first_entry().filter(|it| it.key().0 <= self.now) {
                let event = due.remove();
                self.deliver(event);
            }
            (0..self.machines.len()).for_each(|at| self.run_machine(at));
            running += self.machines.iter().map(|machine| machine.running.len()).sum::<usize>();
        }
        (running as f64 / steps as f64, (self.starts.len() - starts) as f64 * 1000.0 / time as f64)
    }

    pub fn disturb(&mut self) {
        let (at, length) = (self.rng.usize(..self.machines.len()), self.rng.u64(100..15_000));
        let at = self.record.1.coordinator.filter(|_| self.rng.bool()).map_or(at, |id| id as usize);
        let (machine, until) = (&mut self.machines[at], self.now + length);
        match self.rng.u8(..12) {
            _ if self.now < machine.dead_until => {}
            0 => machine.cut_until = until,
            1 => machine.frozen_until = until,
            2 => self.kill(at, length),
            3 => self.down_until = self.now + length / 2,
            4 => machine.is_busy = !machine.is_busy,
            5 => machine.workers = self.rng.u64(..30),
            6 => machine.task_time = [20, 200, 3000, 20_000][self.rng.usize(..4)],
            7 => self.network = [(2, 0.0), (300, 0.05), (2500, 0.2)][self.rng.usize(..3)],
            8 if machine.file.totals[WORKERS] != UNLIMITED => self.set_again(at, WORKERS),
            9 => {
                let totals = [machine.file.totals, [UNLIMITED; 2]][self.rng.usize(..2)];
                self.share_again(at, totals);
            }
            10 if self.machines.len() < 12 => self.join(self.totals[0]),
            _ => {
                let rate = [PER_SECOND / 3, 7 * PER_SECOND, 200 * PER_SECOND][self.rng.usize(..3)];
                let workers = self.rng.u64(..40);
                self.save(at, [workers, rate]);
            }
        }
    }

    pub fn shares(&self) -> Vec<u64> {
        self.machines.iter().map(|machine| machine.member.share[WORKERS]).collect()
    }
}
