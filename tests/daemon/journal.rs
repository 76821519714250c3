//! The journal's file: its format, its lock, its size, and a disk with no room for it.

use std::fs;
use std::process::Command;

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
    let (daemon, disk) = on_volume("4m", &format!("[pools.p]\nworkers = 1\n{GATED}"));
    let filler = disk.0.path().join("filler");
    survives_no_room(
        daemon,
        |_| drop(fs::write(&filler, vec![1; 4 << 20]).unwrap_err()),
        |_| fs::remove_file(&filler).unwrap(),
    );
}

struct Mount(tempfile::TempDir);

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
    }
}

/// Starts a daemon whose state is on a volume of its own.
fn on_volume(size: &str, config: &str) -> (Daemon, Mount) {
    let disk = Mount(tempfile::tempdir().unwrap());
    let mount = ["-t", "tmpfs", "-o", &format!("size={size},mode=700"), "tmpfs"];
    assert!(Command::new("mount").args(mount).arg(disk.0.path()).status().unwrap().success());
    let mut daemon = Daemon::new(config);
    std::os::unix::fs::symlink(disk.0.path(), daemon.path(".hotpool")).unwrap();
    daemon.serve();
    (daemon, disk)
}

#[test]
#[ignore = "needs root, to mount a tmpfs"]
fn a_full_volume_gets_room_from_finished_tasks_while_it_runs_and_at_a_start() {
    let payload = "x".repeat(200_000);
    for before_the_stop in [15, 70] {
        let (mut daemon, disk) = on_volume("8m", CAT);
        let run = |daemon: &Daemon| {
            let id = daemon.submit_with("p", "wait=60s", &payload);
            assert!(daemon.output(&id) == payload);
            id
        };
        let ids = Vec::from_iter((0..before_the_stop).map(|_| run(&daemon)));
        assert!(daemon.stop().success());
        fs::write(disk.0.path().join("filler"), vec![1; 8 << 20]).unwrap_err();
        daemon.serve();
        (0..20).for_each(|_| drop(run(&daemon)));
        assert!(!is_kept(&daemon, &ids[0]));
        daemon.get("/healthz").expect(200);
    }
}

#[test]
#[ignore = "needs root, to mount a tmpfs"]
fn a_backlog_that_fills_its_volume_still_runs() {
    let (daemon, _disk) = on_volume("8m", &CAT.replace('2', "0"));
    let submit = || daemon.post("/v1/pools/p/tasks", "x".repeat(100_000));
    wait_until("a refusal", || submit().status == 503);
    daemon.get("/healthz").expect(503);
    assert!(daemon.pool("p")["hold"].is_null(), "only new tasks are refused");
    let accepted = daemon.pool("p")["queued"].clone();
    daemon.reconfigure(CAT).expect(200);
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == accepted);
    wait_until("room", || submit().status == 202);
}

#[test]
fn freed_space_goes_back_to_the_disk() {
    let daemon = Daemon::start(CAT);
    (0..32).for_each(|_| drop(daemon.submit_with("p", "wait=60s", "x".repeat(1 << 20))));
    let size = || fs::metadata(daemon.path(JOURNAL)).unwrap().len() >> 20;
    assert!(size() > 24);
    for (retain_size, most) in [("12MiB", 15), ("1MiB", 2)] {
        daemon.reconfigure(&format!("[service]\nretain_size = '{retain_size}'\n{CAT}")).expect(200);
        wait_until("the journal to shrink", || size() <= most);
    }
}

#[test]
fn a_list_of_all_pools_is_in_the_order_of_ending() {
    let pools = (0..7).map(|n| format!("[pools.p{n}]\nworkers = 0\ncommand = ['cat']\n"));
    let daemon = Daemon::start(&String::from_iter(pools));
    let ids = Vec::from_iter((0..40).map(|n| daemon.submit(&format!("p{}", n * n % 7), "")));
    ids[..25].iter().for_each(|id| drop(daemon.delete(&format!("/v1/tasks/{id}"))));
    let (mut listed, mut after) = (Vec::new(), Some(String::new()));
    while let Some(cursor) = after {
        let page = daemon.get(&format!("/v1/tasks?limit=9{cursor}")).json();
        listed.extend(page["tasks"].as_array().unwrap().iter().map(|task| task["id"].clone()));
        after = page["next"].as_str().map(|next| format!("&after={next}"));
    }
    listed.reverse();
    assert_eq!(listed, ids);
}

/// Attaches strace to the daemon, which is then traced to the file `trace` until it ends.
fn trace(daemon: &Daemon, options: &[&str]) -> std::process::Child {
    let mut command = daemon.program("strace");
    command.args(["-fy", "-o", "trace", "-p", &daemon.pid().to_string()]).args(options);
    let log = fs::File::create(daemon.path("strace.log")).unwrap();
    let strace = command.stderr(log).spawn().unwrap();
    wait_until("strace to attach", || daemon.read("strace.log").contains("attached"));
    strace
}

#[test]
#[ignore = "needs strace"]
fn each_acknowledgement_follows_a_sync_of_what_was_written() {
    let mut daemon = Daemon::start(&CAT.replace('2', "0"));
    let mut strace = trace(&daemon, &["-e", "trace=pwrite64,fsync,fdatasync,write,writev,sendto"]);
    (0..5).for_each(|_| drop(daemon.submit("p", "a")));
    daemon.kill();
    strace.wait().unwrap();
    let (mut written, mut synced, mut acknowledged) = (false, false, 0);
    for line in daemon.read("trace").lines() {
        if line.contains("pwrite64(") && line.contains("journal.db-wal") {
            (written, synced) = (true, false);
        } else if line.contains("sync") && line.ends_with("= 0") {
            synced = written;
        } else if line.contains("HTTP/1.1 202") {
            assert!(synced, "{}", daemon.read("trace"));
            (written, synced, acknowledged) = (false, false, acknowledged + 1);
        }
    }
    assert_eq!(acknowledged, 5);
}

#[test]
#[ignore = "needs strace"]
fn a_task_whose_sync_fails_is_refused_and_does_not_return_after_a_kill() {
    let mut daemon = Daemon::start(&CAT.replace('2', "0"));
    daemon.submit("p", "kept");
    let mut strace = trace(&daemon, &["-e", "inject=fsync,fdatasync:error=EIO"]);
    daemon.post("/v1/pools/p/tasks", "refused").expect(503);
    daemon.get("/healthz").expect(503);
    daemon.kill();
    strace.wait().unwrap();
    daemon.serve();
    assert_eq!(daemon.pool("p")["queued"], 1);
}
