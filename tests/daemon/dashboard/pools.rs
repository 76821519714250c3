//! What the page says of pools, and finding one among many.

use hyper::StatusCode;
use serde_json::json;

use super::browser::{Browser, FAILING, file, row, tile};
use crate::harness::{Daemon, GATED, Mock};

const TAB: char = '\u{e004}';
const RIGHT: char = '\u{e014}';

#[test]
#[ignore = "needs chromium and chromedriver"]
fn every_kind_of_trouble_shows_on_its_tile_with_its_count() {
    let daemon = Daemon::start(&file(&format!(
        "[pools.expires]\nworkers = 1\nqueue_timeout = '10ms'\n{GATED}
        [pools.drops]\nworkers = 1\nqueue = 1\nwhen_full = 'drop-oldest'\n{GATED}
        [pools.blocks]\nworkers = 1\nqueue = 0\nsubmit_timeout = '2m'\n{GATED}
        [pools.retries]\nworkers = 1\nretries = 1\nbackoff.min = '1h'\n{FAILING}
        [pools.fails]\nworkers = 1\n{FAILING}
        [pools.calm]\nworkers = 1\n{FAILING}"
    )));
    for pool in ["expires", "drops", "retries", "fails"].repeat(3).into_iter().chain(["blocks"]) {
        daemon.submit(pool, "a");
    }
    let client = daemon.tcp();
    let blocked = std::thread::spawn(move || client.submit("blocks", "a"));
    let browser = Browser::signed_in(&daemon, "pool=expires");
    // The failures are older than any rate remembers.
    daemon.wait_pool("fails", |it| {
        it["totals"]["failed"] == 3 && it["recent"]["failed_per_second"] == 0.0
    });
    for (pool, word, count) in [
        ("expires", "expiring", "2 expired"),
        ("drops", "dropping", "1 dropped"),
        ("blocks", "full", "1 blocked"),
        ("retries", "backing off", "3 scheduled"),
        ("fails", "failures", "3 failed"),
    ] {
        browser.wait_text(&tile(pool), count);
        assert_eq!(browser.text(&format!("{} :is(.red, .orange).word", tile(pool))), word);
    }
    assert_eq!(browser.text("#pools label:last-child :is(b, .word)"), "calm\nidle");
    assert!(browser.text("#figures").contains("2 expired"));
    browser.photograph("trouble");
    daemon.write("gate", "");
    blocked.join().unwrap();
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn the_page_follows_reloads_and_explains_limits_pauses_and_losses() {
    let pools = |workers: u32| {
        format!(
            "[pools.p]\nworkers = {workers}\ncommand = ['cat']
            [pools.slow]\nworkers = 2\nprocess = ['./worker']\nready_timeout = '1h'\n"
        )
    };
    let idle = "[pools.idle]\nworkers = 3\npaused = true\ncommand = ['cat']";
    let mut daemon = Daemon::new(&file(&(pools(2) + idle)));
    daemon.script("worker", r#"[ $HOTPOOL_SLOT = 0 ] && echo '{"ready":true}'; exec cat"#);
    daemon.serve();
    daemon.stop();
    daemon.write(".hotpool/journal.lost.txt", "3 tasks could not be read");
    daemon.serve();
    daemon.post("/v1/pools/idle/batch", "{\"payload\":\"\"}\n".repeat(1020)).expect(200);
    let browser = Browser::signed_in(&daemon, "pool=idle");
    browser.wait_text("#alerts", "Unfinished tasks were lost");
    browser.wait_text("#figures", "1,020 / 1,024");
    browser.wait_text("#notes", "`hotpool resume idle`");
    browser.wait_text("#notes", "Limit 0 of 3");

    daemon.write("pool.toml", file(&pools(7)));
    browser.wait_text(&tile("idle"), "removed, paused");
    browser.wait_text("#notes", "left the file while paused");
    browser.click(&tile("p"));
    browser.wait_text("#reloads", "workers 2 -> 7");
    browser.wait("$$('.reload').length == 6");
    browser.click(&tile("slow"));
    browser.wait_text("#notes", "Limit 1 of 2");
    browser.wait_text("#notes", "workers are not ready yet");

    daemon.write("pool.toml", "[pools.p]\nworkers = -1");
    browser.wait_text("#alerts", "File refused");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn forty_pools_put_trouble_first_and_leave_the_detail_in_reach() {
    let pools = (0..40).map(|number| format!("[pools.p{number:02}]\nworkers = 1\n{FAILING}\n"));
    let daemon = Daemon::start(&file(&String::from_iter(pools)));
    daemon.submit_with("p33", "wait=1m", "a");
    let browser = Browser::signed_in(&daemon, "");
    assert_eq!(
        browser.text("#summary, #pools label:first-child b, #name"),
        "40 pools, 1 in trouble\np33\np33"
    );
    assert!(browser.is_in_view("#figures"));

    browser.eval("$('#sign-out').focus()");
    browser.press(TAB);
    browser.press(RIGHT);
    assert_eq!(browser.text("#name"), "p00");
    browser.wait_text("#total", "No failed tasks in p00");
    browser.press(TAB);
    assert_eq!(browser.eval("document.activeElement.name"), "state");

    browser.resize(360, 740);
    let features = json!([{"name": "prefers-color-scheme", "value": "dark"}]);
    browser.devtools("Emulation.setEmulatedMedia", json!({ "features": features }));
    browser.go("pool=p39");
    browser.eval("scrollTo(0, 0)");
    assert!(browser.is_in_view(&tile("p39")) && browser.is_in_view("#figures"));
    browser.wait("$('#charts svg')");
    browser.photograph("forty-phone");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn on_a_slow_link_nothing_of_one_pool_is_shown_under_anothers_name() {
    let pools = ["a", "b"].map(|name| format!("[pools.{name}]\nworkers = 1\n{FAILING}\n"));
    let daemon = Daemon::start(&file(&pools.concat()));
    let [a, b] = ["a", "b"].map(|pool| daemon.submit_with(pool, "wait=1m", format!("of {pool}")));
    let browser = Browser::signed_in(&daemon, "pool=a");
    browser.wait_text(&row(&a), "of a");
    browser.wait("$('#charts svg')");
    browser.slow_link(1500);
    browser.eval(
        "(window.wrong = 0, new MutationObserver(() => {
            window.wrong += $$('#tasks .input').some((it) => it.textContent != `of ${$('#name').textContent}`);
        }).observe(document.body, {subtree: true, childList: true, characterData: true}))",
    );
    for pool in ["b", "a", "b"] {
        let click = format!("$(\"{} input\").click()", tile(pool));
        let left = "$$('#tasks li, #charts svg, #retry-all:not([hidden])').length";
        assert_eq!(
            browser.eval(&format!("({click}, [$('#name').textContent, {left}])")),
            json!([pool, 0])
        );
    }
    browser.wait_text(&row(&b), "of b");
    assert_eq!(browser.eval("window.wrong"), 0);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn the_busiest_keys_are_listed_and_lead_to_their_tasks() {
    let daemon = Daemon::start(&file(&format!("[pools.p]\nworkers = 4\nper_key = 1\n{GATED}")));
    for key in ["%3Cb%3Enoisy", "%3Cb%3Enoisy", "%3Cb%3Enoisy", "quiet"] {
        daemon.submit_with("p", &format!("key={key}"), "a");
    }
    let browser = Browser::signed_in(&daemon, "");
    browser.wait_text("#keys li:first-child", "<b>noisy\n1 running, 2 queued\nwaits for per_key");
    browser.click("#keys a");
    browser.wait_text("#total", "3 unfinished tasks in p with key “<b>noisy”");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_held_key_is_named_with_its_reason() {
    let mock = Mock::start(|_, _| (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "200")]));
    let pool = format!("[pools.p]\nworkers = 2\nhold_by = 'key'\nurl = '{}'", mock.url);
    let daemon = Daemon::start(&file(&pool));
    daemon.submit_with("p", "key=acme", "a");
    let browser = Browser::signed_in(&daemon, "");
    browser.wait_text("#keys .red", "HTTP 429");
    assert_eq!(browser.text("#keys a, #key-count"), "1 key with tasks, 1 held\nacme");
    assert_eq!(browser.eval("$$('#pools .word:is(.red, .orange)').length"), 1);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_pool_with_only_a_gate_says_that_it_has_no_tasks_to_list() {
    let mock = Mock::start(|_, _| "");
    let gate = format!("gate = {{ listen = '127.0.0.1:0', upstream = '{}' }}", mock.url);
    let daemon = Daemon::start(&file(&format!("[pools.p]\nworkers = 2\n{gate}")));
    let browser = Browser::signed_in(&daemon, "");
    browser.wait_text("#notes", "Gate on 127.0.0.1:");
    assert_eq!(browser.text("#list"), "");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn an_adaptive_limit_is_shown_with_its_reason_and_is_no_trouble() {
    let daemon =
        Daemon::start(&file(&format!("[pools.p]\nworkers = 200\nadaptive = true\n{FAILING}")));
    let (browser, pool) = (Browser::signed_in(&daemon, ""), daemon.pool("p"));
    let reason = pool["adaptive"]["reason"].as_str().unwrap();
    browser
        .wait_text("#notes .blue", &format!("Limit {} of 200 adaptive: {reason}", pool["limit"]));
    assert_eq!(browser.text("#pools .word"), "idle");
}
