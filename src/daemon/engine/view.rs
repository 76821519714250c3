//! A pool as status and metrics show it.

use std::cmp::Reverse;
use std::sync::Arc;

use super::backends::Backends;
use super::outboxes::{CallbackHealth, Outboxes};
use super::resources::{Lasting, Resources};
use super::start::{HandlerStart, handler_of};
use crate::daemon::backend::{SharedBacklog, Undelivered};
use crate::daemon::handler::{Breaker, Downstream, Handler};
use crate::reload::Member;
use crate::sched::ADAPTIVE_OWNER;
use crate::{KeyReport, Pool, Stats, Totals};

/// A pool, and what the library does not know about it.
pub struct PoolView {
    pub pool: Pool,
    /// `command`, `process`, `url` or `gate`.
    pub handler: &'static str,
    /// The address of its gate.
    pub gate: Option<String>,
    pub max_payload: usize,
    pub max_output: usize,
    /// Whether it has left the file, and is finishing its backlog.
    pub removed: bool,
    /// Why it holds back its starts, if it does.
    pub hold: Option<String>,
    /// That of its handler or, with none, of its gate.
    pub downstream: Downstream,
    pub shared: Option<SharedBacklog>,
    pub undelivered: Undelivered,
    pub callbacks: CallbackHealth,
    /// What keeps its worker processes, or a gate beside its handler, from their work.
    pub worker_notes: Vec<String>,
    /// Why worker processes are missing, if they keep failing.
    trouble: Option<String>,
    /// The queued and the scheduled tasks that wait behind another of their `unique` name.
    behind: (usize, usize),
    lasting: Arc<Lasting>,
}

impl PoolView {
    pub(super) fn new(
        member: &Member<Resources>,
        backends: &Backends,
        outboxes: &Outboxes,
    ) -> Self {
        let Member { pool, settings, resources, removed } = member;
        let stalled = backends.of_pool(settings).hold_reason(pool.name()).map(String::from);
        let (lasting, is_only_gate) = (&resources.lasting, settings.is_only_gate());
        let mut workers = resources.handler.get().map(Handler::workers).unwrap_or_default();
        let mut downstream = lasting.gate.breaker.view();
        if !is_only_gate {
            let upstream = std::mem::replace(&mut downstream, lasting.breaker.view());
            let held = upstream.held.map(|why| format!("is held, and answers 503: {why}"));
            let trouble = held.or(upstream.limited.map(|why| format!("has a lower limit: {why}")));
            if trouble.is_some() || downstream.last_failure.is_none() {
                downstream.last_failure = upstream.last_failure;
            }
            downstream.timeouts += upstream.timeouts;
            workers.notes.extend(trouble.map(|trouble| format!("the gate {trouble}")));
        }
        Self {
            pool: pool.clone(),
            handler: handler_of(settings).kind.key(),
            gate: lasting
                .gate
                .address
                .lock()
                .clone()
                .filter(|_| settings.gate.is_some() && !removed),
            max_payload: settings.max_payload,
            max_output: handler_of(settings).max_output,
            removed: *removed,
            hold: stalled
                .or_else(|| resources.handler.hold_reason())
                .or_else(|| downstream.held.clone())
                .or(workers.outage),
            downstream,
            shared: backends.all().find_map(|backend| backend.shared_backlog(pool.name())),
            undelivered: backends.all().map(|backend| backend.undelivered(pool.name())).sum(),
            callbacks: outboxes.health(pool.name()),
            worker_notes: workers.notes,
            trouble: workers.trouble,
            behind: backends.journal.behind(pool.name()),
            lasting: resources.lasting.clone(),
        }
    }

    /// Notes the tasks that are submitted here each second, for the pool's other machines.
    pub fn note_arrivals(&self, per_second: f64) {
        *self.lasting.arrivals.lock() = per_second;
    }

    /// Why this owner limits the pool.
    pub fn limit_reason(&self, owner: &str) -> Option<String> {
        match owner {
            ADAPTIVE_OWNER => self.pool.stats().adaptive.map(|found| found.reason.to_string()),
            Breaker::OWNER => self.downstream.limited.clone(),
            HandlerStart::OWNER => {
                self.trouble.clone().or(Some("workers are not ready yet".into()))
            }
            SharedBacklog::OWNER => self.shared.as_ref().map(|it| it.machines.limit_reason()),
            _ => None,
        }
    }

    pub fn key_hold_reason(&self, key: &str) -> String {
        let reason = self.lasting.breaker.key_hold_reason(key);
        let reason = reason.or_else(|| self.lasting.gate.breaker.key_hold_reason(key));
        reason.unwrap_or_else(|| "the downstream refused it".into())
    }

    /// The running requests that are not waiting for the upstream to do its work.
    pub fn idle_requests(&self) -> usize {
        self.lasting.gate.idle.len()
    }

    /// The requests that wait in a queue of the gate's own.
    pub fn queued_at_gate(&self) -> usize {
        self.lasting.gate.waiting_aside().0 + self.lasting.gate.passing.len()
    }

    /// The busiest and the held keys. In a shared pool, the busiest are those of all machines.
    pub fn keys(&self, most: usize) -> KeyReport {
        let mut report = self.pool.keys(most);
        if let Some(at_gate) = self.lasting.gate.line.get().map(|line| line.keys(most)) {
            report.held_count += at_gate.held_count;
            for key in at_gate.held {
                match report.held.iter().any(|listed| listed.name == key.name) {
                    true => report.held_count -= 1,
                    false => report.held.push(key),
                }
            }
            report.held.sort_by_key(|key| Reverse(key.held_for));
            report.held.truncate(most);
        }
        if let Some((busiest, count)) = self.shared.as_ref().and_then(|it| it.keys.as_ref()) {
            report.busiest = busiest.iter().take(most).cloned().collect();
            report.active_count = *count;
        }
        report
    }

    /// The pool's figures, with the totals of its stored tasks and its gate, and any shared backlog.
    pub fn stats(&self) -> Stats {
        let mut stats = self.pool.stats();
        stats.totals =
            Totals { caller_runs: stats.totals.caller_runs, ..*self.lasting.totals.lock() };
        stats.totals.add(&self.lasting.gate.requests.lock());
        let (queued, blocked) = self.lasting.gate.waiting_aside();
        stats.queued += self.behind.0 + queued;
        stats.blocked += blocked;
        stats.scheduled += self.behind.1;
        if let Some(shared) = &self.shared {
            stats.queued += shared.waiting as usize;
            stats.scheduled += shared.scheduled as usize;
            stats.blocked += shared.blocked;
        }
        stats
    }
}
