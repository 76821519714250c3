//! The journal's file: its format, its lock, its size, and a disk with no room for it.

use std::fs;

use serde_json::json;

use crate::harness::{Daemon, GATED, wait_for, wait_until};

const CAT: &str = "[pools.p]\nworkers = 2\ncommand = ['cat']\n";
const JOURNAL: &str = ".hotpool/journal.db";

fn is_kept(daemon: &Daemon, id: &str) -> bool {
    daemon.get(&format!("/v1/tasks/{id}")).status == 200
}

/// Starts a daemon that must refuse the journal and leave it alone. Returns what it said.
fn refusal(daemon: &Daemon) -> String {
    let files = || {
        [JOURNAL, ".hotpool/journal.db-wal"].map(|f| fs::read(daemon.path(f)).unwrap_or_default())
    };
    let before = files();
    let ran = daemon.cli(&["serve"]);
    assert!(ran.code.is_some_and(|code| code != 0), "{ran:?}");
    assert!(files() == before, "the journal was changed");
    ran.stderr
}

#[test]
fn a_second_daemon_refuses_and_the_first_is_unharmed() {
    let daemon = Daemon::start(CAT);
    let second = daemon.cli(&["serve"]);
    assert!(second.code != Some(0) && second.stderr.contains("already running"), "{second:?}");
    assert_eq!(daemon.wait(&daemon.submit("p", "a"))["state"], "succeeded");
}

#[test]
fn a_damaged_or_newer_journal_is_refused_and_left_untouched() {
    let mut daemon = Daemon::start(CAT);
    let id = daemon.submit_with("p", "wait=60s", "x".repeat(50_000));
    assert!(daemon.stop().success());
    let sound = fs::read(daemon.path(JOURNAL)).unwrap();
    let altered = |at: usize, bytes: &[u8]| {
        let mut file = sound.clone();
        file[at..at + bytes.len()].copy_from_slice(bytes);
        file
    };
    for (file, cause) in [
        (b"not a database, but long enough to be taken for one".repeat(9), "damaged"),
        (sound[..sound.len() / 2].to_vec(), "damaged"),
        (altered(3 * 4096, &[0xff; 4096]), "damaged"),
        (altered(60, &99u32.to_be_bytes()), "format 99"),
        (altered(68, b"else"), "another program"),
    ] {
        daemon.write(JOURNAL, file);
        let said = refusal(&daemon);
        assert!(said.contains(cause) && said.contains("journal.db"), "{said}");
    }
    daemon.write(JOURNAL, sound);
    daemon.serve();
    assert!(is_kept(&daemon, &id));
}

#[test]
fn a_log_whose_journal_is_gone_is_not_thrown_away() {
    let mut daemon = Daemon::start(CAT);
    daemon.submit("p", "a");
    daemon.kill();
    fs::remove_file(daemon.path(JOURNAL)).unwrap();
    assert!(refusal(&daemon).contains("journal.db-wal"));
}

/// The fixture has a row of each kind; what retention would delete is dated in the year 3000.
/// It is never regenerated: a later format gets a fixture of its own beside it.
#[test]
fn a_journal_of_format_1_opens() {
    let mut daemon = Daemon::new(CAT);
    fs::create_dir(daemon.path(".hotpool")).unwrap();
    daemon.write(JOURNAL, include_bytes!("../fixtures/journal-1.db"));
    daemon.serve();
    daemon.wait_log("keeping outcomes until the file names callback hook");
    let id = |n: u32| format!("39u3bqgl-{n}");
    assert_eq!(daemon.output(&id(1)), "succeeded");
    assert_eq!(daemon.task(&id(2))["stderr"], "broken\n");
    assert_eq!(daemon.task(&id(3))["state"], "cancelled");
    daemon.post(&format!("/v1/tasks/{}/retry", id(2)), "").expect(202);
    for (n, payload) in [(2, "failed"), (4, "queued"), (5, "delayed")] {
        assert_eq!(daemon.wait(&id(n))["state"], "succeeded");
        assert_eq!(daemon.output(&id(n)), payload);
    }
    assert_eq!(daemon.task(&id(4))["key"], "tenant");
    let repeat =
        daemon.request("POST", "/v1/pools/p/tasks", &[("idempotency-key", "first")], "succeeded");
    assert_eq!(repeat.json()["id"], id(1));
    assert_eq!(daemon.submit("p", "new"), id(6));
}

#[test]
fn old_tasks_are_deleted_and_their_ids_never_return() {
    let mut daemon = Daemon::start(CAT);
    let first = daemon.submit_with("p", "wait=60s", "a");
    daemon.reconfigure(&format!("[service]\nretain = '1s'\n{CAT}")).expect(200);
    wait_until("the task to go", || !is_kept(&daemon, &first));
    daemon.kill();
    daemon.serve();
    assert_ne!(daemon.submit("p", "b"), first);

    assert!(daemon.stop().success());
    fs::remove_dir_all(daemon.path(".hotpool")).unwrap();
    daemon.serve();
    assert_ne!(daemon.submit("p", "c"), first);
}

