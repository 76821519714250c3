//! Pools whose backlog is in NATS.

mod budget;
mod chaos;
mod contents;
mod faults;
mod files;
mod gates;
mod hosts;
mod keys;
mod limits;
mod moves;
pub mod nats;
mod order;
mod relay;
mod servers;
mod stalls;
mod strays;
mod tasks;
mod total_changes;
mod totals;
mod turned_off;

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use serde_json::Value;

use self::nats::Nats;
use crate::harness::{Client, Daemon, PATIENCE};

const TASKS: &str = "/v1/pools/p/tasks";

impl Nats {
    /// Starts a lone server with a configuration file.
    fn with_config(config: &str) -> Self {
        let mut nats = Self::new(1);
        std::fs::write(nats.dir.path().join("config"), config).unwrap();
        nats.serve(0, &["-c", "config"]);
        nats
    }

    /// Starts three servers that can hold a replicated stream. Now and then a new cluster refuses
    /// every such stream for want of peers, for a minute or more, and is then replaced.
    fn cluster() -> Self {
        let probe = serde_json::json!({ "name": "probe", "num_replicas": 3 });
        let is_whole = |nats: &Self| {
            let began = Instant::now();
            while began.elapsed() < PATIENCE / 3 {
                if nats.call("STREAM.CREATE.probe", &probe)["config"].is_object() {
                    return true;
                }
                std::thread::sleep(Duration::from_millis(100));
            }
            false
        };
        (0..3).map(|_| Self::start(3)).find(is_whole).expect("no cluster of NATS has formed")
    }

    fn connect<T>(&self, work: impl AsyncFnOnce(async_nats::Client) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { work(async_nats::connect(self.urls()).await.unwrap()).await })
    }

    /// Calls JetStream's API. Null if there is no answer.
    fn call(&self, subject: &str, body: &Value) -> Value {
        self.connect(async |client| {
            let context = async_nats::jetstream::new(client);
            context.request(subject.to_owned(), body).await.unwrap_or_default()
        })
    }

    /// Waits for a message that has `text` in it, and that comes once `cause` has begun.
    fn wait_message(
        &self,
        subject: &str,
        text: &str,
        cause: impl AsyncFnOnce(&async_nats::Client),
    ) {
        self.connect(async |client| {
            let mut messages = client.subscribe(subject.to_owned()).await.unwrap();
            client.flush().await.unwrap();
            cause(&client).await;
            let wait = async {
                while !String::from_utf8_lossy(&messages.next().await.unwrap().payload)
                    .contains(text)
                {}
            };
            tokio::time::timeout(PATIENCE, wait).await.expect(text);
        });
    }

    /// A page of a server that was started with `-m 18222`.
    fn monitor(&self, page: &str) -> Value {
        let monitor = Client::Tcp { address: (self.host, 18222).into(), token: None };
        monitor.get(&format!("/{page}")).json()
    }

    /// Does something while a stream refuses every write.
    fn refusing(&self, stream: &str, work: impl FnOnce()) {
        let mut config = self.stream(stream)["config"].take();
        let mut limit = |bytes: i32| {
            config["max_msg_size"] = bytes.into();
            self.call(&format!("STREAM.UPDATE.{stream}"), &config);
        };
        limit(1);
        work();
        limit(-1);
    }

    /// What JetStream says of a stream.
    fn stream(&self, name: &str) -> Value {
        self.call(&format!("STREAM.INFO.{name}"), &serde_json::json!({}))
    }
}

/// A `process` handler that answers at once with its payload.
const QUICK: &str = r#"process = ["sh", "-c", '''echo {\"ready\":true}; exec sed -u 's/"payload"/"output"/; s/"attempt":[0-9]*,//' ''']"#;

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

/// A callback for tests in which nothing is to be delivered.
const HOOK: &str = "[pools.p.callbacks.hook]\nurl = 'http://127.0.0.1:1'\nsecret.file = 'secret'";

/// A daemon whose streams are ready, and whose callbacks can sign.
fn start_with_secret(file: &str) -> Daemon {
    let mut daemon = Daemon::new(file);
    daemon.write("secret", crate::behaviour::backend::SECRET);
    daemon.serve();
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
        (good.clone() + "queue_per_key = 0", "passes through its backlog"),
        (good.clone() + "when_full = 'drop-oldest'", "never discards"),
        (good.replace("shared = true", "total_workers = 2"), "needs shared = true"),
        (good.clone() + "total_rate = '0/s'", "total_rate"),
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
