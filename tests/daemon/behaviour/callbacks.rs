//! Outcomes sent to callbacks.

use std::sync::mpsc::{Receiver, Sender, channel};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use hyper::StatusCode;
use parking_lot::Mutex;
use ring::hmac;
use serde_json::{Value, json};

use super::backend::{BROKEN, Backend, CAT, SECRET, pool};
use crate::harness::{Mock, PATIENCE, wait_until};

on_both_backends! {
    each_outcome_is_signed_and_has_an_id_of_its_own,
    a_slow_receiver_holds_no_worker_and_a_failed_delivery_is_repeated,
    a_delivery_outlives_a_kill_and_its_task,
    a_delivery_that_was_given_up_is_listed_and_can_be_sent_again,
    a_new_address_does_not_wait_for_the_old_ones_retry_after,
    a_callback_that_leaves_the_file_keeps_its_address_and_then_its_outcomes,
    the_count_of_undelivered_outcomes_stays_true_once_their_callback_has_left_the_file,
}

/// A receiver that checks each signature, and answers when the test says how.
struct Hook {
    server: Mock,
    deliveries: Receiver<Option<(String, Value)>>,
    answers: Sender<u16>,
}

impl Hook {
    fn start() -> Self {
        let ((deliver, deliveries), (answers, answered)) = (channel(), channel());
        let answered = Mutex::new(answered);
        let server = Mock::start(move |headers, body| {
            let header = |name| headers[name].to_str().unwrap();
            let (id, time) = (header("webhook-id"), header("webhook-timestamp"));
            let key = hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes());
            let tag = hmac::sign(&key, &[format!("{id}.{time}.").as_bytes(), &body].concat());
            let sound = header("webhook-signature")
                == format!("v1,{}", BASE64_STANDARD.encode(tag))
                && header("content-type") == "application/json"
                && !id.contains('.');
            let _ =
                deliver.send(sound.then(|| (id.into(), serde_json::from_slice(&body).unwrap())));
            StatusCode::from_u16(answered.lock().recv().unwrap_or(500)).unwrap()
        });
        Self { server, deliveries, answers }
    }

    /// A file whose pool has this callback.
    fn file(&self, handler: &str, retries: u32) -> String {
        let (pool, url) = (pool("workers = 1", handler), &self.server.url);
        format!(
            "{pool}[pools.p.callbacks.hook]\nurl = '{url}'\nsecret.file = 'secret'\n\
             retries = {retries}"
        )
    }

    /// The next delivery's `webhook-id` and body.
    fn next(&self) -> (String, Value) {
        self.deliveries.recv_timeout(PATIENCE).unwrap().expect("its headers are sound")
    }

    fn answer(&self, status: u16) {
        self.answers.send(status).unwrap();
    }
}

fn each_outcome_is_signed_and_has_an_id_of_its_own(backend: Backend) {
    let hook = Hook::start();
    let daemon = backend.start(&hook.file(BROKEN, 5));
    let id = daemon.submit_with("p", "callback=hook&delay=1h", b"\xff");
    let delivered = |state: &str, status| {
        let (message, body) = hook.next();
        hook.answer(status);
        assert_eq!([&body["id"], &body["task"]["state"]], [&*id, state]);
        // A callback never holds the payload.
        let mut task = daemon.task(&id);
        assert_eq!(task.as_object_mut().unwrap().remove("input").is_some(), state != "succeeded");
        assert_eq!(body["task"], task);
        (message, body)
    };
    daemon.cancel(&id).expect(200);
    let (cancelled, _) = delivered("cancelled", 410);
    daemon.wait_log("gave up on callback hook");
    daemon.retry(&id).expect(202);
    let (failed, _) = delivered("failed", 200);
    daemon.write("fixed", "");
    daemon.retry(&id).expect(202);
    let (succeeded, body) = delivered("succeeded", 204);
    assert_eq!(body["output_base64"], "/w==");
    assert!(cancelled != failed && failed != succeeded && succeeded != cancelled);
}

