//! The pool on a model checker, which tries many orders of its threads' steps and fails one that
//! hangs. Run with `cargo test --lib --no-default-features --features model model`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::{StreamExt, stream};
use shuttle::future::{block_on, spawn, yield_now};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, thread};

use crate::{Attempt, Config, Error, Job, Pool, Task, Verdict, WhenFull};

fn check(scenario: fn()) {
    let mut config = shuttle::Config::new();
    config.failure_persistence = shuttle::FailurePersistence::Print;
    Runner::new(RandomScheduler::new_from_seed(1, 3000), config.clone()).run(scenario);
    Runner::new(PctScheduler::new_from_seed(2, 4, 3000), config).run(scenario);
}

fn pool(config: Config) -> Pool {
    Pool::new(config).unwrap()
}

/// Counts from inside the tasks.
#[derive(Default)]
struct Meter {
    started: AtomicUsize,
    running: AtomicUsize,
    peak: AtomicUsize,
}

struct Inside(Arc<Meter>);

impl Drop for Inside {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

async fn metered(meter: Arc<Meter>) {
    meter.started.fetch_add(1, SeqCst);
    meter.peak.fetch_max(meter.running.fetch_add(1, SeqCst) + 1, SeqCst);
    let _inside = Inside(meter);
    yield_now().await;
}

/// Submitters of both kinds, each of which gives its task's outcome.
fn submitters(
    pool: &Pool,
    meter: &Arc<Meter>,
) -> Vec<shuttle::future::JoinHandle<Result<(), Error>>> {
    let submitter = |inline| {
        let (pool, task) = (pool.clone(), metered(meter.clone()));
        spawn(
            async move { if inline { pool.run(task).await } else { pool.submit(task).await?.await } },
        )
    };
    [false, true, false, false].map(submitter).into()
}

fn outcomes(
    submitters: Vec<shuttle::future::JoinHandle<Result<(), Error>>>,
) -> Vec<Result<(), Error>> {
    submitters.into_iter().map(|submitter| block_on(submitter).unwrap()).collect()
}

#[test]
fn submit_against_swap_runs_each_task_once_within_the_limit() {
    check(|| {
        let (pool, meter) = (pool(Config::new(2).queue(1)), Arc::default());
        let submitters = submitters(&pool, &meter);
        for config in [Config::new(0).queue(0), Config::new(2).queue(0), Config::new(1).queue(1)] {
            pool.reconfigure(config).unwrap();
        }
        assert_eq!(outcomes(submitters), vec![Ok(()); 4]);
        assert!(meter.started.load(SeqCst) == 4 && meter.peak.load(SeqCst) <= 2);
        assert_eq!(pool.stats().draining, []);
    });
}

#[test]
fn submit_against_shutdown_runs_or_refuses_each_task() {
    check(|| {
        let (pool, meter) = (pool(Config::new(1).queue(1)), Arc::default());
        let submitters = submitters(&pool, &meter);
        let report = block_on(pool.shutdown());
        let started = meter.started.load(SeqCst);
        assert!(report.is_clean() && meter.running.load(SeqCst) == 0);
        let outcomes = outcomes(submitters);
        assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), started);
        assert_eq!(
            outcomes.iter().filter(|outcome| **outcome == Err(Error::Closed)).count(),
            4 - started
        );
    });
}

#[test]
fn submit_against_cancel_gives_one_outcome_and_leaks_no_slot() {
    check(|| {
        let (pool, meter) = (pool(Config::new(1).queue(1)), Arc::<Meter>::default());
        let mut submitters = submitters(&pool, &meter);
        let inside = meter.clone();
        let endless = block_on(pool.submit(async move {
            metered(inside).await;
            std::future::pending::<()>().await;
        }))
        .unwrap();
        let (canceller, ticket) = (pool.clone(), endless.ticket());
        thread::spawn(move || canceller.cancel(ticket));
        submitters.drain(..2).for_each(|submitter| submitter.abort());
        assert_eq!(block_on(endless), Err(Error::Cancelled));
        assert_eq!(outcomes(submitters), [Ok(()), Ok(())]);
        let totals = block_on(pool.shutdown()).totals;
        assert_eq!((totals.accepted, meter.peak.load(SeqCst)), (totals.ended(), 1));
    });
}

#[test]
fn submit_against_eviction_gives_each_task_one_outcome() {
    check(|| {
        let config = Config::new(1).queue(1).when_full(WhenFull::DropOldest);
        let (pool, meter) = (pool(config), Arc::default());
        let outcomes = outcomes(submitters(&pool, &meter));
        let dropped = outcomes.iter().filter(|outcome| **outcome == Err(Error::Dropped)).count();
        assert_eq!(
            (meter.started.load(SeqCst) + dropped, pool.stats().totals.dropped),
            (4, dropped as u64)
        );
    });
}

