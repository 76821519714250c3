//! A pool's worker processes: which get tasks, which leave, and which are to start.
//!
//! 1. A resize keeps the processes with the lowest slots, and starts only what is missing. Under
//!    `replace`, a shrink frees the slots that it cuts off, even if a lower one has no worker.
//! 2. A process leaves only once it has no task, and keeps its slot until its group is gone.
//! 3. While processes of another spec are left, one leaves at a time, and only when all that are
//!    wanted are ready. A spec that cannot start thus costs one process at most.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::report::WorkerReport;
use super::spec::Spec;
use super::supervisor::StartError;
use super::worker::Worker;
use crate::config::Rollout;
use crate::daemon::handler::child::Slot;
use crate::daemon::live::Parent;
use crate::reload::LEFT_NO_WORKER;

pub struct Table {
    /// What the settings in effect ask for.
    current: Arc<Spec>,
    /// What a pending save is putting in its place, one process at a time.
    trial: Option<Arc<Spec>>,
    /// By slot.
    processes: Vec<Option<Process>>,
    /// For each process that ended too soon, the pause before its replacement.
    pauses: Vec<Duration>,
    /// The latest spec that failed to start, how often, and why.
    failure: Option<(Arc<Spec>, usize, String)>,
    /// Why processes are missing, if they keep failing.
    pub trouble: Option<String>,
    /// A `max_memory` that a process was past by its first tasks, until another outlasts those.
    too_small: Option<u64>,
    pub is_retired: bool,
}

struct Process {
    slot: Slot,
    parent: Parent,
    /// Whether its slot was below the number of processes wanted when it started.
    began_in_range: bool,
    spec: Arc<Spec>,
    stage: Stage,
    /// Present once it has reported ready.
    worker: Option<Arc<Worker>>,
    /// The tasks that it has now, and that it has ever been given.
    load: usize,
    given: u64,
}

enum Stage {
    Starting {
        abandon: CancellationToken,
    },
    Serving,
    /// It is finishing its tasks after a shrink, and a grow takes it back.
    Surplus,
    Leaving,
}

/// A process that is to be started.
pub struct Start {
    pub slot: usize,
    /// Its name as a [`Parent`].
    pub name: Arc<str>,
    pub spec: Arc<Spec>,
    pub pause: Duration,
    pub abandoned: CancellationToken,
}

impl Process {
    fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Serving) && self.worker.as_ref().is_some_and(|it| it.is_fit())
    }

    fn is_leaving(&self) -> bool {
        matches!(self.stage, Stage::Leaving)
    }

    fn is_of(&self, spec: &Arc<Spec>) -> bool {
        Arc::ptr_eq(&self.spec, spec)
    }

    fn leave(&mut self) {
        if let Stage::Starting { abandon } = std::mem::replace(&mut self.stage, Stage::Leaving) {
            abandon.cancel();
        }
        if let Some(worker) = self.worker.as_ref().filter(|_| self.load == 0) {
            worker.dismiss();
        }
    }

    /// The `max_memory` that it was past by its first tasks.
    fn outgrown_at_once(&self) -> Option<u64> {
        self.worker.as_ref().filter(|_| self.given <= self.spec.per_process as u64)?.outgrown()
    }

    /// Whether its many tasks may keep it for long, with most of its places unused.
    fn is_draining(&self) -> bool {
        let is_busy = self.load > 0 && self.worker.as_ref().is_some_and(|it| !it.is_ending());
        is_busy && self.spec.per_process > 1
    }
}

impl Table {
    pub fn new(current: Arc<Spec>) -> Self {
        let (trial, processes, pauses, failure, trouble, too_small) = Default::default();
        Self { current, trial, processes, pauses, failure, trouble, too_small, is_retired: false }
    }

