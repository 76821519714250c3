use hotpool::{Attempt, Error, Job, Schedule, Verdict, WhenFull};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_grow_runs_the_backlog_once_and_each_submitter_gets_its_own_result() {
    let (pool, gate) = (pool(Config::new(1)), Gate::new());
    let tasks = gate.submit(pool.task(), 0..51).await;
    let swap = pool.reconfigure(Config::new(2)).unwrap();
    assert_eq!((swap.generation, swap.carried, swap.draining), (2, 50, 1));
    settle().await;
    assert_eq!(gate.running(), 2);
    gate.open();
    for (number, task) in tasks.into_iter().enumerate() {
        assert_eq!(task.await, Ok(number));
    }
    assert_eq!(gate.started(), Vec::from_iter(0..51));
}

#[tokio::test(start_paused = true)]
async fn the_limit_holds_across_reloads_and_a_shrink_starts_nothing_until_it_is_met() {
    let (pool, gate) = (pool(Config::new(4)), Gate::new());
    gate.submit(pool.task(), 0..20).await;
    assert_eq!(pool.reconfigure(Config::new(4)).unwrap().generation, 1);
    pool.reconfigure(Config::new(4).schedule(Schedule::Priority).when_full(WhenFull::Reject))
        .unwrap();
    pool.reconfigure(Config::new(2)).unwrap();
    gate.pass(2).await;
    assert_eq!((gate.started().len(), gate.running()), (4, 2));
    let stats = pool.stats();
    assert_eq!((stats.generation, stats.draining.len(), stats.draining[0].running), (3, 1, 2));
    gate.pass(1).await;
    assert_eq!((gate.started().len(), gate.running()), (5, 2));
    gate.pass(1).await;
    assert_eq!((gate.peak(), pool.stats().draining), (4, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_grow_starts_blocked_submitters_with_no_other_event() {
    let (pool, gate) = (pool(Config::new(1).queue(0)), Gate::new());
    for number in 0..4 {
        gate.submitter(&pool, "default", number).await;
    }
    assert_eq!(pool.stats().blocked, 3);
    pool.reconfigure(Config::new(4).queue(0)).unwrap();
    settle().await;
    assert_eq!(gate.started(), [0, 1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_swap_evicts_no_task_and_refuses_no_waiting_submitter() {
    let (pool, gate) = (pool(Config::new(0).queue(5)), Gate::new());
    gate.submit(pool.task(), 0..5).await;
    let waiting = gate.submitter(&pool, "default", 5).await;
    pool.reconfigure(Config::new(0).queue(1).when_full(WhenFull::Reject).max_waiters(0)).unwrap();
    assert_eq!(pool.submit(async {}).await.unwrap_err(), Error::Full);
    pool.reconfigure(Config::new(1).queue(1).when_full(WhenFull::DropOldest)).unwrap();
    gate.open();
    assert_eq!(waiting.await.unwrap().unwrap().await, Ok(5));
    assert_eq!(gate.started(), [0, 1, 2, 3, 4, 5]);
}

#[tokio::test(start_paused = true)]
async fn bad_settings_change_nothing() {
    let pool = pool(Config::new(1));
    let error = pool.reconfigure(Config::new(8).per_key(0)).unwrap_err();
    assert_eq!(error.to_string(), "per_key is 0, expected 1 to 1000000");
    assert_eq!((pool.generation(), pool.config().workers), (1, 1));
}

/// Reports the name that its generation's resources hold.
struct ReadName(Gate, tokio::sync::mpsc::UnboundedSender<String>);

impl Job for ReadName {
    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        self.0.task(0).await;
        self.1.send(attempt.resources::<String>().unwrap().clone()).unwrap();
        Verdict::Succeeded
    }

    fn ended(self, _: Result<(), Error>) {}
}

#[tokio::test(start_paused = true)]
async fn a_running_task_keeps_its_generation_alive_and_a_queued_one_gets_the_new() {
    let old = Arc::new(String::from("old"));
    let pool = Pool::builder(Config::new(1)).resources(old.clone()).build().unwrap();
    let (gate, (names, mut read)) = (Gate::new(), tokio::sync::mpsc::unbounded_channel());
    for _ in 0..2 {
        pool.task().reserve().await.unwrap().submit_job(ReadName(gate.clone(), names.clone()));
    }
    settle().await;
    pool.reconfigure_with(Config::new(1), Arc::new(String::from("new"))).unwrap();
    assert_eq!(Arc::strong_count(&old), 2);
    gate.pass(1).await;
    assert_eq!(Arc::strong_count(&old), 1);
    gate.open();
    assert_eq!([read.recv().await.unwrap(), read.recv().await.unwrap()], ["old", "new"]);
}

#[tokio::test(start_paused = true)]
async fn a_million_refusals_and_a_thousand_reloads_free_every_payload_and_generation() {
    let config = Config::new(1).queue(0).when_full(WhenFull::Reject);
    let (pool, gate) = (pool(config.clone()), Gate::new());
    gate.submit(pool.task(), [0]).await;
    let (payload, resources) = (Arc::new(()), Arc::new(()));
    for _ in 0..1000 {
        pool.reconfigure_with(config.clone(), resources.clone()).unwrap();
        for _ in 0..1000 {
            let payload = payload.clone();
            assert!(pool.try_submit(async move { drop(payload) }).is_err());
        }
    }
    assert_eq!((Arc::strong_count(&payload), Arc::strong_count(&resources)), (1, 2));
    let stats = pool.stats();
    assert_eq!((stats.totals.rejected.full, stats.draining.len()), (1_000_000, 1));
}
