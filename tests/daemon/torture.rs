//! Submits, cancels, reloads, bad files, stops and kills, at random and over all three handlers,
//! checked against what the clients were told and what the tasks wrote in their ledgers.
//!
//! `HOTPOOL_TORTURE_RELOADS` (40), `HOTPOOL_TORTURE_KILLS` (4) and `HOTPOOL_TORTURE_SEED` (1) set the
//! run. The seed fixes what is done, and the machine how it interleaves.

use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use hyper::StatusCode;
use serde_json::{Value, json};

use crate::harness::{Client, Daemon, Mock, Reply, Signal, wait_for};
use crate::ledger::{Ledger, serve, size};

const POOLS: [&str; 3] = ["command", "process", "url"];
const CLIENTS: u64 = 4;
/// Errands for the clients between two reloads.
const ERRANDS: usize = 6;

/// What every handler does: it echoes its payload, unless that starts with `bad`.
const RUN: &str = r#"run() {
    echo "start $1 $LIFE $VERSION" >> "$3.ledger"
    sleep 0.02
    echo "end $1 $LIFE" >> "$3.ledger"
    [ "${2#bad}" = "$2" ]
}"#;
const COMMAND: &str = r#"run "$HOTPOOL_TASK_ID" "$1" command && printf %s "$1""#;
const PROCESS: &str = r#"echo '{"ready":true}'
while read -r line; do
    id=${line#*'"id":"'}; id=${id%%'"'*}
    payload=${line#*'"payload":"'}; payload=${payload%%'"'*}
    run "$id" "$payload" process && field=output || field=error
    printf '{"id":"%s","%s":"%s"}\n' "$id" "$field" "$payload"
done"#;

/// What a client was told of one task.
struct Told {
    pool: usize,
    payload: String,
    id: String,
    cancelled: bool,
    /// The outcome, if it saw one, and the daemon's life by then.
    outcome: Option<(Value, u32)>,
}

struct Run {
    client: Client,
    ledgers: [Ledger; 3],
    life: AtomicU32,
    payloads: AtomicU64,
}

impl Run {
    /// Repeats a request until a daemon takes it.
    fn insist(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        wait_for("a daemon to answer", || {
            let reply = self.client.try_request(method, path, headers, body).ok();
            reply.filter(|reply| reply.status != 503)
        })
    }

    /// Submits one task or a batch, and then may cancel them or wait a little for them.
    fn errand(&self, random: &mut Rng) -> Vec<Told> {
        let (pool, count) = (random.usize(..3), if random.u8(..8) == 0 { 4 } else { 1 });
        let payloads = Vec::from_iter((0..count).map(|_| {
            let kind = if random.u8(..10) == 0 { "bad" } else { "good" };
            format!("{kind}{}", self.payloads.fetch_add(1, SeqCst))
        }));
        let path = format!("/v1/pools/{}", POOLS[pool]);
        let answers = if let [payload] = &payloads[..] {
            let query =
                random.choice(["", "", "class=urgent", "key=a", "key=b", "delay=30ms"]).unwrap();
            let path = format!("{path}/tasks?{query}");
            vec![self.insist("POST", &path, &[("idempotency-key", payload)], payload).json()]
        } else {
            let line =
                |payload| format!("{}\n", json!({"payload": payload, "idempotency_key": payload}));
            let body: String = payloads.iter().map(line).collect();
            wait_for("a batch to be taken whole", || {
                let lines = self.insist("POST", &format!("{path}/batch"), &[], &body).lines();
                let whole = lines.len() == count && lines.iter().all(|line| line["id"].is_string());
                whole.then_some(lines)
            })
        };
        let told = payloads.into_iter().zip(answers).map(|(payload, answer)| {
            let id = answer["id"].as_str().unwrap_or_else(|| panic!("{answer}")).to_owned();
            let (cancelled, path) = (random.u8(..8) == 0, format!("/v1/tasks/{id}?wait=60ms"));
            let look = (cancelled || random.u8(..3) == 0).then(|| {
                if cancelled {
                    thread::sleep(Duration::from_millis(random.u64(..20)));
                    self.ledgers[pool].note(format!("cancel {id}"));
                }
                let reply = self.insist(if cancelled { "DELETE" } else { "GET" }, &path, &[], "");
                assert!(matches!(reply.status, 200 | 202), "{id} is lost: {reply:?}");
                (reply.json(), self.life.load(SeqCst))
            });
            let outcome = look.filter(|(task, _)| task["ended_at"].is_string());
            Told { pool, payload, id, cancelled, outcome }
        });
        told.collect()
    }

    fn client(&self, errands: &Mutex<Receiver<u64>>) -> Vec<Told> {
        let seeds = std::iter::from_fn(|| errands.lock().unwrap().recv().ok());
        seeds.flat_map(|seed| self.errand(&mut Rng::with_seed(seed))).collect()
    }
}

fn downstream(ledger: Ledger) -> Mock {
    Mock::start(move |headers, payload| {
        let [id, life, version] =
            ["hotpool-task-id", "life", "version"].map(|name| headers[name].to_str().unwrap());
        ledger.note(format!("start {id} {life} {version}"));
        thread::sleep(Duration::from_millis(20));
        ledger.note(format!("end {id} {life}"));
        let bad = payload.starts_with(b"bad");
        (if bad { StatusCode::BAD_REQUEST } else { StatusCode::OK }, payload)
    })
}

/// A `pool.toml`. Its handlers name `named`, which may be an earlier version, so that some swaps
/// keep their handlers.
fn config(workers: [usize; 3], named: u64, url: &str, random: &mut Rng) -> String {
    let handlers = [
        format!(
            "command = ['./command', '{{payload}}']\nenv = {{ VERSION = '{named}', LIFE.env = 'LIFE' }}"
        ),
        format!("process = ['./process']\nenv = {{ VERSION = '{named}', LIFE.env = 'LIFE' }}"),
        format!("url = '{url}'\nheaders = {{ version = '{named}', life.env = 'LIFE' }}"),
    ];
    let mut text = format!("[service]\nstop_timeout = '{}ms'\n", random.choice([1, 5000]).unwrap());
    for ((name, workers), handler) in POOLS.iter().zip(workers).zip(handlers) {
        let schedule = random.choice(["fifo", "priority", "weighted"]).unwrap();
        text += &format!(
            "[pools.{name}]\nworkers = {workers}\nqueue = 1000000\nschedule = '{schedule}'\n\
             classes.urgent = 4\nper_key = {}\nretries = 1\nbackoff = {{ min = '5ms', max = '20ms' }}\n\
             {handler}\n",
            random.usize(1..=2)
        );
    }
    text
}

#[test]
fn no_task_is_lost_or_ends_twice_and_the_limit_holds() {
    let (reloads, kills) = (size("HOTPOOL_TORTURE_RELOADS", 40), size("HOTPOOL_TORTURE_KILLS", 4));
    let mut random = Rng::with_seed(size("HOTPOOL_TORTURE_SEED", 1));
    let mut daemon = Daemon::new("");
    daemon.script("command", &format!("{RUN}\n{COMMAND}"));
    daemon.script("process", &format!("{RUN}\n{PROCESS}"));
    let ledgers = POOLS.map(|pool| Ledger(daemon.path(&format!("{pool}.ledger"))));
    let server = downstream(ledgers[2].clone());
    let run = Run { client: daemon.clone(), ledgers, life: 0.into(), payloads: 0.into() };
    let mut named = 0;
    let mut save = |daemon: &Daemon, version: u64, least: usize, random: &mut Rng| {
        let workers = [(); 3].map(|()| random.usize(least..=5));
        for (ledger, workers) in run.ledgers.iter().zip(workers) {
            ledger.note(format!("limit {version} {workers}"));
        }
        named = if random.u8(..4) == 0 { named } else { version };
        daemon.write("pool.toml", config(workers, named, &server.url, random));
    };
    save(&daemon, 0, 1, &mut random);
    serve(&mut daemon, 0);

    let mut events = BTreeMap::<_, u64>::new();
    let mut count = |event| *events.entry(event).or_default() += 1;
    let (send_errand, errands) = sync_channel(ERRANDS);
    let errands = Mutex::new(errands);
    let told: Vec<Told> = thread::scope(|scope| {
        let clients = Vec::from_iter((0..CLIENTS).map(|_| scope.spawn(|| run.client(&errands))));
        for version in 1..=reloads {
            for seed in [(); ERRANDS].map(|()| random.u64(..)) {
                wait_for("a free client", || send_errand.try_send(seed).ok());
            }
            if random.u8(..10) == 0 {
                let bad = ["", "[pools.url]\nworkers = -1", "[pools.command\n"];
                daemon.reconfigure(random.choice(bad).unwrap()).expect(422);
                count("bad files");
            }
            save(&daemon, version, if version == reloads { 5 } else { 0 }, &mut random);
            if random.bool() {
                daemon.signal(Signal::HUP);
            }
            daemon.post("/v1/reload", "").expect(200);
            count("reloads");
            if version * kills / reloads > (version - 1) * kills / reloads {
                daemon.kill();
                count("kills");
            } else if random.u64(..2 * reloads) < kills {
                assert!(daemon.stop().success());
                count("stops");
            } else {
                continue;
            }
            serve(&mut daemon, run.life.fetch_add(1, SeqCst) + 1);
        }
        drop(send_errand);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });

    let outcomes = Vec::from_iter(told.iter().map(|told| daemon.wait(&told.id)));
    let audits = run.ledgers.each_ref().map(Ledger::audit);
    let ids: HashSet<_> = told.iter().map(|told| &told.id).collect();
    assert_eq!(ids.len(), told.len(), "two tasks have one id");
    for audit in &audits {
        assert_eq!(
            audit.runs.keys().find(|id| !ids.contains(id)),
            None,
            "no client knows this task"
        );
    }
    for (told, task) in told.iter().zip(&outcomes) {
        let runs = audits[told.pool].runs.get(&told.id).map_or(&[][..], |runs| runs);
        let (state, attempts) = judge(told, task, runs);
        if state == "succeeded" {
            assert_eq!(daemon.output(&told.id), told.payload);
        }
        count("tasks");
        count(state);
        if runs.len() > attempts {
            count("run again after a stop or kill");
        }
    }
    assert!(["succeeded", "failed", "cancelled"].iter().all(|state| events.contains_key(state)));
    println!("{events:?}, peaks {:?}", audits.map(|audit| audit.peak));
}

/// Checks a task's outcome against its runs. Returns its state, and the attempts that it needed.
fn judge<'a>(told: &Told, task: &'a Value, runs: &[u32]) -> (&'a str, usize) {
    let (state, bad) = (task["state"].as_str().unwrap(), told.payload.starts_with("bad"));
    let attempts = if bad && task["pool"] != "url" { 2 } else { 1 };
    let context = format!("{} ran in lives {runs:?}: {task}", told.payload);
    if state == "cancelled" {
        assert!(told.cancelled, "{context}");
    } else {
        assert_eq!(state, if bad { "failed" } else { "succeeded" }, "{context}");
        assert!(task["attempts"] == attempts && runs.len() >= attempts, "{context}");
    }
    for life in runs {
        assert!(runs.iter().filter(|other| *other == life).count() <= attempts, "{context}");
    }
    if let Some((seen, life)) = &told.outcome {
        assert_eq!(seen, task, "it has two outcomes");
        assert!(runs.iter().all(|run| run <= life), "it ran after it had ended: {context}");
    }
    (state, attempts)
}