#[test]
fn the_disk_holds_only_live_and_retained_tasks_while_many_pass() {
    let others = "[pools.stuck]\nworkers = 0\ncommand = ['cat']\n[pools.bad]\nworkers = 1\ncommand = ['false']";
    let daemon = Daemon::start(&format!("[service]\nretain_size = '1MiB'\n{CAT}{others}"));
    let (stuck, failed) =
        (daemon.submit("stuck", "old"), daemon.submit_with("bad", "wait=60s", ""));
    let payload = "x".repeat(250_000);
    let ids = Vec::from_iter((0..160).map(|_| daemon.submit_with("p", "wait=60s", &payload)));
    let size = |name| fs::metadata(daemon.path(name)).unwrap().len();
    assert!(size(JOURNAL) < 4 << 20, "{} bytes after 40 MB passed", size(JOURNAL));
    assert!(size(".hotpool/journal.db-wal") < 8 << 20);
    assert!(!is_kept(&daemon, &ids[0]) && is_kept(&daemon, &ids[159]));
    assert_eq!(daemon.task(&stuck)["state"], "queued");
    assert_eq!(daemon.task(&failed)["state"], "failed", "successes do not push out a failure");
}

/// Has the daemon run out of room with one task running and one queued, then gives it room again.
fn survives_no_room(mut daemon: Daemon, fill: impl Fn(&Daemon), free: impl Fn(&Daemon)) {
    let (running, queued) = (daemon.submit("p", "a"), daemon.submit("p", "b"));
    daemon.wait_started(1);
    fill(&daemon);
    let mut accepted = vec![running.clone(), queued];
    let refusal = wait_for("a refusal", || {
        let reply = daemon.post("/v1/pools/p/tasks", "c".repeat(100));
        accepted.extend(reply.json()["id"].as_str().map(String::from));
        (reply.status != 202).then_some(reply)
    });
    assert_eq!(refusal.expect(503).json()["code"], "unavailable");
    daemon.get("/healthz").expect(503);
    assert!(daemon.status()["journal_error"].is_string());

    daemon.write("gate", "");
    daemon.wait_pool("p", |pool| pool["running"] == 0);
    assert_eq!(daemon.wait_started(1), ["a"], "nothing starts while outcomes cannot be kept");

    free(&daemon);
    accepted.iter().for_each(|id| assert_eq!(daemon.wait(id)["state"], "succeeded"));
    accepted.push(daemon.submit_with("p", "wait=60s", "d"));
    assert_eq!(daemon.status()["journal_error"], json!(null));
    daemon.kill();
    daemon.serve();
    assert_eq!(daemon.output(&running), "a");
    let all = daemon.get("/v1/tasks?limit=1000").json();
    assert_eq!(all["tasks"].as_array().unwrap().len(), accepted.len(), "no refused task is kept");
    assert_eq!(daemon.wait_started(1).len(), accepted.len(), "each task ran once");
}

#[test]
fn writes_that_fail_refuse_tasks_and_lose_no_outcome() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let mut daemon = Daemon::new(&format!("[pools.p]\nworkers = 1\n{GATED}"));
    let mut command = daemon.program("sh");
    command.args(["-c", "trap '' XFSZ; exec \"$0\" serve", crate::harness::HOTPOOL]);
    daemon.spawn(command);
    daemon.wait_ready();
    let limit = |daemon: &Daemon, current| {
        let pid = Pid::from_raw(daemon.pid() as i32);
        prlimit(pid, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    };
    survives_no_room(daemon, |daemon| limit(daemon, Some(4096)), |daemon| limit(daemon, None));
}

#[test]
#[ignore = "needs root, to mount a tmpfs"]
fn a_full_disk_refuses_tasks_and_loses_no_outcome() {
    use std::process::Command;

    struct Mount(tempfile::TempDir);
    impl Drop for Mount {
        fn drop(&mut self) {
            let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
        }
    }
    let disk = Mount(tempfile::tempdir().unwrap());
    let mount = ["-t", "tmpfs", "-o", "size=4m,mode=700", "tmpfs"];
    assert!(Command::new("mount").args(mount).arg(disk.0.path()).status().unwrap().success());
    let mut daemon = Daemon::new(&format!("[pools.p]\nworkers = 1\n{GATED}"));
    std::os::unix::fs::symlink(disk.0.path(), daemon.path(".hotpool")).unwrap();
    daemon.serve();
    let filler = disk.0.path().join("filler");
    survives_no_room(
        daemon,
        |_| drop(fs::write(&filler, vec![1; 4 << 20]).unwrap_err()),
        |_| fs::remove_file(&filler).unwrap(),
    );
}
