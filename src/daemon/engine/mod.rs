//! Joins the pools, the backends and the handlers. The API and the service see only [`Engine`].

mod apply;
mod backends;
mod bulk;
mod intake;
mod logs;
mod outboxes;
mod outcomes;
mod reads;
mod resources;
mod runner;
mod start;
mod tasks;
mod undelivered;
mod view;
mod waiters;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use self::apply::Applier;
use self::backends::Backends;
pub use self::intake::Batch;
use self::intake::Intake;
pub use self::logs::LogReader;
pub use self::outcomes::Outcomes;
pub use self::resources::{GateState, Lasting, PoolMember};
use self::runner::TaskRunner;
use self::tasks::Tasks;
use self::undelivered::GivenUpDeliveries;
pub use self::view::PoolView;
use super::backend::{Shutdown, TotalChange, TotalKey};
use super::budget::Budget;
use super::handler::Context;
use super::live::Progress;
use super::task::{TaskError, TaskId};
use crate::config::Settings;
use crate::reload::{PoolChange, Refusal};

/// The daemon's tasks, from submit to outcome.
#[derive(Clone)]
pub struct Engine {
    pub intake: Intake,
    pub tasks: Tasks,
    pub given_up: GivenUpDeliveries,
    pub budget: &'static Budget,
    runner: Arc<TaskRunner>,
    backends: Arc<Backends>,
    applier: Arc<Applier>,
}

impl Engine {
    /// Locks the state directory, starts the pools, and gives them the journal's backlog.
    pub async fn open(settings: &Settings) -> anyhow::Result<Self> {
        let (service, runner) = (&settings.service, Arc::new(TaskRunner::new()));
        let backends = Arc::new(Backends::open(settings, runner.clone()).await?);
        let weak = Arc::downgrade(&backends);
        runner.pools.keep_while(move |pool| {
            weak.upgrade().is_some_and(|backends| backends.journal.may_hand_over(pool))
        });
        let context =
            Context::open(&service.state_dir, &service.socket(), runner.live.clone()).await?;
        let applier = Arc::new(Applier::new(runner.clone(), backends.clone(), context));
        if let Err(Refusal { pool, cause }) = applier.open(settings).await {
            anyhow::bail!("pools.{}: {cause}", pool.unwrap_or_default());
        }
        backends.journal.recover().await?;
        let most_waiters = (service.max_connections * 3).div_ceil(4);
        let budget = Budget::new(service.state_dir.clone());
        let tasks = Tasks::new(runner.clone(), backends.clone(), budget, most_waiters);
        let intake = Intake::new(runner.clone(), backends.clone(), tasks.clone());
        let given_up = GivenUpDeliveries { runner: runner.clone(), backends: backends.clone() };
        Ok(Self { intake, tasks, given_up, budget, runner, backends, applier })
    }

    /// Gives the pools' workers a moment to start, and logs those that need longer.
    pub async fn await_quick_starts(&self) {
        self.applier.await_quick_starts().await;
    }

    pub fn pool(&self, name: &str) -> Result<PoolView, TaskError> {
        self.runner
            .member(name)
            .map(|member| PoolView::new(&member, &self.backends, &self.runner.outboxes))
    }

    pub fn member(&self, name: &str) -> Option<Arc<PoolMember>> {
        self.runner.pools.get(name)
    }

    pub fn pools(&self) -> Vec<PoolView> {
        let members = self.runner.pools.members();
        members
            .values()
            .map(|member| PoolView::new(member, &self.backends, &self.runner.outboxes))
            .collect()
    }

    /// Makes the file's value of a total hold on all machines. `None` if the pool is not shared.
    pub async fn set_total(&self, pool: &str, key: TotalKey) -> Option<TotalChange> {
        let member = self.runner.pools.get(pool)?;
        self.backends.of_pool(&member.settings).set_total(pool, key).await
    }

    /// What the worker of a running task last reported.
    pub fn progress(&self, id: &TaskId) -> Option<Progress> {
        self.runner.live.progress.get(&id.0)
    }

    /// What a task has printed and, with `follow`, what it prints until it has ended.
    pub async fn logs(&self, id: &TaskId, follow: bool) -> Result<LogReader, TaskError> {
        LogReader::open(self.tasks.clone(), self.runner.clone(), id, follow).await
    }

