//! Races, on real threads.

use std::sync::mpsc;

use futures_util::future::join_all;
use hotpool::Error;
use tokio::sync::Barrier;

use super::*;

async fn join<T>(tasks: impl IntoIterator<Item = tokio::task::JoinHandle<T>>) -> Vec<T> {
    within_bound(join_all(tasks)).await.into_iter().map(Result::unwrap).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn submitters_released_together_never_pass_the_limit() {
    let (pool, gate, barrier) = (pool(Config::new(1)), Gate::new(), Arc::new(Barrier::new(64)));
    let submitter = |number: usize| {
        let (pool, gate, barrier) = (pool.clone(), gate.clone(), barrier.clone());
        tokio::spawn(async move {
            for _ in 0..100 {
                barrier.wait().await;
                let gate = gate.clone();
                let task = async move {
                    let _inside = gate.enter(number);
                    tokio::task::yield_now().await;
                };
                if number.is_multiple_of(2) {
                    pool.run(task).await
                } else {
                    pool.submit(task).await.unwrap().await
                }
                .unwrap();
            }
        })
    };
    join((0..64).map(submitter)).await;
    assert_eq!((gate.peak(), gate.started().len()), (1, 6400));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_long_burst_through_a_small_queue_always_returns() {
    let pool = pool(Config::new(100).queue(5));
    let submitter = |_| {
        let pool = pool.clone();
        tokio::spawn(async move {
            for _ in 0..25_000 {
                pool.submit(async {}).await.unwrap();
            }
        })
    };
    join((0..4).map(submitter)).await;
    assert_eq!(within_bound(pool.shutdown()).await.totals.succeeded, 100_000);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn each_task_runs_once_or_is_refused_while_swaps_and_a_shutdown_race() {
    let (pool, gate) = (pool(Config::new(2).queue(4)), Gate::new());
    gate.open();
    let submitter = |first: usize| {
        let (pool, gate) = (pool.clone(), gate.clone());
        tokio::spawn(async move {
            let mut accepted = Vec::new();
            for number in (first..).step_by(8) {
                match pool.submit(gate.task(number)).await {
                    Ok(_) => accepted.push(number),
                    Err(Error::Closed) => break,
                    Err(other) => panic!("{other}"),
                }
            }
            accepted
        })
    };
    let submitters = Vec::from_iter((0..8).map(submitter));
    let mut random = fastrand::Rng::with_seed(7);
    while pool.generation() < 1000 || pool.stats().totals.accepted < 5000 {
        pool.reconfigure(Config::new(random.usize(0..=6)).queue(random.usize(0..8))).unwrap();
        tokio::task::yield_now().await;
    }
    pool.reconfigure(Config::new(3)).unwrap();
    within_bound(pool.shutdown()).await;
    let (mut accepted, mut started) = (join(submitters).await.concat(), gate.started());
    accepted.sort_unstable();
    started.sort_unstable();
    assert!(accepted == started && gate.peak() <= 6);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_waiter_dropped_just_as_a_slot_frees_leaks_nothing() {
    let pool = pool(Config::new(1).queue(0));
    for round in 0..5000 {
        let (release, released) = tokio::sync::oneshot::channel::<()>();
        within_bound(pool.submit(released)).await.unwrap();
        let waiting = pool.clone();
        let waiter = tokio::spawn(async move {
            if round % 2 == 0 {
                waiting.run(async {}).await
            } else {
                waiting.submit(async {}).await.map(drop)
            }
        });
        while pool.stats().blocked == 0 {
            tokio::task::yield_now().await;
        }
        drop(release);
        (0..round % 64 * 20).for_each(|_| std::hint::spin_loop());
        waiter.abort();
        let _ = waiter.await;
    }
    within_bound(pool.idle()).await;
    let stats = pool.stats();
    assert_eq!((stats.blocked, stats.totals.ended()), (0, stats.totals.accepted));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn abandoned_closures_keep_their_workers_until_they_return() {
    let (pool, gate) = (pool(Config::new(2)), Gate::new());
    let (started, mut starts) = tokio::sync::mpsc::unbounded_channel();
    let mut tasks = Vec::new();
    for number in 0..10 {
        let (gate, started) = (gate.clone(), started.clone());
        let closure = move || {
            let (_inside, (release, released)) = (gate.enter(number), mpsc::channel::<()>());
            started.send((number, release)).unwrap();
            let _ = released.recv();
        };
        tasks.push(Some(pool.submit_blocking(closure).await.unwrap()));
    }
    for ended in (0..10).step_by(2) {
        let pair = [
            within_bound(starts.recv()).await.unwrap(),
            within_bound(starts.recv()).await.unwrap(),
        ];
        for (number, _) in &pair {
            let task = tasks[*number].take().unwrap();
            task.cancel();
            assert_eq!(within_bound(task).await, Err(Error::Cancelled));
        }
        assert_eq!((pool.stats().running, pool.stats().queued), (2, 8 - ended));
    }
    assert_eq!(gate.peak(), 2);
}

/// A task that keeps its thread, as one that burns CPU does, until the other task has run.
fn hog_and_other() -> (impl Future<Output = bool> + Send, impl Future<Output = ()> + Send) {
    let (ran, other_ran) = mpsc::channel();
    (
        async move { other_ran.recv_timeout(60 * SECOND).is_ok() },
        async move { ran.send(()).unwrap() },
    )
}

// These submit from a spawned task, since only a worker thread has a slot that cannot be stolen.

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_queued_task_starts_while_another_burns_cpu() {
    let pool = pool(Config::new(2));
    let rounds = async move {
        for _ in 0..200 {
            let (hog, other) = hog_and_other();
            let hog = pool.submit(hog).await.unwrap();
            let other = pool.submit(other).await.unwrap();
            assert_eq!((hog.await, other.await), (Ok(true), Ok(())));
        }
    };
    join([tokio::spawn(rounds)]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_task_starts_while_its_own_submitter_burns_cpu_in_the_pool() {
    let pool = pool(Config::new(2));
    let rounds = async move {
        for _ in 0..200 {
            let (hog, other) = hog_and_other();
            assert_eq!(
                pool.run(async { pool.submit(other).await.is_ok() && hog.await }).await,
                Ok(true)
            );
            pool.idle().await;
            let (hog, other) = hog_and_other();
            pool.submit(other).await.unwrap();
            assert_eq!(pool.run(hog).await, Ok(true));
            pool.idle().await;
        }
    };
    join([tokio::spawn(rounds)]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_result_arrives_while_its_worker_burns_cpu_on_the_next_task() {
    let pool = pool(Config::new(1));
    let rounds = async move {
        for _ in 0..200 {
            let (hog, other) = hog_and_other();
            let first = pool.submit(async {}).await.unwrap();
            let hog = pool.submit(hog).await.unwrap();
            first.await.unwrap();
            other.await;
            assert_eq!(hog.await, Ok(true));
        }
    };
    join([tokio::spawn(rounds)]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn one_worker_takes_a_backlog_in_order_and_every_task_is_timed() {
    let (pool, gate) = (pool(Config::new(1).queue(100)), Gate::new());
    gate.open();
    for number in 0..20_000 {
        pool.submit(gate.task(number)).await.unwrap();
    }
    within_bound(pool.idle()).await;
    assert!(gate.started().into_iter().eq(0..20_000));
    let stats = pool.stats();
    assert_eq!((stats.wait.count(), stats.run.count(), gate.peak()), (20_000, 20_000, 1));
}
