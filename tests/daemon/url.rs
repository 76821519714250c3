//! The `url` handler, and the holds that protect a backlog from its downstream.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use axum::response::IntoResponse;
use hyper::StatusCode;
use tokio::net::TcpSocket;

use crate::command::output_of;
use crate::harness::{Daemon, Mock, PATIENCE, wait_until};

const QUICK_RETRIES: &str = "retries = 3\nbackoff = { min = '1ms', max = '10ms' }";

fn config(url: &str, settings: &str) -> String {
    format!("[pools.api]\nurl = '{url}'\n{settings}\n")
}

/// Answers with the status that the payload names.
fn obedient() -> Mock {
    Mock::start(|_, body| (StatusCode::from_bytes(&body).unwrap(), [("location", "/")], "body"))
}

#[test]
fn a_call_carries_the_task_the_trace_and_the_configured_headers() {
    let (tell, calls) = mpsc::channel();
    let mock = Mock::start(move |headers, body| {
        let first = headers["hotpool-attempt"] == "1";
        tell.send(headers).unwrap();
        (if first { StatusCode::BAD_GATEWAY } else { StatusCode::CREATED }, body)
    });
    let headers = "headers = { Authorization = { file = 'key', prefix = 'Bearer ' } }";
    let mut daemon =
        Daemon::new(&config(&mock.url, &format!("workers = 1\n{QUICK_RETRIES}\n{headers}")));
    daemon.write("key", "hush\n");
    daemon.serve();

    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let sent = [("content-type", "image/png"), ("traceparent", trace)];
    let task = daemon.request("POST", "/v1/pools/api/tasks?wait=1m", &sent, b"\xff\x00").json();
    let id = task["id"].as_str().unwrap();
    assert_eq!(daemon.get(&format!("/v1/tasks/{id}/output")).body, b"\xff\x00"[..]);
    for attempt in ["1", "2"] {
        let call = calls.try_recv().unwrap();
        let ours = [("hotpool-task-id", id), ("hotpool-attempt", attempt), ("hotpool-pool", "api")];
        for (name, value) in ours.into_iter().chain(sent).chain([("authorization", "Bearer hush")])
        {
            assert_eq!(call[name], value);
        }
    }
}

#[test]
fn only_statuses_that_may_pass_are_retried_and_a_lone_bad_task_holds_nothing() {
    let mock = obedient();
    let daemon = Daemon::start(&config(&mock.url, &format!("workers = 1\n{QUICK_RETRIES}")));
    for (status, attempts) in [(302, 1), (400, 1), (404, 1), (500, 4), (503, 4)] {
        let id = daemon.submit("api", status.to_string());
        let task = daemon.wait(&id);
        assert_eq!(task["attempts"], attempts, "{task}");
        assert!(task["error"].as_str().unwrap().starts_with(&format!("HTTP {status}")), "{task}");
        assert_eq!(daemon.output(&id), "body");
    }
    assert!(!daemon.log().contains("held"));
}

#[test]
fn with_no_retries_bad_tasks_are_sent_once_and_the_rest_go_on() {
    let (tell, calls) = mpsc::channel();
    let mock = Mock::start(move |_, body| {
        tell.send(()).unwrap();
        StatusCode::from_bytes(&body).unwrap()
    });
    let daemon = Daemon::start(&config(&mock.url, "workers = 0"));
    for status in ["500"; 8].into_iter().chain(["200"; 8]) {
        daemon.submit("api", status);
    }
    daemon.reconfigure(&config(&mock.url, "workers = 1")).expect(200);
    let pool = daemon.wait_pool("api", |pool| pool["totals"]["succeeded"] == 8);
    assert!(pool["totals"]["failed"] == 8 && pool["hold"].is_null(), "{pool}");
    assert_eq!(calls.try_iter().count(), 16);
}

/// A socket that is bound but not listening, so that connections are refused and no one else can
/// take the port, and its url.
fn refusing() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}/?key=hush", socket.local_addr().unwrap());
    (socket, url)
}

#[test]
fn with_no_retries_refused_connections_fail_none_of_a_backlog() {
    let (_socket, url) = refusing();
    let daemon = Daemon::start(&config(&url, "workers = 0"));
    daemon.post("/v1/pools/api/batch", "{\"payload\":\"200\"}\n".repeat(10)).expect(200);
    daemon.reconfigure(&config(&url, "workers = 2")).expect(200);
    daemon.wait_log("held: cannot connect");
    let good = obedient();
    daemon.reconfigure(&config(&good.url, "workers = 2")).expect(200);
    let pool = daemon.get(&format!("/v1/pools/api?wait={}s", PATIENCE.as_secs())).json();
    assert_eq!(pool["totals"]["succeeded"], 10, "{pool}");
}

#[test]
fn refused_connections_hold_a_pool_whose_tasks_come_one_at_a_time() {
    let (_socket, url) = refusing();
    let daemon = Daemon::start(&config(&url, "workers = 1"));
    for _ in 0..4 {
        assert_eq!(daemon.wait(&daemon.submit("api", ""))["state"], "failed");
    }
    daemon.submit("api", "");
    let pool =
        daemon.wait_pool("api", |pool| pool["hold"].is_object() || pool["totals"]["failed"] == 5);
    assert_eq!(pool["totals"]["failed"], 4, "{pool}");
}

