//! Cancels and retries hit only what was aimed at, and say truly how they went.

use serde_json::json;

use super::browser::{Browser, FAILING, file, row};
use crate::harness::{Daemon, GATED};

const ENTER: char = '\u{e007}';

/// A paused pool with so many tasks, newest first as the page lists them, and a browser on them.
fn queued(count: usize) -> (Daemon, Browser, Vec<String>) {
    let daemon = Daemon::start(&file("[pools.p]\nworkers = 0\ncommand = ['cat']"));
    let mut ids = Vec::from_iter((0..count).map(|number| daemon.submit("p", number.to_string())));
    ids.reverse();
    let browser = Browser::signed_in(&daemon, "pool=p&state=queued");
    browser.wait_text("#total", &format!("{count} queued tasks"));
    (daemon, browser, ids)
}

fn button(id: &str) -> String {
    format!("{} button", row(id))
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn rows_hold_still_under_the_pointer_so_a_double_click_cancels_one_task() {
    let (daemon, browser, ids) = queued(8);
    let point = browser.aim(&button(&ids[2]));
    browser.point_at(point);
    // Rows come and go above it, and an alert pushes the whole page down.
    let newer = daemon.submit("p", "newer");
    daemon.submit("p", "newest");
    daemon.cancel(&ids[0]);
    daemon.write("pool.toml", "broken");
    browser.wait_text("#total", "9 queued tasks in p · the rows hold still");
    browser.wait_text("#alerts", "File refused");

    browser.click_at(point, 1);
    browser.wait_text("#total", "8 queued tasks");
    browser.click_at(point, 2);
    browser.click_at(point, 1);
    browser.point_at([1.0, 1.0]);
    browser.wait_text(&row(&newer), "newer");
    assert_eq!(daemon.list("state=cancelled"), [&*ids[2], &*ids[0]]);
    assert_eq!(browser.eval("$$('#said .note').length"), 1);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_tap_just_as_the_list_shifts_does_nothing_and_says_so() {
    let (daemon, browser, ids) = queued(8);
    let [x, y] = browser.aim(&button(&ids[2]));
    browser.eval(&format!(
        "new MutationObserver((_, observer) => {{
            observer.disconnect();
            window.hit = document.elementFromPoint({x}, {y});
            window.hit.click();
        }}).observe($('#tasks'), {{childList: true}})"
    ));
    daemon.submit("p", "newer");
    browser.wait_text("#said .red", "Nothing was done");
    assert_eq!(browser.eval("window.hit.value"), ids[1]);
    assert_eq!(daemon.pool("p")["totals"]["cancelled"], 0);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_refusal_looks_unlike_a_success_and_the_focus_stays_in_the_list() {
    let pool = |settings| {
        file(&format!("[pools.p]\nqueue = 1\nwhen_full = 'reject'\n{settings}\n{FAILING}"))
    };
    let daemon = Daemon::start(&pool("workers = 1"));
    let [older, newer] = ["a", "b"].map(|payload| daemon.submit_with("p", "wait=1m", payload));
    daemon.reconfigure(&pool("workers = 0")).expect(200);
    let browser = Browser::signed_in(&daemon, "");
    browser.type_in(&button(&newer), &ENTER.to_string());
    browser.wait_text("#said .green", "It is queued");
    browser.wait_text("#total", "1 failed task");
    assert_eq!(browser.eval("document.activeElement.closest('li').dataset.key"), older);
    assert_eq!(browser.eval("document.activeElement.tagName"), "A", "Enter must not retry another");

    browser.wait("!$('#said .green')");
    browser.type_in(&button(&older), &ENTER.to_string());
    browser.wait_text("#said .red", "Refused: ");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn retry_all_shows_its_progress_and_can_be_stopped_or_left_to_finish() {
    let pool =
        |queue, handler| file(&format!("[pools.p]\nworkers = 1\nqueue = {queue}\n{handler}"));
    let daemon = Daemon::start(&pool(100, FAILING));
    daemon.submit_all(vec![json!({"payload": "a"}); 80]);
    daemon.get("/v1/pools/p?wait=1m");
    daemon.reconfigure(&pool(10, GATED)).expect(200);
    let browser = Browser::signed_in(&daemon, "");
    browser.click("#retry-all");
    assert_eq!(browser.confirm(), "Retry 80 tasks in p (80 failed)?");
    browser.wait_text("#said .blue", "11 retried, 69 left");
    browser.click("#said button");
    browser.wait_text("#said .red", "Stopped with 11 retried, 69 left");

    browser.wait("$('#retry-all').ariaDisabled == 'false'");
    browser.click("#retry-all");
    browser.confirm();
    browser.wait_text("#said .blue", "0 retried, 69 left");
    daemon.write("gate", "");
    browser.wait_text("#said .green", "69 retried");
    assert_eq!(daemon.get("/v1/pools/p?wait=1m").json()["totals"]["succeeded"], 80);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_later_page_opens_at_its_top_and_tells_the_truth_after_retry_all() {
    let daemon = Daemon::start(&file(&format!("[pools.p]\nworkers = 4\n{FAILING}")));
    daemon.submit_all(vec![json!({"payload": "a"}); 42]);
    daemon.get("/v1/pools/p?wait=1m");
    let browser = Browser::signed_in(&daemon, "");
    browser.click("#older");
    browser.wait_text("#total", "42 failed tasks in p · page 2");
    assert!(browser.is_in_view("#tasks li") && browser.is_in_view("#retry-all"));
    browser.click("#retry-all");
    browser.confirm();
    browser.wait_text("#said .green", "42 retried");
    // They all fail again, and so are all newer than the second page's cursor.
    daemon.wait_pool("p", |pool| pool["totals"]["failed"] == 84);
    browser.point_at([1.0, 1.0]);
    browser.wait_text("#total", "42 failed tasks in p · page 1");
    browser.wait("$$('#tasks li:not(.gone)').length == 20");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn cancel_all_takes_what_the_filter_matches_even_in_a_pool_that_has_left_the_file() {
    let other = "[pools.other]\nworkers = 1\ncommand = ['cat']\n";
    let mut daemon =
        Daemon::start(&file(&format!("{other}[pools.p]\nworkers = 0\ncommand = ['cat']")));
    let line = |label| json!({"payload": "", "labels": [label]});
    daemon.submit_all((0..50).map(|number| line(if number < 30 { "bad" } else { "good" })));
    daemon.write("pool.toml", file(other));
    daemon.restart();
    let browser = Browser::signed_in(&daemon, "");
    browser.click("#alerts a");
    browser.wait_text("#total", "50 unfinished tasks in p");
    browser.type_in("[name=label]", "bad\n");
    browser.wait_text("#cancel-all", "Cancel all (30)");
    browser.click("#cancel-all");
    assert_eq!(browser.confirm(), "Cancel 30 tasks in p with label “bad” (30 queued)?");
    browser.wait_text("#said .green", "30 cancelled");
    assert_eq!(daemon.list("state=queued&label=good").len(), 20);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn cancel_all_and_retry_all_leave_the_tasks_that_came_after_the_question() {
    let (daemon, browser, _) = queued(3);
    browser.click("#cancel-all");
    let late = daemon.submit("p", "late");
    assert_eq!(browser.confirm(), "Cancel 3 tasks in p (3 queued)?");
    browser.wait_text("#said .green", "3 cancelled");
    assert_eq!(daemon.list("state=queued"), [&*late]);

    browser.go("pool=p&state=cancelled&since=2h");
    browser.wait_text("#retry-all", "Retry all (3)");
    browser.click("#retry-all");
    daemon.cancel(&late);
    browser.confirm();
    browser.wait_text("#said .green", "3 retried");
    assert_eq!(daemon.list("state=cancelled"), [&*late]);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_waiting_retry_says_why_spares_other_pools_yields_to_a_cancel_and_is_not_lost_silently() {
    let pools = |settings| {
        file(&format!("[pools.p]\n{settings}\n{FAILING}\n[pools.q]\nworkers = 1\n{FAILING}"))
    };
    let daemon = Daemon::start(&pools("workers = 2"));
    daemon.submit_all(vec![json!({"payload": "a"}); 12]);
    daemon.get("/v1/pools/p?wait=1m");
    daemon.submit_with("q", "wait=1m", "a");
    daemon.reconfigure(&pools("workers = 0\nqueue = 5")).expect(200);
    let browser = Browser::signed_in(&daemon, "pool=p");
    // The notes lie over the foot of the screen, so the keyboard is used.
    let press = |button| {
        browser.type_in(button, &ENTER.to_string());
        browser.confirm()
    };
    press("#retry-all");
    browser.wait_text("#said .blue", "5 retried, 7 left; the pool is paused");

    browser.go("pool=q");
    assert_eq!(press("#retry-all"), "Retry 1 task in q (1 failed)?");
    browser.wait_text("#said .green", "1 retried");

    browser.go("pool=p&state=queued");
    assert!(press("#cancel-all").contains("also stops the retry"));
    browser.wait_text("#said .green", "5 cancelled");
    browser.wait_text("#said .red", "Stopped with 5 retried, 7 left");
    assert_eq!(daemon.pool("p")["queued"], 0);

    browser.go("pool=p");
    press("#retry-all");
    browser.wait_text("#said .blue", "5 retried, 2 left");
    browser.call("/refresh", json!({}));
    browser.wait_text("#said .red", "Abandoned when the page was left, with 5 retried, 2 left");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_double_click_that_began_on_something_else_does_nothing_and_says_so() {
    let (daemon, browser, ids) = queued(2);
    browser.click("#total");
    browser.click_at(browser.aim(&button(&ids[0])), 2);
    browser.wait_text("#said .red", "Nothing was done");
    assert_eq!(daemon.pool("p")["totals"]["cancelled"], 0);
}
