//! Checks the outcome of every task against the ledgers, and against what its client was told.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use serde_json::Value;

use super::file::File;
use super::gates;
use super::run::{PROCESS, Run, Told, URL};
use crate::harness::wait_for;
use crate::ledger::{Audit, Ledger};

/// Waits for every task to end, and judges it. Gives the audit of each pool's ledger.
pub fn tasks(run: &Run, file: &File) -> [Audit; 4] {
    let submits = run.told.lock().clone();
    let mut tasks = HashMap::<&str, &Told>::new();
    for told in &submits {
        if let Entry::Occupied(earlier) = tasks.entry(&told.id) {
            let name = |told: &Told| Some((told.pool, told.payload.split_once('@')?.1.to_owned()));
            assert!(told.is_unique && name(told) == name(earlier.get()), "two tasks have one id");
            run.count("merged");
        }
        tasks.insert(&told.id, told);
    }
    // In the order of the submits, so that no single wait is for a whole backlog.
    let latest = submits.iter().filter(|told| std::ptr::eq(tasks[&*told.id], *told));
    let outcomes = Vec::from_iter(latest.map(|told| (told, run.owner.wait(&told.id))));
    let audits = run.ledgers.each_ref().map(Ledger::audit);
    for audit in &audits {
        let is_known = |id: &&String| tasks.contains_key(&***id) || id.starts_with(gates::PREFIX);
        assert_eq!(audit.runs.keys().find(|id| !is_known(id)), None, "no client knows this task");
        names(audit);
    }
    for (told, task) in &outcomes {
        outcome(run, told, task, audits[told.pool].runs.get(&told.id).map_or(&[], |runs| runs));
        kept(run, told, task);
        callback(run, file, told, task);
    }
    audits
}

/// Under one `unique` name, no payload runs after a newer one.
fn names(audit: &Audit) {
    for (name, runs) in audit.groups.iter().filter(|(group, _)| group.starts_with("name")) {
        let number = |payload: &str| payload["good".len()..].split('@').next()?.parse::<u64>().ok();
        let mut runs = Vec::from_iter(runs.iter().map(|(life, it)| (life, number(it).unwrap())));
        // A call that a dying daemon sent may reach the ledger late.
        runs.sort_by_key(|(life, _)| **life);
        let backwards = runs.windows(2).find(|pair| pair[0].1 > pair[1].1);
        assert_eq!(backwards, None, "an older payload of {name} ran after a newer one");
    }
}

/// Checks a task's state and attempts against the lives in which it ran.
fn outcome(run: &Run, told: &Told, task: &Value, runs: &[u32]) {
    let context = format!("{} ran in lives {runs:?}: {task}", told.payload);
    let [bad, slow, busy] = ["bad", "slow", "busy"].map(|kind| told.payload.starts_with(kind));
    let is_repeated = slow || bad && told.pool != URL;
    let attempts = if is_repeated { 1 + told.retries.unwrap_or(1) } else { 1 };
    run.count("tasks");
    if task["state"] == "cancelled" {
        assert!(told.cancelled && !told.retried, "{context}");
        run.count("cancelled");
    } else {
        let state = if bad || slow { "failed" } else { "succeeded" };
        assert!(task["state"] == state && task["attempts"] == attempts, "{context}");
        run.count(state);
        if slow {
            // Its time may be up before it has written to the ledger.
            assert!(task["error"].as_str().unwrap().contains("timed out"), "{context}");
            run.count("timed out");
        } else {
            assert!(runs.len() >= attempts, "{context}");
        }
        if busy {
            run.count("refused by the downstream");
        }
    }
    let most = if told.retried { 2 * attempts } else { attempts };
    for life in runs {
        assert!(runs.iter().filter(|other| *other == life).count() <= most, "{context}");
    }
    if let Some((seen, life)) = &told.outcome {
        assert_eq!(seen, task, "it has two outcomes");
        assert!(runs.iter().all(|run| run <= life), "it ran after it had ended: {context}");
    }
    assert_eq!(task["caller"] == "shop", told.has_token, "{context}");
    let events = [
        (told.has_token, "with a token"),
        (told.retried, "retried in bulk"),
        (runs.len() > most, "run again after a stop or kill"),
    ];
    events.iter().filter(|(happened, _)| *happened).for_each(|(_, event)| run.count(event));
}

/// Checks what is kept of a task: its output, its payload and its log.
fn kept(run: &Run, told: &Told, task: &Value) {
    let get = |part: &str| run.owner.get(&format!("/v1/tasks/{}/{part}", told.id));
    let has_succeeded = task["state"] == "succeeded";
    if has_succeeded {
        assert_eq!(get("output").expect(200).text(), told.payload, "{task}");
    }
    if has_succeeded && told.pool != PROCESS {
        get("payload").expect(409);
    } else {
        assert_eq!(get("payload").expect(200).text(), told.payload, "{task}");
    }
    if has_succeeded && told.pool != URL {
        let lines = get("logs").expect(200).lines();
        let log = String::from_iter(lines.iter().filter_map(|line| line["text"].as_str()));
        assert!(log.contains(&format!("log of {}\n", told.payload)), "{log:?} for {task}");
    }
}

/// An outcome is delivered if the task asked for that, and every delivery says the same.
fn callback(run: &Run, file: &File, told: &Told, task: &Value) {
    let deliveries = || file.deliveries.lock().get(&told.id).cloned();
    if !told.has_callback {
        return assert_eq!(deliveries(), None);
    }
    let deliveries = wait_for(&format!("the callback of {task}"), deliveries);
    for (webhook_id, outcome) in &deliveries {
        assert_eq!(webhook_id, &deliveries[0].0, "{task}");
        for field in ["state", "attempts", "error", "ended_at"] {
            assert_eq!(outcome["task"][field], task[field], "{task}");
        }
        assert!(task["state"] != "succeeded" || outcome["output"] == told.payload, "{outcome}");
    }
    run.count("callbacks");
}
