//! `total_workers` and `total_rate`, on daemons that stay up and in touch unless a test says not.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};

use super::{Nats, batch, drain, file, join};
use crate::behaviour::backend::time;
use crate::harness::{Client, Daemon, GATED, Mock, Signal, wait_for, wait_until};

fn pool(totals: &str) -> String {
    format!("workers = 16\n{totals}\n{GATED}")
}

fn numbered(daemon: &Daemon, count: usize) -> Vec<String> {
    batch(daemon, (0..count).map(|n| json!({ "payload": n.to_string() })))
}

fn started(daemons: &[&Daemon]) -> Vec<String> {
    let all: String = daemons.iter().map(|daemon| daemon.read("started")).collect();
    all.lines().map(String::from).collect()
}

/// One figure of each machine, from the lowest up.
fn each(pool: &Value, figure: &str) -> Vec<u64> {
    let machines = pool["shared"]["machines"].as_array().unwrap().iter();
    let mut all = Vec::from_iter(machines.filter_map(|machine| machine[figure].as_u64()));
    all.sort_unstable();
    all
}

#[test]
#[ignore = "needs nats-server"]
fn one_machine_may_use_the_whole_total_and_gives_up_a_share_only_as_it_drains() {
    let nats = Nats::start(1);
    let first = join(&nats, &pool("total_workers = 6"));
    numbered(&first, 30);
    let running = first.wait_started(6);
    let second = join(&nats, &pool("total_workers = 6"));
    second.wait_pool("p", |pool| each(pool, "share") == [0, 3] && each(pool, "running") == [0, 6]);
    assert_eq!(second.pool("p")["limited_by"]["owner"], "share");
    for (freed, payload) in (1..).zip(&running[..3]) {
        assert_eq!(second.read("started").lines().count(), freed - 1);
        first.write(&format!("gate.{payload}"), "");
        second.wait_started(freed);
    }
    first.wait_pool("p", |pool| each(pool, "share") == [3, 3] && each(pool, "running") == [3, 3]);
    assert_eq!(started(&[&first, &second]).len(), 9);
    let status = first.cli(&["status"]).ok();
    assert!(status.contains("6/6 running in all"), "{status}");
    assert!(
        status.contains(&format!(":{} (this one): 3 running, share 3, workers 16", first.pid()))
    );
}

#[test]
#[ignore = "needs nats-server"]
fn a_save_on_one_machine_changes_the_total_on_all_and_a_restart_does_not() {
    let nats = Nats::start(1);
    let first = join(&nats, &pool("total_workers = 2"));
    first.wait_pool("p", |pool| pool["shared"]["total_workers"] == 2);
    let mut without = join(&nats, &pool(""));
    numbered(&without, 30);
    first.wait_pool("p", |pool| each(pool, "running") == [1, 1]);
    without.wait_pool("p", |pool| {
        pool["shared"]["differences"][0].to_string().contains("; 2 (from the file of ")
    });

    without.reconfigure(&file(&nats, &pool("total_workers = 8"))).expect(200);
    first.wait_pool("p", |pool| each(pool, "running") == [4, 4]);
    first.reconfigure(&file(&nats, &pool("total_workers = 0"))).expect(200);
    without.wait_pool("p", |pool| pool["limit"] == 0);
    [&first, &without].iter().for_each(|daemon| daemon.write("gate", ""));
    first.wait_pool("p", |pool| each(pool, "running") == [0, 0]);
    without.restart();
    without.wait_pool("p", |pool| {
        pool["limited_by"]["reason"] == "total_workers is 0 for all machines"
            && each(pool, "share") == [0, 0]
    });
    assert_eq!(started(&[&first, &without]).len(), 8);

    without.reconfigure(&file(&nats, &pool(""))).expect(200);
    drain(&first);
    first.wait_pool("p", |pool| pool["limit"] == 16 && pool["shared"]["total_workers"].is_null());
}

#[test]
#[ignore = "needs nats-server"]
fn a_share_comes_back_from_a_daemon_that_stops_and_from_one_that_falls_silent() {
    let nats = Nats::start(1);
    let [mut leaves, freezes, stays] = [(); 3].map(|()| {
        let file = file(&nats, &pool("total_workers = 6"));
        Daemon::start(&format!("[service]\nstop_timeout = '50ms'\n{file}"))
    });
    stays.wait_pool("p", |pool| each(pool, "share") == [2, 2, 2]);
    numbered(&stays, 30);
    stays.wait_pool("p", |pool| each(pool, "running") == [2, 2, 2]);
    assert!(leaves.stop().success());
    stays.wait_pool("p", |pool| each(pool, "running") == [3, 3]);
    freezes.signal(Signal::STOP);
    stays.wait_pool("p", |pool| pool["running"] == 6 && each(pool, "share") == [6]);
    freezes.write("gate", "");
    freezes.signal(Signal::CONT);
    freezes.wait_pool("p", |pool| pool["running"] == 0 && each(pool, "share") == [0, 3]);
    assert_eq!(started(&[&freezes]).len(), 3, "it started a task on a lease that had run out");
}

