//! The metrics, the spec and the dashboard, as other people's tools see them.

use std::process::{Child, Command};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::harness::{Client, Daemon, run, wait_for, wait_until};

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

/// Headless Chromium, driven over WebDriver.
struct Browser {
    driver: Child,
    client: Client,
    session: String,
}

impl Browser {
    fn start(daemon: &Daemon) -> Self {
        let log = std::fs::File::create(daemon.path("driver.log")).unwrap();
        let mut driver = daemon.program("chromedriver");
        let driver = driver.arg("--port=0").env("HOME", daemon.dir()).stdout(log).spawn().unwrap();
        let port = wait_for("chromedriver", || {
            let log = daemon.read("driver.log");
            log.split_once("successfully on port ")?.1.split_once('.')?.0.parse::<u16>().ok()
        });
        let client = Client::Tcp { address: ([127, 0, 0, 1], port).into(), token: None };
        let mut browser = Self { driver, client, session: "/session".into() };
        let flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run \
            --disable-background-networking --disable-component-update --disable-sync";
        let profile = format!("--user-data-dir={}", daemon.path("profile").display());
        let args: Vec<_> = flags.split(' ').chain([&*profile]).collect();
        let wanted = json!({"goog:chromeOptions": {"args": args}});
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session = format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    fn call(&self, path: &str, body: Value) -> Value {
        let reply = self.client.post(&format!("{}{path}", self.session), body.to_string());
        reply.expect(200).json()["value"].take()
    }

    fn devtools(&self, cmd: &str, params: Value) -> Value {
        self.call("/goog/cdp/execute", json!({"cmd": cmd, "params": params}))
    }

    fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    fn wait_text(&self, text: &str) {
        let page = || self.eval("document.body.innerText");
        wait_until(text, || page().as_str().unwrap().contains(text));
    }

    fn element(&self, selector: &str) -> String {
        let found = self.call("/element", json!({"using": "css selector", "value": selector}));
        let id = found.as_object().unwrap().values().next().unwrap();
        format!("/element/{}", id.as_str().unwrap())
    }

    fn click(&self, selector: &str) {
        self.call(&format!("{}/click", self.element(selector)), json!({}));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.client.try_request("DELETE", &self.session, &[], "");
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn the_dashboard_signs_in_follows_a_resize_retries_and_shows_markup_as_text() {
    const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";
    let daemon = Daemon::start(CONFIG);
    let Client::Tcp { address, token: Some(token) } = daemon.tcp() else { unreachable!() };
    let id = daemon.submit_with("mail", "wait=1m&key=%3Ci%3Ekey", MARKUP);
    let browser = Browser::start(&daemon);

    browser.call("/url", json!({"url": format!("http://{address}/")}));
    browser.wait_text("Sign in");
    browser.call(&format!("{}/value", browser.element("#token")), json!({"text": "wrong\n"}));
    browser.wait_text("The token is wrong");
    browser.call("/url", json!({"url": format!("http://{address}/#token={token}")}));
    browser.wait_text("0/2 running");
    assert_eq!(browser.eval("location.hash"), "");

    daemon.write("pool.toml", CONFIG.replace("workers = 2", "workers = 7"));
    browser.wait_text("0/7 running");
    browser.wait_text("workers 2 -> 7");
    wait_until("the reload's marks", || {
        browser.eval("document.querySelectorAll('.reload').length") == 6
    });

    browser.wait_text("key: <i>key");
    browser.click("#tasks summary");
    browser.wait_text(MARKUP);
    assert_eq!(browser.eval("document.querySelectorAll('#tasks :is(img, b, i)').length"), 0);

    // The pictures are left in target/tmp, to be looked at.
    for (name, width, scheme) in [("desktop", 1200, "light"), ("phone", 360, "dark")] {
        let screen =
            json!({"width": width, "height": 1400, "deviceScaleFactor": 1, "mobile": false});
        browser.devtools("Emulation.setDeviceMetricsOverride", screen);
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        browser.devtools("Emulation.setEmulatedMedia", json!({"features": features}));
        let fits = "document.documentElement.scrollWidth <= innerWidth";
        wait_until("the page to fit", || browser.eval(fits) == true);
        let picture = browser.devtools("Page.captureScreenshot", json!({}));
        let picture = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
        std::fs::write(format!("{}/{name}.png", env!("CARGO_TARGET_TMPDIR")), picture).unwrap();
    }

    daemon.write("fixed", "");
    browser.click("#tasks button");
    browser.wait_text("No failed tasks");
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
    let loaded = "performance.getEntriesByType('resource').map(entry => new URL(entry.name).host)";
    let hosts = browser.eval(&format!("[...new Set({loaded})]"));
    assert_eq!(hosts, json!([address.to_string()]));
}
