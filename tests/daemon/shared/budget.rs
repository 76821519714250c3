//! Submitters that wait for room in a shared backlog.

use std::io::Write;

use super::{Nats, TASKS, file, join};
use crate::harness::read_reply;

#[test]
#[ignore = "needs nats-server"]
fn large_submits_wait_for_room_beyond_the_budget_and_wait_bounds_that() {
    const WAITERS: u8 = 60;
    let (nats, pool) = (Nats::start(1), "submit_timeout = '1h'\ncommand = ['cat']\n");
    let daemon = join(&nats, &format!("workers = 0\nqueue = 1\n{pool}"));
    daemon.submit_with("p", "wait=0s", "fills the queue");
    daemon.post(&format!("{TASKS}?wait=20ms"), "first in line").expect(429);

    let payload = |number: u8| vec![number; 900_000];
    let wait = |number| {
        let mut stream = daemon.connect();
        write!(stream, "POST {TASKS} HTTP/1.0\r\ncontent-length: 900000\r\n\r\n").unwrap();
        stream.write_all(&payload(number)).unwrap();
        stream
    };
    let waiting = Vec::from_iter((0..WAITERS).map(wait));
    daemon.wait_pool("p", |pool| pool["blocked"] == WAITERS);
    daemon.post(&format!("{TASKS}?wait=20ms"), "last in line").expect(429);

    daemon.reconfigure(&file(&nats, &format!("workers = 2\n{pool}"))).expect(200);
    for (number, mut stream) in (0..).zip(waiting) {
        let reply = read_reply(&mut stream);
        let task: serde_json::Value =
            serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
        let output = format!("/v1/tasks/{}/output?wait=1m", task["id"].as_str().unwrap());
        assert!(daemon.get(&output).expect(200).body == payload(number));
    }
}
