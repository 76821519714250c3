//! Keys that flood, where only the journal has the rule. The rest are in `behaviour/keys.rs`.

use serde_json::json;

use crate::behaviour::keys::{lines, quiet_keys};
use crate::harness::Daemon;

#[test]
fn lines_of_one_key_keep_to_its_queue_and_evict_none_of_their_own() {
    let daemon = Daemon::start(
        "[pools.p]\nworkers = 1\nqueue_per_key = 3\nwhen_full = 'drop-oldest'\ncommand = ['cat']",
    );
    let input = "a\n".repeat(40);
    assert_eq!(
        daemon.cli_with(&["submit", "p", "--lines", "--wait", "--key=k"], &*input).ok(),
        input
    );
}

#[test]
fn lines_get_past_a_queue_that_a_stalled_key_has_filled() {
    for (when_full, key) in [("reject", "--key=k"), ("drop-oldest", "--key=k"), ("reject", "--")] {
        let daemon = Daemon::start(&format!(
            "[pools.p]\nworkers = 2\nqueue = 5\nwhen_full = '{when_full}'\ncommand = ['cat']"
        ));
        daemon.cli(&["set", r#"p.keys."a.b".rate_per_key"#, "1/h"]).ok();
        daemon.post("/v1/pools/p/batch", lines(vec!["a.b".into(); 6], "x")).expect(200);
        daemon.wait_pool("p", |pool| pool["queued"] == 5 && pool["running"] == 0);
        let ran = daemon.cli_with(&["submit", "p", "--lines", "--wait", key], "a\nb\nc\n");
        assert_eq!(ran.ok(), "a\nb\nc\n");
    }
}

#[test]
fn quiet_keys_get_in_beside_a_flood_under_each_policy_and_after_a_restart() {
    for (when_full, status) in [("block", 429), ("reject", 429), ("drop-oldest", 202)] {
        let config = |more| {
            format!(
                "[pools.p]\nworkers = 0\nqueue = 50\nwhen_full = '{when_full}'\n\
                 submit_timeout = '20ms'\ncommand = ['true']\n{more}"
            )
        };
        let mut daemon = Daemon::start(&config(""));
        daemon.post("/v1/pools/p/batch", lines(vec!["flood".into(); 50], "x")).expect(200);
        daemon.reconfigure(&config("queue_per_key = 10")).expect(200);
        daemon.restart();
        let answer = daemon.post("/v1/pools/p/tasks?key=flood", "x").expect(status).text();
        let cause = r#"key \"flood\" is full: its queued tasks are at queue_per_key"#;
        assert!(status == 202 || answer.contains(cause), "{answer}");

        let answers = daemon.post("/v1/pools/p/batch", quiet_keys(40)).lines();
        assert!(answers.iter().all(|answer| answer["id"].is_string()), "{answers:?}");
        let pool = daemon.pool("p");
        assert_eq!((&pool["queued"], &pool["key_count"]), (&json!(90), &json!(41)));
        assert_eq!(
            (&pool["keys"][0]["key"], &pool["keys"][0]["queued"]),
            (&json!("flood"), &json!(50))
        );
    }
}

#[test]
fn one_key_cannot_take_all_of_backlog_size() {
    let daemon = Daemon::start(
        "[service]\nbacklog_size = '2MiB'\n[pools.p]\nworkers = 0\nfair_keys = true\ncommand = ['true']",
    );
    let payload = "x".repeat(100_000);
    let mut answers = (0..30).map(|_| daemon.post("/v1/pools/p/tasks?key=flood", &payload));
    let refusal = answers.find(|answer| answer.json()["code"] == "full").unwrap().text();
    assert!(refusal.contains("their share of backlog_size"), "{refusal}");
    (0..4).for_each(|_| drop(daemon.submit_with("p", "key=quiet", &payload)));
}
