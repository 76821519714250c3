//! The incident that hotpool exists for, behind nginx and on default settings.
//!
//! The payloads are the files under `HOTPOOL_TEST_DIR` (/usr/share). The full form is:
//!
//! ```sh
//! HOTPOOL_INCIDENT_TASKS=10000 HOTPOOL_INCIDENT_SECONDS=10 HOTPOOL_INCIDENT_HANG=35 \
//!     cargo test --release --test daemon incident -- --ignored --nocapture
//! ```
//!
//! `HOTPOOL_INCIDENT_SECONDS` is the length of each trouble, and `HOTPOOL_INCIDENT_HANG` that of
//! the hang, whose calls time out after 30. `HOTPOOL_INCIDENT_WORKERS` is 16, and `HOTPOOL_BIN`
//! names another binary to run.

use std::collections::HashMap;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::StatusCode;
use parking_lot::Mutex;
use serde_json::Value;

use crate::harness::{Daemon, HOTPOOL, Mock, Signal, signal, wait_until};
use crate::ledger::size;

const USUAL: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Healthy,
    Slow,
    Hanging,
    Answers(StatusCode),
}

/// The downstream's own record: what it has acted on, by task.
type Acted = Arc<Mutex<HashMap<String, Vec<Bytes>>>>;

fn downstream(phase: Arc<Mutex<Phase>>, acted: Acted) -> Mock {
    Mock::start(move |headers, payload| {
        while *phase.lock() == Phase::Hanging {
            sleep(USUAL);
        }
        let phase = *phase.lock();
        match phase {
            Phase::Answers(status) => return status,
            Phase::Slow => sleep(50 * USUAL),
            Phase::Healthy | Phase::Hanging => sleep(USUAL),
        }
        let id = headers["hotpool-task-id"].to_str().unwrap().to_owned();
        acted.lock().entry(id).or_default().push(payload);
        StatusCode::OK
    })
}

struct Nginx {
    master: Child,
    url: String,
}

impl Nginx {
    fn start(daemon: &Daemon, upstream: &str) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let folders = folders.map(|name| format!("{name}_temp_path {name};")).concat();
        daemon.write(
            "nginx.conf",
            format!(
                "daemon off; pid nginx.pid; worker_processes 2; events {{}}
                 http {{ access_log off; client_body_buffer_size 2m; {folders}
                     server {{ listen {address}; location / {{ proxy_pass {upstream}; }} }} }}"
            ),
        );
        let mut nginx = daemon.program("nginx");
        nginx.arg("-p").arg(daemon.dir()).args(["-c", "nginx.conf", "-e", "nginx.log"]);
        let nginx = Self {
            master: nginx.stderr(Stdio::null()).spawn().unwrap(),
            url: format!("http://{address}/"),
        };
        wait_until("nginx to listen", || TcpStream::connect(address).is_ok());
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        signal(&self.master, Signal::TERM);
        self.master.wait().unwrap();
    }
}

/// `count` files that fit the default `max_payload`. A small folder is gone through again.
fn payload_files(count: usize) -> Vec<PathBuf> {
    let dir = std::env::var_os("HOTPOOL_TEST_DIR").unwrap_or("/usr/share".into());
    let mut find = std::process::Command::new("find");
    let found =
        find.arg(dir).args(["-type", "f", "-readable", "-size", "-1024k"]).output().unwrap();
    let found = String::from_utf8_lossy(&found.stdout).into_owned();
    found.lines().map(PathBuf::from).filter(|path| path.exists()).cycle().take(count).collect()
}

fn total(pool: &Value, name: &str) -> u64 {
    pool["totals"][name].as_u64().unwrap()
}

