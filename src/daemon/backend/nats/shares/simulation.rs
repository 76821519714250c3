//! Many machines and a NATS, on simulated time. `HOTPOOL_SEEDS` makes the runs with faults longer.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

use super::coordinator::{Coordinator, Step};
use super::demand::Usage;
use super::member::{Member, TICK};
use super::messages::{
    Amount, Answer, BOTH, File, Millis, PER_SECOND, RATE, Report, UNLIMITED, WORKERS,
};
use super::table::Table;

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

struct Machine {
    member: Member,
    coordinator: Coordinator,
    is_in_a_step: bool,
    life: u32,
    /// Its clock's offset, and its milliseconds in a thousand true ones.
    clock: (Millis, u64),
    file: File,
    workers: u64,
    /// Whether it has tasks to start, and how long each takes on average.
    is_busy: bool,
    task_time: Millis,
    running: Vec<Task>,
    started: u64,
    balance: f64,
    last_tick: Millis,
    /// The round that its share rests on.
    round: u64,
    cut_until: Millis,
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
struct Cost {
    messages: usize,
    writes: usize,
    reads: usize,
    bytes: usize,
}

struct World {
    rng: Rng,
    now: Millis,
    step: Millis,
    /// The longest that a message takes, and the part that is lost.
    network: (Millis, f64),
    machines: Vec<Machine>,
    /// The machines that were leading when this step began.
    listening: Vec<usize>,
    /// The bytes of a report, which are much the same for all.
    report_size: Option<usize>,
    events: BTreeMap<(Millis, u64), Event>,
    sent: u64,
    record: (u64, Arc<Table>),
    /// The totals of each round that was stored.
    totals: Vec<Amount>,
    down_until: Millis,
    starts: Vec<Millis>,
    cost: Cost,
}

fn file(totals: Amount) -> File {
    File { shared: true, totals, ack_wait: 8000, ..File::default() }
}

fn size(value: &impl serde::Serialize) -> usize {
    serde_json::to_vec(value).unwrap().len()
}

impl World {
    fn new(seed: u64, machines: usize, totals: Amount) -> Self {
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
            down_until: 0,
            starts: Vec::new(),
            cost: Cost::default(),
        };
        (0..machines).for_each(|_| world.join(totals));
        world
    }

