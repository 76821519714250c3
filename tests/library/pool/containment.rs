//! User code that misbehaves harms no task but its own.

use std::pin::pin;
use std::task::{Context, Wake, Waker};

use hotpool::{BuildError, Error};

use super::*;

struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        std::panic::panic_any(Bomb);
    }
}

#[tokio::test(start_paused = true)]
async fn a_payload_that_panics_as_it_is_dropped_ends_only_its_task() {
    let pool = pool(Config::new(1));
    let explode = || std::panic::panic_any(Bomb);
    let panicked = Err::<(), _>(Error::Panicked("no message".into()));
    drop(pool.submit(async move { explode() }).await.unwrap());
    let awaited = pool.submit(async move { explode() }).await.unwrap();
    let bystander = pool.submit(async { 7 }).await.unwrap();
    assert_eq!(pool.run(async { explode() }).await, panicked);
    assert_eq!(pool.submit_blocking(explode).await.unwrap().await, panicked);
    assert_eq!((awaited.await, bystander.await, pool.is_closed()), (panicked, Ok(7), false));
}

#[tokio::test]
async fn a_panic_can_be_resumed_with_its_own_payload() {
    let pool = pool(Config::new(1));
    for way in 0..4 {
        let pool = pool.clone();
        let caller = tokio::spawn(async move {
            let (task, explode) = (pool.task().resume_panic(), || std::panic::panic_any(7u8));
            let failing = move || async move { Err::<(), ()>(()).map_err(|()| explode()) };
            match way {
                0 => task.run(failing()).await.map(drop),
                1 => task.submit(failing()).await?.await.map(drop),
                2 => task.submit_retrying(failing).await?.await.map(drop),
                _ => task.submit_blocking(explode).await?.await,
            }
        });
        assert_eq!(caller.await.unwrap_err().into_panic().downcast_ref(), Some(&7u8));
    }
    assert_eq!((pool.stats().totals.failed, pool.stats().running), (4, 0));
}

struct PanicsWhenWoken;

impl Wake for PanicsWhenWoken {
    fn wake(self: Arc<Self>) {
        panic!("in wake");
    }
}

struct UsesPoolWhenDropped(Pool);

impl Wake for UsesPoolWhenDropped {
    fn wake(self: Arc<Self>) {
        self.0.stats();
    }
}

impl Drop for UsesPoolWhenDropped {
    fn drop(&mut self) {
        self.0.stats();
    }
}

#[tokio::test(start_paused = true)]
async fn a_waker_may_panic_or_use_the_pool() {
    let wakers: [fn(&Pool) -> Waker; 2] = [
        |_| Arc::new(PanicsWhenWoken).into(),
        |pool| Arc::new(UsesPoolWhenDropped(pool.clone())).into(),
    ];
    for waker in wakers {
        let (pool, gate) = (pool(Config::new(1).queue(1)), Gate::new());
        let mut tasks = gate.submit(pool.task(), 0..2).await;
        {
            let (mut run, mut submit) = (pin!(pool.run(async {})), pin!(pool.submit(async {})));
            let (mut idle, mut given_up) = (pin!(pool.idle()), Box::pin(pool.run(async {})));
            for _ in 0..2 {
                let waker = waker(&pool);
                let cx = &mut Context::from_waker(&waker);
                assert!(
                    run.as_mut().poll(cx).is_pending() && submit.as_mut().poll(cx).is_pending()
                );
                assert!(pin!(&mut tasks[0]).poll(cx).is_pending());
                assert!(idle.as_mut().poll(cx).is_pending());
            }
            assert!(given_up.as_mut().poll(&mut Context::from_waker(&waker(&pool))).is_pending());
            drop(given_up);
            gate.pass(2).await;
        }
        assert_eq!(futures_util::future::join_all(tasks).await, [Ok(0), Ok(1)]);
        assert_eq!(within_bound(pool.run(async { 7 })).await, Ok(7));
    }
}

#[test]
fn a_runtime_with_no_timers_is_refused_or_costs_only_the_task_that_needs_one() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        assert_eq!(Pool::new(Config::new(1).timeout(SECOND)).unwrap_err(), BuildError::NoTimers);
        let pool = pool(Config::new(1));
        let timed = pool.task().timeout(SECOND).submit(std::future::pending::<()>()).await.unwrap();
        let delayed = pool.task().delay(SECOND / 100).submit(async { 7 }).await.unwrap();
        assert!(matches!(timed.await, Err(Error::Panicked(why)) if why.contains("timers")));
        assert_eq!((delayed.await, pool.is_closed()), (Ok(7), false));
    });
}

#[tokio::test(start_paused = true)]
async fn a_ticket_names_nothing_in_another_pool() {
    let (pools, gate) = ([pool(Config::new(1)), pool(Config::new(1))], Gate::new());
    let ticket = gate.submit(pools[0].task(), [0]).await[0].ticket();
    gate.submit(pools[1].task(), [1]).await;
    assert_eq!((pools[1].state(ticket), pools[1].cancel(ticket)), (None, false));
}