    fn all(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().flatten()
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut Process> {
        self.processes.iter_mut().flatten()
    }

    /// Gives a task to the process that has the fewest. Also says whether that was its last.
    pub fn take(&mut self) -> Option<(usize, Arc<Worker>, bool)> {
        let mut best: Option<(usize, &mut Process)> = None;
        for (slot, process) in self.processes.iter_mut().enumerate() {
            let Some(process) = process else { continue };
            let load = process.load;
            let is_lighter = best.as_ref().is_none_or(|(_, best)| load < best.load);
            if is_lighter && load < process.spec.per_process && process.is_open() {
                best = Some((slot, process));
                if load == 0 {
                    break;
                }
            }
        }
        let (slot, process) = best?;
        (process.load, process.given) = (process.load + 1, process.given + 1);
        process.parent.set_has_task(true);
        if process.given > process.spec.per_process as u64 {
            self.too_small = None;
        }
        if process.given >= process.spec.tuning.load().max_tasks {
            process.leave();
        }
        Some((slot, process.worker.clone()?, process.is_leaving()))
    }

    /// Takes a task off a worker, and says whether the table needs to be settled.
    pub fn give_back(&mut self, slot: usize, worker: &Arc<Worker>) -> bool {
        let is_same = |process: &&mut Process| {
            process.worker.as_ref().is_some_and(|own| Arc::ptr_eq(own, worker))
        };
        self.processes[slot].as_mut().filter(is_same).is_some_and(|process| {
            process.load -= 1;
            process.parent.set_has_task(process.load > 0);
            !process.is_open()
        })
    }

    pub fn is_empty(&self) -> bool {
        self.all().next().is_none()
    }

    /// Why no process can take a task, if they keep failing.
    pub fn outage(&self) -> Option<String> {
        let why = self.trouble.as_ref().filter(|_| !self.all().any(Process::is_open))?;
        Some(format!("no worker is running: {why}"))
    }

    pub fn report(&self) -> WorkerReport {
        let mut notes = Vec::new();
        let mut passed = self.all().filter_map(Process::outgrown_at_once).chain(self.too_small);
        if passed.any(|limit| Some(limit) == self.current.tuning.load().max_memory) {
            notes.push(
                "a worker was past max_memory by its first task; each that is gets replaced after \
                 one, so raise max_memory"
                    .into(),
            );
        }
        let target = self.trial.as_ref().unwrap_or(&self.current);
        let mut awaited =
            self.all().filter(|process| !process.is_of(target) && process.is_leaving());
        if let Some(busy) = awaited.find(|process| process.load > 0) {
            notes.push(format!(
                "the rollout waits for the old worker in slot {} to finish its tasks; see \
                 `hotpool list --state running`",
                busy.slot.number
            ));
        }
        WorkerReport { trouble: self.trouble.clone(), outage: self.outage(), notes }
    }

    /// How many tasks may run. With no process and no hope of one, a task must come to learn why.
    pub fn capacity(&self) -> usize {
        let places = self.all().map(|it| if it.is_open() { it.spec.per_process } else { it.load });
        places.sum::<usize>().max(self.trouble.is_some().into())
    }

    /// Restores the three rules, and says what to start.
    pub fn settle(&mut self) -> Vec<Start> {
        let target = self.trial.as_ref().unwrap_or(&self.current).clone();
        let tuning = target.tuning.load();
        let wanted = if self.is_retired { 0 } else { target.processes() };
        let mut kept = 0;
        for process in self.all_mut() {
            let Some(worker) = &process.worker else { continue };
            let is_cut_off = process.began_in_range && process.slot.number >= wanted;
            let is_surplus = kept == wanted || is_cut_off && tuning.rollout == Rollout::Replace;
            if process.is_leaving() || !worker.is_fit() || is_surplus && process.load == 0 {
                process.leave();
            } else if is_surplus {
                process.stage = Stage::Surplus;
            } else {
                (process.stage, kept) = (Stage::Serving, kept + 1);
            }
        }
        // None is missing any longer.
        self.trouble.take_if(|_| kept == wanted);
        for process in self.all_mut().filter(|it| matches!(it.stage, Stage::Starting { .. })) {
            if kept < wanted && process.is_of(&target) {
                kept += 1;
            } else {
                process.leave();
            }
        }

        let is_rolling = self.all().any(|process| !process.is_of(&target));
        if is_rolling && kept == wanted && self.all().all(Process::is_open) {
            let outdated = self.all_mut().filter(|process| !process.is_of(&target));
            outdated.min_by_key(|process| process.load).map(Process::leave);
        }

        // A successor waits for the slot, unless the wait would idle many places for one task.
        let may_overlap = !is_rolling && tuning.rollout == Rollout::Overlap;
        let leaving = self.all().filter(|process| process.is_leaving());
        let (draining, exiting): (Vec<_>, Vec<_>) =
            leaving.partition(|process| may_overlap && process.is_draining());
        let awaited = exiting.len() + draining.len().saturating_sub(wanted);
        let missing = (wanted - kept).saturating_sub(awaited);
        let starts = (0..missing).map(|_| self.add(&target)).collect();
        self.pauses.clear();
        starts
    }

    fn add(&mut self, spec: &Arc<Spec>) -> Start {
        let (guard, abandoned) = (spec.launcher.slots.take(), CancellationToken::new());
        let (slot, stage) = (guard.number, Stage::Starting { abandon: abandoned.clone() });
        let parent = spec.context.live.parents.add(&spec.pool);
        let (name, pause) = (parent.name.clone(), self.pauses.pop().unwrap_or_default());
        self.processes.resize_with(self.processes.len().max(slot + 1), || None);
        self.processes[slot] = Some(Process {
            slot: guard,
            parent,
            began_in_range: slot < spec.processes(),
            spec: spec.clone(),
            stage,
            worker: None,
            load: 0,
            given: 0,
        });
        Start { slot, name, spec: spec.clone(), pause, abandoned }
    }

    pub fn ready(&mut self, slot: usize, worker: Arc<Worker>) {
        let process = self.processes[slot].as_mut().expect("a process stays until it is gone");
        process.worker = Some(worker);
        if !process.is_leaving() {
            (process.stage, self.trouble) = (Stage::Serving, None);
        }
    }

    /// Frees the slot of a process whose group is gone.
    pub fn gone(&mut self, slot: usize, pause: Duration) {
        let process = self.processes[slot].take();
        self.too_small = process.and_then(|it| it.outgrown_at_once()).or(self.too_small);
        self.pauses.extend((!pause.is_zero()).then_some(pause));
    }

    /// Notes a process that did not start. Says whether another like it will be tried.
    pub fn failed(&mut self, spec: &Arc<Spec>, error: &StartError) -> bool {
        let is_trial = self.trial.as_ref().is_some_and(|trial| Arc::ptr_eq(trial, spec));
        let mut message = error.to_string();
        if is_trial {
            let open = self.all().filter(|process| process.is_open());
            let (new, old): (Vec<_>, Vec<_>) = open.partition(|process| process.is_of(spec));
            let back = match new.is_empty() || spec.starts_as(&self.current) {
                true => "",
                false => ", and the new go back to the old settings one at a time",
            };
            let left = match (old.len(), new.len()) {
                (0, 0) if self.current.processes() > 0 => format!(
                    "{LEFT_NO_WORKER}, so tasks wait until one starts with the previous settings, \
                     which `hotpool status` shows"
                ),
                (old, new) => format!("stopped with {old} old and {new} new workers running{back}"),
            };
            message = format!("the rollout {left}: {message}");
            self.end_trial();
        } else {
            self.trouble = Some(error.cause.clone());
        }
        let earlier = self.failure.take().filter(|(failed, ..)| Arc::ptr_eq(failed, spec));
        self.failure = Some((spec.clone(), earlier.map_or(1, |(_, count, _)| count + 1), message));
        !is_trial
    }

    /// Whether a spec has started, once that is known. It needs all of its processes or, without
    /// `whole`, any one.
    pub fn started(&self, spec: &Arc<Spec>, whole: bool) -> Option<Result<(), String>> {
        let wanted = spec.processes();
        let ready = self.all().filter(|it| it.is_of(spec) && it.worker.is_some()).count();
        let (needed, tolerated) = if whole { (wanted, 1) } else { (wanted.min(1), wanted) };
        match &self.failure {
            _ if ready >= needed => Some(Ok(())),
            Some((failed, count, why)) if Arc::ptr_eq(failed, spec) && *count >= tolerated => {
                Some(Err(why.clone()))
            }
            _ => None,
        }
    }

    /// Begins to put processes of this spec in the place of the others.
    pub fn begin_trial(&mut self, spec: Arc<Spec>) {
        self.end_trial();
        (self.trial, self.failure) = (Some(spec), None);
    }

    fn end_trial(&mut self) {
        let current = self.current.clone();
        // After a mere restart there are no old settings to go back to.
        if let Some(trial) = self.trial.take().filter(|trial| trial.starts_as(&current)) {
            let ready = self.all_mut().filter(|it| it.is_of(&trial) && it.worker.is_some());
            ready.for_each(|process| process.spec = current.clone());
        }
    }

    /// The settings of this spec are now in effect.
    pub fn adopt(&mut self, spec: &Arc<Spec>) {
        (self.current, self.trial) = (spec.clone(), None);
    }

    /// Nobody needs this spec any longer.
    pub fn release(&mut self, spec: &Arc<Spec>) {
        if self.trial.as_ref().is_some_and(|trial| Arc::ptr_eq(trial, spec)) {
            self.end_trial();
        }
        self.is_retired |= Arc::ptr_eq(&self.current, spec);
    }
}
