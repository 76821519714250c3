//! The metrics and the spec, as other people's tools see them.

use std::process::Command;

use crate::harness::{Client, Daemon, run};

const CONFIG: &str = r#"
[service]
listen = "127.0.0.1:0"

[pools.mail]
workers = 2
command = ["sh", "-c", "[ -e fixed ] || { cat >&2; exit 1; }"]
"#;

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics() {
    let daemon = Daemon::start(CONFIG);
    daemon.submit_with("mail", "wait=1m", "a");
    let mut promtool = Command::new("promtool");
    promtool.args(["check", "metrics"]);
    let metrics = daemon.get("/metrics").expect(200).text();
    assert!(metrics.contains("worker_pool_wait_seconds_bucket"), "{metrics}");
    run(promtool, metrics).ok();
}

#[test]
#[ignore = "needs schemathesis"]
fn schemathesis_finds_no_mismatch_with_the_spec() {
    let daemon = Daemon::start(CONFIG);
    let Client::Tcp { address, token: Some(token) } = daemon.tcp() else { unreachable!() };
    let id = daemon.submit_with("mail", "wait=1m", "a");
    // Real names reach the answers behind 404, and no wait outlasts the run.
    let values = format!("'path.pool' = 'mail'\n'path.id' = '{id}'\n'query.wait' = '10ms'");
    // A batch refuses a bad line in that line's answer, under a 200.
    let batch =
        "include-path = '/v1/pools/{pool}/batch'\nchecks.negative_data_rejection.enabled = false";
    daemon.write("schemathesis.toml", format!("[parameters]\n{values}\n[[operations]]\n{batch}\n"));
    daemon.write("hooks.py", include_str!("schemathesis_hooks.py"));
    let mut check = daemon.program("schemathesis");
    check.env("SCHEMATHESIS_HOOKS", "hooks");
    check.args(["run", &format!("http://{address}/openapi.json"), "--seed=7", "--max-examples=30"]);
    check.args(["--header", &format!("Authorization: Bearer {token}")]);
    // The spec cannot say which classes, callbacks, cursors or files are good, and a cancelled
    // task is meant to stay readable.
    check.arg("--exclude-checks=positive_data_acceptance,use_after_free");
    let ran = run(check, "");
    assert_eq!(ran.code, Some(0), "{}{}", ran.stdout, ran.stderr);
}
