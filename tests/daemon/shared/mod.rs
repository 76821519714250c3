//! Pools whose backlog is in NATS.

mod budget;
mod faults;
pub mod nats;
mod order;
mod tasks;

use serde_json::Value;

use self::nats::Nats;
use crate::harness::Daemon;

const TASKS: &str = "/v1/pools/p/tasks";

impl Nats {
    /// What JetStream says of a stream.
    fn stream(&self, name: &str) -> Value {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let context =
                async_nats::jetstream::new(async_nats::connect(self.urls()).await.unwrap());
            let nothing = serde_json::json!({});
            context.request(format!("STREAM.INFO.{name}"), &nothing).await.unwrap_or_default()
        })
    }
}

/// A file with the one shared pool `p`.
fn file(nats: &Nats, pool: &str) -> String {
    format!("{}ack_wait = '2s'\n[pools.p]\nshared = true\n{pool}", nats.table())
}

/// A daemon whose streams are ready.
fn join(nats: &Nats, pool: &str) -> Daemon {
    let daemon = Daemon::start(&file(nats, pool));
    wait_connected(&daemon);
    daemon
}

fn wait_connected(daemon: &Daemon) {
    daemon.wait_pool("p", |pool| pool["shared"]["connected"] == true);
}

/// Submits a batch that must be accepted, and gives its ids.
fn batch(daemon: &Daemon, lines: impl Iterator<Item = Value>) -> Vec<String> {
    let body: String = lines.map(|line| format!("{line}\n")).collect();
    let answers = daemon.post("/v1/pools/p/batch", body).expect(200).lines();
    answers
        .iter()
        .map(|answer| answer["id"].as_str().unwrap_or_else(|| panic!("{answer}")).into())
        .collect()
}

/// Waits until no machine has an unfinished task.
fn drain(daemon: &Daemon) -> Value {
    let pool = daemon.get("/v1/pools/p?wait=60s").expect(200).json();
    assert_eq!(pool["shared"]["backlog"].as_u64().unwrap_or(0), 0, "{pool}");
    pool
}

#[test]
fn check_says_why_a_setting_cannot_be_shared() {
    let good = file(&Nats::new(1), "workers = 1\ncommand = ['cat']\n");
    Daemon::new(&good).cli(&["check"]).ok();
    for (bad, reason) in [
        (good.clone() + "per_key = 1", "two machines could run one key at once"),
        (good.clone() + "when_full = 'drop-oldest'", "never discards"),
        (good.replace("nats://", "nats://me:secret@"), "must not hold a user or a password"),
        (good.replace("ack_wait", "user = 'me'\nack_wait"), "needs password"),
        (good.replace("ack_wait", "password = 'secret'\nack_wait"), "nats.password"),
    ] {
        let said = Daemon::new(&bad).cli(&["check"]).stderr;
        assert!(
            said.contains(reason) && !said.contains("\"secret") && !said.contains(":secret"),
            "{said}"
        );
    }
}
