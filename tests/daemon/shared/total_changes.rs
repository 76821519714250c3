//! What changes a total, what does not, and what the operator is told.

use serde_json::Value;

use super::relay::Relay;
use super::{Nats, join};
use crate::harness::Daemon;

fn machine(nats: &Nats, total: usize) -> Daemon {
    let daemon = join(nats, &format!("workers = 16\ntotal_workers = {total}\ncommand = ['cat']"));
    daemon.wait_pool("p", |pool| pool["limit"] != 0);
    daemon
}

fn set(daemon: &Daemon, total: &str) -> String {
    daemon.cli(&["set", "p.total_workers", total]).ok()
}

/// The total, once the daemon sees this many machines.
fn total_among(daemon: &Daemon, machines: usize) -> Value {
    let count = |pool: &Value| pool["shared"]["machines"].as_array().map(Vec::len);
    daemon.wait_pool("p", |pool| count(pool) == Some(machines))["shared"]["total_workers"].take()
}

#[test]
#[ignore = "needs nats-server"]
fn a_lowered_total_outlasts_its_machine_until_the_new_fleet_asks_for_its_own() {
    let nats = Nats::start(1);
    let mut old = machine(&nats, 20);
    set(&old, "2");
    let (new, setter) = (machine(&nats, 20), format!(":{})", old.pid()));
    assert_eq!(total_among(&new, 2), 2);
    assert!(old.stop().success());
    assert_eq!(total_among(&new, 1), 2);
    let status = new.cli(&["status"]).ok();
    assert!(status.contains(&format!("{setter} is in force, until `hotpool set")), "{status}");

    let said = set(&new, "20");
    assert!(said.starts_with("p: total_workers of all machines is 20; it was 2 (set on"), "{said}");
    assert_eq!(total_among(&new, 1), 20);
}

#[test]
#[ignore = "needs nats-server"]
fn turning_shared_off_and_on_leaves_the_total_as_it_is() {
    let nats = Nats::start(1);
    let [toggles, stays] = [(); 2].map(|()| machine(&nats, 3));
    assert_eq!(total_among(&stays, 2), 3);
    toggles.cli(&["set", "p.shared", "false", "--unset", "p.total_workers"]).ok();
    assert_eq!(total_among(&stays, 1), 3);
    toggles.cli(&["set", "p.shared", "true"]).ok();
    assert_eq!(total_among(&stays, 2), 3);
}

#[test]
#[ignore = "needs nats-server"]
fn set_makes_a_value_hold_that_the_file_already_has_and_every_machine_logs_who_set_it() {
    let nats = Nats::start(1);
    let [first, second] = [(); 2].map(|()| machine(&nats, 9));
    set(&second, "15");
    first.wait_pool("p", |pool| pool["shared"]["total_workers"] == 15);
    let said = set(&first, "9");
    assert!(!said.contains("no change"), "{said}");
    for daemon in [&first, &second] {
        daemon.wait_log(&format!(":{}); it was 9", second.pid()));
        daemon.wait_log(&format!(":{}); it was 15", first.pid()));
        assert_eq!(total_among(daemon, 2), 9);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn set_says_when_a_total_has_reached_nobody_and_it_holds_once_nats_is_back() {
    let mut nats = Nats::start(1);
    let [setter, other] = [(); 2].map(|()| machine(&nats, 9));
    nats.kill(0);
    setter.wait_pool("p", |pool| pool["shared"]["connected"] == false);
    let said = setter.cli(&["set", "p.total_workers", "2"]).stderr;
    assert!(said.contains("reached no other machine yet"), "{said}");
    setter
        .wait_pool("p", |pool| pool["shared"]["differences"].to_string().contains("changed here"));
    nats.serve(0, &[]);
    other.wait_pool("p", |pool| pool["shared"]["total_workers"] == 2);
}

#[test]
#[ignore = "needs nats-server"]
fn set_exits_with_65_when_a_lower_change_has_crossed_it() {
    let nats = Nats::start(1);
    let (first, relay) = (machine(&nats, 9), Relay::to(&nats));
    let late = Daemon::start(&first.read("pool.toml").replace(&nats.urls()[0], &relay.url));
    assert_eq!(total_among(&late, 2), 9);
    late.wait_pool("p", |pool| pool["limit"] != 0);
    let hold = relay.hold.lock();
    set(&first, "2");
    let ran = std::thread::scope(|scope| {
        let setting = scope.spawn(|| late.cli(&["set", "p.total_workers", "9"]));
        // The other machine's change has been answered, so only this one is still being reported.
        nats.wait_message("hotpool.p.shares.reports", "Saved", async |_| {});
        drop(hold);
        setting.join().unwrap()
    });
    assert!(ran.code == Some(65) && ran.stderr.contains("not 9, since two changes"), "{ran:?}");
    assert_eq!(total_among(&late, 2), 2);
}

#[test]
#[ignore = "needs nats-server"]
fn a_refused_file_has_no_total_to_give() {
    let nats = Nats::start(1);
    let [lowers, broken] = [(); 2].map(|()| machine(&nats, 9));
    set(&lowers, "2");
    broken.reconfigure(&broken.read("pool.toml").replace("= 9", "= 1\nmistake = 1")).expect(422);
    let refusal = broken.post("/v1/pools/p/totals?key=total_workers", "").expect(422).text();
    assert!(refusal.contains("mistake"), "{refusal}");
    assert_eq!(total_among(&lowers, 2), 2);
}

#[test]
fn set_without_a_daemon_says_that_the_total_is_not_in_force() {
    let pool = "workers = 1\ntotal_workers = 9\ncommand = ['cat']";
    let daemon = Daemon::new(&super::file(&Nats::new(1), pool));
    let same = daemon.cli(&["set", "p.total_workers", "9"]);
    assert!(same.code == Some(69) && same.stderr.contains("has not changed"), "{same:?}");
    let other = daemon.cli(&["set", "p.total_workers", "2"]);
    assert!(
        other.code == Some(0) && other.stderr.contains("until this daemon starts"),
        "{other:?}"
    );
}
