//! Gates under a total, while the handler or NATS is in trouble.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use hyper::StatusCode;

use super::{Nats, join};
use crate::harness::{Client, Daemon, Mock, wait_until};

fn gate(upstream: &Mock) -> String {
    format!("[pools.p.gate]\nlisten = 'gate.sock'\nupstream = '{}'", upstream.url)
}

fn client(daemon: &Daemon) -> Client {
    Client::Unix(daemon.path("gate.sock"))
}

#[test]
#[ignore = "needs nats-server"]
fn a_gate_beside_a_held_handler_may_use_the_whole_total() {
    let (nats, calls) = (Nats::start(1), Arc::new(AtomicUsize::new(0)));
    let refusing = Mock::start(|_, _| (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "200")]));
    let upstream = Mock::start(move |_, _| {
        calls.fetch_add(1, SeqCst);
        wait_until("six requests at once", || calls.load(SeqCst) >= 6);
    });
    let (url, gate) = (&refusing.url, gate(&upstream));
    let pool = format!("workers = 8\ntotal_workers = 6\nurl = '{url}'\n{gate}");
    let held = join(&nats, &pool);
    held.submit("p", "");
    held.wait_pool("p", |pool| !pool["hold"].is_null());
    let _idle = join(&nats, &pool);
    held.wait_pool("p", |pool| {
        let machines = pool["shared"]["machines"].as_array().unwrap();
        machines.len() == 2 && machines.iter().all(|machine| machine["share"] == 3)
    });
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| _ = client(&held).get("/").expect(200));
        }
    });
}

#[test]
#[ignore = "needs nats-server"]
fn a_gate_with_no_lease_answers_503_until_nats_is_back() {
    let (mut nats, upstream) = (Nats::start(1), Mock::start(|_, _| ()));
    let pool = format!("workers = 8\ntotal_workers = 4\nqueue_timeout = '1h'\n{}", gate(&upstream));
    let mut daemon = join(&nats, &pool);
    client(&daemon).get("/").expect(200);
    nats.kill(0);
    daemon.wait_pool("p", |pool| pool["limit"] == 0);
    assert_eq!(client(&daemon).get("/").expect(503).json()["code"], "held");
    daemon.restart();
    assert_eq!(client(&daemon).get("/").expect(503).json()["code"], "held");
    nats.serve(0, &[]);
    wait_until("a new lease", || client(&daemon).get("/").status == 200);
}
