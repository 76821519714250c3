//! Signing in and out, and a daemon that does not answer.

use serde_json::json;

use super::browser::{Browser, FAILING, file, row};
use crate::harness::{Daemon, Signal};

fn daemon() -> Daemon {
    Daemon::start(&file(&format!("[pools.p]\nworkers = 2\n{FAILING}")))
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_link_signs_in_once_whether_it_is_opened_or_pasted_and_so_does_a_token() {
    let daemon = daemon();
    let (browser, link) = (Browser::start(&daemon), daemon.cli(&["dashboard"]).ok());
    let base = link.split_once('#').unwrap().0;
    browser.open(base);
    browser.type_in("#token", "wrong\n");
    browser.wait_text("#sign-in", "Not signed in");
    browser.type_in("#token", &format!(" {link}"));
    browser.wait_text("#pools", "0/2 running");

    browser.click("#sign-out");
    browser.open(link.trim());
    browser.wait_text("#sign-in", "Not signed in");
    assert_eq!(browser.eval("location.hash"), "");
    browser.type_in("#token", &format!("{}\n", daemon.read(".hotpool/token").trim()));
    browser.wait_text("#pools", "0/2 running");
    let loaded = "performance.getEntriesByType('resource').map((it) => new URL('/', it.name).href)";
    assert_eq!(browser.eval(&format!("[...new Set({loaded})]")), json!([base]));
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_read_only_sign_in_shows_no_actions() {
    let daemon = daemon();
    let id = daemon.submit_with("p", "wait=1m", "a");
    daemon.submit_with("p", "delay=1h", "b");
    let browser = Browser::start(&daemon);
    browser.open(daemon.cli(&["dashboard", "--read-only"]).ok().trim());
    browser.wait_text("header", "read-only");
    browser.go(&format!("pool=p&state=any&task={id}"));
    browser.wait_text("#total", "2 tasks");
    browser.wait_text("#facts", "failed");
    assert_eq!(browser.text("button"), "Sign out\nSearch\nClose\nSave");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_daemon_that_freezes_or_stops_is_flagged_in_view_and_sign_out_still_works() {
    let mut daemon = daemon();
    let id = daemon.submit_with("p", "wait=1m", "a");
    let browser = Browser::signed_in(&daemon, "");
    browser.aim(&row(&id));
    assert!(!browser.is_in_view("header"));
    daemon.signal(Signal::STOP);
    // With "yet", the request is still open, so the warning did not wait for it to be given up.
    browser.wait_text("#stale", "No answer from the daemon yet. This is how it was at");
    assert!(browser.is_in_view("#stale"));
    assert_eq!(browser.eval("getComputedStyle($('#board')).opacity"), "0.5");
    browser.photograph("frozen");
    daemon.signal(Signal::CONT);
    browser.wait("!$('#stale').textContent");

    browser.click(&format!("{} a", row(&id)));
    browser.wait_text("#facts", "failed");
    daemon.stop();
    browser.wait_text("#task-stale", "No answer from the daemon.");
    browser.click("#task-action button");
    browser.wait_text("#said .red", "may or may not be done");
    browser.click("#close");
    browser.wait_text("#stale", "No answer from the daemon.");
    browser.click("#sign-out");
    assert_eq!(browser.text("#board, #stale, #said"), "");
    assert!(browser.text("#sign-in").contains("Sign in"));
    assert_eq!(browser.eval("sessionStorage.length"), 0);
}
