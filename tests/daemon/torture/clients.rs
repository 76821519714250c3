//! What the clients of the API do. None waits long for a task to run, since its pool may be paused.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::file::SHOP_SECRET;
use super::run::{POOLS, Run, Told, URL, insist};
use crate::harness::wait_for;

/// Does one thing with one pool, and adds what it was told to the run.
pub fn errand(run: &Run, client: usize, seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut errand = Errand { run, pool: random.usize(..=URL), random };
    let told = match errand.random.u8(..16) {
        0 => errand.batch().1.into_iter().map(|told| errand.look_or_cancel(told)).collect(),
        1 => errand.bulk(),
        2 => errand.unique(client),
        _ => Vec::from_iter(errand.single().map(|told| errand.look_or_cancel(told))),
    };
    run.told.lock().extend(told);
}

struct Errand<'a> {
    run: &'a Run,
    pool: usize,
    random: Rng,
}

impl Errand<'_> {
    fn path(&self, rest: &str) -> String {
        format!("/v1/pools/{}/{rest}", POOLS[self.pool])
    }

    fn draft(&self, kind: &str) -> Told {
        Told { pool: self.pool, payload: format!("{kind}{}", self.run.number()), ..Told::default() }
    }

    fn good_or_bad(&mut self) -> &'static str {
        if self.random.u8(..10) == 0 { "bad" } else { "good" }
    }

    /// Gives the task its id, unless its key has no room.
    fn submit(&self, told: Told, query: &str) -> Option<Told> {
        let (run, path) = (self.run, self.path(&format!("tasks?{query}")));
        let reply = insist(|| {
            let client =
                if told.has_token { run.with_token(SHOP_SECRET)? } else { run.owner.clone() };
            let headers = [("idempotency-key", &*told.payload)];
            client.try_request("POST", &path, &headers, &told.payload).ok()
        });
        if reply.status == 429 && query.contains("key=a") {
            assert!(reply.text().contains("queue_per_key"), "{reply:?}");
            run.count("refused for a key");
            return None;
        }
        let id = reply.json()["id"].as_str().unwrap_or_else(|| panic!("{reply:?}")).into();
        Some(Told { id, ..told })
    }

    /// One task, with a choice of options.
    fn single(&mut self) -> Option<Told> {
        let kind = match self.random.u8(..20) {
            0 => "slow",
            1 if self.pool == URL => "busy",
            _ => self.good_or_bad(),
        };
        let mut told = self.draft(kind);
        let mut query = vec![self.random.choice(["", "", "class=urgent", "delay=30ms"]).unwrap()];
        if let Some(key) = self.random.choice([None, None, Some("a"), Some("b")]).unwrap() {
            told.payload += &format!("@{key}");
            query.push(if key == "a" { "key=a&submit_timeout=0s" } else { "key=b" });
        }
        told.retries = self.random.choice([None, None, Some(0), Some(2)]).unwrap();
        let retries = told.retries.map(|retries| format!("retries={retries}"));
        (told.has_callback, told.has_token) = (self.random.u8(..5) == 0, self.random.u8(..5) == 0);
        query.extend(retries.as_deref());
        query.extend(told.has_callback.then_some("callback=hook"));
        query.extend((kind == "slow").then_some("timeout=30ms"));
        self.submit(told, &query.join("&"))
    }

    /// Four tasks in one request, and their label.
    fn batch(&mut self) -> (String, Vec<Told>) {
        let label = format!("batch{}", self.run.number());
        let drafts = [(); 4].map(|()| self.good_or_bad()).map(|kind| self.draft(kind));
        let body = String::from_iter(drafts.iter().map(|Told { payload, .. }| {
            let line = json!({"payload": payload, "idempotency_key": payload, "labels": [label]});
            format!("{line}\n")
        }));
        let ids = wait_for("a batch to be taken whole", || {
            let lines = self.run.insist("POST", &self.path("batch"), &body).lines();
            let ids = Vec::from_iter(lines.iter().filter_map(|it| Some(it["id"].as_str()?.into())));
            (ids.len() == drafts.len()).then_some(ids)
        });
        (label, drafts.into_iter().zip(ids).map(|(told, id)| Told { id, ..told }).collect())
    }

    /// Cancels a batch by its label, and may then put back what that ended.
    fn bulk(&mut self) -> Vec<Told> {
        let (run, (label, mut batch)) = (self.run, self.batch());
        self.before_cancel(&mut batch);
        wait_for("a bulk cancel to end its tasks", || {
            let path = self.path(&format!("cancel?label={label}&wait=10s"));
            (run.insist("POST", &path, "").expect(200).json()["stopping"] == 0).then_some(())
        });
        run.count("bulk cancels");
        let found = run.insist("GET", &format!("/v1/tasks?label={label}"), "").expect(200).json();
        let found = found["tasks"].as_array().unwrap();
        let ids = BTreeSet::from_iter(found.iter().map(|task| task["id"].as_str().unwrap()));
        assert_eq!(ids, batch.iter().map(|told| &*told.id).collect(), "the search for {label}");
        let retries = self.random.bool();
        for told in &mut batch {
            let (task, life) = self.ask("GET", &told.id).expect("a task escaped a bulk cancel");
            told.retried = retries && task["state"] == "cancelled";
            told.outcome = (!told.retried).then_some((task, life));
        }
        if retries {
            wait_for("a bulk retry to put all back", || {
                let path = self.path(&format!("retry?label={label}&state=cancelled"));
                (run.insist("POST", &path, "").expect(200).json()["remaining"] == 0).then_some(())
            });
        }
        batch
    }

    /// Three submits under a name that is this client's own, so that their order is known.
    fn unique(&mut self, client: usize) -> Vec<Told> {
        let submits = (0..3).map(|_| {
            sleep(Duration::from_millis(self.random.u64(..15)));
            let mut told = Told { is_unique: true, ..self.draft("good") };
            told.payload += &format!("@name{client}");
            self.run.count("unique submits");
            self.submit(told, &format!("unique=name{client}")).unwrap()
        });
        submits.collect()
    }

    fn look_or_cancel(&mut self, mut told: Told) -> Told {
        if self.random.u8(..8) == 0 {
            self.before_cancel(std::slice::from_mut(&mut told));
            told.outcome = self.ask("DELETE", &told.id);
        } else if self.random.u8(..3) == 0 {
            self.run.insist("GET", &format!("/v1/tasks/{}/logs", told.id), "").expect(200);
            told.outcome = self.ask("GET", &told.id);
        }
        told
    }

    /// Gives the tasks a chance to start, and tells the ledger that they may never end.
    fn before_cancel(&mut self, tasks: &mut [Told]) {
        sleep(Duration::from_millis(self.random.u64(..20)));
        for told in tasks {
            self.run.ledgers[self.pool].note(format!("cancel {}", told.id));
            told.cancelled = true;
        }
    }

    /// The task if it ends in a moment, and the daemon's life by then.
    fn ask(&self, method: &str, id: &str) -> Option<(Value, u32)> {
        let reply = self.run.insist(method, &format!("/v1/tasks/{id}?wait=60ms"), "");
        assert!(matches!(reply.status, 200 | 202), "{id} is lost: {reply:?}");
        Some((reply.json(), self.run.life())).filter(|(task, _)| task["ended_at"].is_string())
    }
}