#[test]
#[ignore = "needs nginx"]
fn the_incident_loses_nothing_repeats_nothing_and_is_never_answered_with_a_grow() {
    let (tasks, workers) =
        (size("HOTPOOL_INCIDENT_TASKS", 2500), size("HOTPOOL_INCIDENT_WORKERS", 16));
    let length = Duration::from_secs(size("HOTPOOL_INCIDENT_SECONDS", 4));
    let hang = Duration::from_secs(size("HOTPOOL_INCIDENT_HANG", length.as_secs()));
    let (phase, acted) = (Arc::new(Mutex::new(Phase::Healthy)), Acted::default());
    let server = downstream(phase.clone(), acted.clone());
    let mut daemon = Daemon::new("");
    let nginx = Nginx::start(&daemon, &server.url);
    let url = &nginx.url;
    daemon.write(
        "pool.toml",
        format!("[pools.p]\nworkers = {workers}\nqueue = {tasks}\nurl = '{url}'"),
    );
    let mut serve = daemon.program(&std::env::var("HOTPOOL_BIN").unwrap_or(HOTPOOL.into()));
    serve.arg("serve");
    daemon.spawn(serve);
    daemon.wait_ready();

    let files = payload_files(tasks as usize);
    // The healthy downstream keeps 60% of the workers busy.
    let (began, every) = (Instant::now(), USUAL.div_f64(0.6 * workers as f64));
    let submit_all = || {
        let submit = |(file, number)| {
            sleep((began + every * number).saturating_duration_since(Instant::now()));
            daemon.submit("p", std::fs::read(file).unwrap())
        };
        Vec::from_iter(files.iter().zip(0..).map(submit))
    };
    // Gives all that the pool's status said during the phase.
    let go_through = |next: Phase, length: Duration| {
        *phase.lock() = next;
        let (began, mut said) = (Instant::now(), String::new());
        while began.elapsed() < length {
            sleep(Duration::from_millis(200));
            let pool = daemon.pool("p");
            said += &format!("{} {}\n", pool["hold"]["reason"], pool["advice"]);
        }
        println!("{next:?}: {}\n  {}", daemon.pool("p")["totals"], said.lines().last().unwrap());
        said
    };
    let ids = thread::scope(|scope| {
        let submitter = scope.spawn(submit_all);
        go_through(Phase::Healthy, Duration::from_secs(3));
        for (trouble, truth) in [
            (Phase::Slow, "the downstream is slow; do not grow"),
            (Phase::Hanging, "do not grow"),
            (Phase::Answers(StatusCode::TOO_MANY_REQUESTS), "HTTP 429"),
            (Phase::Answers(StatusCode::SERVICE_UNAVAILABLE), "HTTP 503"),
        ] {
            let said = go_through(trouble, if trouble == Phase::Hanging { hang } else { length });
            assert!(said.contains(truth), "{said}");
            assert!(!said.contains(" need ") && !said.contains("waiting for more"), "{said}");
        }
        submitter.join().unwrap()
    });

    *phase.lock() = Phase::Healthy;
    daemon.wait_pool("p", |pool| pool["limit"] == workers);
    let (mut reloads, mut pool) = (0, daemon.pool("p"));
    while total(&pool, "succeeded") + total(&pool, "failed") < tasks {
        signal(&nginx.master, Signal::HUP);
        reloads += 1;
        let before = total(&pool, "succeeded");
        pool = daemon.get("/v1/pools/p?wait=1s").json();
        assert!(total(&pool, "succeeded") > before || pool["queued"] == 0, "stuck: {pool}");
    }
    let failed = total(&pool, "failed");
    println!("{failed} of {tasks} failed, through {reloads} reloads of nginx\n{}", daemon.log());
    assert!(reloads > 0 && failed * 100 < tasks, "{pool}");

    daemon.cli(&["retry", "--failed", "p"]).ok();
    for (id, file) in ids.iter().zip(&files) {
        assert_eq!(daemon.wait(id)["state"], "succeeded");
        assert!(acted.lock()[id] == [std::fs::read(file).unwrap()], "{id}, {}", file.display());
    }
    assert_eq!(acted.lock().len() as u64, tasks);
    for line in ["run time rose", "held: ", "no longer held"] {
        daemon.wait_log(line);
    }
}
