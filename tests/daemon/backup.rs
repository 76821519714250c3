//! A backup of the journal, taken while the daemon serves.

use std::io::{Read, Write};
use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde_json::json;

use crate::behaviour::backend::{CAT, pool};
use crate::gate::rig::Upstream;
use crate::harness::{Daemon, Signal, signal, wait_until};

/// Small and large ones are stored differently.
fn payload(n: usize) -> String {
    format!("{n} ").repeat(if n.is_multiple_of(7) { 5000 } else { 1 })
}

fn restore(backup: &[u8], file: &str) -> Daemon {
    let mut restored = Daemon::new(file);
    std::fs::create_dir(restored.path(".hotpool")).unwrap();
    restored.write(".hotpool/journal.db", backup);
    restored.serve();
    restored
}

#[test]
fn a_backup_under_load_restores_every_task_that_was_acknowledged_before_it() {
    let file = pool("workers = 2\nqueue = 100000", CAT);
    let daemon = Daemon::start(&file);
    let (acknowledged, stop) = (Mutex::new(Vec::new()), AtomicBool::new(false));
    let before = std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            for batch in (0..500).take_while(|_| !stop.load(Relaxed)) {
                let payloads = Vec::from_iter((20 * batch..20 * (batch + 1)).map(payload));
                let lines =
                    payloads.iter().map(|payload| json!({ "payload": payload, "labels": ["a"] }));
                let ids = daemon.submit_all(lines);
                acknowledged.lock().extend(ids.into_iter().zip(payloads));
            }
        });
        wait_until("some load", || acknowledged.lock().len() >= 600 || load.is_finished());
        let before = acknowledged.lock().clone();
        let ran = daemon.cli(&["backup", "backup.db"]);
        stop.store(true, Relaxed);
        ran.ok();
        before
    });
    let since = daemon.submit("p", "");

    let restored = restore(&std::fs::read(daemon.path("backup.db")).unwrap(), &file);
    restored.cli(&["wait", "--label", "a"]).ok();
    let ids = Vec::from_iter(before.iter().map(|(id, _)| id));
    let outcomes = restored.post("/v1/outcomes", json!({ "ids": ids, "output": true }).to_string());
    let outputs =
        Vec::from_iter(outcomes.lines().into_iter().map(|outcome| outcome["output"].clone()));
    assert!(outputs.iter().eq(before.iter().map(|(_, payload)| payload)));
    assert!(!restored.log().contains("damaged"));
    let number = |id: &str| id.rsplit('-').next().unwrap().parse::<u64>().unwrap();
    assert!(number(&restored.submit("p", "")) > number(&since), "an id was given out twice");
}

#[test]
fn a_reader_that_stalls_stops_no_submit_and_still_gets_the_journal_as_it_was() {
    let file = pool("workers = 0", CAT);
    let mut daemon = Daemon::start(&file);
    let fill =
        |daemon: &Daemon| Vec::from_iter((0..12).map(|n| daemon.submit("p", vec![n; 1 << 20])));
    let ids = fill(&daemon);
    let mut reader = daemon.connect();
    reader
        .write_all(b"GET /v1/backup HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
        .unwrap();
    reader.read_exact(&mut [0; 12]).unwrap();
    daemon.get("/v1/backup").expect(429);
    daemon.post("/v1/pools/p/cancel", "").expect(200);
    fill(&daemon);

    let mut answer = Vec::new();
    reader.read_to_end(&mut answer).unwrap();
    let start = answer.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4;
    let restored = restore(&answer[start..], &file);
    assert_eq!((restored.count("state=queued"), restored.count("")), (12, 12));
    assert!(restored.get(&format!("/v1/tasks/{}/payload", ids[11])).body == vec![11; 1 << 20]);

    // One that hangs up leaves room for the next.
    let mut reader = daemon.connect();
    reader.write_all(b"GET /v1/backup HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    reader.read_exact(&mut [0; 12]).unwrap();
    drop(reader);
    wait_until("another backup", || daemon.get("/v1/backup").status == 200);
    daemon.kill();
    daemon.serve();
    assert_eq!((daemon.count("state=queued"), daemon.count("")), (12, 24));
}

#[test]
fn a_backup_never_takes_the_place_of_the_journal() {
    let daemon = Daemon::start(&pool("workers = 0", CAT));
    assert_eq!(daemon.cli(&["backup", ".hotpool/journal.db"]).code, Some(2));
    assert_eq!(daemon.cli(&["backup", ".hotpool"]).code, Some(2));
    assert!(daemon.cli(&["backup", "-"]).ok().starts_with("SQLite format 3"));
}

#[test]
fn an_interrupted_backup_leaves_no_file() {
    let (daemon, stalling) = (Daemon::start(&pool("workers = 0", CAT)), Upstream::new());
    let status = daemon.status().to_string();
    std::fs::create_dir(daemon.path("copies")).unwrap();
    let files = || daemon.path("copies").read_dir().unwrap().count();
    for which in [Signal::TERM, Signal::INT] {
        let mut backup = daemon.command(&["backup", "copies/a.db", "--url", &stalling.url]);
        let mut backup = backup.env("HOTPOOL_TOKEN", "any").stderr(Stdio::null()).spawn().unwrap();
        let mut first = stalling.accept();
        first.head();
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n", status.len());
        first.send(format!("{head}Connection: close\r\n\r\n{status}"));
        let mut second = stalling.accept();
        assert_eq!((second.head().path(), files()), ("/v1/backup", 1));
        signal(&backup, which);
        assert_eq!((backup.wait().unwrap().code(), files()), (Some(130), 0));
    }
}
