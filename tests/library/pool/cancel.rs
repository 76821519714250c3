use hotpool::Error;

use super::*;

#[tokio::test(start_paused = true)]
async fn cancelling_a_queued_task_frees_its_place() {
    let (pool, gate) = (pool(Config::new(1).queue(1)), Gate::new());
    let mut tasks = gate.submit(pool.task(), 0..2).await;
    let waiting = gate.submitter(&pool, "default", 2).await;
    assert!(tasks[1].cancel() && !tasks[1].cancel());
    assert_eq!(tasks.remove(1).await, Err(Error::Cancelled));
    waiting.await.unwrap().unwrap();
    gate.pass(2).await;
    assert_eq!(gate.started(), [0, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_running_task_is_dropped_before_the_next_starts() {
    let (pool, gate) = (pool(Config::new(2)), Gate::new());
    let mut tasks = gate.submit(pool.task(), 0..3).await;
    tasks[0].cancel();
    assert_eq!(tasks.remove(0).await, Err(Error::Cancelled));
    settle().await;
    assert_eq!((gate.started(), gate.running(), gate.peak()), (vec![0, 1, 2], 2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_task_cancelled_before_its_first_poll_never_runs() {
    let (pool, gate) = (pool(Config::new(1)), Gate::new());
    let task = pool.try_submit(gate.task(0)).unwrap();
    task.cancel();
    gate.submit(pool.task(), [1]).await;
    assert_eq!((task.await, gate.started()), (Err(Error::Cancelled), vec![1]));
}

#[tokio::test(start_paused = true)]
async fn dropping_run_cancels_and_dropping_a_handle_detaches() {
    let (pool, gate) = (pool(Config::new(1)), Gate::new());
    assert!(tokio::time::timeout(SECOND, pool.run(gate.task(0))).await.is_err());
    drop(gate.submit(pool.task(), [1]).await);
    assert!(tokio::time::timeout(SECOND, pool.run(gate.task(2))).await.is_err());
    gate.pass(1).await;
    let totals = pool.stats().totals;
    assert_eq!((gate.started(), totals.cancelled, totals.succeeded), (vec![0, 1], 2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_submit_that_is_dropped_after_room_came_never_runs() {
    let (pool, gate) = (pool(Config::new(1).queue(0)), Gate::new());
    gate.submit(pool.task(), [0]).await;
    let mut submit = Box::pin(pool.submit(gate.task(1)));
    assert!(tokio::time::timeout(SECOND, &mut submit).await.is_err());
    gate.pass(1).await;
    drop(submit);
    gate.submit(pool.task(), [2]).await;
    assert_eq!(gate.started(), [0, 2]);
}

#[tokio::test(start_paused = true)]
async fn cancelling_a_backlog_spawns_no_more_than_the_workers() {
    let pool = pool(Config::new(4).queue(1000));
    let tasks = Vec::from_iter((0..1000).map(|_| pool.try_submit(async {}).unwrap()));
    assert!(tasks.iter().all(Task::cancel));
    assert!((0..1000).all(|_| pool.try_submit(async {}).unwrap().cancel()));
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 4);
    assert_eq!(within_bound(pool.submit(async { 7 }).await.unwrap()).await, Ok(7));
}
