//! Keeps a pool's worker processes running, and lends them to tasks.
//!
//! A task takes an idle worker and does the I/O itself. Each process has a supervisor, which is
//! off that path: it logs stderr, ends the process group and starts the replacement.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::worker::{self, Watch, Worker, WorkerSpec};
use crate::config::ProcessSettings;
use crate::daemon::handler::child::{Context, Launcher};
use crate::daemon::handler::outcome::{Outcome, Reply, Request};

/// The pause before a replacement doubles between these, while processes keep failing.
const MIN_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// The longest that a task waits for a worker before it goes back to the queue.
const MAX_WAIT: Duration = Duration::from_secs(1);

pub struct Processes(Arc<Workers>);

struct Workers {
    spec: WorkerSpec,
    max_tasks: u64,
    available: Mutex<Available>,
    /// Signals a worker becoming idle, and retirement.
    changed: Notify,
    retiring: CancellationToken,
}

#[derive(Default)]
struct Available {
    #[expect(clippy::vec_box, reason = "a worker moves through several futures for each task")]
    idle: Vec<Box<Worker>>,
    /// Processes that have reported ready and have not ended.
    alive: usize,
    /// Why the latest start failed, if it did.
    trouble: Option<String>,
    retired: bool,
}

impl Processes {
    pub async fn start(
        pool: &str,
        settings: &ProcessSettings,
        max_output: usize,
        count: usize,
        context: &Context,
    ) -> anyhow::Result<Self> {
        let workers = Arc::new(Workers {
            spec: WorkerSpec {
                pool: pool.into(),
                launcher: Launcher::new(pool, &settings.program, context),
                max_output,
                ready_timeout: settings.ready_timeout,
            },
            max_tasks: settings.max_tasks.unwrap_or(u64::MAX),
            available: Mutex::default(),
            changed: Notify::new(),
            retiring: context.closing.child_token(),
        });
        let started = try_join_all((0..count).map(|_| worker::start(&workers.spec))).await;
        for (worker, watch) in started.map_err(|error| anyhow::anyhow!("{error}"))? {
            workers.add(worker);
            context.supervisors.spawn(workers.clone().supervise(watch));
        }
        let retiring = workers.clone();
        tokio::spawn(async move {
            retiring.retiring.cancelled().await;
            retiring.retire();
        });
        Ok(Self(workers))
    }

    pub async fn run(
        &self,
        request: Request<'_>,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Reply {
        let workers = &*self.0;
        let worker = match workers.take() {
            Err(Outcome::Unstarted) => Box::pin(workers.wait(stop.as_mut())).await,
            taken => taken,
        };
        let (reply, worker) = match worker {
            Ok(worker) => worker.serve(&request, workers.spec.max_output, stop).await,
            Err(outcome) => return outcome.into(),
        };
        if let Some(worker) = worker {
            workers.put(worker);
        }
        reply
    }

    pub fn retire(&self) {
        self.0.retire();
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.retire();
    }
}

impl Workers {
    fn take(&self) -> Result<Box<Worker>, Outcome> {
        let mut available = self.available.lock();
        // The worker that ran last is the likeliest to be warm.
        available.idle.pop().ok_or_else(|| match &available.trouble {
            _ if available.retired => Outcome::Retired,
            Some(trouble) if available.alive == 0 => {
                Outcome::Starved(MAX_WAIT / 4, trouble.clone())
            }
            _ => Outcome::Unstarted,
        })
    }

    async fn wait(
        &self,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<Box<Worker>, Outcome> {
        let mut limit = pin!(sleep(MAX_WAIT));
        loop {
            let changed = self.changed.notified();
            match self.take() {
                Err(Outcome::Unstarted) => {}
                taken => return taken,
            }
            tokio::select! {
                () = changed => {}
                () = &mut limit => return Err(Outcome::Unstarted),
                () = &mut stop => return Err(Outcome::Stopped),
            }
        }
    }

    fn put(&self, worker: Box<Worker>) {
        let mut available = self.available.lock();
        if available.retired || worker.served >= self.max_tasks {
            drop(available);
            return worker.dismiss(self.spec.launcher.program.kill_grace);
        }
        available.idle.push(worker);
        drop(available);
        self.changed.notify_one();
    }

    fn add(&self, worker: Box<Worker>) {
        let mut available = self.available.lock();
        available.alive += 1;
        available.trouble = None;
        drop(available);
        self.put(worker);
    }

    /// Dismisses a dead worker, unless a task holds it.
    fn withdraw(&self, pid: i32) {
        let mut available = self.available.lock();
        let place = available.idle.iter().position(|worker| worker.pid == pid);
        if let Some(worker) = place.map(|place| available.idle.remove(place)) {
            worker.dismiss(Duration::ZERO);
        }
    }

    fn retire(&self) {
        let mut available = self.available.lock();
        available.retired = true;
        let idle = std::mem::take(&mut available.idle);
        drop(available);
        self.retiring.cancel();
        self.changed.notify_waiters();
        for worker in idle {
            worker.dismiss(self.spec.launcher.program.kill_grace);
        }
    }

    /// Keeps one process running until the handler retires.
    async fn supervise(self: Arc<Self>, mut watch: Watch) {
        let mut backoff = Duration::ZERO;
        loop {
            let began = Instant::now();
            let served = watch.until_gone(&self.spec.pool, |pid| self.withdraw(pid)).await;
            if served || began.elapsed() > MAX_BACKOFF {
                backoff = Duration::ZERO;
            }
            {
                let mut available = self.available.lock();
                available.alive -= 1;
                if backoff >= MAX_WAIT / 4 {
                    let cause = "no worker is running: workers keep ending before they answer";
                    available.trouble = Some(cause.into());
                }
            }
            match self.retiring.run_until_cancelled(self.replace(&mut backoff)).await {
                Some(next) => watch = next,
                None => return,
            }
        }
    }

    async fn replace(&self, backoff: &mut Duration) -> Watch {
        loop {
            if !backoff.is_zero() {
                sleep(*backoff).await;
            }
            *backoff = (*backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
            match worker::start(&self.spec).await {
                Ok((worker, watch)) => {
                    self.add(worker);
                    return watch;
                }
                Err(error) => {
                    let (pool, cause) = (&*self.spec.pool, error.cause);
                    tracing::warn!(pool, "{pool}: {cause}; trying again in {backoff:?}");
                    self.available.lock().trouble = Some(format!("no worker is running: {cause}"));
                }
            }
        }
    }
}
