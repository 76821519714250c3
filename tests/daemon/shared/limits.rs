//! The limits of NATS and of its client.

use std::io::Write;

use serde_json::{Value, json};

use super::{
    HOOK, Nats, QUICK, TASKS, batch, drain, file, join, start_with_secret, wait_connected,
};
use crate::harness::{Daemon, GATED, read_reply, wait_for, wait_until};

const SMALL: &str = "[service]\nretain_size = '16MiB'\n";

/// A server whose clients all land in one account with these limits.
fn with_account(limits: &str) -> Nats {
    Nats::with_config(&format!(
        "accounts {{ A {{ jetstream {{ {limits} }}, users [{{ user: a, password: a }}] }} }}\n\
         no_auth_user: a"
    ))
}

#[test]
#[ignore = "needs nats-server"]
fn many_large_batches_at_once_all_finish() {
    let nats = Nats::start(1);
    let daemon = join(&nats, "workers = 0\nqueue = 20000\ncommand = ['cat']");
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| batch(&daemon, (0..1000).map(|_| json!({ "payload": "x" }))));
        }
    });
    daemon.wait_pool("p", |pool| pool["queued"] == 16_000);
}

#[test]
#[ignore = "needs nats-server"]
fn keyed_submits_that_race_their_own_workers_on_a_cluster_are_all_accepted() {
    let nats = Nats::cluster();
    let daemon = join(&nats, &format!("workers = 4\n{QUICK}"));
    for number in 0..300 {
        daemon.request("POST", TASKS, &[("idempotency-key", &number.to_string())], "x").expect(202);
    }
    drain(&daemon);
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 300);
}

/// Fills NATS with tasks, and sees that they can still be cancelled and run.
fn a_full_nats_refuses_new_tasks_and_drains(nats: &Nats, handler: &str) -> Vec<Value> {
    let pool =
        |workers| format!("{SMALL}{}", file(nats, &format!("workers = {workers}\n{handler}")));
    let daemon = Daemon::start(&pool(0));
    wait_connected(&daemon);
    wait_until("the spare", || nats.stream("hotpool~p~keys")["state"]["messages"] == 5);
    let (payload, mut ids) = ("x".repeat(400_000), Vec::new());
    let refusal = loop {
        let reply = daemon.post(TASKS, &payload);
        if reply.status != 202 {
            break reply.expect(503).text();
        }
        ids.push(reply.json()["id"].as_str().unwrap().to_owned());
        assert!(ids.len() < 200, "the limit is never reached");
    };
    assert!(refusal.contains("storage limit"), "{refusal}");
    assert!(daemon.pool("p")["shared"]["error"].as_str().unwrap().contains("storage limit"));
    daemon.wait_log("storage limit");
    for id in ids.split_off(ids.len() - 3) {
        assert_eq!(
            daemon.delete(&format!("/v1/tasks/{id}")).expect(200).json()["state"],
            "cancelled"
        );
    }
    daemon.reconfigure(&pool(4)).expect(200);
    drain(&daemon);
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == ids.len());
    let tasks = ids.iter().map(|id| daemon.get(&format!("/v1/tasks/{id}")).json()).collect();
    wait_until("a submit to be accepted", || daemon.post(TASKS, "x").status == 202);
    tasks
}

#[test]
#[ignore = "needs nats-server"]
fn at_the_servers_storage_limit_the_backlog_drains_and_keeps_its_outcomes() {
    let nats = Nats::with_config("jetstream { max_file_store: 24MB }");
    let tasks =
        a_full_nats_refuses_new_tasks_and_drains(&nats, "total_workers = 3\ncommand = ['wc']");
    assert!(tasks.iter().all(|task| task["state"] == "succeeded"));
}

#[test]
#[ignore = "needs nats-server"]
fn at_the_accounts_storage_limit_the_backlog_drains_although_outputs_outgrow_payloads() {
    let handler = "command = ['sh', '-c', 'cat - /dev/zero | head -c 1000000']";
    let tasks = a_full_nats_refuses_new_tasks_and_drains(&with_account("max_file: 24MB"), handler);
    assert_eq!(tasks.last().unwrap()["state"], "succeeded");
}

#[test]
#[ignore = "needs nats-server"]
fn a_retain_size_that_nats_refuses_refuses_the_save_and_the_pool_goes_on() {
    let nats = Nats::with_config("jetstream { max_file_store: 64MB }");
    let pool = file(&nats, "workers = 1\ncommand = ['cat']");
    let mut daemon = Daemon::start(&format!("{SMALL}{pool}"));
    wait_connected(&daemon);
    let reply = daemon.reconfigure(&format!("[service]\nretain_size = '1GiB'\n{pool}"));
    assert!(reply.status != 200 && reply.text().contains("NATS refuses service.retain_size"));
    assert_eq!(daemon.status()["retain_size"], 16 << 20);
    assert_eq!(daemon.wait(&daemon.submit("p", "x"))["state"], "succeeded");

    daemon.restart();
    assert_eq!(daemon.wait(&daemon.submit("p", "x"))["state"], "succeeded");
    daemon.wait_pool("p", |pool| {
        pool["shared"]["differences"].to_string().contains("refuses 1.00 GiB")
    });
}

