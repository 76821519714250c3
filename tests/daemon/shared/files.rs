//! Machines whose files differ, and files that change between two starts.

use serde_json::json;

use super::{Nats, batch, drain, file, join, wait_connected};
use crate::behaviour::backend::between;
use crate::harness::{Daemon, GATED, wait_until};

const CAT: &str = "workers = 1\ncommand = ['cat']\n";

#[test]
#[ignore = "needs nats-server"]
fn a_local_pool_never_runs_lists_or_cancels_the_tasks_of_a_shared_one_of_its_name() {
    let nats = Nats::start(1);
    let shared = join(&nats, &format!("workers = 1\n{GATED}"));
    let ids = batch(&shared, (0..10).map(|n| json!({ "payload": n.to_string() })));
    let pools = "[pools.p]\nworkers = 4\ncommand = ['echo', 'wrong']\n[pools.a]\nshared = true\n";
    let local = Daemon::start(&format!("{}{pools}{CAT}", nats.table()));
    // By the time that it has joined another shared pool and run tasks there, it has seen them.
    let own = [(); 3].map(|()| local.submit("a", "x"));
    own.iter().for_each(|id| assert_eq!(local.wait(id)["state"], "succeeded"));
    // The second page of these ends in `a`, and `p` would come next.
    assert_eq!(local.list("").len(), own.len());
    assert_eq!(local.list("pool=p"), [""; 0]);
    assert_eq!(local.post("/v1/pools/p/cancel", "").expect(200).json()["cancelled"], 0);
    shared.write("gate", "");
    for (number, id) in ids.iter().enumerate() {
        shared.wait(id);
        assert_eq!(shared.output(id), number.to_string());
    }
    assert!(local.pool("p")["shared"].is_null());
}

#[test]
#[ignore = "needs nats-server"]
fn a_lower_retain_size_deletes_nothing_until_the_last_file_is_lowered() {
    let nats = Nats::start(1);
    let sized = |size: &str| format!("[service]\nretain_size = '{size}'\n{}", file(&nats, CAT));
    let limit = || nats.stream("hotpool~p~notes")["config"]["max_bytes"].take();
    let says = |daemon: &Daemon, text: &str| {
        daemon.wait_pool("p", |pool| pool["shared"]["differences"].to_string().contains(text));
    };
    let mut large = Daemon::start(&sized("64MiB"));
    wait_connected(&large);
    let stray = Daemon::start(&sized("20MiB"));
    says(&large, "retain_size is 20.00 MiB on ");
    says(&stray, "retain_size is");
    assert!(stray.cli(&["status"]).ok().contains("SETTINGS DIFFER: retain_size is"));
    assert!(large.stop().success());
    says(&stray, "more than any running machine's");
    assert_eq!(limit(), 64 << 20);

    large.write("pool.toml", sized("32MiB"));
    large.serve();
    wait_until("the limit to fall", || limit() == 32 << 20);
    stray.reconfigure(&sized("48MiB")).expect(200);
    assert_eq!(limit(), 48 << 20);
}

#[test]
#[ignore = "needs nats-server"]
fn a_file_that_loses_its_nats_table_or_a_pool_is_told_of_the_backlog_it_hides() {
    let nats = Nats::start(1);
    let mut daemon = join(&nats, "workers = 0\ncommand = ['cat']");
    batch(&daemon, (0..2).map(|_| json!({ "payload": "x" })));
    daemon.submit_with("p", "label=x", "");
    let restart = |daemon: &mut Daemon, file: &str| {
        assert!(daemon.stop().success());
        daemon.write("pool.toml", file);
        daemon.serve();
    };
    restart(&mut daemon, &format!("[pools.p]\n{CAT}"));
    daemon.wait_log("p had a backlog of 3 in NATS");
    assert!(daemon.cli(&["status"]).ok().contains("A SHARED BACKLOG IS OUT OF SIGHT"));
    restart(&mut daemon, &file(&nats, CAT).replace("pools.p", "pools.other"));
    wait_until("it to be shown", || {
        daemon.status()["orphaned"] == json!([{ "pool": "p", "tasks": 3 }])
    });
    assert_eq!(daemon.cli(&["cancel", "--pool", "p", "--label", "x"]).ok(), "1 task cancelled\n");
    daemon.reconfigure(&file(&nats, CAT)).expect(200);
    assert_eq!(daemon.status()["hidden_backlogs"], json!([]));
    wait_connected(&daemon);
    drain(&daemon);
    restart(&mut daemon, &format!("[pools.p]\n{CAT}"));
    assert_eq!(daemon.status()["hidden_backlogs"], json!([]));
}

#[test]
#[ignore = "needs nats-server"]
fn a_raised_ack_wait_lengthens_no_delay_and_holds_at_once() {
    let nats = Nats::start(1);
    let pool = file(&nats, &format!("workers = 2\n{GATED}"));
    let ack_wait = || {
        let info = nats.connect(async |client| {
            let context = async_nats::jetstream::new(client);
            context.get_stream("hotpool~p~tasks").await.unwrap().consumer_info("default").await
        });
        info.unwrap().config.ack_wait.as_secs()
    };
    let mut daemon = Daemon::start(&pool);
    let id = daemon.submit_with("p", "delay=4s", "delayed");
    daemon.wait_pool("p", |pool| pool["scheduled"] == 1 && pool["queued"] == 0);
    assert!(daemon.stop().success());
    daemon.write("pool.toml", pool.replace("'2s'", "'1h'"));
    daemon.serve();
    let long = daemon.submit("p", "long");
    daemon.wait_started(2);
    daemon.write("gate", "");
    let task = daemon.wait(&id);
    assert!(between(&task["accepted_at"], &task["started_at"]).as_secs() >= 4);
    assert_eq!(daemon.wait(&long)["attempts"], 1);
    assert_eq!(daemon.wait_started(2).len(), 2);
    wait_until("the consumer to follow", || ack_wait() == 3600);
}

#[test]
#[ignore = "needs nats-server"]
fn only_tasks_in_the_journal_keep_a_pool_from_losing_its_handler() {
    let (nats, upstream) = (Nats::start(1), crate::harness::Mock::start(|_, _| ()));
    let gate =
        format!("workers = 1\ngate = {{ listen = 'gate.sock', upstream = '{}' }}", upstream.url);
    let [idle, only_gate] = ["workers = 0\ncommand = ['cat']", &gate].map(|pool| file(&nats, pool));
    let local = |file: &str| file.replace("shared = true", "");
    let daemon = Daemon::start(&local(&idle));
    let stored = daemon.submit("p", "");
    daemon.reconfigure(&idle).expect(200);
    let refusal = daemon.reconfigure(&only_gate).expect(422).text();
    assert!(refusal.contains("no handler for its 1 unfinished"), "{refusal}");
    daemon.delete(&format!("/v1/tasks/{stored}")).expect(200);

    let other = join(&nats, "workers = 1\ncommand = ['cat']");
    super::wait_connected(&daemon);
    other.wait(&daemon.submit("p", ""));
    daemon.reconfigure(&local(&idle)).expect(200);
    daemon.reconfigure(&local(&only_gate)).expect(200);
}