#[test]
fn queue_timeout_ends_tasks_that_keep_going_back_to_the_queue() {
    let (_socket, url) = refusing();
    let settings = format!("workers = 1\nqueue_timeout = '2s'\n{QUICK_RETRIES}");
    let daemon = Daemon::start(&config(&url, &settings));
    daemon.post("/v1/pools/api/batch", "{\"payload\":\"\"}\n".repeat(2)).expect(200);
    let pool = daemon.get(&format!("/v1/pools/api?wait={}s", PATIENCE.as_secs())).json();
    assert_eq!(pool["totals"]["expired"], 2, "{pool}");
}

#[test]
fn a_connection_is_kept_alive_and_an_endless_reply_is_cut() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let daemon = Daemon::start(&config(&url, "workers = 1\nmax_output = 10"));
    std::thread::spawn(move || {
        for (connection, stream) in listener.incoming().enumerate() {
            let mut stream = stream.unwrap();
            std::thread::spawn(move || {
                for line in BufReader::new(stream.try_clone()?).lines() {
                    match line?.as_str() {
                        "short" => write!(
                            stream,
                            "HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\n{connection:3}"
                        )?,
                        "endless" => {
                            write!(stream, "HTTP/1.1 200 OK\r\n\r\n")?;
                            std::io::copy(&mut std::io::repeat(b'y'), &mut stream)?;
                        }
                        _ => {}
                    }
                }
                std::io::Result::Ok(())
            });
        }
    });
    let call = || output_of(&daemon, "api", "short\n");
    assert!((0..5).any(|_| call() == call()), "every call had a new connection");
    let id = daemon.submit("api", "endless\n");
    assert_eq!(daemon.wait(&id)["output_cut"], true);
    assert_eq!(daemon.output(&id), "yyyyyyyyyy");
}

#[test]
fn retry_after_holds_the_whole_pool_up_to_max_hold_and_costs_no_retry() {
    let ((tell, calls), first) = (mpsc::channel(), AtomicBool::new(true));
    let mock = Mock::start(move |_, _| {
        tell.send(Instant::now()).unwrap();
        match first.swap(false, SeqCst) {
            true => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "86400")]).into_response(),
            false => ().into_response(),
        }
    });
    let daemon = Daemon::start(&config(&mock.url, "workers = 4\nmax_hold = '1s'"));
    let first = daemon.submit("api", "");
    daemon.wait_log("held: HTTP 429 Too Many Requests with Retry-After");
    output_of(&daemon, "api", "");
    assert_eq!(daemon.wait(&first)["state"], "succeeded");
    let refused_at = calls.recv().unwrap();
    assert!(calls.try_iter().all(|call| (call - refused_at).as_secs() >= 1));
}

/// Queues 10,000 tasks, lets them loose on a downstream that is down, and brings it back.
fn survives_an_outage<T>(url: &str, cause: &str, recover: impl FnOnce() -> T) {
    let settings = |workers| format!("workers = {workers}\nqueue = 10000\n{QUICK_RETRIES}");
    let daemon = Daemon::start(&config(url, &settings(0)));
    daemon.post("/v1/pools/api/batch", "{\"payload\":\"x\"}\n".repeat(10_000)).expect(200);
    daemon.reconfigure(&config(url, &settings(16))).expect(200);
    // The first wave, and then some probes.
    let pool = daemon.wait_pool("api", |pool| {
        let reason = pool["hold"]["reason"].as_str().unwrap_or_default();
        reason.rsplit(' ').nth(1).and_then(|count| count.parse().ok()).is_some_and(|n: u32| n > 21)
    });
    assert!(pool["hold"]["reason"].as_str().unwrap().contains(cause), "{pool}");
    daemon.wait_pool("api", |pool| pool["limit"] == 1);
    assert!(!pool.to_string().contains("hush"), "{pool}");

    let _server = recover();
    let pool = daemon.get(&format!("/v1/pools/api?wait={}s", PATIENCE.as_secs())).json();
    assert!(pool["totals"]["succeeded"] == 10_000 && pool["hold"].is_null(), "{pool}");
}

#[test]
fn ten_thousand_tasks_survive_a_downstream_that_refuses_connections() {
    let (socket, url) = refusing();
    survives_an_outage(&url, "Connection refused", || {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let app = axum::Router::new().fallback(async |_: bytes::Bytes| ());
        runtime.spawn(async { axum::serve(socket.listen(128).unwrap(), app).await });
        runtime
    });
}

#[test]
fn ten_thousand_tasks_survive_a_downstream_that_answers_503() {
    let up = Arc::new(AtomicBool::new(false));
    let is_up = up.clone();
    let mock = Mock::start(move |_, _| match is_up.load(SeqCst) {
        true => StatusCode::OK,
        false => StatusCode::SERVICE_UNAVAILABLE,
    });
    survives_an_outage(&mock.url, "HTTP 503", || up.store(true, SeqCst));
}

#[test]
fn a_new_url_ends_the_hold_of_the_old_one() {
    let busy = Mock::start(|_, _| (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "300")]));
    let daemon = Daemon::start(&config(&busy.url, "workers = 1"));
    let id = daemon.submit("api", "200");
    wait_until("the hold", || daemon.pool("api")["hold"].is_object());
    let good = obedient();
    daemon.reconfigure(&config(&good.url, "workers = 1")).expect(200);
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}
