//! What a machine wants, judged by what it has lately used.

use super::messages::{Amount, Load, Millis, PER_SECOND, RATE, UNLIMITED, WORKERS};

/// A want is kept up for one to two of these, so that shares do not follow every ripple.
const PERIOD: Millis = 1000;

/// A machine's pool at one moment.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    /// `workers` and `rate`.
    pub most: Amount,
    /// The tasks that could run but for the share: `workers`, or less under another cap or a hold.
    pub limit: u64,
    pub running: u64,
    /// The most workers that were in use or spoken for since the last look.
    pub busy: u64,
    /// Tasks that wait for a worker, here or in the shared backlog.
    pub waiting: u64,
    /// The most messages that were in hand since the last look.
    pub pulled: u64,
    /// Counts the starts under a share.
    pub started: u64,
    pub is_held: bool,
}

#[derive(Clone, Copy, Default)]
struct Period {
    began: Millis,
    started_before: u64,
    wants: Amount,
    pulled: u64,
    /// Whether it ran out of workers at some moment.
    was_full: bool,
}

#[derive(Default)]
pub struct Demand {
    /// The last period and this one.
    periods: Option<[Period; 2]>,
}

impl Demand {
    pub fn observe(&mut self, now: Millis, usage: &Usage, share: Amount) -> Load {
        let fresh = Period { began: now, started_before: usage.started, ..Period::default() };
        let [last, this] = self.periods.get_or_insert([fresh; 2]);
        if now >= this.began + PERIOD {
            (*last, *this) = (*this, fresh);
        }
        let (busy, is_behind) = (usage.busy.max(usage.running), usage.waiting > 0);
        // A machine that leaves part of its share idle is held back by something else.
        let more = if busy >= share[WORKERS] { usage.waiting } else { u64::from(is_behind) };
        let workers = (busy + more).min(usage.limit);
        let starts = usage.started.saturating_sub(last.started_before) as f64;
        let seconds = (now - last.began).max(1) as f64 / 1000.0;
        let rate_of = |starts: f64| (starts / seconds * PER_SECOND as f64) as u64;
        this.was_full |= busy > 0 && busy >= usage.limit.min(share[WORKERS]);
        let uses_all = rate_of(starts + 1.0) >= share[RATE] / 10 * 9;
        let rate = match now - last.began {
            _ if is_behind && workers > 0 && uses_all && !this.was_full && !last.was_full => {
                UNLIMITED
            }
            ..PERIOD => 0,
            _ => rate_of(1.25 * starts + f64::from(is_behind)),
        };
        this.wants = [this.wants[WORKERS].max(workers), this.wants[RATE].max(rate)];
        this.pulled = this.pulled.max(usage.pulled);
        Load {
            wants: [WORKERS, RATE].map(|kind| this.wants[kind].max(last.wants[kind])),
            most: usage.most,
            running: usage.running,
            pulled: this.pulled.max(last.pulled),
            started: usage.started,
            is_held: usage.is_held,
        }
    }
}
