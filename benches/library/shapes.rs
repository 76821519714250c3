//! The workloads. Each checks that every task completed, and gives a figure where more is better.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hotpool::{Config, Pool};
use tokio::task::yield_now;

use crate::contenders::{Contender, Permits, Size, Work};

/// A counter for each thread, so that counting is not what is measured.
#[repr(align(128))]
struct Shard(AtomicU64);

static SHARDS: [Shard; 64] = [const { Shard(AtomicU64::new(0)) }; 64];
static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static SHARD: Cell<usize> = Cell::new(THREADS.fetch_add(1, Relaxed) % SHARDS.len());
}

fn complete(number: u64) {
    std::hint::black_box(number);
    SHARDS[SHARD.get()].0.fetch_add(1, Relaxed);
}

/// Completed tasks a second.
async fn rate(tasks: u64, run: impl Future<Output = ()>) -> f64 {
    let began = Instant::now();
    run.await;
    let took = began.elapsed();
    assert_eq!(SHARDS.iter().map(|shard| shard.0.swap(0, Relaxed)).sum::<u64>(), tasks);
    tasks as f64 / took.as_secs_f64()
}

pub async fn instant(number: u64) -> u64 {
    complete(number);
    number
}

pub async fn yielding(number: u64) -> u64 {
    yield_now().await;
    instant(number).await
}

pub const BURN: Duration = Duration::from_micros(50);

pub async fn burning(number: u64) -> u64 {
    let began = Instant::now();
    while began.elapsed() < BURN {}
    instant(number).await
}

pub async fn sleeping(number: u64) -> u64 {
    tokio::time::sleep(Duration::from_millis(5)).await;
    instant(number).await
}

async fn from_each<C: Contender, F: Work>(
    pool: C,
    senders: u64,
    tasks: u64,
    send: impl Fn(C, u64) -> F,
) -> f64 {
    let each = tasks / senders;
    rate(each * senders, async {
        for sender in Vec::from_iter((0..senders).map(|_| tokio::spawn(send(pool.clone(), each)))) {
            sender.await.unwrap();
        }
        pool.drain().await;
    })
    .await
}

/// Submitters that wait for room only.
pub async fn submitters<C: Contender, F: Work<u64>>(
    size: Size,
    senders: u64,
    tasks: u64,
    task: impl Fn(u64) -> F + Copy + Send + 'static,
) -> f64 {
    submit_to(C::new(size), senders, tasks, task).await
}

async fn submit_to<C: Contender, F: Work<u64>>(
    pool: C,
    senders: u64,
    tasks: u64,
    task: impl Fn(u64) -> F + Copy + Send + 'static,
) -> f64 {
    from_each(pool, senders, tasks, |mut pool, each| async move {
        for number in 0..each {
            pool.submit(async move { _ = task(number).await }).await;
        }
    })
    .await
}

/// Callers that each await one result at a time.
pub async fn callers<C: Contender, F: Work<u64>>(
    size: Size,
    senders: u64,
    tasks: u64,
    task: impl Fn(u64) -> F + Copy + Send + 'static,
) -> f64 {
    from_each(C::new(size), senders, tasks, |mut pool, each| async move {
        for number in 0..each {
            assert_eq!(pool.call(task(number)).await, number);
        }
    })
    .await
}

pub async fn closures(size: Size, tasks: u64) -> f64 {
    from_each(<Pool as Contender>::new(size), 1, tasks, |pool, each| async move {
        for number in 0..each {
            pool.submit_blocking(move || complete(number)).await.unwrap();
        }
    })
    .await
}

pub async fn closures_with_permits(size: Size, tasks: u64) -> f64 {
    from_each(Permits::<true>::new(size), 1, tasks, |permits, each| async move {
        for number in 0..each {
            let permit = permits.0.clone().acquire_owned().await.unwrap();
            tokio::task::spawn_blocking(move || (complete(number), drop(permit)));
        }
    })
    .await
}

/// The reciprocal of the median time from submit to start, on a runtime that has gone to sleep.
pub async fn wake_up<C: Contender>(size: Size) -> f64 {
    let (mut pool, mut waits) = (C::new(size), Vec::new());
    for _ in 0..100 {
        tokio::time::sleep(Duration::from_millis(1)).await;
        let (reply, started) = tokio::sync::oneshot::channel();
        let submitted = Instant::now();
        pool.submit(async move { reply.send(submitted.elapsed()).unwrap() }).await;
        waits.push(started.await.unwrap());
    }
    pool.drain().await;
    waits.sort();
    1.0 / waits[waits.len() / 2].as_secs_f64()
}

/// Instant tasks from one submitter, spread over the config's classes and so many keys.
pub async fn policy(config: Config, keys: u64, tasks: u64) -> f64 {
    let pool = Pool::new(config).unwrap();
    from_each(pool, 1, tasks, |pool, each| async move {
        let config = pool.config();
        let mut classes = config.classes.keys().cycle();
        for number in 0..each {
            let mut task = pool.task();
            task = classes.next().map_or(task, |class| task.class(class));
            task = number.checked_rem(keys).map_or(task, |key| task.key(key));
            task.submit(instant(number)).await.unwrap();
        }
    })
    .await
}

/// Tasks a second and the p99 wait, with or without ten resizes a second.
pub async fn resizing(size: Size, resize: bool, tasks: u64) -> (f64, Duration) {
    let pool = <Pool as Contender>::new(size);
    let resized = pool.clone();
    let resizer = tokio::spawn(async move {
        for extra in [1, 0].into_iter().cycle() {
            tokio::time::sleep(Duration::from_millis(100)).await;
            resized
                .reconfigure(size.config().workers(size.workers + extra * usize::from(resize)))
                .unwrap();
        }
    });
    let rate = submit_to(pool.clone(), 1, tasks, instant).await;
    resizer.abort();
    (rate, pool.stats().wait.quantile(0.99).unwrap())
}

/// Resizes a second, of a pool that is held with this backlog.
pub async fn resizes(backlog: usize) -> f64 {
    let config = Config::new(8).queue(backlog);
    let pool = Pool::new(config.clone()).unwrap();
    pool.cap(Some(0));
    (0..backlog).for_each(|_| drop(pool.try_submit(async {}).unwrap()));
    let began = Instant::now();
    for round in 0..10_000 {
        assert_eq!(
            pool.reconfigure(config.clone().workers(round % 2 + 1)).unwrap().carried,
            backlog
        );
    }
    let rate = 10_000.0 / began.elapsed().as_secs_f64();
    pool.shutdown_within(Duration::ZERO).await;
    rate
}

/// How often the runtime's threads woke in half a second, beside a pool that has done some work.
pub async fn idle_wakeups(size: Size) -> u64 {
    let pool = <Pool as Contender>::new(size);
    pool.map(0..1000, std::future::ready).into_vec().await.unwrap();
    let metrics = tokio::runtime::Handle::current().metrics();
    let parks =
        || (0..metrics.num_workers()).map(|worker| metrics.worker_park_count(worker)).sum::<u64>();
    std::thread::sleep(Duration::from_millis(50));
    let before = parks();
    std::thread::sleep(Duration::from_millis(500));
    parks() - before
}
