//! Shared pools: three daemons beside one, and one beside a bare client of the same server.

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::{self, consumer::pull, message::PublishMessage, stream};
use futures_util::StreamExt;
use futures_util::future::{join_all, try_join_all};

use crate::nats::Nats;
use crate::rig::{PAYLOAD, hammer, per_second, request};
use crate::subject::{Daemon, process_handler};

/// Publishes that the bare client has in flight, as many as the daemon has of a batch.
const WINDOW: usize = 512;

async fn join(nats: &Nats, workers: usize, pool: &str) -> Daemon {
    let daemon = Daemon::start(workers, format!("shared = true\n{pool}\n{}", nats.table())).await;
    while daemon.call("GET", "/v1/pools/p").await["shared"]["connected"] != true {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    daemon
}

/// Tasks a second that sleep for 200 ms, all submitted to one of so many daemons of 16 workers.
pub async fn sleeping(daemons: usize) -> f64 {
    let (nats, tasks) = (Nats::start(1), 320 * daemons);
    let start = |_| join(&nats, 16, r#"command = ["sleep", "0.2"]"#);
    let daemons = join_all((0..daemons).map(start)).await;
    per_second(tasks, async {
        daemons[0].submit_lines(tasks).await;
        let counts = join_all(daemons.iter().map(|daemon| daemon.succeeded("?wait=5m"))).await;
        assert_eq!(counts.iter().sum::<usize>(), tasks);
    })
    .await
}

/// The part of `total_workers` that a downstream sees in use for 4 s, under a backlog of calls of
/// 200 ms. Each daemon could use the whole total.
pub async fn total_in_use(daemons: usize) -> f64 {
    const TOTAL: usize = 20;
    // Each call under way holds a copy.
    let calls = Arc::new(());
    let own = Arc::downgrade(&calls);
    let answer = async move || {
        let _call = own.upgrade();
        tokio::time::sleep(Duration::from_millis(200)).await;
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let serve = axum::serve(listener, axum::Router::new().fallback(answer)).into_future();
    let serving = tokio::spawn(serve);
    let (nats, pool) = (Nats::start(1), format!("total_workers = {TOTAL}\nurl = '{url}'"));
    let daemons = join_all((0..daemons).map(|_| join(&nats, TOTAL, &pool))).await;
    daemons[0].submit_batches(crate::BATCH).await;
    let mut ticks = tokio::time::interval(Duration::from_millis(3));
    let mut samples = Vec::new();
    while samples.len() < 4000 / 3 {
        ticks.tick().await;
        // It counts from the first call on, so the time that the shares take to settle counts too.
        let running = Arc::strong_count(&calls) - 1;
        assert!(running <= TOTAL);
        samples.extend((running > 0 || !samples.is_empty()).then_some(running));
    }
    // A daemon's stop waits for its calls, which this thread has to answer.
    tokio::task::spawn_blocking(|| drop(daemons)).await.unwrap();
    serving.abort();
    samples.iter().sum::<usize>() as f64 / (samples.len() * TOTAL) as f64
}

/// Tasks a second that do nothing, on one daemon.
pub async fn no_op(clients: usize, batched: bool, tasks: usize) -> f64 {
    let nats = Nats::start(1);
    let daemon = join(&nats, 64, &process_handler()).await;
    if batched {
        daemon.lives(tasks, daemon.submit_batches(tasks)).await
    } else {
        daemon.lives(tasks, daemon.submit_singly(clients, tasks)).await
    }
}

/// Tasks a second that do nothing, each with one of so many keys under `per_key = 1`.
pub async fn keyed(keys: usize, tasks: usize) -> f64 {
    let nats = Nats::start(1);
    let daemon = join(&nats, 64, &format!("per_key = 1\n{}", process_handler())).await;
    let line = |n| format!("{{\"payload\":\"{PAYLOAD}\",\"key\":\"{}\"}}\n", n % keys);
    let batch = request("POST", "/v1/pools/p/batch", &String::from_iter((0..tasks).map(line)));
    daemon.lives(tasks, hammer(daemon.socket(), 1, batch, 1)).await
}

/// Messages a second through a work queue on disk: published, pulled and acknowledged. With
/// `outcomes`, a compare-and-set on a subject of the message's own comes before its acknowledgement.
pub async fn bare(clients: usize, batched: bool, outcomes: bool, messages: usize) -> f64 {
    let nats = Nats::start(1);
    let context = jetstream::new(async_nats::connect(nats.urls()).await.unwrap());
    let retention = stream::RetentionPolicy::WorkQueue;
    let queue = stream::Config { name: "bare".into(), retention, ..Default::default() };
    let queue = context.create_stream(queue).await.unwrap();
    let subjects = vec!["outcomes.*".into()];
    context
        .create_stream(stream::Config { name: "outcomes".into(), subjects, ..Default::default() })
        .await
        .unwrap();
    let consumer = pull::Config { durable_name: Some("bare".into()), ..Default::default() };
    let consumer = queue.create_consumer(consumer).await.unwrap();
    let window = if batched { WINDOW } else { 1 };
    let publish = |_| async {
        for _ in 0..messages / clients / window {
            let mut acks = Vec::new();
            for _ in 0..window {
                acks.push(context.publish("bare", PAYLOAD.into()).await.unwrap().into_future());
            }
            try_join_all(acks).await.unwrap();
        }
    };
    let consume = async {
        let pulled = consumer.messages().await.unwrap().take(messages);
        let context = &context;
        let finish = |message: jetstream::Message| async move {
            if outcomes {
                let subject = format!("outcomes.{}", message.info().unwrap().stream_sequence);
                let outcome = PublishMessage::build().expected_last_subject_sequence(0);
                context.send_publish(subject, outcome).await.unwrap().await.unwrap();
            }
            message.ack().await.unwrap();
        };
        pulled.map(Result::unwrap).for_each_concurrent(WINDOW, finish).await;
    };
    per_second(messages, async {
        tokio::join!(join_all((0..clients).map(publish)), consume);
        while queue.get_info().await.unwrap().state.messages > 0 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await
}
