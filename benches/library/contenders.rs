//! hotpool and what a tokio user would write instead, behind one interface.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;

use hotpool::{Config, Pool};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinHandle;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};

pub trait Work<T = ()>: Future<Output = T> + Send + 'static {}
impl<T, F: Future<Output = T> + Send + 'static> Work<T> for F {}

type Boxed<T = ()> = Pin<Box<dyn Future<Output = T> + Send>>;

#[derive(Clone, Copy)]
pub struct Size {
    pub workers: usize,
    pub queue: usize,
}

impl Size {
    pub fn config(self) -> Config {
        Config::new(self.workers).queue(self.queue)
    }
}

pub trait Contender: Clone + Send + 'static {
    const NAME: &str;

    fn new(size: Size) -> Self;

    /// Waits for room, and leaves the task to run.
    fn submit(&mut self, task: impl Work) -> impl Future<Output = ()> + Send;

    /// Waits for the task's result.
    fn call(&mut self, task: impl Work<u64>) -> impl Future<Output = u64> + Send {
        async {
            let (reply, result) = oneshot::channel();
            self.submit(async { reply.send(task.await).unwrap() }).await;
            result.await.unwrap()
        }
    }

    /// Waits for every task. All clones have been dropped.
    fn drain(self) -> impl Future<Output = ()> + Send;
}

impl Contender for Pool {
    const NAME: &str = "hotpool";

    fn new(size: Size) -> Self {
        Pool::new(size.config()).unwrap()
    }

    async fn submit(&mut self, task: impl Work) {
        Pool::submit(self, task).await.unwrap();
    }

    async fn call(&mut self, task: impl Work<u64>) -> u64 {
        self.run(task).await.unwrap()
    }

    async fn drain(self) {
        self.shutdown().await;
    }
}

/// hotpool, awaiting a handle where [`Pool::run`] would do.
#[derive(Clone)]
pub struct Handles(Pool);

impl Contender for Handles {
    const NAME: &str = "hotpool submit + await";

    fn new(size: Size) -> Self {
        Self(Contender::new(size))
    }

    async fn submit(&mut self, task: impl Work) {
        Contender::submit(&mut self.0, task).await;
    }

    async fn call(&mut self, task: impl Work<u64>) -> u64 {
        Pool::submit(&self.0, task).await.unwrap().await.unwrap()
    }

    async fn drain(self) {
        self.0.drain().await;
    }
}

/// With `SPAWN` false it only holds a permit around the future: no queue bound, panic isolation or
/// statistics, and so a floor rather than a peer.
#[derive(Clone)]
pub struct Permits<const SPAWN: bool>(pub Arc<Semaphore>, usize);

impl<const SPAWN: bool> Contender for Permits<SPAWN> {
    const NAME: &str = if SPAWN { "Semaphore + spawn" } else { "bare permit" };

    fn new(size: Size) -> Self {
        Self(Arc::new(Semaphore::new(size.workers)), size.workers)
    }

    async fn submit(&mut self, task: impl Work) {
        let permit = self.0.clone().acquire_owned().await.unwrap();
        tokio::spawn(async {
            task.await;
            drop(permit);
        });
    }

    async fn call(&mut self, task: impl Work<u64>) -> u64 {
        let _permit = self.0.acquire().await.unwrap();
        if SPAWN { tokio::spawn(task).await.unwrap() } else { task.await }
    }

    async fn drain(self) {
        drop(self.0.acquire_many(self.1 as u32).await.unwrap());
    }
}

macro_rules! channel_workers {
    ($name:ident, $label:literal, $library:ident, $send:ident, $receive:ident) => {
        #[derive(Clone)]
        pub struct $name($library::Sender<Boxed>, Arc<Vec<JoinHandle<()>>>);

        impl Contender for $name {
            const NAME: &str = $label;

            fn new(size: Size) -> Self {
                let (sender, receiver) = $library::bounded::<Boxed>(size.queue);
                let worker = |_| {
                    let receiver = receiver.clone();
                    tokio::spawn(async move {
                        while let Ok(task) = receiver.$receive().await {
                            task.await;
                        }
                    })
                };
                Self(sender, Arc::new((0..size.workers).map(worker).collect()))
            }

            async fn submit(&mut self, task: impl Work) {
                assert!(self.0.$send(Box::pin(task)).await.is_ok());
            }

            async fn drain(self) {
                drop(self.0);
                for worker in Arc::into_inner(self.1).unwrap() {
                    worker.await.unwrap();
                }
            }
        }
    };
}

channel_workers!(AsyncChannel, "async-channel", async_channel, send, recv);
channel_workers!(Flume, "flume", flume, send_async, recv_async);

/// Buffer + ConcurrencyLimit. It runs nothing that is not awaited, so it fits only `call`.
#[derive(Clone)]
pub struct Tower(
    tower::buffer::Buffer<Boxed<u64>, tower::limit::concurrency::future::ResponseFuture<Fallible>>,
);

type Fallible = futures_util::future::Map<Boxed<u64>, fn(u64) -> Result<u64, Infallible>>;

impl Contender for Tower {
    const NAME: &str = "tower";

    fn new(size: Size) -> Self {
        let run = |task: Boxed<u64>| -> Fallible { futures_util::FutureExt::map(task, Ok as _) };
        Self(
            ServiceBuilder::new()
                .buffer(size.queue)
                .concurrency_limit(size.workers)
                .service_fn(run),
        )
    }

    async fn submit(&mut self, _: impl Work) {
        unreachable!("entered only where callers await results");
    }

    async fn call(&mut self, task: impl Work<u64>) -> u64 {
        let ready: Result<_, BoxError> = self.0.ready().await;
        ready.unwrap().call(Box::pin(task)).await.unwrap()
    }

    async fn drain(self) {}
}
