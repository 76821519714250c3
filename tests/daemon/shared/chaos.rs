//! Three daemons and three NATS servers on hosts of their own, under a seeded mix of faults.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use axum::extract::Path;
use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::hosts::{HUB, Hosts};
use super::{Nats, TASKS, drain, wait_connected};
use crate::harness::{Client, Daemon, HOTPOOL, Signal, wait_for, wait_until};

const MACHINES: usize = 3;
/// Each daemon's own, so that the three together are far above any total.
const WORKERS: usize = 12;
/// Longer than a lease, which `ack_wait` leaves at its shortest.
const LONG_FAULT: Duration = Duration::from_secs(9);
/// The keys, each with its `per_key`.
const KEYS: [(&str, usize); 4] = [("a", 1), ("b", 1), ("c", 1), ("wide", 2)];
/// How long a frozen daemon's tasks may take to reach the downstream after it thaws.
const THAW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum Fault {
    CutDaemon,
    FreezeDaemon,
    KillDaemon,
    CutServer,
    FreezeServer,
    KillServer,
    NewLeaders,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Totals {
    workers: usize,
    per_second: usize,
}

/// The downstream's own record, which it checks as each call comes.
struct Ledger {
    /// The highest totals that any machine may still be under.
    most: Totals,
    /// The machine of each call under way that counts.
    running: HashMap<usize, usize>,
    /// The payload of each of those. That of a task with a key ends in `@KEY`.
    bodies: HashMap<usize, String>,
    /// The calls so far with each of the keys.
    keyed_calls: [usize; KEYS.len()],
    calls: usize,
    payloads: HashSet<String>,
    /// The calls that the rate allows now, and when that was.
    balance: (f64, Instant),
    /// By machine: until when calls are excused that it began before a freeze, and how many.
    excused: [(Instant, usize); MACHINES],
    peak: usize,
    excesses: Vec<String>,
}

impl Ledger {
    fn begin(&mut self, machine: usize, payload: &str) -> usize {
        let (now, Totals { workers, per_second }) = (Instant::now(), self.most);
        self.calls += 1;
        self.payloads.insert(payload.into());
        let (until, left) = &mut self.excused[machine];
        if now < *until && *left > 0 {
            *left -= 1;
            return self.calls;
        }
        self.running.insert(self.calls, machine);
        self.bodies.insert(self.calls, payload.into());
        if let Some(at) = KEYS.iter().position(|(key, _)| key_of(payload) == Some(key)) {
            let (key, cap) = &KEYS[at];
            let same = Vec::from_iter(self.bodies.values().filter(|it| key_of(it) == Some(key)));
            if same.len() > *cap {
                self.excesses.push(format!("{same:?} ran together"));
            }
            self.keyed_calls[at] += 1;
        }
        self.peak = self.peak.max(self.running.len());
        if self.running.len() > workers {
            self.excesses.push(format!("{payload} ran as one of {:?}", self.running.values()));
        }
        // Each machine may save up a start, and those that have started can arrive together.
        let gain = (now - self.balance.1).as_secs_f64() * per_second as f64;
        self.balance = ((self.balance.0 + gain).min((MACHINES + workers) as f64) - 1.0, now);
        if self.balance.0 < -0.5 {
            self.excesses.push(format!("{payload} started above {per_second} a second"));
        }
        self.calls
    }

    fn allow(&mut self, most: Totals) {
        self.balance.0 += most.workers.saturating_sub(self.most.workers) as f64;
        self.most = most;
    }
}

fn key_of(payload: &str) -> Option<&str> {
    payload.split_once('@').map(|(_, key)| key)
}

/// Ends a call, even if its caller hangs up.
struct Call(Arc<Mutex<Ledger>>, usize);

impl Drop for Call {
    fn drop(&mut self) {
        let mut ledger = self.0.lock();
        ledger.running.remove(&self.1);
        ledger.bodies.remove(&self.1);
    }
}

struct Cluster {
    rng: Rng,
    daemons: Vec<Daemon>,
    /// What each daemon's file says.
    files: [Totals; MACHINES],
    nats: Nats,
    ledger: Arc<Mutex<Ledger>>,
    downstream: String,
    _serving: tokio::runtime::Runtime,
    hosts: Hosts,
}

impl Cluster {
    fn start(seed: u64) -> Self {
        let (hosts, most) = (Hosts::new(2 * MACHINES), Totals { workers: 8, per_second: 200 });
        hosts.enter_hub();
        let ledger = Arc::new(Mutex::new(Ledger {
            most,
            running: HashMap::new(),
            bodies: HashMap::new(),
            keyed_calls: [0; KEYS.len()],
            calls: 0,
            payloads: HashSet::new(),
            balance: (f64::MAX, Instant::now()),
            excused: [(Instant::now(), 0); MACHINES],
            peak: 0,
            excesses: Vec::new(),
        }));
        let shared = ledger.clone();
        let answer = async move |Path(machine): Path<usize>, payload: String| {
            let call = Call(shared.clone(), shared.lock().begin(machine, &payload));
            tokio::time::sleep(Duration::from_millis(100 + call.1 as u64 % 3 * 50)).await;
            payload
        };
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let serving = builder.worker_threads(1).enable_all().build().unwrap();
        let listener = serving.block_on(tokio::net::TcpListener::bind((HUB, 0))).unwrap();
        let downstream = format!("http://{}", listener.local_addr().unwrap());
        let routes = axum::Router::new().route("/{machine}", axum::routing::post(answer));
        serving.spawn(axum::serve(listener, routes).into_future());

        let place = |host| (hosts.address(host), hosts.exec(host).to_vec());
        let mut nats = Nats::on((MACHINES..2 * MACHINES).map(place).collect());
        (0..MACHINES).for_each(|server| nats.serve(server, &[]));
        let mut cluster = Self {
            rng: Rng::with_seed(seed),
            daemons: (0..MACHINES).map(|_| Daemon::new("")).collect(),
            files: [most; MACHINES],
            nats,
            ledger,
            downstream,
            _serving: serving,
            hosts,
        };
        for machine in 0..MACHINES {
            cluster.write_file(machine);
            cluster.serve(machine);
        }
        cluster.daemons.iter().for_each(wait_connected);
        cluster
    }

    fn write_file(&self, machine: usize) {
        let (Totals { workers, per_second }, url) = (self.files[machine], &self.downstream);
        let pool = format!(
            "ack_wait = '3s'\n[pools.p]\nshared = true\nworkers = {WORKERS}\nqueue = 60\n\
             total_workers = {workers}\ntotal_rate = '{per_second}/s'\nretries = 9\n\
             per_key = 1\nqueue_per_key = 8\nkeys.wide.per_key = 2\n\
             url = '{url}/{machine}'\n[pools.p.gate]\nlisten = 'gate.sock'\nupstream = '{url}'"
        );
        self.daemons[machine].write("pool.toml", self.nats.table() + &pool);
    }

    /// Starts a daemon whose wall clock is off.
    fn serve(&mut self, machine: usize) {
        let (daemon, skew) = (&mut self.daemons[machine], self.rng.i32(-20..=20));
        let mut command = daemon.program("ip");
        command.args(self.hosts.exec(machine)).arg("env");
        command.args([
            "LD_PRELOAD=/usr/$LIB/faketime/libfaketimeMT.so.1",
            "FAKETIME_DONT_FAKE_MONOTONIC=1",
        ]);
        command.args([&format!("FAKETIME={skew:+}"), HOTPOOL, "serve"]);
        daemon.spawn(command);
        daemon.wait_ready();
    }

    /// Saves totals on one machine, of which either the workers or the rate is what binds.
    fn resize(&mut self) -> Totals {
        let machine = self.rng.usize(..MACHINES);
        let old = self.files[machine];
        let new = wait_for("totals that differ", || {
            let per_second =
                if self.rng.bool() { self.rng.usize(8..16) } else { self.rng.usize(200..300) };
            let new = Totals { workers: self.rng.usize(2..=12), per_second };
            (new.workers != old.workers && new.per_second != old.per_second).then_some(new)
        });
        let mut ledger = self.ledger.lock();
        let Totals { workers, per_second } = ledger.most;
        ledger.allow(Totals {
            workers: workers.max(new.workers),
            per_second: per_second.max(new.per_second),
        });
        drop(ledger);
        self.files[machine] = new;
        self.write_file(machine);
        self.daemons[machine].post("/v1/reload", "").expect(200);
        new
    }

    fn wait_calls(&self, more: usize) {
        let calls = self.ledger.lock().calls + more;
        wait_until("more calls", || self.ledger.lock().calls >= calls);
    }

    /// Waits until each key has had more calls than its places and its next task account for.
    fn wait_keys(&self) {
        let before = self.ledger.lock().keyed_calls;
        wait_until("every key's line to move", || {
            let now = self.ledger.lock().keyed_calls;
            (0..KEYS.len()).all(|at| now[at] > before[at] + KEYS[at].1 + 1)
        });
    }

    /// Waits until every machine is under these totals, and holds the ledger to them.
    fn settle(&self, totals: Totals) {
        wait_until("every machine to have its share", || {
            let pools = Vec::from_iter(self.daemons.iter().map(|daemon| daemon.pool("p")));
            let own = |pool: &Value, figure: &str| {
                let mut machines = pool["shared"]["machines"].as_array()?.iter();
                machines.find(|machine| machine["this"] == true)?[figure].as_f64()
            };
            let sum = |figure| pools.iter().map(|pool| own(pool, figure)).sum::<Option<f64>>();
            let is_known = |pool: &Value| {
                pool["shared"]["total_workers"] == totals.workers
                    && pool["shared"]["total_rate"] == totals.per_second as f64
                    && pool["shared"]["connected"] == true
            };
            pools.iter().all(is_known)
                && sum("share").is_some_and(|sum| sum <= totals.workers as f64)
                && sum("rate_share").is_some_and(|sum| sum <= totals.per_second as f64 + 1e-6)
        });
        // These are the tasks that may have started under the totals before.
        self.wait_calls(MACHINES * WORKERS);
        self.ledger.lock().allow(totals);
    }

    fn leader(&self, stream: &str) -> usize {
        wait_for("a leader", || {
            let info = self.nats.stream(&format!("hotpool~p~{stream}"));
            info["cluster"]["leader"].as_str()?.strip_prefix('n')?.parse().ok()
        })
    }

    fn suffer(&mut self, fault: Fault) {
        let machine = self.rng.usize(..MACHINES);
        let stream = ["machines", "tasks", "notes", "lines"][self.rng.usize(..4)];
        let server = self.leader(stream);
        let last = || std::thread::sleep(LONG_FAULT);
        match fault {
            Fault::CutDaemon | Fault::CutServer => {
                let host =
                    if matches!(fault, Fault::CutDaemon) { machine } else { MACHINES + server };
                self.hosts.cut(host);
                last();
                self.hosts.heal(host);
            }
            Fault::FreezeDaemon => {
                self.daemons[machine].signal(Signal::STOP);
                last();
                let mut ledger = self.ledger.lock();
                ledger.excused[machine] = (Instant::now() + THAW, ledger.most.workers);
                self.daemons[machine].signal(Signal::CONT);
            }
            Fault::KillDaemon => {
                self.daemons[machine].kill();
                wait_until("its calls to end", || {
                    !self.ledger.lock().running.values().any(|from| *from == machine)
                });
                self.rng.bool().then(last);
                self.serve(machine);
            }
            Fault::FreezeServer => {
                self.nats.signal(server, Signal::STOP);
                last();
                self.nats.signal(server, Signal::CONT);
            }
            Fault::KillServer => {
                self.nats.kill(server);
                self.rng.bool().then(last);
                self.nats.serve(server, &[]);
            }
            Fault::NewLeaders => {
                for stream in ["machines", "tasks", "notes", "lines"] {
                    self.nats
                        .call(&format!("STREAM.LEADER.STEPDOWN.hotpool~p~{stream}"), &json!({}));
                }
                self.nats.call("CONSUMER.LEADER.STEPDOWN.hotpool~p~tasks.default", &json!({}));
            }
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.daemons.iter().for_each(|daemon| eprintln!("{:?}", daemon.cli(&["status"])));
            self.nats.print_contents();
        }
    }
}

/// Stops the load, even if the test fails.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn run(seed: u64, rounds: usize) {
    use Fault::*;
    let mut cluster = Cluster::start(seed);
    let (accepted, done) = (Mutex::new(HashMap::new()), AtomicBool::new(false));
    let load = |client: Client, path: String, name: String| {
        for number in (0..rounds * 5000).take_while(|_| !done.load(SeqCst)) {
            // Of each three tasks, two have a key.
            let key = (path == TASKS && number % 3 > 0).then_some(KEYS[number % KEYS.len()].0);
            let (payload, path) = match key {
                // A name that is used once takes no merge, so the task must run as it was submitted.
                None if path == TASKS && number % 2 == 0 => {
                    (format!("{name}-{number}"), format!("{path}?unique={name}-{number}"))
                }
                Some(key) => (format!("{name}-{number}@{key}"), format!("{path}?key={key}")),
                None => (format!("{name}-{number}"), path.clone()),
            };
            match client.try_request("POST", &path, &[], &payload) {
                Ok(reply) if reply.status == 202 => {
                    let id = reply.json()["id"].as_str().unwrap().to_owned();
                    assert_eq!(accepted.lock().insert(id, payload), None);
                }
                Ok(reply) if reply.status == 200 => {}
                _ => std::thread::sleep(Duration::from_millis(300)),
            }
        }
    };
    std::thread::scope(|scope| {
        let _done = Done(&done);
        for (machine, daemon) in cluster.daemons.iter().enumerate() {
            let client = Client::clone(daemon);
            scope.spawn(move || load(client, TASKS.into(), format!("task-{machine}")));
            // A gate needs no NATS to start a call, so only the lease stops it when it is cut off.
            for caller in 0..2 {
                let gate = Client::Unix(daemon.path("gate.sock"));
                scope.spawn(move || {
                    load(gate, format!("/{machine}"), format!("gate-{machine}-{caller}"))
                });
            }
        }
        let mut faults = vec![
            CutDaemon,
            FreezeDaemon,
            KillDaemon,
            CutServer,
            FreezeServer,
            KillServer,
            NewLeaders,
        ];
        if let Ok(only) = std::env::var("HOTPOOL_FAULTS") {
            faults.retain(|fault| only.contains(&format!("{fault:?}")));
        }
        let mut totals = cluster.files[0];
        cluster.settle(totals);
        wait_until("the total to be reached", || cluster.ledger.lock().peak >= totals.workers);
        for round in 0..rounds {
            if round % faults.len() == 0 {
                cluster.rng.shuffle(&mut faults);
            }
            // A resize comes well before a fault, or runs into it.
            let (fault, is_resized) = (faults[round % faults.len()], cluster.rng.u8(..3));
            if is_resized > 0 {
                totals = cluster.resize();
            }
            if is_resized > 1 {
                cluster.settle(totals);
            }
            println!("seed {seed}, round {round}: {fault:?} under {totals:?}");
            cluster.suffer(fault);
            let healed = Instant::now();
            cluster.settle(totals);
            let settled = healed.elapsed();
            cluster.wait_keys();
            println!("  shares settled after {settled:.0?}, keys after {:.0?}", healed.elapsed());
            assert_eq!(cluster.ledger.lock().excesses, [""; 0]);
        }
    });
    drain(&cluster.daemons[0]);
    let accepted = accepted.into_inner();
    for (id, payload) in &accepted {
        assert_eq!(cluster.daemons[1].wait(id)["state"], "succeeded");
        assert!(cluster.ledger.lock().payloads.contains(payload), "{payload} never came");
    }
    let ledger = cluster.ledger.lock();
    let keyed_calls: usize = ledger.keyed_calls.iter().sum();
    println!(
        "{} tasks, {} calls, {} with keys, at most {} at once",
        accepted.len(),
        ledger.calls,
        keyed_calls,
        ledger.peak
    );
    assert_eq!(ledger.excesses, [""; 0]);
    assert!(accepted.len() > 60 && keyed_calls > 40);
}

#[test]
#[ignore = "needs nats-server, root, ip, nft and libfaketime"]
fn no_task_is_lost_and_no_call_passes_a_total_or_its_keys_cap() {
    let number = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (seed, rounds) = (number("HOTPOOL_SEED", 1), number("HOTPOOL_ROUNDS", 7));
    // A thread of its own, since it leaves this machine's network.
    std::thread::spawn(move || run(seed, rounds as usize)).join().unwrap();
}