fn a_slow_receiver_holds_no_worker_and_a_failed_delivery_is_repeated(backend: Backend) {
    let hook = Hook::start();
    let daemon = backend.start(&hook.file(CAT, 1));
    let id = daemon.submit_with("p", "callback=hook", "hello");
    let first = hook.next();
    assert_eq!(first.1, json!({"id": id, "task": daemon.task(&id), "output": "hello"}));
    assert_eq!(daemon.wait(&daemon.submit("p", "next"))["state"], "succeeded");
    hook.answer(500);
    assert_eq!(hook.next(), first);
    hook.answer(500);
    assert!(daemon.wait_log("gave up on callback hook").contains(&id));
}

fn a_delivery_outlives_a_kill_and_its_task(backend: Backend) {
    let hook = Hook::start();
    let mut daemon = backend.start(&format!("[service]\nretain = '1s'\n{}", hook.file(CAT, 0)));
    let id = daemon.submit_with("p", "callback=hook", "hello");
    let first = hook.next();
    wait_until("the task to go", || !daemon.is_kept(&id));
    daemon.kill();
    daemon.serve();
    assert_eq!(hook.next(), first);
    // The first answer goes to the daemon that is dead.
    hook.answer(200);
    hook.answer(200);

    daemon.restart();
    let other = daemon.submit_with("p", "callback=hook", "");
    assert_eq!(hook.next().1["id"], other, "one that was answered does not come again");
}

fn a_delivery_that_was_given_up_is_listed_and_can_be_sent_again(backend: Backend) {
    let hook = Hook::start();
    let mut daemon = backend.start(&hook.file(CAT, 0));
    let id = daemon.submit_with("p", "callback=hook", "hello");
    let first = hook.next();
    daemon.wait_pool("p", |pool| pool["callbacks"]["undelivered"] == 1);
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

fn a_new_address_does_not_wait_for_the_old_ones_retry_after(backend: Backend) {
    let hook = Hook::start();
    let old = Mock::start(|_, _| (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "3600")]));
    let daemon = backend.start(&hook.file(CAT, 5).replace(&hook.server.url, &old.url));
    let id = daemon.submit_with("p", "callback=hook", "");
    daemon.wait_log("callback hook is failing");
    daemon.reconfigure(&hook.file(CAT, 5));
    assert_eq!(hook.next().1["id"], id);
}

fn a_callback_that_leaves_the_file_keeps_its_address_and_then_its_outcomes(backend: Backend) {
    let hook = Hook::start();
    let mut daemon = backend.start(&hook.file(CAT, 0));
    let ids = [(); 2].map(|()| daemon.submit_with("p", "callback=hook&delay=1h", ""));
    daemon.reconfigure(&pool("workers = 1", CAT));
    daemon.cancel(&ids[0]).expect(200);
    assert_eq!(hook.next().1["id"], ids[0]);
    hook.answer(200);

    daemon.restart();
    daemon.cancel(&ids[1]).expect(200);
    daemon.reconfigure(&hook.file(CAT, 0));
    assert_eq!(hook.next().1["id"], ids[1]);
}

fn the_count_of_undelivered_outcomes_stays_true_once_their_callback_has_left_the_file(
    backend: Backend,
) {
    let hook = Hook::start();
    let mut daemon = backend.start(&hook.file(CAT, 0));
    let ids = [(); 2].map(|()| daemon.submit_with("p", "callback=hook&delay=1h", ""));
    daemon.cancel(&ids[0]).expect(200);
    daemon.wait_pool("p", |pool| pool["callbacks"]["undelivered"] == 1);
    daemon.reconfigure(&pool("workers = 1", CAT));
    hook.answer(200);
    daemon.wait_pool("p", |pool| pool["callbacks"]["undelivered"] == 0);

    daemon.restart();
    daemon.cancel(&ids[1]).expect(200);
    daemon.wait_pool("p", |pool| pool["callbacks"]["undelivered"] == 1);
}
