//! The daemon's peak memory when nearly every connection is at a default limit, and none reads.

use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::rig::{Connection, request};
use crate::subject::Daemon;

/// The default `max_connections`, less a few for the client that must still be served.
const CLIENTS: usize = 1020;
const MIB: usize = 1 << 20;
/// The longest that the clients send, and that the daemon then gets to settle.
const PHASE: Duration = Duration::from_secs(25);

/// `loud` prints zeros, which take six times the space in JSON. The long `client_timeout` keeps a
/// slow machine from cutting clients off, which would flatter the figure.
const POOLS: &str = r#"command = ["/bin/true"]
[service]
client_timeout = "1h"
[pools.paused]
workers = 0
command = ["/bin/true"]
[pools.full]
workers = 0
queue = 0
command = ["/bin/true"]
[pools.full2]
workers = 0
queue = 0
command = ["/bin/true"]
[pools.loud]
workers = 8
command = ["sh", "-c", "head -c 1048576 /dev/zero; head -c 65536 /dev/zero >&2"]
"#;

#[derive(Clone, Copy)]
pub enum Load {
    Payloads,
    PayloadsToFullPools,
    LongLines,
    BatchesToFullPools,
    BadLines,
    Outputs,
    Outcomes,
    AwaitedOutcomes,
    Pages,
}

pub const LOADS: [(&str, Load); 9] = [
    ("payloads of 1 MiB", Load::Payloads),
    ("payloads of 1 MiB, to full pools", Load::PayloadsToFullPools),
    ("batch lines of 6 MiB", Load::LongLines),
    ("batches of 2.4 MB, to full pools", Load::BatchesToFullPools),
    ("batches of bad lines", Load::BadLines),
    ("outputs of 1 MiB", Load::Outputs),
    ("10,000 outcomes with outputs", Load::Outcomes),
    ("outcomes that end together", Load::AwaitedOutcomes),
    ("pages of 64 KiB stderrs", Load::Pages),
];

async fn submit_loud(daemon: &Daemon, query: &str) -> String {
    let task = daemon.call("POST", &format!("/v1/pools/loud/tasks?{query}")).await;
    task["id"].as_str().unwrap().into()
}

/// The requests that the load's clients take in turn.
async fn requests(daemon: &Daemon, load: Load, clients: usize) -> Vec<String> {
    let post =
        |pool, route, body: &str| request("POST", &format!("/v1/pools/{pool}/{route}"), body);
    let to_full = |route, body: &str| vec![post("full", route, body), post("full2", route, body)];
    let outcomes = |ids: Vec<String>| {
        request("POST", "/v1/outcomes", &json!({"ids": ids, "output": true}).to_string())
    };
    let mut all = Vec::new();
    match load {
        Load::Payloads => all.push(post("paused", "tasks", &"x".repeat(MIB))),
        Load::PayloadsToFullPools => all = to_full("tasks", &"x".repeat(MIB)),
        Load::LongLines => {
            all.push(post("paused", "batch", &json!({"payload": "\0".repeat(MIB)}).to_string()));
        }
        Load::BatchesToFullPools => {
            all = to_full("batch", &"{\"payload\":\"x\"}\n".repeat(150_000))
        }
        Load::BadLines => all.push(post("paused", "batch", &"{\"a\":1}\n{}\n".repeat(10_000))),
        Load::Outputs => {
            let id = submit_loud(daemon, "wait=1m").await;
            all.push(request("GET", &format!("/v1/tasks/{id}/output"), ""));
        }
        Load::Outcomes => all.push(outcomes(vec![submit_loud(daemon, "wait=1m").await; 10_000])),
        Load::AwaitedOutcomes => {
            for _ in 0..clients {
                all.push(outcomes(vec![submit_loud(daemon, "delay=3s").await]));
            }
        }
        Load::Pages => {
            for _ in 0..40 {
                submit_loud(daemon, "wait=1m").await;
            }
            all.push(request("GET", "/v1/tasks?pool=loud&state=succeeded&limit=1000", ""));
        }
    }
    all
}

/// Checks that the operator and a quick client are served, until the daemon has nothing left to do.
async fn settle(daemon: &Daemon) {
    let deadline = Instant::now() + PHASE;
    let vital = [("GET", "/v1/status"), ("GET", "/healthz"), ("POST", "/v1/reload")];
    loop {
        for (method, path) in vital.into_iter().chain([("POST", "/v1/pools/p/tasks")]) {
            let answered = timeout(PHASE, daemon.call(method, path)).await;
            answered.unwrap_or_else(|_| panic!("{path} does not answer"));
        }
        let before = daemon.processor_time();
        sleep(Duration::from_secs(1)).await;
        if daemon.processor_time() - before < Duration::from_millis(200)
            || Instant::now() > deadline
        {
            return;
        }
    }
}

/// The clients share the loads. Each stalls before its request's last byte, then before its answer.
pub async fn peak_bytes(loads: Vec<Load>) -> f64 {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let daemon = Daemon::start(1, POOLS).await;
    let (each, mut kinds) = (CLIENTS / loads.len(), Vec::new());
    for load in loads {
        kinds.push((load, requests(&daemon, load, each).await));
    }
    let deadline = Instant::now() + PHASE;
    let send = async |load: Load, request: &str| {
        let mut connection = Connection::open(daemon.socket()).await;
        let stalls = !matches!(load, Load::AwaitedOutcomes);
        let (start, end) = request.split_at(request.len() - usize::from(stalls));
        let sent = timeout_at(deadline, connection.0.write_all(start.as_bytes())).await;
        (connection, sent.ok().map(|sent| sent.map(|()| end.to_owned()).unwrap()))
    };
    let mut sending = Vec::new();
    for (load, requests) in &kinds {
        sending.extend((0..each).map(|turn| send(*load, &requests[turn % requests.len()])));
    }
    let mut clients = join_all(sending).await;
    settle(&daemon).await;
    let large = request("POST", "/v1/pools/p/tasks", &"x".repeat(MIB));
    Connection::open(daemon.socket()).await.http(&large).await;

    for (connection, end) in &mut clients {
        let _ = timeout(Duration::ZERO, connection.send(end.as_deref().unwrap_or_default())).await;
    }
    settle(&daemon).await;
    for (connection, _) in &mut clients {
        let status = timeout(4 * PHASE, connection.line()).await.expect("a client got no answer");
        assert!(["200", "202", "429"].contains(&&status[9..12]), "{status}");
    }
    daemon.peak_bytes()
}
