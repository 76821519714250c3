//! The pool beside the runtime's other tasks. These count turns, so that no machine is too slow.

use std::sync::mpsc;
use std::time::Instant;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::task::yield_now;

use super::*;

fn burn(micros: u64) {
    let began = Instant::now();
    while began.elapsed() < Duration::from_micros(micros) {}
}

/// Goes straight to the back of the run queue, as a task with endless work does.
async fn requeue() {
    let mut woken = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut woken, true) {
            return std::task::Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        std::task::Poll::Pending
    })
    .await
}

#[tokio::test]
async fn a_backlog_leaves_the_runtime_a_turn_between_tasks_that_compute() {
    for waits in [false, true] {
        let (pool, done) = (pool(Config::new(4).queue(1000)), Arc::new(AtomicUsize::new(0)));
        for _ in 0..400 {
            let done = done.clone();
            let task = async move {
                burn(50);
                done.fetch_add(1, SeqCst);
                if waits {
                    requeue().await;
                }
            };
            pool.try_submit(task).unwrap();
        }
        let bystander = tokio::spawn(async move {
            while let before @ ..400 = done.load(SeqCst) {
                requeue().await;
                assert!(done.load(SeqCst) - before <= 4, "more than one for each worker");
            }
        });
        bystander.await.unwrap();
    }
}

#[tokio::test]
async fn free_workers_all_start_within_one_round_of_the_run_queue() {
    let (pool, gate) = (pool(Config::new(500)), Gate::new());
    let submitter = tokio::spawn(async move {
        (0..500).for_each(|number| drop(pool.try_submit(gate.task(number)).unwrap()));
        requeue().await;
        gate.started()
    });
    assert_eq!(submitter.await.unwrap(), Vec::from_iter(0..500));
}

#[tokio::test(start_paused = true)]
async fn a_wait_is_measured_to_the_first_poll() {
    let pool = pool(Config::new(1));
    let task = pool.try_submit(async {}).unwrap();
    // This moves the clock at its first poll, before the worker has had a turn.
    tokio::time::advance(SECOND).await;
    task.await.unwrap();
    assert_eq!((pool.stats().wait.sum(), pool.stats().run.sum()), (SECOND, Duration::ZERO));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_reply_reaches_its_receiver_while_the_next_task_keeps_the_thread() {
    for _ in 0..50 {
        let pool = pool(Config::new(0));
        let ((reply, replied), (heard, was_heard)) = (oneshot::channel(), mpsc::channel());
        tokio::spawn(async move { heard.send(replied.await) });
        pool.try_submit(async { reply.send(()) }).unwrap();
        let hog = pool.try_submit(async move { was_heard.recv_timeout(60 * SECOND) }).unwrap();
        (0..20).for_each(|_| drop(pool.try_submit(async {}).unwrap()));
        pool.reconfigure(Config::new(1)).unwrap();
        assert_eq!(hog.await, Ok(Ok(Ok(()))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_after_a_run_of_brief_tasks_is_heard_before_the_next_task_begins() {
    for brief in 1000..1003 {
        let (pool, heard) = (pool(Config::new(1).queue(2000)), Arc::new(AtomicUsize::new(0)));
        let ((reply, replied), hearing) = (oneshot::channel(), heard.clone());
        tokio::spawn(async move { hearing.store(replied.await.unwrap(), SeqCst) });
        // Boxed, the futures are all of one type, and so nothing tells them apart.
        (0..brief).for_each(|_| drop(pool.try_submit(async { 0usize }.boxed()).unwrap()));
        pool.try_submit(async { reply.send(7).map_or(0usize, |()| 1) }.boxed()).unwrap();
        let next = pool.try_submit(async move { heard.load(SeqCst) }.boxed()).unwrap();
        (0..20).for_each(|_| drop(pool.try_submit(async { 0usize }.boxed()).unwrap()));
        assert_eq!(next.await, Ok(7));
    }
}

#[tokio::test(start_paused = true)]
async fn the_same_holds_for_tasks_that_are_retried() {
    let (pool, heard) = (pool(Config::new(1).queue(2000)), Arc::new(AtomicUsize::new(0)));
    let ((reply, mut replied), hearing) = (tokio::sync::mpsc::unbounded_channel(), heard.clone());
    tokio::spawn(async move { hearing.store(replied.recv().await.unwrap(), SeqCst) });
    pool.hold(Duration::from_secs(1));
    let instant =
        async || drop(pool.task().submit_retrying(|| async { Ok::<_, ()>(()) }).await.unwrap());
    for _ in 0..1000 {
        instant().await;
    }
    pool.task().submit_retrying(move || std::future::ready(reply.send(7))).await.unwrap();
    let hear = move || std::future::ready(Ok::<_, ()>(heard.load(SeqCst)));
    let next = pool.task().submit_retrying(hear).await.unwrap();
    for _ in 0..20 {
        instant().await;
    }
    assert_eq!(next.await, Ok(Ok(7)));
}

#[tokio::test(start_paused = true)]
async fn a_shrink_ends_the_idle_workers_that_it_leaves_no_use_for() {
    let (pool, nap) = (pool(Config::new(1000)), || tokio::time::sleep(Duration::from_secs(1)));
    (0..1000).for_each(|_| drop(pool.try_submit(nap()).unwrap()));
    tokio::time::sleep(Duration::from_secs(2)).await;
    let alive = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    assert!(alive() >= 1000);
    pool.reconfigure(Config::new(8)).unwrap();
    nap().await;
    assert!(alive() <= 10, "{}", alive());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_submitter_that_keeps_its_thread_delays_no_other_submitters_task() {
    let pool = pool(Config::new(64));
    for _ in 0..50 {
        let ((submitted, has_submitted), (ran, has_run)) = (mpsc::channel(), mpsc::channel());
        let first = pool.clone();
        let hog = tokio::spawn(async move {
            first.try_submit(std::future::pending::<()>()).unwrap();
            submitted.send(()).unwrap();
            has_run.recv_timeout(60 * SECOND)
        });
        has_submitted.recv().unwrap();
        pool.try_submit(async move { ran.send(()) }).unwrap();
        assert_eq!(hog.await.unwrap(), Ok(()));
    }
}

#[tokio::test(start_paused = true)]
async fn no_task_pays_for_the_cooperative_budget_that_another_spent() {
    let pool = pool(Config::new(1).queue(1000));
    let task =
        || async { (0..100).all(|_| tokio::task::coop::consume_budget().now_or_never().is_some()) };
    let tasks = Vec::from_iter((0..500).map(|_| pool.try_submit(task()).unwrap()));
    assert_eq!(futures_util::future::join_all(tasks).await, vec![Ok(true); 500]);
}

#[tokio::test(start_paused = true)]
async fn every_task_is_timed_during_a_burst_and_after_it() {
    let pool = pool(Config::new(4).queue(10_000));
    (0..5000).for_each(|_| drop(pool.try_submit(yield_now()).unwrap()));
    pool.idle().await;
    for _ in 0..3 {
        pool.run(async { tokio::time::sleep(SECOND).await }).await.unwrap();
    }
    assert_eq!((pool.stats().run.count(), pool.stats().run.sum()), (5003, 3 * SECOND));
}

#[tokio::test]
async fn a_large_future_is_kept_once() {
    let large = || async {
        let buffer = [0u8; 10_000];
        yield_now().await;
        buffer.len() + usize::from(buffer[0])
    };
    let pool = pool(Config::new(1));
    assert!(size_of_val(&pool.run(large())) < 10_500);
    assert!(size_of_val(&pool.submit(large())) < 10_500);
}
