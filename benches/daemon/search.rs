//! Searches among a million tasks, and one cancel of a large backlog.

use std::time::Instant;

use serde_json::Value;

use crate::rig::{Connection, PAYLOAD, request};
use crate::scale::millis;
use crate::subject::{COMMAND_HANDLER, Daemon};

const KEYS: usize = 1000;

/// A pool that runs nothing. Every task has the label `all` and one of the keys, and the oldest has
/// the label `first` too. Also gives the time of the task in the middle.
async fn backlog(tasks: usize) -> (Daemon, String) {
    let settings = format!("queue = {tasks}\n{COMMAND_HANDLER}\n[service]\nretain_size = \"4GiB\"");
    let daemon = Daemon::start(0, settings).await;
    let (mut connection, mut middle) = (Connection::open(daemon.socket()).await, String::new());
    for batch in 0..tasks / KEYS {
        let line = |key| {
            let first = if batch + key == 0 { ",\"first\"" } else { "" };
            format!("{{\"payload\":\"{PAYLOAD}\",\"key\":\"{key}\",\"labels\":[\"all\"{first}]}}\n")
        };
        let body = String::from_iter((0..KEYS).map(line));
        connection.http(&request("POST", "/v1/pools/p/batch", &body)).await;
        if batch == tasks / KEYS / 2 {
            middle =
                text(&daemon.call("GET", "/v1/tasks?limit=1").await["tasks"][0]["accepted_at"]);
        }
    }
    (daemon, middle)
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

async fn cancel_all(daemon: &Daemon, tasks: usize) -> f64 {
    let began = Instant::now();
    assert_eq!(daemon.call("POST", "/v1/pools/p/cancel").await["cancelled"], tasks);
    began.elapsed().as_secs_f64()
}

/// Seconds until that many queued tasks are stored as cancelled.
pub async fn cancel_seconds(tasks: usize) -> f64 {
    let daemon = Daemon::start(0, format!("queue = {tasks}\n{COMMAND_HANDLER}")).await;
    daemon.submit_batches(tasks).await;
    cancel_all(&daemon, tasks).await
}

/// The times of a page alone and with its count, for each search.
async fn times(daemon: &Daemon, tasks: usize, middle: &str) -> Vec<(String, String)> {
    let searches = [
        ("the oldest task, by its label", "label=first".into(), 1..2),
        ("a label that all have", "label=all".into(), tasks..tasks + 1),
        ("that label and a key", "label=all&key=7".into(), tasks / KEYS..tasks / KEYS + 1),
        ("that label and a state that none has", "label=all&state=failed,running".into(), 0..1),
        ("the older half, by time", format!("until={middle}"), tasks / 4..tasks),
    ];
    let mut all = Vec::new();
    for (name, query, expected) in searches {
        let path = format!("/v1/tasks?pool=p&{query}");
        let page = millis(async |_| drop(daemon.call("GET", &path).await)).await;
        let counted = millis(async |_| {
            let answer = daemon.call("GET", &format!("{path}&count=true")).await;
            assert!(expected.contains(&(answer["count"]["total"].as_u64().unwrap() as usize)));
        });
        all.push((name.to_owned(), format!("{page:.1}, {:.1}", counted.await)));
    }
    all
}

/// `TASKS` sets another number than a million.
pub async fn report() {
    let tasks = std::env::var("TASKS").map_or(1_000_000, |tasks| tasks.parse().unwrap());
    let (daemon, middle) = backlog(tasks).await;
    let queued = times(&daemon, tasks, &middle).await;
    daemon.call("POST", &format!("/v1/pools/p/cancel?until={middle}")).await;
    let left = daemon.call("GET", "/v1/pools/p").await["queued"].as_u64().unwrap();
    let middle = humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string();
    cancel_all(&daemon, left as usize).await;
    println!(
        "\n| A page among {tasks} tasks, and with its count, in ms | Queued | Finished |\n|---|---|---|"
    );
    for ((name, queued), (_, finished)) in
        queued.into_iter().zip(times(&daemon, tasks, &middle).await)
    {
        println!("| {name} | {queued} | {finished} |");
    }
}
