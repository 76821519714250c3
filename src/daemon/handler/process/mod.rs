//! The `process` handler: long-lived workers that take one JSON line for each task.
//!
//! A task takes an idle worker and does the I/O itself. Each place in the crew has a supervisor,
//! which is off that path: it logs stderr, ends the process group and starts the replacement.

mod output;
mod protocol;
mod worker;

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::config::ProcessSettings;
use futures_util::future::try_join_all;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::group::Launcher;
use super::{Context, Outcome, Reply, Request, lock};
use worker::{Life, Worker};

/// The pause before a replacement doubles between these, while processes keep failing.
const MIN_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// The longest that a task waits for a worker before it goes back to the queue.
const MAX_WAIT: Duration = Duration::from_secs(1);

pub struct Processes(Arc<Crew>);

struct Crew {
    pool: Arc<str>,
    launcher: Arc<Launcher>,
    max_output: usize,
    max_tasks: u64,
    ready_timeout: Duration,
    roster: Mutex<Roster>,
    /// Signals a worker becoming idle, and retirement.
    changed: Notify,
    retiring: CancellationToken,
}

#[derive(Default)]
struct Roster {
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
        workers: usize,
        context: &Context,
    ) -> anyhow::Result<Self> {
        let crew = Arc::new(Crew {
            pool: pool.into(),
            launcher: Launcher::new(pool, &settings.program, context),
            max_output,
            max_tasks: settings.max_tasks.unwrap_or(u64::MAX),
            ready_timeout: settings.ready_timeout,
            roster: Mutex::default(),
            changed: Notify::new(),
            retiring: context.closing.child_token(),
        });
        let started = try_join_all((0..workers).map(|_| worker::start(&crew))).await;
        for (worker, life) in started.map_err(|error| anyhow::anyhow!("{error}"))? {
            crew.enlist(worker);
            context.supervisors.spawn(crew.clone().supervise(life));
        }
        let retiring = crew.clone();
        tokio::spawn(async move {
            retiring.retiring.cancelled().await;
            retiring.retire();
        });
        Ok(Self(crew))
    }

    pub async fn run(
        &self,
        request: Request<'_>,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Reply {
        let crew = &*self.0;
        let worker = match crew.take() {
            Err(Outcome::Unstarted) => {
                // The wait counts against the task's timeout, so it may use only a little of it.
                let limit = request.timeout.map_or(MAX_WAIT, |limit| MAX_WAIT.min(limit / 10));
                Box::pin(crew.wait(limit, stop.as_mut())).await
            }
            taken => taken,
        };
        let (reply, worker) = match worker {
            Ok(worker) => worker.serve(&request, crew.max_output, stop).await,
            Err(outcome) => return outcome.into(),
        };
        if let Some(worker) = worker {
            crew.put(worker);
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

impl Crew {
    fn take(&self) -> Result<Box<Worker>, Outcome> {
        let mut roster = lock(&self.roster);
        // The worker that ran last is the likeliest to be warm.
        roster.idle.pop().ok_or_else(|| match &roster.trouble {
            _ if roster.retired => Outcome::Retired,
            Some(trouble) if roster.alive == 0 => Outcome::Starved(MAX_WAIT / 4, trouble.clone()),
            _ => Outcome::Unstarted,
        })
    }

    async fn wait(
        &self,
        limit: Duration,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<Box<Worker>, Outcome> {
        let mut limit = pin!(sleep(limit));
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
        let mut roster = lock(&self.roster);
        if roster.retired || worker.served >= self.max_tasks {
            drop(roster);
            return worker.dismiss(self.launcher.program.kill_grace);
        }
        roster.idle.push(worker);
        drop(roster);
        self.changed.notify_one();
    }

    fn enlist(&self, worker: Box<Worker>) {
        let mut roster = lock(&self.roster);
        roster.alive += 1;
        roster.trouble = None;
        drop(roster);
        self.put(worker);
    }

    /// Dismisses a dead worker, unless a task holds it.
    fn withdraw(&self, pid: i32) {
        let mut roster = lock(&self.roster);
        let place = roster.idle.iter().position(|worker| worker.pid == pid);
        if let Some(worker) = place.map(|place| roster.idle.remove(place)) {
            worker.dismiss(Duration::ZERO);
        }
    }

    fn retire(&self) {
        let mut roster = lock(&self.roster);
        roster.retired = true;
        let idle = std::mem::take(&mut roster.idle);
        drop(roster);
        self.retiring.cancel();
        self.changed.notify_waiters();
        for worker in idle {
            worker.dismiss(self.launcher.program.kill_grace);
        }
    }

    /// Keeps one place in the crew filled until it retires.
    async fn supervise(self: Arc<Self>, mut life: Life) {
        let mut backoff = Duration::ZERO;
        loop {
            let began = Instant::now();
            if life.watch(&self).await || began.elapsed() > MAX_BACKOFF {
                backoff = Duration::ZERO;
            }
            {
                let mut roster = lock(&self.roster);
                roster.alive -= 1;
                if backoff >= MAX_WAIT / 4 {
                    let cause = "no worker is running: workers keep ending before they answer";
                    roster.trouble = Some(cause.into());
                }
            }
            match self.retiring.run_until_cancelled(self.replace(&mut backoff)).await {
                Some(next) => life = next,
                None => return,
            }
        }
    }

    async fn replace(&self, backoff: &mut Duration) -> Life {
        loop {
            if !backoff.is_zero() {
                sleep(*backoff).await;
            }
            *backoff = (*backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
            match worker::start(self).await {
                Ok((worker, life)) => {
                    self.enlist(worker);
                    return life;
                }
                Err(error) => {
                    let (pool, cause) = (&*self.pool, error.cause);
                    tracing::warn!(pool, "{pool}: {cause}; trying again in {backoff:?}");
                    lock(&self.roster).trouble = Some(format!("no worker is running: {cause}"));
                }
            }
        }
    }
}
