//! What options, large payloads, real commands and a slow disk cost.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use futures_util::future::join_all;

use crate::peers::{Nginx, beanstalkd, bullmq};
use crate::rig::{Connection, PAYLOAD, SLOW_DISK, hammer, per_second, request, scratch};
use crate::subject::{Daemon, contenders, process_handler};
use crate::support::{Bench, entrant};
use crate::{WORKERS, singly, whole};

const CONNECTIONS: usize = 64;
const FILES: usize = 6000;

/// `option` gives the query and the header lines of a task, from a number that no other task has.
async fn with_option(option: fn(usize) -> (String, String), tasks: usize) -> f64 {
    let (_receiver, port) = Nginx::downstream().await;
    let folder = scratch();
    let secret = folder.path().join("secret");
    std::fs::write(&secret, format!("whsec_{}", "A".repeat(44))).unwrap();
    let callback =
        format!("callbacks.c = {{ url = 'http://127.0.0.1:{port}/', secret.file = {secret:?} }}");
    let daemon = Daemon::start(WORKERS, format!("{}\n{callback}", process_handler())).await;
    let socket = daemon.socket();
    let client = async |first| {
        let mut connection = Connection::open(socket).await;
        for task in (first..tasks).step_by(CONNECTIONS) {
            // Scattered, as business ids are.
            let (query, headers) = option(task * 7919 % 1_000_003);
            let request = request("POST", &format!("/v1/pools/p/tasks{query}"), PAYLOAD);
            connection.http(&request.replacen("host:", &(headers + "host:"), 1)).await;
        }
    };
    let callbacks = async || daemon.call("GET", "/v1/pools/p").await["callbacks"].take();
    let rate = per_second(tasks, async {
        daemon.lives(tasks, async { drop(join_all((0..CONNECTIONS).map(client)).await) }).await;
        while callbacks().await["undelivered"] != 0 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    });
    let rate = rate.await;
    assert_eq!(callbacks().await["given_up"], 0);
    rate
}

/// Megabytes a second, from one connection.
async fn payloads(bytes: usize, tasks: usize) -> f64 {
    let daemon = Daemon::start(WORKERS, process_handler()).await;
    let request = request("POST", "/v1/pools/p/tasks", &"x".repeat(bytes));
    daemon.lives(tasks, hammer(daemon.socket(), 1, request, tasks)).await * bytes as f64 / 1e6
}

async fn synced_writes(bytes: usize, times: usize) -> f64 {
    let (folder, block) = (scratch(), vec![b'x'; bytes]);
    let mut file = std::fs::File::create(folder.path().join("file")).unwrap();
    let write = |_| file.write_all(&block).and_then(|()| file.sync_all()).unwrap();
    per_second(times, async { (0..times).for_each(write) }).await * bytes as f64 / 1e6
}

/// A list of files under 1 MB that this machine has.
fn list_files(folder: &Path) -> PathBuf {
    let find = "find /usr/share /usr/lib -type f -readable -size -1000k | grep -v \"[ '\\\"]\"";
    let script = format!("{find} | head -{FILES} >files");
    Command::new("sh").args(["-c", &script]).current_dir(folder).status().unwrap();
    folder.join("files")
}

async fn checksums(mut command: Command) -> f64 {
    let folder = scratch();
    command.stdin(std::fs::File::open(list_files(folder.path())).unwrap()).stderr(Stdio::inherit());
    let run = async {
        assert_eq!(command.output().unwrap().stdout.split(|b| *b == b'\n').count(), FILES + 1)
    };
    per_second(FILES, run).await
}

pub fn report(bench: &Bench) {
    type Option = fn(usize) -> (String, String);
    let options: [(&str, Option); 5] = [
        ("a label", |n| (format!("?label={n}"), String::new())),
        ("one of 1,000 keys", |n| (format!("?key={}", n % 1000), String::new())),
        ("`unique`", |n| (format!("?unique={n}"), String::new())),
        ("an idempotency key", |n| (String::new(), format!("idempotency-key: {n}\r\n"))),
        ("a callback", |_| ("?callback=c".into(), String::new())),
    ];
    for (name, option) in options {
        let plain = entrant("plain", || with_option(|_| Default::default(), 16_000));
        let entrants = contenders(move || with_option(option, 16_000), vec![plain]);
        bench.row(&format!("each task with {name}"), whole, entrants);
    }
    for (name, bytes, tasks) in [("100 KB", 100_000, 500), ("1 MB", 1_000_000, 80)] {
        let disk = entrant("the disk", move || synced_writes(bytes, tasks));
        let entrants = contenders(move || payloads(bytes, tasks), vec![disk]);
        bench.row(&format!("payloads of {name}"), |rate| format!("{rate:.0} MB"), entrants);
    }
    let through_daemon = || async {
        let daemon = Daemon::start(WORKERS, r#"command = ["sha256sum", "{payload}"]"#).await;
        let mut submit = daemon.command();
        submit.args(["submit", "p", "--lines", "--wait"]);
        checksums(submit).await
    };
    let xargs = entrant("xargs", || {
        let mut xargs = Command::new("xargs");
        xargs.args([&format!("-P{WORKERS}"), "-n1", "sha256sum"]);
        checksums(xargs)
    });
    bench.row("sha256sum of 6,000 files", whole, contenders(through_daemon, vec![xargs]));
    let peers = vec![
        entrant("beanstalkd synced", || SLOW_DISK.scope((), beanstalkd(true, CONNECTIONS, 128))),
        entrant("BullMQ synced", || SLOW_DISK.scope((), bullmq(CONNECTIONS, 1, 3200))),
    ];
    let ours = || SLOW_DISK.scope((), singly(CONNECTIONS, 6400));
    bench.row("a sync of 5 ms, 64 connections", whole, contenders(ours, peers));
}