#[test]
#[ignore = "needs nats-server"]
fn default_settings_work_in_accounts_that_demand_sizes_or_have_little_room() {
    for limits in [
        "max_bytes_required: true",
        "max_bytes_required: true, max_file: 200MB",
        "max_bytes_required: true, disk_max_stream_bytes: 100MB",
        "max_file: 100MB",
    ] {
        let nats = with_account(limits);
        let daemon = join(&nats, "workers = 1\ncommand = ['cat']");
        let reply =
            daemon.request("POST", &format!("{TASKS}?wait=60s"), &[("idempotency-key", "k")], "x");
        assert_eq!(reply.expect(200).json()["state"], "succeeded", "{limits}");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn many_readers_of_large_outcomes_do_not_get_the_daemon_dropped() {
    let nats = Nats::start(1);
    let daemon = join(&nats, "workers = 4\ncommand = ['sh', '-c', 'head -c $(cat) /dev/zero']");
    // The first two stand for the rest when the daemon chooses how far to read ahead.
    let ids =
        batch(&daemon, (0..34).map(|n| json!({ "payload": if n < 2 { "1" } else { "1000000" } })));
    drain(&daemon);
    let read = || {
        let lines = daemon.post("/v1/outcomes", json!({ "ids": ids }).to_string()).lines();
        assert_eq!(lines.len(), ids.len(), "{:?}", lines.last());
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(read)));
    assert!(!daemon.log().contains("lost NATS"));
}

#[test]
#[ignore = "needs nats-server"]
fn all_who_wait_for_one_task_share_one_copy_of_its_outcome() {
    let mut nats = Nats::new(1);
    nats.serve(0, &["-m", "18222"]);
    let daemon = join(&nats, &format!("workers = 1\n{GATED}"));
    let id = daemon.submit("p", "x");
    let subscriptions = || nats.monitor("connz?subs=1").to_string().matches(&id).count();
    let wait = |_| {
        let mut stream = daemon.connect();
        write!(stream, "GET /v1/tasks/{id}?wait=60s HTTP/1.0\r\n\r\n").unwrap();
        stream
    };
    let waiting = Vec::from_iter((0..50).map(wait));
    daemon.get(&format!("/v1/tasks/{id}?wait=300ms")).expect(200);
    assert_eq!(wait_for("a subscription", || Some(subscriptions()).filter(|count| *count > 0)), 1);
    daemon.write("gate", "");
    waiting.into_iter().for_each(|mut it| assert!(read_reply(&mut it).contains("succeeded")));
    wait_until("it to end", || subscriptions() == 0);
}

#[test]
#[ignore = "needs nats-server"]
fn a_backlog_of_limited_size_that_is_filled_with_keyed_tasks_drains() {
    for (at_first, query) in [("per_key = 1", "key=a&delay=100ms"), ("", "key=a")] {
        let nats = with_account("max_bytes_required: true, max_file: 200MB");
        let pool = |workers, keys| format!("workers = {workers}\n{keys}\ncommand = ['wc']");
        let (daemon, payload) = (join(&nats, &pool(0, at_first)), "x".repeat(400_000));
        let submit = |_: &usize| daemon.post(&format!("{TASKS}?{query}"), &payload).status == 202;
        let accepted = (0..100).take_while(submit).count();
        assert!((10..100).contains(&accepted), "{accepted}");
        daemon.reconfigure(&file(&nats, &pool(4, "per_key = 1"))).expect(200);
        daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == accepted);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn outcomes_that_fill_backlog_size_hold_the_pool_until_it_is_raised() {
    let nats = Nats::start(1);
    let pool = format!("workers = 1\n{QUICK}\n{HOOK}");
    let sized = |size| format!("[service]\nbacklog_size = '{size}'\n{}", file(&nats, &pool));
    let daemon = start_with_secret(&sized("1MiB"));
    daemon.wait(&daemon.submit("p", "gives a run time to forecast by"));
    nats.connect(async |client| {
        for _ in 0..70 {
            let outcome = vec![b'x'; 1_000_000].into();
            client.request("hotpool.p.callbacks.hook", outcome).await.unwrap();
        }
    });
    daemon.wait_pool("p", |pool| pool["shared"]["error"].to_string().contains("backlog_size"));
    let id = daemon.submit("p", "x");
    let held = daemon.wait_pool("p", |pool| pool["queued"] == 1);
    assert_eq!(held["totals"]["succeeded"], 1);
    assert!(!held["advice"].to_string().contains("a wait of"), "{held}");
    daemon.reconfigure(&sized("1GiB")).expect(200);
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}

#[test]
#[ignore = "needs nats-server"]
fn outcomes_that_pile_up_for_one_callback_refuse_no_submit_for_another() {
    let nats = Nats::start(1);
    let daemon = start_with_secret(&file(&nats, &format!("workers = 0\n{QUICK}\n{HOOK}")));
    nats.connect(async |client| {
        for _ in 0..100 {
            for _ in 1..1000 {
                client.publish("hotpool.p.callbacks.gone", "".into()).await.unwrap();
            }
            client.request("hotpool.p.callbacks.gone", "".into()).await.unwrap();
        }
    });
    daemon.wait_pool("p", |pool| pool["callbacks"]["undelivered"] == 100_000);
    daemon.submit_with("p", "callback=hook", "x");
}
