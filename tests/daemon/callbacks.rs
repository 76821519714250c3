//! Outcomes sent to callbacks: off the workers, tried again, and kept across restarts.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use hyper::StatusCode;
use serde_json::Value;

use crate::harness::{Daemon, Mock, PATIENCE, wait_until};

/// A receiver that shows each delivery to the test, and answers when the test says how.
struct Hook {
    server: Mock,
    deliveries: Receiver<(String, Value)>,
    answers: Sender<u16>,
}

impl Hook {
    fn start() -> Self {
        let ((deliver, deliveries), (answers, answered)) = (channel(), channel());
        let answered = Arc::new(Mutex::new(answered));
        let server = Mock::start(move |headers, body| {
            assert!(headers["webhook-signature"].as_bytes().starts_with(b"v1,"));
            let id = headers["webhook-id"].to_str().unwrap().to_owned();
            let _ = deliver.send((id, serde_json::from_slice(&body).unwrap()));
            StatusCode::from_u16(answered.lock().unwrap().recv().unwrap_or(500)).unwrap()
        });
        Self { server, deliveries, answers }
    }

    fn daemon(&self, service: &str, retries: u32) -> Daemon {
        let mut daemon = Daemon::new(&format!(
            "[service]\n{service}\n[pools.p]\nworkers = 1\ncommand = ['cat']\n\
             [pools.p.callbacks.hook]\nurl = '{}'\nsecret.file = 'secret'\nretries = {retries}",
            self.server.url
        ));
        daemon.write("secret", "a secret that is long enough to sign with");
        daemon.serve();
        daemon
    }

    fn next(&self) -> (String, Value) {
        self.deliveries.recv_timeout(PATIENCE).unwrap()
    }

    fn answer(&self, status: u16) {
        self.answers.send(status).unwrap();
    }
}

#[test]
fn a_slow_receiver_holds_no_worker_and_a_failed_delivery_is_repeated() {
    let hook = Hook::start();
    let daemon = hook.daemon("", 1);
    let id = daemon.submit_with("p", "callback=hook", "hello");
    let first = hook.next();
    assert_eq!((&first.1["task"], &first.1["output"]), (&daemon.task(&id), &"hello".into()));
    assert_eq!(daemon.wait(&daemon.submit("p", "next"))["state"], "succeeded");

    hook.answer(500);
    assert_eq!(hook.next(), first);
    hook.answer(500);
    assert!(daemon.wait_log("gave up on callback hook").contains(&id));
    daemon.post("/v1/pools/p/tasks?callback=other", "").expect(422);
}

#[test]
fn a_delivery_that_was_given_up_is_listed_and_can_be_sent_again() {
    let hook = Hook::start();
    let mut daemon = hook.daemon("", 0);
    let id = daemon.submit_with("p", "callback=hook", "hello");
    let first = hook.next();
    assert!(daemon.cli(&["status"]).ok().contains("1 outcome ("));
    assert!(daemon.get("/metrics").text().contains("worker_pool_undelivered{pool=\"p\"} 1"));
    hook.answer(500);
    daemon.wait_pool("p", |pool| pool["callbacks"]["given_up"] == 1);
    assert!(daemon.cli(&["status"]).ok().contains("callback hook IS FAILING"));

    daemon.restart();
    let listed = daemon.cli(&["undelivered", "p"]).ok();
    assert!(listed.contains(&id) && listed.contains("500"), "{listed}");
    assert!(hook.deliveries.try_recv().is_err());
    daemon.cli(&["undelivered", "p", "--retry"]).ok();
    assert_eq!(hook.next(), first);
    hook.answer(200);
    daemon.wait_pool("p", |pool| pool["callbacks"]["undelivered"] == 0);
    assert_eq!(daemon.cli(&["undelivered", "p", "--json"]).ok(), "");
}

#[test]
fn a_delivery_outlives_a_kill_and_its_task_and_is_made_once_answered() {
    let hook = Hook::start();
    let mut daemon = hook.daemon("retain = '1s'", 0);
    let id = daemon.submit_with("p", "callback=hook", "hello");
    let first = hook.next();
    wait_until("the task to go", || daemon.get(&format!("/v1/tasks/{id}")).status == 404);
    daemon.kill();
    daemon.serve();
    assert_eq!(hook.next(), first);
    // The first answer goes to the daemon that is dead.
    hook.answer(200);
    hook.answer(200);

    daemon.restart();
    let other = daemon.submit_with("p", "callback=hook&delay=1h", "");
    daemon.delete(&format!("/v1/tasks/{other}")).expect(200);
    let (_, outcome) = hook.next();
    assert_eq!((&outcome["id"], &outcome["task"]["state"]), (&other.into(), &"cancelled".into()));
    assert!(hook.deliveries.try_recv().is_err());
}
