//! The ways of giving tasks to a pool. Each checks that every task completed.

use std::time::{Duration, Instant};

use hotpool::{Config, Pool};
use rustix::time::{ClockId, clock_gettime};

use crate::contenders::{Contender, Permits, Size, Work};
use crate::work::{complete, instant, take_completed};

/// Nanoseconds for each task.
pub struct Cost {
    pub clock: f64,
    /// Of all threads together.
    pub cpu: f64,
}

impl Cost {
    pub fn per_second(self) -> f64 {
        1e9 / self.clock
    }
}

impl std::fmt::Display for Cost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.0} / {:.0}", self.clock, self.cpu)
    }
}

async fn cost(tasks: u64, run: impl Future<Output = ()>) -> Cost {
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let (began, cpu_before) = (Instant::now(), cpu());
    run.await;
    let (clock, cpu) = (began.elapsed(), cpu() - cpu_before);
    assert_eq!(take_completed(), tasks);
    let each = |time: Duration| time.as_nanos() as f64 / tasks as f64;
    Cost { clock: each(clock), cpu: each(cpu) }
}

/// The same work with no pool: one plain loop for each worker.
pub async fn floor<F: Work<u64>>(
    size: Size,
    tasks: u64,
    task: impl Fn(u64) -> F + Copy + Send + 'static,
) -> Cost {
    let each = tasks / size.workers as u64;
    let plain_loop = move || async move {
        for number in 0..each {
            task(number).await;
        }
    };
    cost(each * size.workers as u64, async {
        for running in Vec::from_iter((0..size.workers).map(|_| tokio::spawn(plain_loop()))) {
            running.await.unwrap();
        }
    })
    .await
}

async fn from_each<C: Contender, F: Work>(
    pool: C,
    senders: u64,
    tasks: u64,
    send: impl Fn(C, u64) -> F,
) -> Cost {
    let each = tasks / senders;
    cost(each * senders, async {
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
) -> Cost {
    submit_to(C::new(size), senders, tasks, task).await
}

async fn submit_to<C: Contender, F: Work<u64>>(
    pool: C,
    senders: u64,
    tasks: u64,
    task: impl Fn(u64) -> F + Copy + Send + 'static,
) -> Cost {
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
) -> Cost {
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
    .per_second()
}

pub async fn closures_with_permits(size: Size, tasks: u64) -> f64 {
    from_each(Permits::<true>::new(size), 1, tasks, |permits, each| async move {
        for number in 0..each {
            let permit = permits.0.clone().acquire_owned().await.unwrap();
            tokio::task::spawn_blocking(move || (complete(number), drop(permit)));
        }
    })
    .await
    .per_second()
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
    .per_second()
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
    let rate = submit_to(pool.clone(), 1, tasks, instant).await.per_second();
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
