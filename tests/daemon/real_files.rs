//! Checksums real files through a pool that is resized all the while.
//!
//! `HOTPOOL_TEST_DIR` names the folder (this crate's `src`), `HOTPOOL_TEST_FILES` the most files
//! (100), and `HOTPOOL_TEST_RESIZES` the number of saves (16).

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::harness::{Daemon, Signal};
use crate::ledger::{Ledger, serve, size};

/// The pause lets runs overlap even where a checksum takes less time than starting a process.
const CHECKSUM: &str = r#"echo "start $HOTPOOL_TASK_ID $LIFE $VERSION" >> ledger
sleep 0.1; sha256sum -- "$1" || exit
echo "end $HOTPOOL_TASK_ID $LIFE" >> ledger"#;

fn collect(dir: &Path, most: usize, files: &mut Vec<String>) {
    for entry in std::fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let kind = entry.file_type().unwrap();
        if files.len() < most && kind.is_dir() {
            collect(&entry.path(), most, files);
        } else if files.len() < most && kind.is_file() {
            files.extend(entry.path().to_str().map(String::from));
        }
    }
}

fn checksum_while_resizing(kill: bool) {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let dir = std::env::var_os("HOTPOOL_TEST_DIR").map_or(src, PathBuf::from);
    let (mut files, resizes) = (Vec::new(), size("HOTPOOL_TEST_RESIZES", 16) as usize);
    collect(&dir, size("HOTPOOL_TEST_FILES", 100) as usize, &mut files);

    let mut daemon = Daemon::new("");
    daemon.script("checksum", CHECKSUM);
    let ledger = Ledger(daemon.path("ledger"));
    let save = |daemon: &Daemon, version: usize, workers: usize| {
        ledger.note(format!("limit {version} {workers}"));
        let handler = format!("command = ['./checksum', '{{payload}}']\nenv.VERSION = '{version}'");
        daemon.write(
            "pool.toml",
            format!("[pools.p]\nworkers = {workers}\nqueue = 1000000\n{handler}"),
        );
    };
    save(&daemon, 0, 4);
    serve(&mut daemon, 0);
    let (mut random, mut ids) = (fastrand::Rng::with_seed(2), Vec::new());
    for round in 1..=resizes {
        let share = &files[ids.len()..files.len() * round / resizes];
        let lines: String =
            share.iter().map(|file| format!("{}\n", json!({"payload": file}))).collect();
        let accepted = daemon.post("/v1/pools/p/batch", lines).expect(200).lines();
        ids.extend(accepted.iter().map(|line| line["id"].as_str().unwrap().to_owned()));
        if kill && round == resizes / 2 {
            daemon.kill();
            serve(&mut daemon, 1);
        }
        // Small sizes build a backlog for the large ones to take.
        let workers = [0, 1, 64, random.usize(..=8), random.usize(..=64)][random.usize(..5)];
        let workers = if round == resizes { 16 } else { workers };
        save(&daemon, round, workers);
        if random.bool() {
            daemon.signal(Signal::HUP);
        }
        daemon.wait_pool("p", |pool| pool["workers"] == workers);
    }

    assert_eq!(ids.len(), files.len());
    for (file, id) in files.iter().zip(&ids) {
        assert_eq!(daemon.wait(id)["state"], "succeeded", "{file}");
        let serial = Command::new("sha256sum").args(["--", file]).output().unwrap().stdout;
        assert_eq!(daemon.output(id).as_bytes(), serial);
    }
    let audit = ledger.audit();
    let again = ids.iter().filter(|id| audit.runs[*id].len() > 1);
    let again = again.inspect(|id| assert_eq!(audit.runs[*id].iter().sum::<u32>(), 1, "{id}"));
    let again = again.inspect(|id| assert_eq!(audit.runs[*id].len(), 2, "{id}")).count();
    assert!(kill || again == 0);
    let (files, peak) = (files.len(), audit.peak);
    println!("{files} files, {resizes} resizes, at most {peak} at once, {again} run again");
}

#[test]
fn each_file_is_checksummed_once_within_the_limit() {
    checksum_while_resizing(false);
}

#[test]
fn a_kill_in_the_middle_loses_no_file() {
    checksum_while_resizing(true);
}
