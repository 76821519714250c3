//! One key that offers a hundred times what a pool can serve, beside 1,000 quiet keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::{interval, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use crate::rig::{Connection, request};
use crate::subject::Daemon;
use crate::support::Bench;

const WORKERS: u32 = 20;
const TASK_TIME: Duration = Duration::from_millis(500);
const SETTINGS: &str = "command = ['sleep', '0.5']\nper_key = 4\nqueue_per_key = 100\nqueue = 200";
const CAPACITY: u32 = 2 * WORKERS;
const QUIET_PER_SECOND: u32 = 28;
/// More than may wait for room, so that a flood which is made to wait keeps its pace.
const FLOOD_CONNECTIONS: u32 = 400;

pub fn report(bench: &Bench) {
    println!(
        "\n| Flood | Times the pool's capacity | Quiet tasks that succeeded | Their p99 wait |\n|---|---|---|---|"
    );
    for when_full in [None, Some("block"), Some("reject"), Some("drop-oldest")] {
        let name = when_full.unwrap_or("none");
        if bench.wants(&format!("flood: {name}")) {
            let (multiple, succeeded, p99) = bench.runtime.block_on(round(when_full));
            println!("| {name} | {multiple:.0} | {succeeded} | {} ms |", p99.as_millis());
        }
    }
}

async fn round(when_full: Option<&str>) -> (f64, usize, Duration) {
    let settings = format!("{SETTINGS}\nwhen_full = '{}'", when_full.unwrap_or("block"));
    let daemon = Daemon::start(WORKERS as usize, settings).await;
    let (answered, began) = (Arc::new(AtomicU64::new(0)), Instant::now());
    let mut flood = Vec::new();
    if when_full.is_some() {
        let pace =
            Arc::new(tokio::sync::Mutex::new(interval(Duration::from_secs(1) / (100 * CAPACITY))));
        for _ in 0..FLOOD_CONNECTIONS {
            let (pace, answered) = (pace.clone(), answered.clone());
            let mut connection = Connection::open(daemon.socket()).await;
            flood.push(AbortOnDropHandle::new(tokio::spawn(async move {
                loop {
                    pace.lock().await.tick().await;
                    let status = connection
                        .status_of(&request("POST", "/v1/pools/p/tasks?key=flood", ""))
                        .await;
                    assert!(["202", "429"].contains(&&*status), "{status}");
                    answered.fetch_add(1, Relaxed);
                }
            })));
        }
    }
    let start = tokio::time::Instant::now();
    let quiet = (0..1000).map(async |key| {
        sleep_until(start + Duration::from_secs(1) * key / QUIET_PER_SECOND).await;
        let sent = Instant::now();
        let task = daemon.call("POST", &format!("/v1/pools/p/tasks?key=quiet-{key}&wait=1m")).await;
        (sent.elapsed().saturating_sub(TASK_TIME), task["state"] == "succeeded")
    });
    let mut waits = join_all(quiet).await;
    waits.sort();
    let per_second = answered.load(Relaxed) as f64 / began.elapsed().as_secs_f64();
    let succeeded = waits.iter().filter(|(_, succeeded)| *succeeded).count();
    (per_second / f64::from(CAPACITY), succeeded, waits[989].0)
}
