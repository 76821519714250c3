//! A handler that is started in the background, since worker processes can take minutes.

use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::config::{HandlerSettings, PoolSettings};
use crate::daemon::backend::Shutdown;
use crate::daemon::handler::{Context, Handler};
use crate::{Limiter, Pool};

/// A start that takes no longer than this is not worth a word.
pub const QUICK_START: Duration = Duration::from_millis(500);
/// The pause before a pool's first handler is tried again doubles between these.
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(15));

/// Dropping it abandons the start, or retires the handler.
pub struct HandlerStart {
    /// Why it is not even tried.
    missing: Option<String>,
    began: Instant,
    handler: OnceLock<Handler>,
    progress: Mutex<Progress>,
    /// Cancelled once the first try has ended, in either way.
    tried: CancellationToken,
    abandoned: CancellationToken,
}

struct Progress {
    settings: HandlerSettings,
    workers: usize,
    /// The handler, until it has started.
    starting: Option<Handler>,
    /// Why the last try failed.
    failure: Option<String>,
    /// Keeps a pool that already uses this from starting tasks.
    cap: Option<Limiter>,
    waker: Option<Waker>,
}

type Try = BoxFuture<'static, Result<(), String>>;

impl HandlerStart {
    /// The name under which a pool is limited to the workers that are ready.
    pub const OWNER: &str = "handler";

    /// With `persist`, the first worker that is ready will do, and a start that fails is logged and
    /// tried again. `previous` is the handler that the pool uses now.
    pub fn begin(
        pool: &str,
        settings: &PoolSettings,
        persist: bool,
        previous: Option<&Handler>,
        context: &Context,
        shutdown: &Shutdown,
    ) -> Arc<Self> {
        let (starting, failure, cap, waker) = Default::default();
        let (handler, workers) = (handler_of(settings).clone(), settings.config.workers);
        let progress = Progress { settings: handler, workers, starting, failure, cap, waker };
        let start = Arc::new(Self {
            missing: settings.missing.clone(),
            began: Instant::now(),
            handler: OnceLock::new(),
            progress: Mutex::new(progress),
            tried: CancellationToken::new(),
            abandoned: shutdown.stopping.child_token(),
        });
        if start.missing.is_some() {
            start.tried.cancel();
        } else {
            let first = start.try_once(pool, persist, previous, context);
            let run =
                Self::run(Arc::downgrade(&start), first, pool.into(), persist, context.clone());
            shutdown.work.spawn(start.abandoned.clone().run_until_cancelled_owned(run));
        }
        start
    }

    fn try_once(
        &self,
        pool: &str,
        persist: bool,
        previous: Option<&Handler>,
        context: &Context,
    ) -> Try {
        let mut progress = self.progress.lock();
        match Handler::new(pool, &progress.settings, progress.workers, previous, context) {
            Ok(handler) => progress.starting.insert(handler).started(!persist).boxed(),
            Err(error) => std::future::ready(Err(format!("{error:#}"))).boxed(),
        }
    }

    async fn run(
        this: Weak<Self>,
        mut next: Try,
        pool: String,
        persist: bool,
        context: Context,
    ) -> Option<()> {
        let mut pause = RETRY.0;
        loop {
            let started = next.await;
            let failure = this.upgrade()?.settle(&pool, started).filter(|_| persist)?;
            if failure.is_new {
                let cause = failure.cause;
                tracing::error!(pool, "{pool}: held, since it cannot start: {cause}; trying again");
            }
            sleep(pause).await;
            pause = (pause * 2).min(RETRY.1);
            next = this.upgrade()?.try_once(&pool, persist, None, &context);
        }
    }

    fn settle(&self, pool: &str, started: Result<(), String>) -> Option<Failure> {
        let mut progress = self.progress.lock();
        let handler = progress.starting.take()?;
        let failure = match started {
            Ok(()) => {
                let (handler, waited) =
                    (self.handler.get_or_init(|| handler), self.began.elapsed());
                if let Some(limiter) = progress.cap.take() {
                    handler.serve(limiter);
                    if waited > QUICK_START {
                        tracing::info!(pool, "{pool}: started, after {}s", waited.as_secs());
                    }
                }
                None
            }
            Err(cause) => {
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
        self.progress.lock().settings.fits(handler_of(settings)) && self.missing == settings.missing
    }

    /// Takes on settings that it [`fits`](Self::fits).
    pub fn retune(&self, settings: &PoolSettings) {
        let mut progress = self.progress.lock();
        (progress.settings, progress.workers) =
            (handler_of(settings).clone(), settings.config.workers);
        if let Some(handler) = self.get().or(progress.starting.as_ref()) {
            handler.retune(&progress.settings, progress.workers);
        }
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

    /// Makes it the pool's handler. The pool starts no task until this has started, or is retired.
    pub fn serve(&self, pool: &Pool) {
        let (mut progress, limiter) = (self.progress.lock(), pool.limiter(Self::OWNER));
        match self.get() {
            Some(handler) => handler.serve(limiter),
            None => progress.cap.insert(limiter).cap(Some(0)),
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
        let mut progress = self.progress.lock();
        (progress.cap, progress.starting) = (None, None);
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
