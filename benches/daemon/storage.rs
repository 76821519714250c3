//! What finished tasks cost: disk while they await a callback, speed at `retain_size`, and a start.

use std::time::Duration;

use tokio::net::TcpSocket;

use crate::rig::{Connection, per_second, request, scratch};
use crate::subject::{COMMAND_HANDLER, Daemon};

/// Dropping the oldest is only a quick way to finish tasks.
fn dropping() -> String {
    format!("queue = 1\nwhen_full = \"drop-oldest\"\n{COMMAND_HANDLER}\n")
}

fn batch(pool: &str, payload: &str, lines: usize) -> String {
    let body = format!("{{\"payload\":\"{payload}\"}}\n").repeat(lines);
    request("POST", &format!("/v1/pools/{pool}/batch"), &body)
}

async fn accept(connection: &mut Connection, batch: &str) {
    let answers = String::from_utf8(connection.http(batch).await).unwrap();
    assert!(!answers.contains("\"error\""), "{answers:.300}");
}

/// The state's bytes once 50 outputs of 1 MiB await a receiver that is down.
pub async fn undelivered_bytes() -> f64 {
    // A port that is bound and not listened on refuses every connection.
    let (receiver, folder) = (TcpSocket::new_v4().unwrap(), scratch());
    receiver.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (address, secret) = (receiver.local_addr().unwrap(), folder.path().join("secret"));
    std::fs::write(&secret, format!("whsec_{}", "A".repeat(32))).unwrap();
    let settings = format!(
        "command = [\"head\", \"-c\", \"1048576\", \"/dev/zero\"]\n\
        callbacks.c = {{ url = \"http://{address}/\", secret = {{ file = {secret:?} }} }}\n\
        [service]\nretain_size = \"10MiB\""
    );
    let daemon = Daemon::start(2, settings).await;
    for _ in 0..50 {
        daemon.call("POST", "/v1/pools/p/tasks?callback=c").await;
    }
    assert_eq!(daemon.succeeded("?wait=5m").await, 50);
    // Retention gets its turn.
    tokio::time::sleep(Duration::from_secs(2)).await;
    daemon.disk_bytes() as f64
}

/// Submits a second, once the finished tasks of so many pools have passed `retain_size`.
pub async fn submits_at_retain_size(pools: usize) -> f64 {
    const FINISHED: usize = 520_000;
    const TIMED: usize = 20_000;
    let table = |number| format!("[pools.p{number}]\nworkers = 0\n{}", dropping());
    let tables = String::from_iter((0..pools).map(table));
    let settings = format!("{}{tables}[service]\nretain_size = ", dropping());
    let mut daemon = Daemon::start(0, format!("{settings}\"1GiB\"")).await;
    let mut connection = Connection::open(daemon.socket()).await;
    for turn in 0..1000 {
        accept(&mut connection, &batch(&format!("p{}", turn % pools), "x", FINISHED / 1000)).await;
    }
    // A task counts for over 100 bytes, so this is a little under what is held.
    daemon.settings = format!("{settings}{}", 96 * FINISHED);
    daemon.resize(0).await;
    let batch = batch("p0", "x", 200);
    per_second(TIMED, async {
        for _ in 0..TIMED / 200 {
            accept(&mut connection, &batch).await;
        }
    })
    .await
}

/// Seconds from a start, with nothing in the page cache, to the first answer.
pub async fn cold_start_seconds() -> f64 {
    let mut daemon =
        Daemon::start(0, format!("{}[service]\nretain_size = \"4GiB\"", dropping())).await;
    let (mut connection, batch) =
        (Connection::open(daemon.socket()).await, batch("p", &"x".repeat(1800), 1000));
    while daemon.disk_bytes() < 2 << 30 {
        accept(&mut connection, &batch).await;
    }
    drop(connection);
    daemon.stop_and_uncache();
    daemon.restart().await.as_secs_f64()
}
