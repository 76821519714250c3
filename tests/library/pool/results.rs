use hotpool::{BuildError, Error};
use tracing::Instrument;

use super::*;

#[tokio::test]
async fn panics_become_errors_with_their_messages_and_cost_no_worker() {
    let pool = pool(Config::new(1));
    for number in 0..5 {
        let panicked = Err(Error::Panicked(format!("boom {number}")));
        assert_eq!(
            pool.submit(async move { panic!("boom {number}") }).await.unwrap().await,
            panicked
        );
        assert_eq!(
            pool.submit_blocking(move || panic!("boom {number}")).await.unwrap().await,
            panicked
        );
        assert_eq!(pool.run(async { panic!("boom {number}") }).await, panicked);
    }
    assert_eq!(
        pool.run(async { panic!("plain") }).await,
        Err::<(), _>(Error::Panicked("plain".into()))
    );
    assert_eq!(pool.submit(async { 7 }).await.unwrap().await, Ok(7));
    assert_eq!(pool.stats().totals.failed, 16);
}

#[tokio::test(start_paused = true)]
async fn a_panicking_destructor_costs_no_worker() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("in drop");
        }
    }
    let (pool, bomb) = (pool(Config::new(1)), Bomb);
    drop(pool.submit(async { Bomb }).await.unwrap());
    let never_run = pool.submit(async move { drop(bomb) }).await.unwrap();
    never_run.cancel();
    assert_eq!(never_run.await, Err(Error::Cancelled));
    assert_eq!(pool.submit(async { 7 }).await.unwrap().await, Ok(7));
}

#[tokio::test]
async fn run_takes_a_future_that_borrows_and_is_not_send() {
    let mut text = std::rc::Rc::new(String::from("a"));
    pool(Config::new(1)).run(async { std::rc::Rc::make_mut(&mut text).push('b') }).await.unwrap();
    assert_eq!(*text, "ab");
}

#[tokio::test]
async fn a_stuck_callback_blocks_no_task_and_shutdown_waits_for_it() {
    let pool = pool(Config::new(1));
    let (release, stuck) = std::sync::mpsc::channel();
    let seen = Arc::new(Mutex::new(None));
    let write = seen.clone();
    let callback = move |result| *write.lock().unwrap() = stuck.recv().ok().map(|()| result);
    pool.task().submit_then(async { 1 }, callback).await.unwrap();
    assert_eq!(within_bound(pool.submit(async { 2 }).await.unwrap()).await, Ok(2));
    let mut shutdown = std::pin::pin!(pool.shutdown());
    assert!(futures_util::FutureExt::now_or_never(&mut shutdown).is_none());
    release.send(()).unwrap();
    within_bound(shutdown).await;
    assert_eq!(*seen.lock().unwrap(), Some(Ok(1)));
}

#[test]
fn a_thread_outside_the_runtime_can_submit_and_wait() {
    assert_eq!(Pool::new(Config::new(1)).unwrap_err(), BuildError::NoRuntime);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let pool =
        Pool::builder(Config::new(1).queue(0)).runtime(runtime.handle().clone()).build().unwrap();
    let tasks =
        Vec::from_iter((0..100).map(|n| pool.task().submit_from_thread(async move { n }).unwrap()));
    assert_eq!(tasks.into_iter().map(|task| task.wait().unwrap()).sum::<i32>(), 4950);
}

#[tokio::test]
async fn the_callers_span_follows_the_task() {
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    let (pool, span) = (pool(Config::new(1)), tracing::info_span!("request"));
    let current = || async { Ok::<_, ()>(tracing::Span::current().id()) };
    let inside = pool.submit(current()).instrument(span.clone()).await.unwrap();
    let retrying = pool.task().submit_retrying(current).instrument(span.clone()).await.unwrap();
    let outside = pool.submit(current()).await.unwrap();
    assert!(span.id().is_some());
    assert_eq!(
        [inside.await, retrying.await, outside.await],
        [span.id(), span.id(), None].map(|id| Ok(Ok(id)))
    );
}

#[tokio::test]
async fn a_span_ends_with_its_task_although_the_handle_lives_on() {
    use tracing_subscriber::Registry;
    use tracing_subscriber::layer::{Identity, SubscriberExt};
    use tracing_subscriber::registry::LookupSpan;

    // A registry forgets its closed spans only under a layer.
    let _subscriber = tracing::subscriber::set_default(Registry::default().with(Identity::new()));
    let (pool, span) = (pool(Config::new(1)), tracing::info_span!("request"));
    let id = span.id().unwrap();
    let submit = async {
        let cancelled = pool.task().delay(SECOND).submit(async {}).await.unwrap();
        cancelled.cancel();
        let retrying = pool.task().submit_retrying(|| async { Ok::<_, ()>(()) }).await;
        (cancelled, retrying, pool.submit(async {}).await)
    };
    let _handles = submit.instrument(span).await;
    pool.idle().await;
    tracing::dispatcher::get_default(|dispatch| {
        assert!(dispatch.downcast_ref::<Registry>().unwrap().span(&id).is_none());
    });
}
