//! Headless Chromium, driven over WebDriver.

use std::process::Child;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::harness::{Client, Daemon, PATIENCE, wait_for};

/// Fails, with its payload on stderr, until a file `fixed` exists.
pub const FAILING: &str = r#"command = ["sh", "-c", "[ -e fixed ] || { cat >&2; exit 1; }"]"#;

/// A file with these pools, whose daemon listens on TCP.
pub fn file(pools: &str) -> String {
    format!("[service]\nlisten = '127.0.0.1:0'\n{pools}\n")
}

/// The selector of a task's row.
pub fn row(id: &str) -> String {
    format!("#tasks [data-key='{id}']")
}

pub fn tile(pool: &str) -> String {
    format!("#pools [data-key='{pool}']")
}

pub struct Browser {
    driver: Child,
    client: Client,
    session: String,
}

impl Browser {
    pub fn start(daemon: &Daemon) -> Self {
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
        let wanted =
            json!({"goog:chromeOptions": {"args": args}, "unhandledPromptBehavior": "ignore"});
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session = format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser.resize(1200, 900);
        browser
    }

    /// A browser that has signed in, and gone to a view such as `pool=p&state=queued`.
    pub fn signed_in(daemon: &Daemon, view: &str) -> Self {
        let browser = Self::start(daemon);
        browser.open(daemon.cli(&["dashboard"]).ok().trim());
        browser.wait_text("#board", "Running");
        if !view.is_empty() {
            browser.go(view);
        }
        browser
    }

    #[track_caller]
    pub fn call(&self, path: &str, body: Value) -> Value {
        let reply = self.client.post(&format!("{}{path}", self.session), body.to_string());
        reply.expect(200).json()["value"].take()
    }

    pub fn devtools(&self, cmd: &str, params: Value) -> Value {
        self.call("/goog/cdp/execute", json!({"cmd": cmd, "params": params}))
    }

    pub fn open(&self, url: &str) {
        self.call("/url", json!({ "url": url }));
    }

    pub fn go(&self, view: &str) {
        self.open(self.eval(&format!("new URL('#{view}', location).href")).as_str().unwrap());
    }

    pub fn resize(&self, width: u32, height: u32) {
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
    }

    /// Makes each request take at least so many milliseconds, at 400 kbit/s.
    pub fn slow_link(&self, latency: u32) {
        let link = json!({"offline": false, "latency": latency, "downloadThroughput": 50_000, "uploadThroughput": 50_000});
        self.devtools("Network.enable", json!({}));
        self.devtools("Network.emulateNetworkConditions", link);
    }

    /// The value of an expression, in which `$` and `$$` select elements.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        let helpers = "const $ = (s) => document.querySelector(s), $$ = (s) => [...document.querySelectorAll(s)]";
        self.call(
            "/execute/sync",
            json!({"script": format!("{helpers}; return {expression}"), "args": []}),
        )
    }

    #[track_caller]
    pub fn wait(&self, condition: &str) {
        let deadline = Instant::now() + PATIENCE;
        while self.eval(&format!("Boolean({condition})")) != true {
            assert!(
                Instant::now() < deadline,
                "gave up on {condition}, in:\n{}",
                self.text("body")
            );
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }

    fn text_of(selector: &str) -> String {
        format!(
            "$$({}).filter((it) => it.checkVisibility()).map((it) => it.innerText).join('\\n')",
            json!(selector)
        )
    }

    /// The text that can be seen in all that match.
    pub fn text(&self, selector: &str) -> String {
        self.eval(&Self::text_of(selector)).as_str().unwrap().into()
    }

    #[track_caller]
    pub fn wait_text(&self, selector: &str, text: &str) {
        self.wait(&format!("{}.includes({})", Self::text_of(selector), json!(text)));
    }

    /// Whether its top left corner is on the screen.
    pub fn is_in_view(&self, selector: &str) -> bool {
        let top = format!("$({}).getBoundingClientRect().top", json!(selector));
        self.eval(&format!("{top} >= 0 && {top} < innerHeight - 20")) == true
    }

    #[track_caller]
    fn element(&self, selector: &str) -> String {
        self.wait(&format!("$({})?.checkVisibility()", json!(selector)));
        let found = self.call("/element", json!({"using": "css selector", "value": selector}));
        let id = found.as_object().unwrap().values().next().unwrap();
        format!("/element/{}", id.as_str().unwrap())
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.call(&format!("{}/click", self.element(selector)), json!({}));
    }

    #[track_caller]
    pub fn type_in(&self, selector: &str, text: &str) {
        self.call(&format!("{}/value", self.element(selector)), json!({ "text": text }));
    }

    /// Presses a key, by its code in WebDriver, wherever the focus is.
    pub fn press(&self, key: char) {
        let strokes = ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        self.call(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": strokes}]}),
        );
    }

    /// Scrolls to an element, and gives the point at its middle.
    pub fn aim(&self, selector: &str) -> [f64; 2] {
        self.element(selector);
        let it = format!("$({})", json!(selector));
        self.eval(&format!("{it}.scrollIntoView({{block: 'center'}})"));
        let area = self.eval(&format!("{it}.getBoundingClientRect().toJSON()"));
        let side = |name: &str| area[name].as_f64().unwrap();
        [side("x") + side("width") / 2.0, side("y") + side("height") / 2.0]
    }

    pub fn point_at(&self, [x, y]: [f64; 2]) {
        self.devtools("Input.dispatchMouseEvent", json!({"type": "mouseMoved", "x": x, "y": y}));
    }

    /// Clicks whatever is there. `count` is 2 for the second half of a double click.
    pub fn click_at(&self, [x, y]: [f64; 2], count: u32) {
        for kind in ["mousePressed", "mouseReleased"] {
            let event =
                json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": count});
            self.devtools("Input.dispatchMouseEvent", event);
        }
    }

    /// Says yes to the page's question, and gives that.
    pub fn confirm(&self) -> String {
        let path = format!("{}/alert/text", self.session);
        let question =
            wait_for("a question", || Some(self.client.get(&path)).filter(|it| it.status == 200));
        self.call("/alert/accept", json!({}));
        question.json()["value"].as_str().unwrap().into()
    }

    /// Checks that nothing is wider than the screen, and leaves a picture in target/tmp.
    pub fn photograph(&self, name: &str) {
        self.wait("$$('html, dialog').every((it) => it.scrollWidth <= it.clientWidth)");
        let picture = self.devtools("Page.captureScreenshot", json!({}));
        let picture = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
        std::fs::write(format!("{}/{name}.png", env!("CARGO_TARGET_TMPDIR")), picture).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.client.try_request("DELETE", &self.session, &[], "");
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}
