//! A machine that has turned `shared` off.

use super::{Nats, drain, file, join};
use crate::harness::{Daemon, GATED, wait_until};

const CAT: &str = "workers = 2\ncommand = ['cat']\n";

fn turn_off(daemon: &Daemon) {
    daemon.cli(&["set", "p.shared", "false", "--unset", "p.total_workers"]).ok();
}

fn wait_finished(daemon: &Daemon) {
    wait_until("it to see the end of the backlog", || {
        daemon.read(".hotpool/shared/p").contains(r#""finished":""#)
    });
}

#[test]
#[ignore = "needs nats-server"]
fn its_own_tasks_run_while_nats_is_away_with_or_without_a_shared_backlog() {
    for backlog in [0, 1] {
        let mut nats = Nats::start(1);
        let daemon = join(&nats, &format!("{CAT}total_workers = 2"));
        (0..backlog).for_each(|_| _ = daemon.submit_with("p", "delay=1h", "x"));
        daemon.wait_pool("p", |pool| pool["limit"] == 2 && pool["shared"]["backlog"] == backlog);
        nats.kill(0);
        daemon.wait_pool("p", |pool| pool["limit"] == 0);
        turn_off(&daemon);
        assert_eq!(daemon.wait(&daemon.submit("p", "x"))["state"], "succeeded");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn its_own_tasks_wait_for_a_share_that_another_machine_holds_unless_nats_goes_away() {
    for loses_nats in [false, true] {
        let mut nats = Nats::start(1);
        let other = join(&nats, &format!("workers = 1\ntotal_workers = 1\n{GATED}"));
        other.submit_with("p", "delay=1h", "x");
        other.submit("p", "x");
        other.wait_started(1);
        let daemon = join(&nats, &format!("{CAT}total_workers = 1"));
        // This comes with its first lease, which can be a moment after the table lists it.
        daemon.wait_log("total_workers of all machines is 1");
        daemon.wait_pool("p", |pool| pool["shared"]["backlog"] == 2);
        turn_off(&daemon);
        let own = daemon.submit("p", "x");
        assert_eq!(daemon.pool("p")["limit"], 0);
        assert_eq!(daemon.task(&own)["state"], "queued");
        if loses_nats {
            nats.kill(0);
        } else {
            other.write("gate", "");
        }
        assert_eq!(daemon.wait(&own)["state"], "succeeded");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_total_of_0_holds_back_only_its_shared_backlog() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &format!("{CAT}total_workers = 0"));
    let shared = daemon.submit("p", "x");
    daemon.wait_pool("p", |pool| {
        pool["shared"]["backlog"] == 1 && pool["shared"]["total_workers"] == 0
    });
    turn_off(&daemon);
    assert_eq!(daemon.wait(&daemon.submit("p", "x"))["state"], "succeeded");
    assert_eq!(daemon.task(&shared)["state"], "queued");
    let advice = daemon.pool("p")["advice"].to_string();
    assert!(advice.contains("on a machine that shares the pool"), "{advice}");
    let other = join(&nats, "workers = 0\ncommand = ['cat']");
    other.cli(&["set", "p.total_workers", "1"]).ok();
    assert_eq!(daemon.wait(&shared)["state"], "succeeded");
}

#[test]
#[ignore = "needs nats-server"]
fn it_lists_and_retries_what_failed_while_it_shared_the_pool() {
    let nats = Nats::start(1);
    let mut daemon = join(&nats, "workers = 1\ncommand = ['test', '-e', 'fixed']");
    let ids = [(); 2].map(|()| daemon.submit("p", "x"));
    drain(&daemon);
    daemon.reconfigure(&daemon.read("pool.toml").replace("shared = true", "")).expect(200);
    wait_finished(&daemon);
    daemon.write("fixed", "");
    daemon.retry(&ids[0]).expect(202);
    assert_eq!(daemon.wait(&ids[0])["state"], "succeeded");

    wait_finished(&daemon);
    daemon.restart();
    wait_until("it to be listed", || daemon.list("state=failed").len() == 1);
    assert_eq!(daemon.post("/v1/pools/p/retry", "").expect(200).json()["retried"], 1);
    assert_eq!(daemon.wait(&ids[1])["state"], "succeeded");
}

#[test]
#[ignore = "needs nats-server"]
fn its_lists_are_whole_once_nats_no_longer_has_the_pool() {
    let mut nats = Nats::start(1);
    let daemon = join(&nats, CAT);
    turn_off(&daemon);
    wait_finished(&daemon);
    let is_partial = || daemon.get("/v1/tasks").json()["partial"] == true;
    nats.kill(0);
    wait_until("the list to be partial", is_partial);
    std::fs::remove_dir_all(nats.dir.path().join("n0")).unwrap();
    nats.serve(0, &[]);
    wait_until("it to forget the pool", || !daemon.path(".hotpool/shared/p").exists());
    assert!(!is_partial());
    assert_eq!(daemon.cli(&["list", "--count"]).ok(), "0\n");
}

#[test]
#[ignore = "needs nats-server"]
fn a_daemon_that_never_shared_the_pool_refuses_a_retry_that_it_would_not_run() {
    let nats = Nats::start(1);
    let shared = join(&nats, "workers = 1\ncommand = ['false']");
    let id = shared.submit("p", "x");
    shared.wait(&id);
    let local = Daemon::start(&file(&nats, CAT).replace("shared = true", ""));
    let refusal = local.retry(&id).expect(409).text();
    assert!(refusal.contains("is not shared here"), "{refusal}");
}