#[test]
fn a_stuck_task_keeps_no_other_from_a_free_worker() {
    check(|| {
        let pool = pool(Config::new(3));
        let barrier = Arc::new(shuttle::sync::Barrier::new(3));
        let submitter = |_| {
            let (pool, barrier) = (pool.clone(), barrier.clone());
            thread::spawn(move || {
                block_on(pool.try_submit(async move { barrier.wait().is_leader() }).unwrap())
            })
        };
        let leaders = [(); 3].map(submitter).map(|submitter| submitter.join().unwrap().unwrap());
        assert_eq!(leaders.iter().filter(|leader| **leader).count(), 1);
    });
}

#[test]
fn no_task_starts_above_a_shrunken_limit_by_any_way_in() {
    check(|| {
        let (pool, meter) = (pool(Config::new(3)), Arc::<Meter>::default());
        // It never ends, so once the pool has shrunk to one worker no other task may start.
        let holder = pool.try_acquire().unwrap();
        let tasks =
            Vec::from_iter((0..7).map(|_| pool.try_submit(metered(meter.clone())).unwrap()));
        let submitters = submitters(&pool, &meter);
        pool.reconfigure(Config::new(1)).unwrap();
        let stats = pool.stats();
        let allowed = stats.totals.succeeded as usize + stats.running - 1;
        assert_eq!(pool.try_acquire().unwrap_err(), Error::Full);
        while pool.stats().running > 1 {
            thread::yield_now();
        }
        assert_eq!(meter.started.load(SeqCst), allowed);
        drop(holder);
        assert_eq!(outcomes(submitters), vec![Ok(()); 4]);
        assert!(tasks.into_iter().all(|task| block_on(task).is_ok()));
    });
}

#[test]
fn tasks_of_two_kinds_each_run_once_whenever_their_handles_are_dropped() {
    check(|| {
        let (pool, meter) = (pool(Config::new(2)), Arc::<Meter>::default());
        let tasks = Vec::from_iter((0..8).map(|number| {
            let task = metered(meter.clone());
            match number % 3 {
                0 => pool.try_submit(Box::pin(task)).unwrap(),
                _ => pool.try_submit(task).unwrap(),
            }
        }));
        for (number, task) in tasks.into_iter().enumerate() {
            thread::yield_now();
            assert!(number % 2 == 0 || block_on(task).is_ok());
        }
        assert_eq!(block_on(pool.shutdown()).totals.succeeded, 8);
        assert!(meter.started.load(SeqCst) == 8 && meter.peak.load(SeqCst) <= 2);
    });
}

/// Goes back to the queue after every attempt.
struct Restless(Arc<Meter>, shuttle::sync::mpsc::Sender<Result<(), Error>>);

impl Job for Restless {
    async fn attempt(&mut self, _: &Attempt) -> Verdict {
        metered(self.0.clone()).await;
        if self.0.started.load(SeqCst) < 8 { Verdict::Requeue } else { Verdict::Succeeded }
    }

    fn ended(self, outcome: Result<(), Error>) {
        self.1.send(outcome).unwrap();
    }
}

#[test]
fn a_job_that_goes_again_against_a_cancel_ends_once_and_leaks_no_worker() {
    check(|| {
        let (pool, meter) = (pool(Config::new(1)), Arc::<Meter>::default());
        let (ended, outcomes) = shuttle::sync::mpsc::channel();
        let tickets = [(); 2].map(|()| {
            let place = pool.task().try_reserve().unwrap();
            let ticket = place.ticket();
            place.submit_job(Restless(meter.clone(), ended.clone()));
            ticket
        });
        drop(ended);
        pool.cancel(tickets[0]);
        let cancelled = outcomes.iter().map(|outcome| u64::from(outcome.is_err()));
        let cancelled = Vec::from_iter(cancelled);
        let totals = block_on(pool.shutdown()).totals;
        assert_eq!((cancelled.len(), totals.ended(), meter.peak.load(SeqCst)), (2, 2, 1));
        assert_eq!(cancelled.iter().sum::<u64>(), totals.cancelled);
    });
}

#[test]
fn permits_and_a_map_share_the_limit_and_leak_no_worker() {
    check(|| {
        let (pool, meter) = (pool(Config::new(1).queue(0)), Arc::<Meter>::default());
        let holders = [(); 2].map(|()| {
            let (pool, task) = (pool.clone(), metered(meter.clone()));
            spawn(async move {
                let _permit = pool.acquire().await.unwrap();
                task.await;
            })
        });
        holders[0].abort();
        let results = block_on(pool.map(0..3, |_| metered(meter.clone())).into_vec());
        assert_eq!(results, Ok(vec![(); 3]));
        holders.into_iter().for_each(|holder| _ = block_on(holder));
        let totals = block_on(pool.shutdown()).totals;
        assert_eq!((totals.accepted, meter.peak.load(SeqCst)), (totals.ended(), 1));
    });
}

#[test]
fn parents_that_fill_the_pool_and_await_children_never_hang() {
    check(|| {
        let pool = pool(Config::new(2));
        let parent = |_| {
            let inner = pool.clone();
            pool.try_submit(async move { inner.submit(async {}).await?.await }).unwrap()
        };
        let outcomes = [(); 2].map(parent).map(|parent| block_on(parent).unwrap());
        assert!(outcomes.iter().all(|outcome| matches!(outcome, Ok(()) | Err(Error::Deadlock))));
        assert!(outcomes.contains(&Ok(())), "one error is enough to end the deadlock");
    });
}

