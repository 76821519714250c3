//! A task's input and labels, and finding and counting tasks by them.

use serde_json::{Value, json};

use super::backend::{BROKEN, Backend, CAT, TASKS, gated, pool};
use crate::harness::Client;

on_both_backends! {
    a_task_shows_its_input_for_as_long_as_its_payload_is_kept,
    keep_payload_keeps_that_of_a_task_that_succeeded,
    every_filter_lists_and_counts_the_tasks_that_match_and_no_others,
    labels_are_checked_and_a_filter_that_is_not_understood_is_refused,
    inputs_and_labels_stay_text_in_the_terminal,
}

impl Client {
    #[track_caller]
    pub fn count(&self, query: &str) -> u64 {
        // A shared pool is counted for a limited time, in which a busy machine may not get through.
        crate::harness::wait_for("an exact count", || {
            let page =
                self.get(&format!("/v1/tasks?count=true&limit=1&{query}")).expect(200).json();
            page["count"]["total"].as_u64().filter(|_| page["count"]["exact"] == true)
        })
    }
}

fn a_task_shows_its_input_for_as_long_as_its_payload_is_kept(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 0"));
    let large = ["é".repeat(5000).as_bytes(), b"\xff\0"].concat();
    let payloads =
        [(&b"small"[..], "small".to_owned()), (b"", String::new()), (&large, "é".repeat(200))];
    let ids = payloads.each_ref().map(|(payload, input)| {
        let task = daemon.post(TASKS, payload).expect(202).json();
        assert_eq!(task["input"], *input);
        task["id"].as_str().unwrap().to_owned()
    });
    let are_kept = |daemon: &Client| {
        let page = daemon.get("/v1/tasks").json();
        for (id, (payload, input)) in ids.iter().zip(&payloads) {
            let listed = page["tasks"].as_array().unwrap().iter().find(|task| task["id"] == *id);
            assert_eq!([&daemon.task(id)["input"], &listed.unwrap()["input"]], [&json!(input); 2]);
            assert_eq!(daemon.get(&format!("/v1/tasks/{id}/payload")).expect(200).body, payload);
        }
    };
    are_kept(&daemon);
    daemon.reconfigure(&gated("workers = 1"));
    daemon.wait_state(&ids[0], "running");
    are_kept(&daemon);
    daemon.post("/v1/pools/p/cancel?wait=1m", "").expect(200);
    daemon.reconfigure(&pool("workers = 1", BROKEN));
    daemon.restart();
    are_kept(&daemon);
    assert_eq!(daemon.cli(&["show", &ids[0], "--payload"]).ok(), "small");
    assert_eq!(daemon.post(&format!("{TASKS}?wait=1m"), "bad").json()["input"], "bad");

    daemon.write("fixed", "");
    assert_eq!(daemon.retry(&ids[0]).expect(202).json()["input"], "small");
    assert_eq!(daemon.wait(&ids[0]).get("input"), None);
    let refusal = daemon.get(&format!("/v1/tasks/{}/payload", ids[0])).expect(409);
    assert!(refusal.text().contains("keep_payload"));
    assert!(!daemon.log().contains("small") && !daemon.status().to_string().contains("small"));
}

fn keep_payload_keeps_that_of_a_task_that_succeeded(backend: Backend) {
    let mut daemon = backend.start(&pool("workers = 1\nkeep_payload = true", CAT));
    let payloads = ["small".to_owned(), "x".repeat(10_000)];
    let ids = payloads.each_ref().map(|payload| daemon.submit("p", payload));
    assert_eq!(daemon.wait(&ids[1])["input"], "x".repeat(200));
    daemon.reconfigure(&pool("workers = 1", CAT));
    let later = daemon.submit("p", "later");
    assert_eq!(daemon.wait(&later).get("input"), None);
    daemon.restart();
    for (id, payload) in ids.iter().zip(payloads) {
        assert_eq!(daemon.get(&format!("/v1/tasks/{id}/payload")).expect(200).text(), payload);
        daemon.retry(id).expect(409);
    }
}

