//! The policies that choose between classes: who starts, who is let in, and who is evicted.

use std::cmp::Reverse;

use super::backlog::{Candidate, Class};
use super::list::Id;
use super::{Clock, Sched, Schedule};

impl<T> Sched<T> {
    /// The waiting task that should take a free worker.
    #[inline]
    pub(super) fn next_to_start(&mut self, clock: &mut impl Clock) -> Option<Id> {
        let next = self.next_in_order(clock)?;
        Some(
            self.limits.probe_at().and_then(|place| self.further_back(next, place)).unwrap_or(next),
        )
    }

    /// The task that stands `place` of the way along those queued in `next`'s class that may start.
    #[cold]
    fn further_back(&mut self, next: Id, place: f64) -> Option<Id> {
        let backlog = &mut self.backlog;
        let queued = &backlog.classes[usize::from(backlog.entries[next].class)].queued;
        let mut newest_first: Vec<_> =
            std::iter::successors(queued.tail(), |&id| queued.before(&mut backlog.entries, id))
                .collect();
        newest_first.retain(|&id| backlog.key_allows(id));
        let last = newest_first.len().checked_sub(1)?;
        Some(newest_first[last - last.min((place * last as f64).round() as usize)])
    }

    #[inline]
    fn next_in_order(&mut self, clock: &mut impl Clock) -> Option<Id> {
        self.backlog.skip_capped_keys();
        if let [only] = &self.backlog.classes[..] {
            return self.backlog.candidate(only).map(|candidate| candidate.id);
        }
        match self.config.schedule {
            Schedule::Weighted => self.most_owed(),
            _ => self.first_by_rank(|class| self.backlog.candidate(class), clock),
        }
    }

    /// The blocked submitter that should take a free place in the queue.
    pub(super) fn next_to_admit(&self, clock: &mut impl Clock) -> Option<Id> {
        self.first_by_rank(|class| class.blocked.head().map(|id| self.backlog.at(id)), clock)
    }

    /// The queued task that a newcomer of this class evicts under `drop-oldest`.
    pub(super) fn next_to_evict(&self, newcomer: u16) -> Option<Id> {
        let rank = self.backlog.classes[usize::from(newcomer)].weight;
        let no_higher = self.backlog.classes.iter().filter(|class| class.weight <= rank);
        no_higher
            .filter_map(|class| Some((class.weight, self.backlog.at(class.queued.head()?))))
            .min_by_key(|(weight, oldest)| (*weight, oldest.order))
            .map(|(_, oldest)| oldest.id)
    }

    /// The oldest of the classes' heads or, under `priority`, the highest unless one is overdue.
    fn first_by_rank(
        &self,
        head: impl Fn(&Class) -> Option<Candidate>,
        clock: &mut impl Clock,
    ) -> Option<Id> {
        let entries = &self.backlog.entries;
        let by_rank = self.config.schedule == Schedule::Priority;
        let (mut first, mut oldest) = (None, None);
        for class in &self.backlog.classes {
            let Some(Candidate { id, order }) = head(class) else { continue };
            keep_least(&mut first, (Reverse(if by_rank { class.weight } else { 0 }), order), id);
            keep_least(&mut oldest, (entries[id].arrived, entries[id].order), id);
        }
        let ((_, first), ((arrived, _), oldest)) = first.zip(oldest)?;
        let overdue =
            by_rank && oldest != first && arrived + self.config.promote_after <= clock.now();
        Some(if overdue { oldest } else { first })
    }

    /// Divides the workers, less those held by classes with nothing to start, by weight. Of the
    /// classes below their share, the one that has had the least worker time goes next.
    fn most_owed(&mut self) -> Option<Id> {
        let backlog = &self.backlog;
        let (mut weights, mut workers) = (0, self.limit as u64);
        for class in &backlog.classes {
            match backlog.candidate(class) {
                Some(_) => weights += u64::from(class.weight),
                None => workers -= class.running as u64,
            }
        }
        let below_share =
            |class: &&Class| class.running as u64 * weights < workers * u64::from(class.weight);
        let (served, next) = (backlog.classes.iter().filter(below_share))
            .filter_map(|class| Some((class.served.max(self.served), backlog.candidate(class)?)))
            .min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.order.cmp(&b.1.order)))?;
        // A class that was idle joins at the present level: it has saved nothing up.
        self.served = served;
        let class = self.backlog.entries[next.id].class;
        self.backlog.classes[usize::from(class)].served = served;
        Some(next.id)
    }
}

#[inline]
fn keep_least<K: Ord>(least: &mut Option<(K, Id)>, key: K, id: Id) {
    if least.as_ref().is_none_or(|(so_far, _)| key < *so_far) {
        *least = Some((key, id));
    }
}
