//! A token that may only submit sees its own tasks, and nobody else's.

use serde_json::json;

use super::backend::{Backend, CAT, Fixture, TASKS, pool};
use crate::access::support::{LISTEN, token, write_secrets};
use crate::harness::Client;

on_both_backends! {
    a_submitter_sees_only_its_own_tasks_before_and_after_a_restart,
    an_idempotency_key_belongs_to_its_token,
}

fn start(backend: Backend) -> Fixture {
    let submitters = ["a", "b"].map(|name| token(name, &["submit"], None)).concat();
    let (reader, p) = (token("c", &["read"], Some(&["q"])), pool("workers = 2", CAT));
    let q = p.replace("pools.p", "pools.q");
    let mut daemon = backend.prepare(&format!("{LISTEN}\n{submitters}{reader}{p}{q}"));
    write_secrets(&daemon, ["a", "b", "c"]);
    daemon.serve();
    daemon
}

fn a_submitter_sees_only_its_own_tasks_before_and_after_a_restart(backend: Backend) {
    let mut daemon = start(backend);
    let submit = |client: Client| {
        let ended = client.submit_with("q", "wait=1m&label=l&key=k", "ended");
        [client.submit_all([json!({"payload": "waits", "delay": "1h"})]).remove(0), ended]
    };
    let [a, b, owner] = [daemon.holder("a"), daemon.holder("b"), daemon.tcp()].map(submit);
    for _ in 0..2 {
        let client = daemon.holder("a");
        assert_eq!(sorted(client.list("")), sorted(a.to_vec()));
        assert_eq!(client.list("pool=q"), a[1..]);
        let count = |client: &Client, query: &str| {
            client.get(&format!("/v1/tasks?count=true&{query}")).json()["count"]["total"].clone()
        };
        for filter in ["label=l", "key=k", "label=l&key=k&since=1h", "state=succeeded"] {
            assert_eq!((client.list(filter), count(&client, filter)), (a[1..].to_vec(), json!(1)));
        }
        assert_eq!([count(&client, ""), count(&daemon.holder("c"), "")], [2, 3]);
        assert_eq!(client.get(&format!("/v1/tasks/{}/payload", a[0])).text(), "waits");
        assert_eq!(client.output(&a[1]), "ended");
        assert_eq!(daemon.task(&a[0])["caller"], "a");
        // Nothing is waited for, which would itself show that the task exists.
        for id in b.iter().chain(&owner) {
            for path in ["?wait=1h", "/output?wait=1h", "/payload", "/logs?follow=true"] {
                client.get(&format!("/v1/tasks/{id}{path}")).expect(404);
            }
        }
        let asked = json!({"ids": [b[0], a[1], b[1], owner[0]], "output": true}).to_string();
        let outcomes = client.post("/v1/outcomes", asked).lines();
        let known =
            outcomes.iter().map(|line| !line["task"].is_null() || line["output"].is_string());
        assert_eq!(Vec::from_iter(known), [false, true, false, false]);
        let in_q = [&a, &b, &owner].map(|ids| ids[1].clone());
        assert_eq!(sorted(daemon.holder("c").list("")), sorted(in_q.to_vec()));
        daemon.holder("c").get("/v1/tasks?pool=p").expect(403);
        daemon.restart();
    }
}

fn sorted(mut ids: Vec<String>) -> Vec<String> {
    ids.sort();
    ids
}

fn an_idempotency_key_belongs_to_its_token(backend: Backend) {
    let daemon = start(backend);
    let submit = |client: &Client, payload: &str| {
        let reply = client.request("POST", TASKS, &[("idempotency-key", "order-1")], payload);
        reply.json()["id"].as_str().unwrap_or_else(|| panic!("{reply:?}")).to_owned()
    };
    let (a, b) = (daemon.holder("a"), daemon.holder("b"));
    let ids = [submit(&a, "same"), submit(&b, "same"), submit(&daemon, "other")];
    assert!(ids[0] != ids[1] && ids[0] != ids[2] && ids[1] != ids[2]);
    assert_eq!(submit(&a, "same"), ids[0]);
    assert_eq!(b.submit_all([json!({"payload": "same", "idempotency_key": "order-1"})]), ids[1..2]);
}
