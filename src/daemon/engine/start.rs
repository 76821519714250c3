//! A handler that is started in the background, since worker processes can take minutes.

use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::config::{HandlerKind, HandlerSettings, PoolSettings};
use crate::daemon::backend::Shutdown;
use crate::daemon::handler::{Context, Handler};
use crate::{Limiter, Pool};

/// A start that takes no longer than this is not worth a word.
pub const QUICK_START: Duration = Duration::from_millis(500);
/// The pause before a pool's first handler is tried again doubles between these.
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(15));

/// Dropping it abandons the start, or retires the handler.
pub struct HandlerStart {
    settings: HandlerSettings,
    workers: usize,
    /// Why it is not even tried.
    missing: Option<String>,
    began: Instant,
    handler: OnceLock<Handler>,
    progress: Mutex<Progress>,
    /// Cancelled once the first try has ended, in either way.
    tried: CancellationToken,
    abandoned: CancellationToken,
}

#[derive(Default)]
struct Progress {
    /// Why the last try failed.
    failure: Option<String>,
    /// Keeps a pool that already uses this from starting tasks.
    cap: Option<Limiter>,
    waker: Option<Waker>,
}

impl HandlerStart {
    /// With `persist`, a start that fails is logged and tried again.
    pub fn begin(
        pool: &str,
        settings: &PoolSettings,
        persist: bool,
        context: &Context,
        shutdown: &Shutdown,
    ) -> Arc<Self> {
        let start = Arc::new(Self {
            settings: handler_of(settings).clone(),
            workers: settings.config.workers,
            missing: settings.missing.clone(),
            began: Instant::now(),
            handler: OnceLock::new(),
            progress: Mutex::default(),
            tried: CancellationToken::new(),
            abandoned: shutdown.stopping.child_token(),
        });
        if start.missing.is_some() {
            start.tried.cancel();
        } else {
            let run = Self::run(Arc::downgrade(&start), pool.into(), persist, context.clone());
            shutdown.work.spawn(start.abandoned.clone().run_until_cancelled_owned(run));
        }
        start
    }

    async fn run(this: Weak<Self>, pool: String, persist: bool, context: Context) -> Option<()> {
        let (settings, workers) =
            this.upgrade().map(|this| (this.settings.clone(), this.workers))?;
        let mut pause = RETRY.0;
        loop {
            let started = Handler::start(&pool, &settings, workers, &context).await;
            let failure = this.upgrade()?.settle(&pool, started).filter(|_| persist)?;
            if failure.is_new {
                let cause = failure.cause;
                tracing::error!(pool, "{pool}: held, since it cannot start: {cause}; trying again");
            }
            sleep(pause).await;
            pause = (pause * 2).min(RETRY.1);
        }
    }

    fn settle(&self, pool: &str, started: anyhow::Result<Handler>) -> Option<Failure> {
        let mut progress = self.progress.lock();
        let failure = match started {
            Ok(handler) => {
                let _ = self.handler.set(handler);
                let waited = self.began.elapsed();
                if progress.cap.take().is_some() && waited > QUICK_START {
                    tracing::info!(pool, "{pool}: started, after {}s", waited.as_secs());
                }
                None
            }
            Err(error) => {
                let cause = format!("{error:#}");
                let is_new = progress.failure.replace(cause.clone()).as_ref() != Some(&cause);
                Some(Failure { cause, is_new })
            }
        };
        progress.waker.take().inspect(Waker::wake_by_ref);
        self.tried.cancel();
        failure
    }

    /// The handler, once it has started.
    pub fn get(&self) -> Option<&Handler> {
        self.handler.get()
    }

    /// Whether it can serve a pool with these settings.
    pub fn fits(&self, settings: &PoolSettings) -> bool {
        let is_sized = matches!(self.settings.kind, HandlerKind::Process(_));
        self.settings == *handler_of(settings)
            && self.missing == settings.missing
            && (!is_sized || self.workers == settings.config.workers)
    }

    /// How the first try ended. One that lacks something can be taken as it is, and holds its pool.
    pub fn poll(&self, waker: &Waker) -> Poll<Result<(), String>> {
        let mut progress = self.progress.lock();
        match &progress.failure {
            _ if self.get().is_some() || self.missing.is_some() => Poll::Ready(Ok(())),
            Some(cause) => Poll::Ready(Err(cause.clone())),
            None => {
                progress.waker = Some(waker.clone());
                Poll::Pending
            }
        }
    }

    pub async fn tried(&self) {
        self.tried.cancelled().await;
    }

    /// Lets the pool start no task until this has started, or is retired.
    pub fn hold(&self, pool: &Pool) {
        let mut progress = self.progress.lock();
        if self.get().is_none() {
            progress.cap.get_or_insert_with(|| pool.limiter("start")).cap(Some(0));
        }
    }

    /// Why it holds its pool, until it has started.
    pub fn hold_reason(&self) -> Option<String> {
        if self.get().is_some() {
            return None;
        }
        Some(match self.missing.as_ref().or(self.progress.lock().failure.as_ref()) {
            Some(cause) => format!("cannot start: {cause}; tasks are kept, and it is tried again"),
            None => format!(
                "starting: its workers have not reported ready after {}s; tasks are kept",
                self.began.elapsed().as_secs()
            ),
        })
    }

    pub fn retire(&self) {
        self.abandoned.cancel();
        self.progress.lock().cap.take();
        self.get().inspect(|handler| handler.retire());
    }
}

impl Drop for HandlerStart {
    fn drop(&mut self) {
        self.abandoned.cancel();
    }
}

struct Failure {
    cause: String,
    /// Whether the try before failed in another way, or there was none.
    is_new: bool,
}

pub fn handler_of(settings: &PoolSettings) -> &HandlerSettings {
    settings.handler.as_ref().expect("the daemon's settings give every pool a handler")
}
