//! Ten minutes at ten times what a pool can serve, to see that nothing grows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::rig::{Connection, PAYLOAD, request};
use crate::subject::Daemon;

/// Four workers serve at most 80 tasks a second. Retention is small, so that it is reached early.
const SETTINGS: &str = "command = [\"sleep\", \"0.05\"]\n[service]\nretain_size = \"1MiB\"";
const OFFERED: u32 = 800;
const MINUTES: u32 = 10;

pub async fn report() {
    let daemon = Daemon::start(4, SETTINGS).await;
    let (socket, answers) =
        (Arc::new(daemon.socket().to_owned()), Arc::new([const { AtomicU64::new(0) }; 2]));
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / OFFERED);
    println!(
        "\n| Minute | Accepted | Refused | Memory, MB | Descriptors | Disk, MB | `status`, ms |\n|---|---|---|---|---|---|---|"
    );
    for minute in 1..=MINUTES {
        // Each submit comes on time, on a connection of its own, whether or not the last was answered.
        for _ in 0..60 * OFFERED {
            ticks.tick().await;
            let (socket, answers) = (socket.clone(), answers.clone());
            tokio::spawn(async move {
                let mut connection = Connection::open(&socket).await;
                connection.send(&request("POST", "/v1/pools/p/tasks", PAYLOAD)).await;
                let status = &connection.line().await[9..12];
                assert!(["202", "429", "503"].contains(&status), "{status}");
                answers[usize::from(status != "202")].fetch_add(1, Relaxed);
            });
        }
        let began = Instant::now();
        daemon.call("GET", "/v1/status").await;
        let [accepted, refused] = answers.each_ref().map(|count| count.load(Relaxed));
        let (memory, disk) = (daemon.resident_bytes() / 1e6, daemon.disk_bytes() as f64 / 1e6);
        let (descriptors, status) = (daemon.descriptors(), began.elapsed().as_millis());
        println!(
            "| {minute} | {accepted} | {refused} | {memory:.1} | {descriptors} | {disk:.1} | {status} |"
        );
    }
    // The submitters that still wait get their answers before the daemon stops.
    while Arc::strong_count(&answers) > 1 {
        ticks.tick().await;
    }
}
