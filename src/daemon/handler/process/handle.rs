//! A generation's hold on its pool's processes.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::time::sleep;

use super::manager::Manager;
use super::report::WorkerReport;
use super::spec::{Spec, Tuning};
use super::worker::Worker;
use crate::Limiter;
use crate::config::{ProcessSettings, Rollout};
use crate::daemon::handler::child::{Context, Launcher};
use crate::daemon::handler::outcome::{Outcome, Reply, Request};

/// The longest that a task waits for a worker before it goes back to the queue.
const MAX_WAIT: Duration = Duration::from_secs(1);

/// Dropping it retires its processes, or takes back a rollout that was never put into effect.
pub struct Processes {
    manager: Arc<Manager>,
    spec: Arc<Spec>,
}

impl Processes {
    /// Begins to start the workers: beside those of `previous`, or under `rollout = "replace"` in
    /// their place, where they take tasks as they come.
    pub fn new(
        pool: &str,
        settings: &ProcessSettings,
        (max_output, workers): (usize, usize),
        previous: Option<&Self>,
        context: &Context,
    ) -> Self {
        let spec = Arc::new(Spec {
            pool: pool.into(),
            launcher: Launcher::new(pool, &settings.program, context),
            per_process: settings.per_process,
            context: context.clone(),
            tuning: ArcSwap::from_pointee(Tuning::new(settings, max_output, workers)),
            needs_proof: false.into(),
        });
        spec.needs_proof.store(previous.is_some_and(|old| old.spec.starts_as(&spec)), Relaxed);
        let manager = match previous.filter(|_| settings.rollout == Rollout::Replace) {
            Some(Self { manager, .. }) => {
                manager.change(|table| table.begin_trial(spec.clone()));
                manager.clone()
            }
            None => Manager::spawn(&spec),
        };
        Self { manager, spec }
    }

    /// Resolves once all workers are ready or, without `whole`, the first.
    pub fn started(&self, whole: bool) -> impl Future<Output = Result<(), String>> + use<> {
        let (manager, spec) = (self.manager.clone(), self.spec.clone());
        async move {
            loop {
                let settled = manager.settled.notified();
                if let Some(result) = manager.table.lock().started(&spec, whole) {
                    return result;
                }
                settled.await;
            }
        }
    }

    pub fn retune(&self, settings: &ProcessSettings, max_output: usize, workers: usize) {
        self.spec.tuning.store(Arc::new(Tuning::new(settings, max_output, workers)));
        self.manager.changed.notify_one();
    }

    /// From now on the pool starts no more tasks than the workers that are ready can take.
    pub fn serve(&self, limiter: Limiter) {
        self.spec.needs_proof.store(false, Relaxed);
        let capacity = self.manager.table.lock().capacity();
        limiter.cap(Some(capacity));
        *self.manager.limiter.lock() = Some(limiter);
        self.manager.change(|table| table.adopt(&self.spec));
    }

    pub async fn run(
        &self,
        request: Request<'_>,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Reply {
        let place = match self.take() {
            Err(Outcome::Unstarted) => Box::pin(self.wait(stop.as_mut())).await,
            taken => taken,
        };
        match place {
            Ok(place) => place.worker.serve(&request, stop).await,
            Err(outcome) => outcome.into(),
        }
    }

    fn take(&self) -> Result<Place<'_>, Outcome> {
        let manager = &*self.manager;
        let mut table = manager.table.lock();
        if table.is_retired {
            return Err(Outcome::Retired);
        }
        let Some((slot, worker, is_last)) = table.take() else {
            let starved = |why| Outcome::Starved(MAX_WAIT / 4, why);
            return Err(table.outage().map_or(Outcome::Unstarted, starved));
        };
        if is_last {
            manager.changed.notify_one();
        }
        Ok(Place { manager, slot, worker })
    }

    /// Waits for a task that the pool started just as a worker left.
    async fn wait(
        &self,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<Place<'_>, Outcome> {
        let mut limit = pin!(sleep(MAX_WAIT));
        loop {
            let freed = self.manager.freed.notified();
            match self.take() {
                Err(Outcome::Unstarted) => {}
                taken => return taken,
            }
            tokio::select! {
                () = freed => {}
                () = &mut limit => return Err(Outcome::Unstarted),
                () = &mut stop => return Err(Outcome::Stopped),
            }
        }
    }

    pub fn report(&self) -> WorkerReport {
        self.manager.table.lock().report()
    }

    pub fn retire(&self) {
        self.manager.change(|table| table.release(&self.spec));
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.retire();
    }
}

/// One task's place in a worker, which it gives back when dropped.
struct Place<'a> {
    manager: &'a Manager,
    slot: usize,
    worker: Arc<Worker>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let is_unsettled = self.manager.table.lock().give_back(self.slot, &self.worker);
        if is_unsettled { &self.manager.changed } else { &self.manager.freed }.notify_one();
    }
}
