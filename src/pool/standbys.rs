//! A pool's side of the workers that are kept for requests to come, which count as no tasks.

use std::collections::BTreeSet;

use super::effects::Effects;
use super::state::{DispatchState, Holder};
use crate::sched::{DEFAULT_CLASS, End, Phase, Request, Stats, Terms, Ticket, Totals};

#[derive(Default)]
pub struct Standbys {
    pub tickets: BTreeSet<Ticket>,
    /// What the scheduler has counted for those that are gone, since it takes them for tasks.
    miscounted: Totals,
    /// The scheduler's terms when the standbys were last checked against them.
    checked: Terms,
}

/// Adds what the scheduler has counted for a standby in this phase. A deadlock is left out, since
/// the request will get that outcome.
fn add_miscount(totals: &mut Totals, phase: Phase) {
    let accepted = matches!(
        phase,
        Phase::Queued | Phase::Running | Phase::Ended(End::Cancelled | End::Dropped | End::Expired)
    );
    totals.accepted += u64::from(accepted);
    match phase {
        Phase::Ended(end) if end != End::Deadlock => totals.count(end, accepted),
        _ => {}
    }
}

impl DispatchState {
    /// Submits for a request that will ask again if this is refused, and be counted then.
    pub fn submit_early(&mut self, request: &Request) -> Result<Ticket, End> {
        let submitted = self.sched.submit(request, Holder::Submitter(None));
        submitted.inspect_err(|end| self.standbys.miscounted.count(*end, false))
    }

    /// Submits a request whose standby was taken back. The other standbys may never get requests, so
    /// those that wait lose their places to it, and one gives up its worker if no other is free.
    pub fn pass_standbys(&mut self, request: &Request, effects: &mut Effects) -> Option<Ticket> {
        let phase = |state: &Self, ticket| state.sched.entry(ticket).map(|entry| entry.phase());
        for standby in self.standbys.tickets.clone() {
            if matches!(phase(self, standby), Some(Phase::Blocked | Phase::Queued)) {
                self.withdraw(standby, effects);
            }
        }
        let ticket = self.submit_early(request).ok()?;
        let is_running = |ticket: &Ticket| phase(self, *ticket) == Some(Phase::Running);
        let with_workers = self.standbys.tickets.iter().copied().filter(is_running);
        if !is_running(&ticket)
            && self.sched.is_at_limit()
            // One that an adaptive limit does not count makes room only under `workers` or a cap.
            && let Some(standby) = with_workers.min_by_key(|it| self.sched.is_uncounted(*it))
        {
            self.withdraw(standby, effects);
        }
        Some(ticket)
    }

    /// Gives back a standby's place or worker, unless that has been done. Returns how it had ended.
    pub fn withdraw(&mut self, ticket: Ticket, effects: &mut Effects) -> Option<End> {
        self.standbys.tickets.take(&ticket)?;
        self.stop_waiting_for(ticket, effects);
        let phase = self.sched.entry(ticket)?.phase();
        let was_accepted = matches!(phase, Phase::Queued | Phase::Running);
        let last_phase = if was_accepted { Phase::Ended(End::Cancelled) } else { phase };
        add_miscount(&mut self.standbys.miscounted, last_phase);
        let holder = match phase {
            Phase::Running => self.sched.finish(ticket, End::Cancelled),
            Phase::Ended(_) => self.sched.release(ticket),
            _ => {
                self.sched.cancel(ticket);
                self.sched.release(ticket)
            }
        };
        if let Holder::Submitter(Some(waker)) = holder {
            effects.wake(waker);
        }
        if let Phase::Ended(end) = phase { Some(end) } else { None }
    }

    /// For a pool that closes, and so will refuse the requests.
    pub fn withdraw_standbys(&mut self, effects: &mut Effects) {
        while let Some(&ticket) = self.standbys.tickets.last() {
            self.withdraw(ticket, effects);
        }
    }

    /// Takes back the workers that a swap, a lower limit or a hold would now keep from a request.
    #[inline(never)]
    pub fn recall_standbys(&mut self, effects: &mut Effects) {
        if std::mem::replace(&mut self.standbys.checked, self.sched.terms()) != self.sched.terms() {
            for ticket in self.standbys.tickets.clone() {
                if self.sched.has_outdated_worker(ticket) {
                    self.withdraw(ticket, effects);
                }
            }
        }
    }

    pub fn standby_phases(&self) -> impl Iterator<Item = Phase> {
        self.standbys.tickets.iter().filter_map(|ticket| Some(self.sched.entry(*ticket)?.phase()))
    }

    /// The scheduler's figures without the standbys, which it takes for tasks of the default class.
    pub fn stats(&self) -> Stats {
        let (mut stats, mut miscounted) = (self.sched.stats(), self.standbys.miscounted);
        self.standby_phases().for_each(|phase| add_miscount(&mut miscounted, phase));
        let count = |wanted| self.standby_phases().filter(|phase| *phase == wanted).count();
        let (running, queued) = (count(Phase::Running), count(Phase::Queued));
        stats.totals.subtract(&miscounted);
        (stats.running, stats.queued) = (stats.running - running, stats.queued - queued);
        stats.reserved = running;
        if let Some(class) = stats.classes.get_mut(DEFAULT_CLASS) {
            class.totals.subtract(&miscounted);
            (class.running, class.queued) = (class.running - running, class.queued - queued);
        }
        stats
    }
}