    fn join(&mut self, totals: Amount) {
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

    fn save(&mut self, at: usize, totals: Amount) {
        let machine = &mut self.machines[at];
        machine.file = file(totals);
        machine.member.set_file(machine.time(self.now), file(totals));
    }

    /// Kills a daemon with its tasks, and starts it again after a while.
    fn kill(&mut self, at: usize, pause: Millis) {
        let (machine, back) = (&mut self.machines[at], self.now + pause + 10);
        let (time, told) = (machine.time(back), machine.member.told_totals());
        machine.member =
            Member::new(at as u64, "again".into(), (told, machine.member.in_force), time);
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
        self.totals.push(table.totals);
        self.record = (after + 1, table.clone());
        Done::Stored(after + 1, table, answers)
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
    fn run(&mut self, time: Millis) -> (f64, f64) {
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

    fn disturb(&mut self) {
        let (at, length) = (self.rng.usize(..self.machines.len()), self.rng.u64(100..15_000));
        let at = self.record.1.coordinator.filter(|_| self.rng.bool()).map_or(at, |id| id as usize);
        let (machine, until) = (&mut self.machines[at], self.now + length);
        match self.rng.u8(..9) {
            _ if self.now < machine.dead_until => {}
            0 => machine.cut_until = until,
            1 => machine.frozen_until = until,
            2 => self.kill(at, length),
            3 => self.down_until = self.now + length / 2,
            4 => machine.is_busy = !machine.is_busy,
            5 => machine.workers = self.rng.u64(..30),
            6 => machine.task_time = [20, 200, 3000, 20_000][self.rng.usize(..4)],
            7 => self.network = [(2, 0.0), (300, 0.05), (2500, 0.2)][self.rng.usize(..3)],
            _ => {
                let rate = [PER_SECOND / 3, 7 * PER_SECOND, 200 * PER_SECOND][self.rng.usize(..3)];
                let workers = self.rng.u64(..40);
                self.save(at, [workers, rate]);
            }
        }
    }

    fn shares(&self) -> Vec<u64> {
        self.machines.iter().map(|machine| machine.member.share[WORKERS]).collect()
    }
}

#[test]
fn no_mix_of_faults_lets_a_task_start_above_a_total_and_all_of_it_is_used_again_after() {
    let seeds = std::env::var("HOTPOOL_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed, [1, 3, 10][seed as usize % 3], [20, 200 * PER_SECOND]);
        for _ in 0..60 {
            let pause = world.rng.u64(1..=60) * 50;
            world.run(pause);
            world.disturb();
        }
        world.network = (2, 0.0);
        for machine in &mut world.machines {
            (machine.is_busy, machine.workers, machine.task_time) = (true, 64, 200);
        }
        world.run(31_000);
        world.save(0, [41, 1000 * PER_SECOND]);
        world.run(4000);
        let (running, _) = world.run(5000);
        assert!(running >= 0.95 * 41.0, "{running} in use: {:?}", world.shares());
    }
}

#[test]
fn a_backlog_uses_all_of_total_workers_however_many_machines_there_are() {
    for (machines, total) in [(1, 20), (3, 20), (10, 20), (10, 4), (1000, 2500), (1000, 20)] {
        let mut world = World::new(1, machines, [total, UNLIMITED]);
        world.run(if machines > 100 { 10_000 } else { 5000 });
        world.cost = Cost::default();
        let (running, _) = world.run(30_000);
        let Cost { messages, writes, reads, bytes } = world.cost;
        let each = [messages, writes, reads, bytes].map(|count| count as f64 / 30.0);
        let used = 100.0 * running / total as f64;
        println!(
            "{machines} machines use {used:.1}% of {total}; a second: {:.0} messages, \
             {:.1} writes, {:.1} reads, {:.0} bytes",
            each[0], each[1], each[2], each[3]
        );
        assert!(used >= 95.0);
        assert!(messages <= 30 * (3 * machines + 10) && writes <= 30 * 8 && reads <= 30 * 30);
    }
}

#[test]
fn one_busy_machine_gets_the_whole_total_and_another_its_half_within_a_second() {
    let mut world = World::new(2, 3, [20, UNLIMITED]);
    world.machines[1..].iter_mut().for_each(|machine| machine.is_busy = false);
    world.run(5000);
    assert_eq!(world.shares(), [20, 0, 0]);
    world.join([20, UNLIMITED]);
    world.run(1000);
    assert_eq!(world.shares(), [10, 0, 0, 10]);
    world.machines[0].is_busy = false;
    world.run(4000);
    assert_eq!(world.shares(), [0, 0, 0, 20]);
}

#[test]
fn total_rate_is_reached_and_never_passed_and_every_machine_has_turns_at_it() {
    for (machines, per_second) in [(1, 50.0), (3, 50.0), (10, 2.5), (3, 0.1)] {
        let mut world =
            World::new(3, machines, [UNLIMITED, (per_second * PER_SECOND as f64) as u64]);
        world.run(5000);
        let (_, rate) = world.run(if per_second < 1.0 { 300_000 } else { 60_000 });
        assert!(rate >= 0.9 * per_second, "{rate} of {per_second}");
        assert!(world.machines.iter().all(|machine| machine.started > 0));
        // Each machine with a share may have saved up one start, and a step's worth of another.
        let saved = per_second.clamp(1.0, machines as f64).floor() + per_second / 100.0;
        let mut balance = saved - 1.0;
        for pair in world.starts.windows(2) {
            balance = saved.min(balance + (pair[1] - pair[0]) as f64 / 1000.0 * per_second) - 1.0;
            assert!(balance >= -0.1, "a start at {} under {per_second}", pair[1]);
        }
    }
}

#[test]
fn a_machine_that_cannot_use_its_part_of_the_rate_leaves_it_to_the_others() {
    let mut world = World::new(4, 2, [UNLIMITED, 100 * PER_SECOND]);
    world.machines[0].workers = 2;
    world.run(10_000);
    assert!(world.run(20_000).1 >= 90.0);
}

#[test]
fn the_lowest_file_holds_until_a_save_and_a_save_until_its_machines_are_replaced() {
    let mut world = World::new(5, 2, [20, UNLIMITED]);
    let in_force = |world: &mut World| {
        world.run(15_000);
        assert_eq!(world.shares().iter().sum::<u64>(), world.record.1.totals[WORKERS]);
        world.record.1.totals[WORKERS]
    };
    world.join([12, UNLIMITED]);
    world.join([UNLIMITED; 2]);
    assert_eq!(in_force(&mut world), 12);
    world.save(0, [30, UNLIMITED]);
    assert_eq!(in_force(&mut world), 30);
    world.save(1, [20, 1000 * PER_SECOND]);
    world.kill(2, 0);
    assert_eq!(in_force(&mut world), 30, "neither another key's save nor a restart changes it");
    world.save(0, [5, UNLIMITED]);
    world.run(1000);
    world.kill(0, 1 << 40);
    assert_eq!(in_force(&mut world), 5, "it outlasts the machine that saved it");
    world.join([25, UNLIMITED]);
    assert_eq!(in_force(&mut world), 12);
}

#[test]
fn a_restarted_daemon_takes_over_its_own_share_without_waiting_for_the_lease() {
    let mut world = World::new(6, 1, [20, UNLIMITED]);
    world.run(5000);
    world.kill(0, 0);
    world.run(500);
    assert_eq!(world.shares(), [20]);
}

#[test]
fn the_others_keep_their_shares_while_a_dead_coordinator_is_replaced() {
    let mut world = World::new(7, 3, [21, UNLIMITED]);
    world.run(5000);
    world.kill(world.record.1.coordinator.unwrap() as usize, 1 << 40);
    assert!(world.run(7000).0 >= 0.99 * 14.0);
    world.run(7000);
    assert_eq!(world.shares().iter().sum::<u64>(), 21);
}

#[test]
fn of_two_saves_that_cross_the_lower_holds_and_one_that_follows_another_replaces_it() {
    for (cut_off, elsewhere, length) in [(50, 5, 4000), (5, 50, 4000), (50, 5, 20_000)] {
        let mut world = World::new(8, 3, [20, UNLIMITED]);
        world.run(5000);
        let [a, b] = [1, 2].map(|n| (world.record.1.coordinator.unwrap() as usize + n) % 3);
        world.machines[a].cut_until = world.now + length;
        world.save(a, [cut_off, UNLIMITED]);
        world.run(1000);
        world.save(b, [elsewhere, UNLIMITED]);
        world.run(length + 5000);
        assert_eq!(world.record.1.totals[WORKERS], 5);
        for (at, total) in [(a, 60), (b, 70), (a, 80)] {
            world.save(at, [total, UNLIMITED]);
            world.run(100);
            assert_eq!(world.record.1.totals[WORKERS], total);
        }
    }
}
