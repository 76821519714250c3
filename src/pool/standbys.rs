//! A pool's side of the workers that are kept for requests to come, which count as no tasks.

use super::effects::Effects;
use super::state::{DispatchState, Holder};
use crate::sched::{DEFAULT_CLASS, End, Phase, Stats, Ticket, Totals};

impl DispatchState {
    /// Gives back a standby's place or worker, unless that has been done. Returns how it had ended.
    pub fn withdraw(&mut self, ticket: Ticket, effects: &mut Effects) -> Option<End> {
        self.standbys.take(&ticket)?;
        self.stop_waiting_for(ticket, effects);
        let phase = self.sched.entry(ticket)?.phase();
        self.standbys_withdrawn += u64::from(matches!(phase, Phase::Queued | Phase::Running));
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
        while let Some(&ticket) = self.standbys.last() {
            self.withdraw(ticket, effects);
        }
    }

    /// The scheduler's figures without the standbys, which it takes for tasks of the default class.
    pub fn stats(&self) -> Stats {
        let mut stats = self.sched.stats();
        let count = |wanted| self.standby_phases().filter(|phase| *phase == wanted).count();
        let (running, queued) = (count(Phase::Running), count(Phase::Queued));
        let leave_out = |totals: &mut Totals| {
            totals.accepted -= self.standbys_withdrawn + (running + queued) as u64;
            totals.cancelled -= self.standbys_withdrawn;
        };
        leave_out(&mut stats.totals);
        (stats.running, stats.queued) = (stats.running - running, stats.queued - queued);
        stats.reserved = running;
        if let Some(class) = stats.classes.get_mut(DEFAULT_CLASS) {
            leave_out(&mut class.totals);
            (class.running, class.queued) = (class.running - running, class.queued - queued);
        }
        stats
    }
}