#[test]
#[ignore = "needs nats-server"]
fn status_marks_a_silent_machine_and_passes_nothing_old_for_new_without_nats() {
    let mut nats = Nats::start(1);
    let file = file(&nats, &pool("total_workers = 6")).replace("'2s'", "'10m'");
    let [mut dies, _lives, watches] = [(); 3].map(|()| Daemon::start(&file));
    watches.wait_pool("p", |pool| each(pool, "share") == [2, 2, 2]);
    numbered(&watches, 30);
    watches.wait_pool("p", |pool| each(pool, "running") == [2, 2, 2]);
    let says = |words: &str| {
        wait_for(words, || Some(watches.cli(&["status"]).ok()).filter(|it| it.contains(words)))
    };
    dies.kill();
    let status = says("it had 2 running, share 2, which the others get in ");
    assert!(status.contains("4/6 running, not counting 1 silent machine"), "{status}");
    nats.kill(0);
    let status = says("2/6 running, not counting 2 silent machines");
    assert_eq!(status.matches("it had 2 running, share 2\n").count(), 2, "{status}");
}

#[test]
#[ignore = "needs nats-server"]
fn status_shows_that_another_machine_is_held() {
    let nats = Nats::start(1);
    let failing = Mock::start(|_, _| hyper::StatusCode::INTERNAL_SERVER_ERROR);
    let [held, watches] = [4, 0].map(|workers| {
        join(&nats, &format!("workers = {workers}\nretries = 99\nurl = '{}'", failing.url))
    });
    numbered(&held, 50);
    wait_until("the hold to be shown", || watches.cli(&["status"]).ok().contains("4; HELD"));
}

#[test]
#[ignore = "needs nats-server"]
fn every_gate_answers_503_while_total_workers_is_0() {
    let (nats, upstream) = (Nats::start(1), Mock::start(|_, _| ()));
    let gate = format!("[pools.p.gate]\nlisten = 'gate.sock'\nupstream = '{}'", upstream.url);
    let daemons = [(); 2].map(|()| join(&nats, &format!("workers = 8\n{gate}")));
    let call = |daemon: &Daemon| Client::Unix(daemon.path("gate.sock")).get("/");
    daemons[0].cli(&["set", "p.total_workers", "0"]).ok();
    for daemon in &daemons {
        daemon.wait_pool("p", |pool| pool["advice"].to_string().contains("machines are paused"));
        assert_eq!(call(daemon).expect(503).json()["code"], "held");
    }
    daemons[1].cli(&["set", "--unset", "p.total_workers"]).ok();
    call(&daemons[1]).expect(200);
}

#[test]
#[ignore = "needs nats-server"]
fn total_rate_spaces_the_starts_of_all_machines() {
    let nats = Nats::start(1);
    let daemons =
        [(); 3].map(|()| join(&nats, "workers = 4\ntotal_rate = '20/s'\ncommand = ['cat']"));
    wait_until("each to have a share", || {
        daemons.iter().all(|daemon| daemon.pool("p")["limit"] == 4)
    });
    let ids = numbered(&daemons[0], 63);
    let mut starts = Vec::from_iter(ids.iter().map(|id| time(&daemons[0].wait(id)["started_at"])));
    starts.sort();
    // Each of the three may have saved up a start, and a loaded machine notes the first one late.
    assert!(starts[62].duration_since(starts[0]).unwrap() >= Duration::from_millis(2750));
    assert!(daemons.iter().all(|daemon| daemon.pool("p")["totals"]["succeeded"] != 0));
}

#[test]
#[ignore = "needs nats-server"]
fn gates_share_a_total_and_pass_nothing_once_their_leases_have_run_out() {
    let mut nats = Nats::start(1);
    let (calls, open) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let (called, is_open) = (calls.clone(), open.clone());
    let upstream = Mock::start(move |_, _| {
        called.fetch_add(1, SeqCst);
        wait_until("the upstream to be let go", || is_open.load(SeqCst));
    });
    let gate = format!("[pools.p.gate]\nlisten = 'gate.sock'\nupstream = '{}'", upstream.url);
    let daemons = [(); 2].map(|()| join(&nats, &format!("workers = 8\ntotal_workers = 4\n{gate}")));
    let call = |daemon: &Daemon| Client::Unix(daemon.path("gate.sock")).get("/").status;
    daemons[0].wait_pool("p", |pool| each(pool, "share") == [2, 2]);
    std::thread::scope(|scope| {
        let all = Vec::from_iter((0..6).map(|_| scope.spawn(|| call(&daemons[0]))));
        daemons[0].wait_pool("p", |pool| pool["running"] == 4 && pool["queued"] == 2);
        let other = scope.spawn(|| call(&daemons[1]));
        daemons[1].wait_pool("p", |pool| pool["queued"] == 1 && each(pool, "share") == [0, 3]);
        wait_until("the calls", || calls.load(SeqCst) >= 4);
        assert_eq!(calls.load(SeqCst), 4);
        open.store(true, SeqCst);
        all.into_iter().chain([other]).for_each(|it| assert_eq!(it.join().unwrap(), 200));
    });
    nats.kill(0);
    let pool = daemons[0].wait_pool("p", |pool| pool["limit"] == 0);
    assert!(pool["limited_by"]["reason"].to_string().contains("no word of its share"), "{pool}");
    nats.serve(0, &[]);
    daemons[0].wait_pool("p", |pool| pool["limit"] != 0);
    assert_eq!(call(&daemons[0]), 200);
}

