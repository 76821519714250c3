//! A backlog of brief tasks on several threads, which the pool handles in batches.

use std::sync::mpsc;

use hotpool::{Error, Rate};
use tokio::sync::oneshot;

use super::*;

/// Submits brief tasks until the pool closes, and counts those that have run.
fn keep_full(pool: &Pool) -> Arc<AtomicUsize> {
    let (pool, ran) = (pool.clone(), Arc::new(AtomicUsize::new(0)));
    let counted = ran.clone();
    let brief = move || {
        let ran = counted.clone();
        async move { ran.fetch_add(1, SeqCst) }
    };
    tokio::spawn(async move { while pool.submit(brief()).await.is_ok() {} });
    ran
}

/// Keeps its thread until so many more tasks have run. False if they never do.
fn block_for(tasks: usize, ran: &AtomicUsize) -> bool {
    let (wanted, began) = (ran.load(SeqCst) + tasks, std::time::Instant::now());
    while ran.load(SeqCst) < wanted && began.elapsed() < 30 * SECOND {
        std::thread::yield_now();
    }
    ran.load(SeqCst) >= wanted
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_task_that_keeps_its_thread_after_a_cancel_holds_up_no_submitter() {
    let pool = pool(Config::new(16).queue(2));
    let ran = keep_full(&pool);
    for _ in 0..100 {
        let [(began, has_begun), (doomed, is_doomed), (go, may_go)] =
            [(); 3].map(|()| oneshot::channel());
        let counted = ran.clone();
        let hog = pool.submit(async move {
            began.send(()).unwrap();
            may_go.await.unwrap();
            block_for(100, &counted)
        });
        let hog = hog.await.unwrap();
        let other = pool.submit(async { (doomed.send(()), std::future::pending::<()>().await) });
        let other = other.await.unwrap();
        within_bound(async { tokio::try_join!(has_begun, is_doomed) }).await.unwrap();
        // Every running task now asks the pool, before its next poll, whether it is the one.
        other.cancel();
        assert!(block_for(100, &ran));
        pool.submit(async { go.send(()) }).await.unwrap();
        assert_eq!(hog.await, Ok(true));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_other_task_ends_while_one_in_their_midst_keeps_its_thread() {
    let pool = pool(Config::new(16).queue(400));
    for place in 100..200 {
        let (ran, all_ran) = mpsc::channel();
        let brief = |_| {
            let ran = ran.clone();
            pool.try_submit(async move { ran.send(()) }).unwrap();
        };
        pool.cap(Some(0));
        (0..place).for_each(brief);
        let hog = async move { (0..300).all(|_| all_ran.recv_timeout(30 * SECOND).is_ok()) };
        let hog = pool.try_submit(hog).unwrap();
        (place..300).for_each(brief);
        pool.cap(None);
        assert_eq!(hog.await, Ok(true));
    }
}

#[test]
fn a_runtime_that_is_dropped_under_a_backlog_ends_every_task() {
    for awaited in 0..50 {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        let pool = runtime.block_on(async { pool(Config::new(16).queue(1000)) });
        pool.cap(Some(0));
        let mut tasks = Vec::from_iter((0..1000).map(|_| pool.try_submit(async {}).unwrap()));
        pool.cap(None);
        runtime.block_on(tasks.remove(10 * awaited)).unwrap();
        drop(runtime);
        assert!(tasks.iter().all(Task::is_finished));
        assert_eq!(pool.stats().totals.ended(), 1000);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn each_task_has_one_true_outcome_while_every_control_is_used() {
    let (pool, gate) = (pool(Config::new(16).queue(64)), Gate::new());
    gate.open();
    let (submitting, inside) = (pool.clone(), gate.clone());
    let submitter = tokio::spawn(async move {
        let mut tasks = Vec::new();
        while let Ok(task) = submitting.submit(inside.task(tasks.len())).await {
            tasks.push(task);
            if tasks.len() % 97 == 0 {
                tasks[tasks.len() - fastrand::usize(1..90)].cancel();
            }
        }
        tasks
    });
    for round in 0..200 {
        let plain = Config::new(fastrand::usize(1..=16)).queue(fastrand::usize(..=64));
        match round % 8 {
            0 => pool.hold(Duration::from_micros(100)),
            1 => drop(pool.reconfigure(plain.clone().per_key(1).class("bulk", 1))),
            2 => drop(pool.reconfigure(plain.clone().rate(Rate::per_second(1000)))),
            3 => drop(pool.reconfigure(plain.clone().queue_timeout(600 * SECOND))),
            4 => drop(pool.reconfigure(plain.clone().paused(true))),
            _ => pool.cap(Some(fastrand::usize(1..32))),
        }
        let wanted = pool.stats().totals.accepted + 100;
        pool.reconfigure(plain).unwrap();
        within_bound(async {
            while let stats = pool.stats()
                && stats.totals.accepted < wanted
            {
                let unfinished = (stats.queued + stats.running) as u64;
                assert_eq!(stats.totals.accepted, stats.totals.ended() + unfinished);
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        })
        .await;
    }
    let totals = within_bound(pool.shutdown()).await.totals;
    let outcomes = futures_util::future::join_all(submitter.await.unwrap()).await;
    let cancelled = outcomes.iter().filter(|outcome| **outcome == Err(Error::Cancelled)).count();
    let mut started = gate.started();
    started.sort_unstable();
    assert!(outcomes.iter().flatten().eq(&started));
    assert_eq!((totals.succeeded, totals.cancelled), (started.len() as u64, cancelled as u64));
    assert_eq!(totals.accepted, outcomes.len() as u64);
}
