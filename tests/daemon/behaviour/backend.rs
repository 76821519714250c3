//! A daemon on either backend, and requests about its pool `p`.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::harness::{Client, Daemon, GATED, Reply, wait_for};
use crate::shared::nats::Nats;

pub const TASKS: &str = "/v1/pools/p/tasks";
/// What the file `secret` holds.
pub const SECRET: &str = "a secret that is long enough to sign with";
pub const CAT: &str = "command = ['cat']";
/// Prints its payload once a file `fixed` exists, and fails until then.
pub const BROKEN: &str = r#"command = ["sh", "-c", '[ -e fixed ] && exec cat; echo "try $HOTPOOL_ATTEMPT" >&2; exit 3']"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Journal,
    Nats,
}

/// A daemon, with a NATS server of its own if it needs one. Its files are written as for the
/// journal, and on NATS every pool in them is made shared.
pub struct Fixture {
    daemon: Daemon,
    pub nats: Option<Nats>,
}

impl Backend {
    /// Prepares the daemon's folder, and does not start the daemon.
    pub fn prepare(self, file: &str) -> Fixture {
        let nats = (self == Self::Nats).then(|| Nats::start(1));
        let fixture = Fixture { daemon: Daemon::new(""), nats };
        fixture.write("secret", SECRET);
        fixture.save(file);
        fixture
    }

    #[track_caller]
    pub fn start(self, file: &str) -> Fixture {
        let mut fixture = self.prepare(file);
        fixture.serve();
        fixture
    }
}

impl Deref for Fixture {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.daemon
    }
}

impl DerefMut for Fixture {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.daemon
    }
}

impl Fixture {
    pub fn save(&self, file: &str) {
        let Some(nats) = &self.nats else { return self.write("pool.toml", file) };
        let is_pool = |line: &str| line.starts_with("[pools.") && line.matches('.').count() == 1;
        let share =
            |line| format!("{line}\n{}", if is_pool(line) { "shared = true\n" } else { "" });
        let file: String = file.lines().map(share).collect();
        self.write("pool.toml", format!("{file}{}ack_wait = '2s'\n", nats.table()));
    }

    /// Saves a file that must be accepted, and reloads it.
    #[track_caller]
    pub fn reconfigure(&self, file: &str) {
        self.save(file);
        self.post("/v1/reload", "").expect(200);
    }

    /// Starts the daemon, and waits until its backend answers.
    #[track_caller]
    pub fn serve(&mut self) {
        self.daemon.serve();
        for name in self.status()["pools"].as_object().unwrap().keys() {
            self.wait_pool(name, |pool| pool["shared"]["connected"] != false);
        }
    }

    #[track_caller]
    pub fn restart(&mut self) {
        assert!(self.stop().success());
        self.serve();
    }
}

/// A file with the one pool `p`.
pub fn pool(settings: &str, handler: &str) -> String {
    format!("[pools.p]\n{settings}\n{handler}\n")
}

pub fn gated(settings: &str) -> String {
    pool(settings, GATED)
}

/// A gated pool whose tasks ignore SIGTERM.
pub fn stubborn() -> String {
    gated("workers = 1\nkill_grace = '1h'").replace("p=$(cat)", "trap \"\" TERM; p=$(cat)")
}

/// A task's state and its number of attempts.
pub fn progress(task: &Value) -> (&str, u64) {
    (task["state"].as_str().unwrap(), task["attempts"].as_u64().unwrap())
}

/// The time from one of the API's timestamps to a later one.
#[track_caller]
pub fn between(earlier: &Value, later: &Value) -> Duration {
    time(later).duration_since(time(earlier)).unwrap()
}

#[track_caller]
pub fn time(timestamp: &Value) -> SystemTime {
    humantime::parse_rfc3339(timestamp.as_str().unwrap()).unwrap()
}

impl Client {
    /// The task, once it shows this state.
    #[track_caller]
    pub fn wait_state(&self, id: &str, state: &str) -> Value {
        wait_for(&format!("{id} to be {state}"), || {
            Some(self.task(id)).filter(|task| task["state"] == state)
        })
    }

    #[track_caller]
    pub fn cancel(&self, id: &str) -> Reply {
        self.delete(&format!("/v1/tasks/{id}"))
    }

    #[track_caller]
    pub fn retry(&self, id: &str) -> Reply {
        self.post(&format!("/v1/tasks/{id}/retry"), "")
    }

    #[track_caller]
    pub fn is_kept(&self, id: &str) -> bool {
        self.get(&format!("/v1/tasks/{id}")).status != 404
    }

    /// The answers to a batch for `p`.
    #[track_caller]
    pub fn batch(&self, lines: impl IntoIterator<Item = Value>) -> Vec<Value> {
        let body: String = lines.into_iter().map(|line| format!("{line}\n")).collect();
        self.post("/v1/pools/p/batch", body).expect(200).lines()
    }

    /// The ids of a batch for `p` that must be accepted.
    #[track_caller]
    pub fn submit_all(&self, lines: impl IntoIterator<Item = Value>) -> Vec<String> {
        let id = |line: &Value| line["id"].as_str().unwrap_or_else(|| panic!("{line}")).into();
        self.batch(lines).iter().map(id).collect()
    }

    /// The ids on every page of a list, read two at a time.
    #[track_caller]
    pub fn list(&self, query: &str) -> Vec<String> {
        let (mut ids, mut after) = (Vec::new(), String::new());
        loop {
            let page = self.get(&format!("/v1/tasks?limit=2&{query}{after}")).expect(200).json();
            let tasks = page["tasks"].as_array().unwrap();
            assert!(tasks.len() <= 2);
            ids.extend(tasks.iter().map(|task| task["id"].as_str().unwrap().to_owned()));
            let Some(next) = page["next"].as_str() else { return ids };
            after = format!("&after={next}");
        }
    }
}
