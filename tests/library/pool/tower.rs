use ::tower::{Layer, ServiceExt, service_fn};
use hotpool::tower::PoolLayer;
use hotpool::{Error, WhenFull};

use super::*;

#[tokio::test(start_paused = true)]
async fn clones_of_a_service_share_the_limit_and_follow_a_swap() {
    let config = Config::new(1).queue(1).when_full(WhenFull::Reject);
    let (pool, gate) = (pool(config.clone()), Gate::new());
    let inner = gate.clone();
    let service = PoolLayer::new(pool.clone()).layer(service_fn(move |number| {
        let task = inner.task(number);
        async { Ok::<_, Error>(task.await) }
    }));
    let calls = [0, 1].map(|number| tokio::spawn(service.clone().oneshot(number)));
    settle().await;
    assert_eq!((service.clone().oneshot(2).await, gate.running()), (Err(Error::Full), 1));
    pool.reconfigure(config.workers(2)).unwrap();
    settle().await;
    assert_eq!(gate.running(), 2);
    gate.open();
    for (number, call) in calls.into_iter().enumerate() {
        assert_eq!(call.await.unwrap(), Ok(number));
    }
}

#[tokio::test]
async fn a_refusal_can_become_a_response_without_calling_the_service() {
    let pool = pool(Config::new(0).queue(0).when_full(WhenFull::Reject));
    let layer =
        PoolLayer::new(pool).or_else(|error: Error| if error.is_overload() { 429 } else { 500 });
    let service =
        layer.layer(service_fn(|()| -> std::future::Ready<Result<u16, ()>> { panic!("called") }));
    assert_eq!(service.oneshot(()).await, Ok(429));
}
