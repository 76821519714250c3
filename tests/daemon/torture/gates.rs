//! The clients of the gates. Only a stop or a kill may cost one its answer.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use super::run::{POOLS, Run, URL};
use crate::harness::{Client, wait_for};
use crate::ledger::Audit;

/// Starts the body of each request, by which the upstream's ledger knows it.
pub const PREFIX: &str = "request";

pub enum Fate {
    Answered,
    /// The gate said that it did not send the request.
    Refused,
    /// The daemon was stopped or killed meanwhile.
    Unknown,
}

/// Sends one request after another to a pool's gate, until the run is over.
pub fn call(run: &Run, pool: usize) -> Vec<(String, Fate)> {
    let gate = Client::Unix(run.dir.join(format!("{}.sock", POOLS[pool])));
    let reloads = || run.events().get("reloads").copied();
    let mut requests = Vec::new();
    while let Some(life) =
        wait_for("a daemon", || if run.is_over() { Some(None) } else { run.serving().map(Some) })
    {
        let (body, reloads_before) = (format!("{PREFIX}{}", run.number()), reloads());
        // The gate cannot tell the ledger the version: a request that gets its worker just before
        // a swap is sent with the headers from after it.
        let version = run.applied.load(SeqCst).to_string();
        let fate = match gate.try_request("POST", "/", &[("version", &version)], &body) {
            Ok(reply) if reply.status == 200 => {
                assert_eq!(reply.text(), body);
                run.count("requests answered");
                if reloads() != reloads_before {
                    run.count("requests across a reload");
                }
                Fate::Answered
            }
            _ if run.serving() != Some(life) => Fate::Unknown,
            // This pool is sometimes paused, or has no workers.
            Ok(reply) if pool == URL && matches!(reply.status, 429 | 503) => {
                let code = &reply.headers["hotpool-error"];
                assert!(code == "held" || code == "expired", "{reply:?}");
                run.count("requests refused beside a handler");
                sleep(Duration::from_millis(20));
                Fate::Refused
            }
            dropped => panic!("the gate of {} dropped {body}: {dropped:?}", POOLS[pool]),
        };
        requests.push((body, fate));
    }
    requests
}

/// Checks what a client was told against what the upstream saw.
pub fn judge(requests: &[(String, Fate)], audit: &Audit) {
    for (body, fate) in requests {
        let allowed = match fate {
            Fate::Answered => 1..=1,
            Fate::Refused => 0..=0,
            Fate::Unknown => 0..=1,
        };
        let runs = audit.runs.get(body).map_or(0, Vec::len);
        assert!(allowed.contains(&runs), "{body} reached the upstream {runs} times");
    }
}
