//! The pool, through the public API. Tests that need no threads run on paused time.

mod adaptive;
mod backlog;
mod cancel;
mod containment;
mod full;
mod groups;
mod jobs;
mod keys;
mod limiters;
mod map;
mod neighbour;
mod nested;
mod order;
mod permits;
mod results;
mod retries;
mod shutdown;
mod swap;
mod threads;
mod time;
#[cfg(feature = "tower")]
mod tower;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hotpool::{Config, Pool, Task, TaskBuilder};
use tokio::sync::Semaphore;

const SECOND: Duration = Duration::from_secs(1);

fn pool(config: Config) -> Pool {
    Pool::new(config).unwrap()
}

/// On paused time, lets every other task run until it can go no further.
async fn settle() {
    tokio::time::sleep(Duration::from_nanos(1)).await;
}

/// Fails a test that would otherwise hang.
async fn within_bound<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(120 * SECOND, future).await.expect("no progress")
}

/// Makes tasks that record their own starts and concurrency, and end when let through.
#[derive(Clone)]
struct Gate(Arc<Inner>);

struct Inner {
    passes: Semaphore,
    started: Mutex<Vec<usize>>,
    running: AtomicUsize,
    peak: AtomicUsize,
}

/// Counts as running until it is dropped.
struct Inside(Gate);

impl Drop for Inside {
    fn drop(&mut self) {
        self.0.0.running.fetch_sub(1, SeqCst);
    }
}

impl Gate {
    fn new() -> Self {
        let (running, peak) = Default::default();
        Self(Arc::new(Inner {
            passes: Semaphore::new(0),
            started: Mutex::default(),
            running,
            peak,
        }))
    }

    fn enter(&self, number: usize) -> Inside {
        self.0.started.lock().unwrap().push(number);
        self.0.peak.fetch_max(self.0.running.fetch_add(1, SeqCst) + 1, SeqCst);
        Inside(self.clone())
    }

    fn task(&self, number: usize) -> impl Future<Output = usize> + Send + use<> {
        let gate = self.clone();
        async move {
            let _inside = gate.enter(number);
            if let Ok(pass) = gate.0.passes.acquire().await {
                pass.forget();
            }
            number
        }
    }

    async fn submit(
        &self,
        to: TaskBuilder<'_>,
        numbers: impl IntoIterator<Item = usize>,
    ) -> Vec<Task<usize>> {
        let mut tasks = Vec::new();
        for number in numbers {
            tasks.push(to.submit(self.task(number)).await.unwrap());
        }
        settle().await;
        tasks
    }

    /// A submitter that may have to wait for room.
    async fn submitter(
        &self,
        pool: &Pool,
        class: &'static str,
        number: usize,
    ) -> tokio::task::JoinHandle<Result<Task<usize>, hotpool::Error>> {
        let (pool, task) = (pool.clone(), self.task(number));
        let submitter = tokio::spawn(async move { pool.task().class(class).submit(task).await });
        settle().await;
        submitter
    }

    /// Lets the tasks that have waited longest end, one at a time.
    async fn pass(&self, tasks: usize) {
        for _ in 0..tasks {
            self.0.passes.add_permits(1);
            settle().await;
        }
    }

    fn open(&self) {
        self.0.passes.close();
    }

    fn started(&self) -> Vec<usize> {
        self.0.started.lock().unwrap().clone()
    }

    fn running(&self) -> usize {
        self.0.running.load(SeqCst)
    }

    fn peak(&self) -> usize {
        self.0.peak.load(SeqCst)
    }
}