#[test]
#[ignore = "needs nats-server"]
fn a_crowd_at_the_gate_does_not_starve_the_shared_backlog() {
    let nats = Nats::start(1);
    let upstream = Mock::start(|_, _| std::thread::sleep(Duration::from_millis(50)));
    let gate = format!("[pools.p.gate]\nlisten = 'gate.sock'\nupstream = '{}'", upstream.url);
    let daemon = join(&nats, &format!("workers = 1\ncommand = ['cat']\n{gate}"));
    let (gate, done) = (Client::Unix(daemon.path("gate.sock")), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                (0..200).take_while(|_| !done.load(SeqCst)).for_each(|_| _ = gate.get("/"))
            });
        }
        daemon.wait_pool("p", |pool| pool["queued"] == 7);
        let task = daemon.wait(&daemon.submit("p", "x"));
        done.store(true, SeqCst);
        assert_eq!(task["state"], "succeeded");
    });
}

#[test]
#[ignore = "needs nats-server"]
fn an_adaptive_limit_rises_no_higher_than_the_total_and_still_falls_beneath_it() {
    let [inside, peak, room] = [0, 0, usize::MAX].map(|count| Arc::new(AtomicUsize::new(count)));
    let counts = [&inside, &peak, &room].map(Arc::clone);
    let mock = Mock::start(move |_, _| {
        let [inside, peak, room] = &counts;
        let calls = inside.fetch_add(1, SeqCst) + 1;
        peak.fetch_max(calls, SeqCst);
        let has_room = calls <= room.load(SeqCst);
        std::thread::sleep(Duration::from_millis(if has_room { 100 } else { 0 }));
        inside.fetch_sub(1, SeqCst);
        if has_room { hyper::StatusCode::OK } else { hyper::StatusCode::INTERNAL_SERVER_ERROR }
    });
    let settings = "workers = 64\nqueue = 9000\nadaptive = true\ntotal_workers = 20\nretries = 50";
    let pool = format!("{settings}\nbackoff.max = '100ms'\nurl = '{}'", mock.url);
    let nats = Nats::start(1);
    let daemons = [(); 2].map(|()| join(&nats, &pool));
    numbered(&daemons[0], 8000);
    wait_until("the total to be in use", || peak.load(SeqCst) >= 20);
    room.store(6, SeqCst);
    wait_until("both limits to fall", || {
        let pools = daemons.each_ref().map(|daemon| daemon.pool("p"));
        pools.iter().any(|pool| pool["limited_by"]["owner"] == "adaptive")
            && pools.iter().map(|pool| pool["limit"].as_u64().unwrap()).sum::<u64>() <= 8
    });
    room.store(usize::MAX, SeqCst);
    wait_until("the total to be in use again", || inside.load(SeqCst) >= 20);
    assert_eq!(peak.load(SeqCst), 20);
}

#[test]
#[ignore = "needs nats-server"]
fn a_machine_whose_file_lacks_the_total_passes_nothing_after_a_restart_without_nats() {
    let (mut nats, upstream) = (Nats::start(1), Mock::start(|_, _| ()));
    let gate = format!("[pools.p.gate]\nlisten = 'gate.sock'\nupstream = '{}'", upstream.url);
    let _with = join(&nats, &format!("workers = 8\ntotal_workers = 4\n{gate}"));
    let mut without = join(&nats, &format!("workers = 8\n{gate}"));
    without.wait_pool("p", |pool| pool["limit"] == 2);
    nats.kill(0);
    without.restart();
    assert_eq!(without.pool("p")["limit"], 0);
    nats.serve(0, &[]);
    without.wait_pool("p", |pool| pool["limit"] == 2);
    assert_eq!(Client::Unix(without.path("gate.sock")).get("/").status, 200);
}

#[test]
#[ignore = "needs nats-server"]
fn advice_counts_the_tasks_that_are_submitted_to_other_machines() {
    let nats = Nats::start(1);
    let [works, takes] = [1, 0].map(|workers| {
        join(&nats, &format!("workers = {workers}\nqueue = 100000\ncommand = ['sleep', '0.2']"))
    });
    wait_until("it to ask for more workers", || {
        numbered(&takes, 5);
        works.pool("p")["advice"].to_string().contains("workers; you have 1 on all machines")
    });
}