fn every_filter_lists_and_counts_the_tasks_that_match_and_no_others(backend: Backend) {
    let handler = r#"command = ["sh", "-c", 'exit "$(cat)"']"#;
    let mut daemon = backend.start(&pool("workers = 1", handler));
    let mut random = fastrand::Rng::with_seed(15);
    let mut submit = |daemon: &Client, count: usize, delays: [&str; 2]| {
        let line = |_| {
            let labels = Vec::from_iter(["a", "b & c"].into_iter().filter(|_| random.bool()));
            let key = random.choice([Some("a"), Some("k"), None]);
            let (payload, delay) = (random.choice(["0", "3"]), random.choice(delays));
            json!({ "payload": payload, "labels": labels, "key": key, "delay": delay })
        };
        daemon.submit_all(Vec::from_iter((0..count).map(line)))
    };
    let mut ids = submit(&daemon, 16, ["0s"; 2]);
    ids.iter().for_each(|id| drop(daemon.wait(id)));
    daemon.reconfigure(&pool("workers = 0", handler));
    for _ in 0..3 {
        ids.extend(submit(&daemon, 4, ["0s", "1h"]));
    }
    daemon.cancel(&ids[17]).expect(200);
    daemon.retry(ids.iter().find(|id| daemon.task(id)["state"] == "failed").unwrap()).expect(202);

    let all = Vec::from_iter(ids.iter().map(|id| daemon.task(id)));
    let time = |task: &Value| {
        task["ended_at"].as_str().or(task["accepted_at"].as_str()).unwrap().to_owned()
    };
    let mut check = |daemon: &Client| {
        for _ in 0..40 {
            let state = ["", "failed", "queued", "scheduled", "succeeded,cancelled,queued"];
            let state = random.choice(state).unwrap();
            let [label, key] =
                [["", "a", "b & c"], ["", "a", "k"]].map(|all| random.choice(all).unwrap());
            let [since, until] = [(); 2].map(|()| {
                Some(time(random.choice(&all).unwrap()))
                    .filter(|_| random.u8(..3) == 0)
                    .unwrap_or_default()
            });
            let matches = |task: &&Value| {
                let labels = task["labels"].as_array().cloned().unwrap_or_default();
                (state.is_empty() || state.contains(task["state"].as_str().unwrap()))
                    && (label.is_empty() || labels.contains(&json!(label)))
                    && (key.is_empty() || task["key"] == key)
                    && since <= time(task)
                    && (until.is_empty() || time(task) < until)
            };
            let expected = all.iter().filter(matches).map(|task| task["id"].as_str().unwrap());
            let mut expected = Vec::from_iter(expected);
            let mut pairs = vec![
                ("state", state),
                ("label", label),
                ("key", key),
                ("since", &since),
                ("until", &until),
            ];
            pairs.retain(|(_, value)| !value.is_empty());
            let query = serde_urlencoded::to_string(pairs).unwrap();
            let mut listed = daemon.list(&query);
            listed.sort();
            expected.sort();
            assert_eq!(listed, expected, "{query}");
            assert_eq!(daemon.count(&query), expected.len() as u64, "{query}");
        }
    };
    check(&daemon);
    daemon.restart();
    check(&daemon);
    assert_eq!(daemon.cli(&["list", "--count", "--since", "1h"]).ok(), "28\n");
    assert_eq!(daemon.cli(&["list", "--count", "--until", "1h"]).ok(), "0\n");
}

fn labels_are_checked_and_a_filter_that_is_not_understood_is_refused(backend: Backend) {
    let daemon = backend.start(&gated("workers = 0"));
    let id = daemon.submit_with("p", "label=b&key=label&label=a%26&label=b", "");
    assert_eq!(
        (&daemon.task(&id)["labels"], &daemon.task(&id)["key"]),
        (&json!(["b", "a&"]), &json!("label"))
    );
    let nine = String::from_iter((0..9).map(|n| format!("label={n}&")));
    for (query, status) in
        [(&*nine, 422), ("label=", 422), (&format!("label={}", "x".repeat(257)), 413)]
    {
        daemon.post(&format!("{TASKS}?{query}"), "").expect(status);
    }
    for query in ["lable=a", "label=", "state=", "state=queued,nonsense", "since=yesterday"] {
        daemon.get(&format!("/v1/tasks?{query}")).expect(400);
        daemon.post(&format!("/v1/pools/p/cancel?{query}"), "").expect(400);
    }
    daemon.post("/v1/pools/p/cancel", "label=other").expect(400);
    daemon.post("/v1/pools/p/cancel?state=failed", "").expect(422);
    daemon.post("/v1/pools/p/retry?state=succeeded", "").expect(422);
    assert_eq!(daemon.count("state=queued"), 1);
}

fn inputs_and_labels_stay_text_in_the_terminal(backend: Backend) {
    let daemon =
        backend.start(&pool("workers = 1", r#"command = ["sh", "-c", "cat >&2; exit 1"]"#));
    let label = "\x1b]0;title\x07'\u{9b}2J\u{202e}\n";
    let ran =
        daemon.cli_with(&["submit", "p", "--label", label], &b"\x1b[2J\r\0\xff\xc2\x9b<b>"[..]);
    let id = ran.ok().trim().to_owned();
    daemon.wait(&id);
    for args in [&["list"][..], &["list", "--json"], &["show", &id], &["wait", "--label", label]] {
        let ran = daemon.cli(args);
        let shown = ran.stdout + &ran.stderr;
        assert!(shown.contains("title") && shown.contains("2J"), "{args:?}: {shown}");
        let is_active = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
        assert!(!shown.contains(is_active), "{args:?}: {shown:?}");
    }
    assert_eq!(daemon.cli(&["list", "--label", label]).ok().lines().count(), 2);
}