    /// The pools that have unfinished tasks and that the file does not name, with their counts.
    pub fn orphaned(&self) -> impl Iterator<Item = (String, u64)> {
        self.backends.all().flat_map(|backend| backend.orphaned()).filter(|(_, tasks)| *tasks > 0)
    }

    /// The bytes that count against `backlog_size`, and that limit.
    pub fn backlog(&self) -> (u64, u64) {
        self.backends.journal.backlog()
    }

    /// The notice that damage cost unfinished tasks, until it is cleared.
    pub fn journal_loss(&self) -> Option<String> {
        self.backends.journal.loss()
    }

    /// A sentence for each shared backlog that cannot be seen, since the file has lost `[nats]`.
    pub fn hidden_backlogs(&self) -> Vec<String> {
        self.backends.hidden.notices()
    }

    /// Why the journal takes no new tasks, while it does not.
    pub fn journal_error(&self) -> Option<String> {
        self.backends.journal.error()
    }

    /// Returns once the journal's thread has committed what it holds.
    pub async fn ping(&self) {
        self.backends.journal.ping().await;
    }

    pub fn is_stopping(&self) -> bool {
        self.runner.shutdown.stopping.is_cancelled()
    }

    /// Makes a stop wait for `work` as it does for running tasks.
    pub fn finish_before_stop(&self, work: impl Future<Output = ()> + Send + 'static) {
        let Shutdown { work: awaited, interrupt, .. } = &self.runner.shutdown;
        awaited.spawn(interrupt.clone().run_until_cancelled_owned(work));
    }

    /// Starts no more tasks, and lets running ones finish until `stop_timeout` or `hurry`. Those
    /// that it then interrupts run again after the next start, at no cost in retries. Submits are
    /// stored until the end, since a running task may need to hand on its work.
    pub async fn stop(&self, hurry: impl Future<Output = ()>) {
        let (Shutdown { stopping, work, interrupt, stopped }, context) =
            (&self.runner.shutdown, &self.applier.context);
        stopping.cancel();
        // A gate's waiting requests still get workers, until a task would take one.
        for member in self.runner.pools.members().values().filter(|it| it.settings.gate.is_none()) {
            member.resources.lasting.stop(&member.pool);
        }
        self.runner.outboxes.stop();
        let settled = async {
            work.close();
            work.wait().await;
            context.close().await;
        };
        let limit = *self.applier.stop_timeout.lock();
        let escalate = async {
            let mut hurry = pin!(hurry);
            let hurried = tokio::time::timeout(limit, &mut hurry).await.is_ok();
            for view in self.pools() {
                let (pool, running) = (view.pool.name(), view.stats().running);
                let fate = match (view.handler, &view.gate) {
                    _ if running == 0 => continue,
                    ("gate", _) => "whose clients get no whole reply",
                    (_, Some(_)) => "of which the tasks run again after the next start",
                    (_, None) => "to run again after the next start",
                };
                tracing::warn!(pool, "{pool}: interrupting {running} running, {fate}");
            }
            // The downstream may go on with a call that is cut off, so no request takes its worker.
            for member in self.runner.pools.members().values() {
                member.resources.lasting.stop(&member.pool);
            }
            interrupt.cancel();
            if !hurried {
                hurry.await;
            }
            context.hurry();
            std::future::pending().await
        };
        tokio::select! {
            () = settled => {}
            () = escalate => {}
        }
        self.runner.pools.members().values().for_each(|member| member.pool.close());
        for backend in Vec::from_iter(self.backends.all()) {
            backend.close().await;
        }
        stopped.cancel();
    }

    /// Changes every pool that differs, or none. `with_pools` changes what must change with them.
    pub async fn apply(
        &self,
        new: &Settings,
        restart: &[String],
        with_pools: impl FnOnce(),
    ) -> Result<Vec<PoolChange>, Refusal> {
        self.applier.apply(new, restart, with_pools).await
    }

    /// Returns once an [`apply`](Self::apply) that has changed a pool has also run `with_pools`.
    pub fn finish_swap(&self) {
        drop(self.applier.swap.read());
    }

    pub fn prepare(
        &self,
        new: &Settings,
        pool: &str,
        restart: bool,
        waker: &Waker,
    ) -> Poll<Result<(), String>> {
        self.applier.prepare(new, pool, restart, waker)
    }

    pub fn abandon(&self, pool: &str) {
        self.applier.abandon(pool);
    }
}
