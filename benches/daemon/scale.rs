//! What a million tasks, queued or retained, cost.

use std::time::{Duration, Instant};

use crate::WORKERS;
use crate::subject::{Daemon, process_handler};
use crate::support::median;

const MILLION: usize = 1_000_000;
const SAMPLE: usize = 100_000;

pub async fn millis(mut operation: impl AsyncFnMut(usize)) -> f64 {
    let mut times = Vec::new();
    for round in 0..21 {
        let began = Instant::now();
        operation(round).await;
        times.push(began.elapsed().as_secs_f64() * 1e3);
    }
    median(times)
}

/// The times of `status` and of a page of `list`.
async fn looks(daemon: &Daemon) -> String {
    let status = millis(async |_| drop(daemon.call("GET", "/v1/status").await)).await;
    let list = millis(async |_| drop(daemon.call("GET", "/v1/tasks?pool=p").await)).await;
    format!("{status:.2} ms, {list:.2} ms")
}

/// Tasks a second over the first `SAMPLE` of the backlog. Leaves the pool paused.
async fn drain_rate(daemon: &Daemon) -> f64 {
    daemon.resize(WORKERS).await;
    let (began, before) = (Instant::now(), daemon.succeeded("").await);
    let mut done = 0;
    while done < SAMPLE - SAMPLE / 10 {
        tokio::time::sleep(Duration::from_millis(10)).await;
        done = daemon.succeeded("").await - before;
    }
    let rate = done as f64 / began.elapsed().as_secs_f64();
    daemon.resize(0).await;
    rate
}

/// The time of a resize, of a pool that its rate keeps from starting anything.
async fn resize(backlog: usize) -> f64 {
    let daemon = Daemon::start(
        1,
        format!("queue = {MILLION}\nrate = \"1/h\"\n{}", crate::subject::COMMAND_HANDLER),
    )
    .await;
    daemon.submit_batches(backlog).await;
    millis(async |round| daemon.resize(2 + round).await).await
}

pub async fn report() {
    println!("\n| Measure | Few tasks | 1,000,000 tasks |\n|---|---|---|");
    let settings = format!("queue = {}\n{}", 2 * MILLION, process_handler());
    let (mut few, mut many) =
        (Daemon::start(0, &settings).await, Daemon::start(0, &settings).await);
    let idle = many.resident_bytes();
    many.submit_batches(MILLION).await;
    let each = (many.resident_bytes() - idle) / MILLION as f64;
    println!("| memory | {:.1} MB idle | {each:.0} bytes for each queued |", idle / 1e6);
    few.submit_batches(SAMPLE).await;
    println!(
        "| restart | {:.2?} with 100,000 queued | {:.2?} |",
        few.restart().await,
        many.restart().await
    );
    println!(
        "| `status`, a page of `list` | {} | {} queued |",
        looks(&few).await,
        looks(&many).await
    );
    println!(
        "| a resize, from save to answer | {:.2} ms | {:.2} ms queued |",
        resize(0).await,
        resize(MILLION).await
    );

    let mut rates = Vec::new();
    for _ in 0..3 {
        rates.push((drain_rate(&few).await, drain_rate(&many).await));
        few.submit_batches(SAMPLE).await;
        many.submit_batches(SAMPLE).await;
    }
    print_rates("working off a backlog", "queued", rates);

    many.resize(WORKERS).await;
    assert_eq!(many.succeeded("?wait=5m").await, MILLION + 3 * SAMPLE);
    let mut rates = Vec::new();
    for _ in 0..3 {
        let empty = Daemon::start(WORKERS, &settings).await;
        rates.push((
            empty.lives(SAMPLE, empty.submit_batches(SAMPLE)).await,
            many.lives(SAMPLE, many.submit_batches(SAMPLE)).await,
        ));
    }
    print_rates("whole lives", "retained", rates);
    println!("| `status`, a page of `list` | | {} retained |", looks(&many).await);
}

fn print_rates(name: &str, state: &str, rates: Vec<(f64, f64)>) {
    let of = |figure: fn(&(f64, f64)) -> f64| median(rates.iter().map(figure).collect());
    let (few, many, ratio) = (of(|rate| rate.0), of(|rate| rate.1), of(|rate| rate.1 / rate.0));
    println!("| tasks a second, {name} | {few:.0} | {many:.0} {state} ({ratio:.2}×) |");
}