#[test]
fn a_task_that_waits_for_the_others_finds_their_outcomes_delivered() {
    check(|| {
        let pool = pool(Config::new(3));
        let others = [(); 2].map(|()| pool.try_submit(yield_now()).unwrap());
        block_on(pool.run(async {
            pool.idle().await;
            assert!(others.iter().all(|other| other.is_finished()));
        }))
        .unwrap();
    });
}

/// With more tasks than workers, and all of them futures, the pool opens batches.
fn backlog(pool: &Pool, meter: &Arc<Meter>, count: usize) -> Vec<Task<()>> {
    Vec::from_iter((0..count).map(|_| pool.try_submit(metered(meter.clone())).unwrap()))
}

#[test]
fn a_backlog_runs_to_its_end_with_nobody_looking() {
    check(|| {
        let (pool, meter) = (pool(Config::new(3)), Arc::<Meter>::default());
        assert!(backlog(&pool, &meter, 10).into_iter().all(|task| block_on(task).is_ok()));
        let stats = pool.stats();
        assert_eq!((stats.totals.succeeded, stats.wait.count(), stats.run.count()), (10, 10, 10));
        assert!(meter.started.load(SeqCst) == 10 && meter.peak.load(SeqCst) <= 3);
    });
}

#[test]
fn a_task_whose_result_is_known_has_freed_its_place_and_is_counted() {
    check(|| {
        let config = Config::new(2).queue(4).when_full(WhenFull::Reject);
        let (pool, meter) = (pool(config), Arc::<Meter>::default());
        let mut tasks = VecDeque::from(backlog(&pool, &meter, 6));
        for ended in 1..=6 {
            block_on(tasks.pop_front().unwrap()).unwrap();
            tasks.extend(backlog(&pool, &meter, 1));
            assert!(ended % 3 > 0 || pool.stats().totals.succeeded >= ended);
        }
    });
}

#[test]
fn no_worker_stays_free_behind_tasks_that_never_end() {
    check(|| {
        let (pool, meter) = (pool(Config::new(3)), Arc::<Meter>::default());
        let barrier = Arc::new(shuttle::sync::Barrier::new(3));
        drop(backlog(&pool, &meter, 6));
        let stuck = [(); 3].map(|()| {
            let barrier = barrier.clone();
            pool.try_submit(async move { barrier.wait() }).unwrap()
        });
        assert!(stuck.into_iter().all(|task| block_on(task).is_ok()));
    });
}

#[test]
fn a_cancel_and_a_shrink_reach_the_tasks_of_a_backlog_wherever_they_are() {
    check(|| {
        let (pool, meter) = (pool(Config::new(3)), Arc::<Meter>::default());
        let holder = pool.try_acquire().unwrap();
        let first = backlog(&pool, &meter, 4);
        let endless = pool.try_submit(std::future::pending::<()>()).unwrap();
        let rest = backlog(&pool, &meter, 6);
        first.into_iter().for_each(|task| block_on(task).unwrap());
        assert!(endless.cancel());
        assert_eq!(block_on(endless), Err(Error::Cancelled));
        thread::yield_now();
        pool.reconfigure(Config::new(1)).unwrap();
        let stats = pool.stats();
        while pool.stats().running > 1 {
            thread::yield_now();
        }
        assert_eq!(meter.started.load(SeqCst), stats.totals.succeeded as usize + stats.running - 1);
        drop(holder);
        assert!(rest.into_iter().all(|task| block_on(task).is_ok()));
    });
}

#[test]
fn submitters_never_pass_the_queues_bound_even_as_it_shrinks() {
    check(|| {
        let pool = pool(Config::new(1).queue(6));
        let _holder = pool.try_acquire().unwrap();
        let fill = |pool: &Pool| (0..4).filter(|_| pool.try_submit(async {}).is_ok()).count();
        let other = pool.clone();
        let other = thread::spawn(move || fill(&other));
        let own = fill(&pool);
        let carried = pool.reconfigure(Config::new(1).queue(1)).unwrap().carried;
        let accepted = own + other.join().unwrap();
        assert!((4..=6).contains(&accepted) && accepted == carried);
        assert_eq!((fill(&pool), pool.stats().queued), (0, accepted));
    });
}

#[test]
fn one_worker_starts_tasks_in_the_order_of_their_submits_by_any_way_in() {
    check(|| {
        let (pool, started) = (pool(Config::new(1).queue(5)), Arc::new(AtomicUsize::new(0)));
        let submit = |number| {
            let started = started.clone();
            let way = if number % 5 == 4 { pool.task().class("default") } else { pool.task() };
            way.submit(async move { started.fetch_add(1, SeqCst) == number })
        };
        let tasks: Vec<_> = block_on(stream::iter(0..12).then(submit).collect());
        assert!(tasks.into_iter().all(|task| block_on(task.unwrap()) == Ok(true)));
    });
}
