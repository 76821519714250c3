//! What a daemon pulls, and when.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use hyper::StatusCode;
use serde_json::json;

use super::{Nats, batch, file, join};
use crate::harness::{GATED, Mock, wait_until};

#[test]
#[ignore = "needs nats-server"]
fn a_daemon_leaves_what_it_cannot_start_to_the_others() {
    for limit in ["workers = 1", "workers = 8\nrate = '1/h'"] {
        let nats = Nats::start(1);
        let slow = join(&nats, &format!("{limit}\n{GATED}"));
        let ids = batch(&slow, (0..9).map(|n| json!({ "payload": n.to_string() })));
        slow.wait_started(1);
        let fast = join(&nats, "workers = 1\ncommand = ['cat']");
        ids[1..].iter().for_each(|id| assert_eq!(fast.wait(id)["state"], "succeeded"));
        assert_eq!(slow.read("started"), "0\n");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn thousands_in_backoff_take_no_room_and_block_no_new_task() {
    let nats = Nats::start(1);
    let worker = r#"echo {\"ready\":true}; exec sed -u 's/"payload":"bad"/"error":"no"/; s/"payload"/"output"/; s/"attempt":[0-9]*,//'"#;
    let pool = "workers = 4\nqueue = 100\nsubmit_timeout = '60s'\nretries = 1\nbackoff.min = '1h'";
    let daemon = join(&nats, &format!("{pool}\nprocess = ['sh', '-c', {worker:?}]"));
    let ids = batch(&daemon, (0..3000).map(|_| json!({ "payload": "bad" })));
    let delayed = daemon.submit_with("p", "delay=300ms", "later");
    let task = daemon.wait(&delayed);
    assert!(task["state"] == "succeeded" && task["attempts"] == 1, "{task}");
    let time = |name| humantime::parse_rfc3339(task[name].as_str().unwrap()).unwrap();
    assert!(time("started_at").duration_since(time("accepted_at")).unwrap().as_millis() >= 300);
    daemon.wait_pool("p", |pool| {
        pool["totals"]["retried"] == 3000
            && pool["shared"]["backlog"] == 3000
            && pool["scheduled"] == 3000
            && pool["queued"] == 0
    });
    let task = daemon.task(&ids[0]);
    assert_eq!([&task["state"], &task["error"]], ["scheduled", "no"]);
    daemon.delete(&format!("/v1/tasks/{}", ids[0])).expect(200);
    daemon.wait_pool("p", |pool| pool["shared"]["backlog"] == 2999);
    daemon.post(&format!("/v1/tasks/{}/retry", ids[0]), "").expect(202);
    daemon.wait_pool("p", |pool| pool["totals"]["retried"] == 3001);
    assert_eq!(daemon.task(&ids[0])["error"], "no");
}

#[test]
#[ignore = "needs nats-server"]
fn the_backlog_survives_an_outage_downstream() {
    let nats = Nats::start(1);
    let (up, calls) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let (is_up, called) = (up.clone(), calls.clone());
    let downstream = Mock::start(move |_, _| {
        called.fetch_add(1, SeqCst);
        if is_up.load(SeqCst) { StatusCode::OK } else { StatusCode::BAD_GATEWAY }
    });
    let pool = |workers| {
        format!("workers = {workers}\nretries = 1\nbackoff.min = '1h'\nurl = '{}'", downstream.url)
    };
    let daemon = join(&nats, &pool(0));
    batch(&daemon, (0..50).map(|_| json!({ "payload": "x" })));
    daemon.reconfigure(&file(&nats, &pool(1))).expect(200);
    wait_until("many probes", || calls.load(SeqCst) >= 8);
    up.store(true, SeqCst);
    // The four failures before it was known to be an outage have cost a retry.
    let pool = daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 46);
    let backing_off = daemon.get("/v1/tasks?state=scheduled").json();
    assert_eq!(backing_off["tasks"].as_array().unwrap().len(), 4);
    assert_eq!(pool["totals"]["failed"], 0);
}
