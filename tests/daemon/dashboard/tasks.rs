//! Finding a task, and seeing all of it.

use serde_json::json;

use super::browser::{Browser, FAILING, file, row, tile};
use crate::behaviour::backend::Backend;
use crate::harness::{Daemon, Mock, Signal};

const ESCAPE: char = '\u{e00c}';

#[test]
#[ignore = "needs chromium and chromedriver"]
fn the_address_holds_the_pool_the_filter_and_the_open_task() {
    let pools = ["a", "b"].map(|name| format!("[pools.{name}]\nworkers = 1\n{FAILING}\n"));
    let daemon = Daemon::start(&file(&pools.concat()));
    daemon.submit_with("a", "wait=1m", "trouble");
    let id = daemon.submit_with("b", "delay=1h&label=order+%2342%26", "wanted");
    daemon.submit_with("b", "delay=1h", "other");
    let browser = Browser::signed_in(&daemon, "");
    browser.click(&tile("b"));
    browser.type_in("[name=label]", "order #42&\n");
    browser.wait_text("#total", "1 task in b with label “order #42&”");
    browser.type_in("[name=state]", "scheduled");
    browser.wait_text(&row(&id), "due ");
    browser.type_in("[name=task]", &format!("{id}\n"));
    browser.wait_text("#input", "wanted");

    browser.call("/refresh", json!({}));
    browser.wait_text("#facts", "Due");
    browser.press(ESCAPE);
    browser.wait("!location.hash.includes('task')");
    browser.wait_text("#total", "1 scheduled task in b with label “order #42&”");
    assert_eq!(browser.eval("$('[name=label]').value"), "order #42&");
    browser.call("/back", json!({}));
    browser.wait_text("#input", "wanted");

    browser.go("pool=misspelt&task=none");
    browser.wait_text("#task-stale", "there is no task");
    assert!(browser.text("#notes").contains("No such pool"));
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn an_open_task_shows_its_progress_and_log_as_they_come_and_then_its_output() {
    let mut daemon = Daemon::new(&file("[pools.p]\nworkers = 1\nprocess = ['./worker']"));
    daemon.script(
        "worker",
        r#"gate() { until [ -e $1 ]; do [ -e pool.toml ] || exit 1; sleep 0.02; done; }
        echo '{"ready":true}'; read line; id=$(echo "$line" | cut -d'"' -f4)
        printf '{"task":"%s","progress":0.4,"message":"page 2"}\n' $id; echo one >&2; gate a
        echo two >&2; gate b; printf '{"id":"%s","output":"the answer"}\n' $id; exec cat"#,
    );
    daemon.serve();
    let id = daemon.submit_with("p", "label=monthly&key=acme", "report.pdf");
    let browser = Browser::signed_in(&daemon, "pool=p&state=running");
    browser.wait_text(&row(&id), "running 40% page 2");
    browser.click(&format!("{} a", row(&id)));
    browser.wait_text("#log", "one");
    browser.wait_text("#input", "report.pdf");
    let facts = browser.text("#facts");
    assert!(
        ["40% page 2", "monthly", "acme", "Started"].iter().all(|it| facts.contains(it)),
        "{facts}"
    );
    daemon.write("a", "");
    browser.wait_text("#log", "one\ntwo");
    daemon.write("b", "");
    browser.wait_text("#output", "the answer");
    assert!(
        browser.text("#facts").contains("succeeded") && browser.text("#log").contains("one\ntwo")
    );
    assert_eq!(browser.text("#task-action button, #input pre"), "");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_failed_call_shows_its_reply() {
    let mock = Mock::start(|_, _| (hyper::StatusCode::UNPROCESSABLE_ENTITY, "no such customer"));
    let daemon = Daemon::start(&file(&format!("[pools.p]\nworkers = 1\nurl = '{}'", mock.url)));
    let id = daemon.submit_with("p", "wait=1m", "a");
    let browser = Browser::signed_in(&daemon, &format!("pool=p&task={id}"));
    browser.wait_text("#error", "422");
    browser.wait_text("#output", "no such customer");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn markup_escapes_and_binary_data_stay_text_and_long_errors_are_folded() {
    const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";
    let daemon = Daemon::start(&file(&format!("[pools.p]\nworkers = 1\n{FAILING}")));
    let lines = "a long line of a stack trace\n".repeat(1000);
    let payload =
        [MARKUP.as_bytes(), b"\0\xff\xe2\x80\xae\n", lines.as_bytes(), b"\x1b[31mred\x1b[0m"];
    let id = daemon.submit_with("p", "wait=1m&key=%3Ci%3Ekey&label=%3Cu%3Elabel", payload.concat());
    let short = daemon.submit_with("p", "wait=1m", "short");
    let browser = Browser::signed_in(&daemon, "");
    let shown = format!("{MARKUP}\\u{{0}}\u{fffd}\\u{{202e}}");
    for text in [&shown, "<i>key", "<u>label", "exited with status 1: red"] {
        browser.wait_text(&row(&id), text);
    }
    let height = |id| browser.eval(&format!("$(\"{}\").offsetHeight", row(id)));
    assert_eq!(height(&id), height(&short));
    browser.click(&format!("{} a", row(&id)));
    browser.wait_text("#input", &shown);
    browser.wait_text("#input", "The first 16,384 bytes");
    browser.wait_text("#log", &shown);
    assert!(browser.text("#log pre").ends_with("stack trace\nred"));
    assert_eq!(browser.eval("$$(':is(#tasks, #task) :is(img, b, i, u)').length"), 0);
    assert_eq!(browser.eval("$('#log pre').offsetHeight < 300"), true);
    browser.resize(360, 740);
    browser.photograph("task-phone");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_refresh_fetches_neither_whole_logs_nor_the_whole_history() {
    let daemon = Daemon::start(&file(&format!("[pools.p]\nworkers = 4\n{FAILING}")));
    daemon.submit_all(vec![json!({"payload": "é\n".repeat(20_000) + "the cause"}); 20]);
    daemon.get("/v1/pools/p?wait=1m");
    let browser = Browser::signed_in(&daemon, "");
    browser.wait_text("#tasks", "exited with status 1: the cause");
    let sizes = |part| {
        format!(
            "performance.getEntriesByType('resource').filter((it) => it.name.includes('{part}')).map((it) => it.decodedBodySize)"
        )
    };
    browser.wait("$('#charts .series')?.getAttribute('d').split('L').length > 15");
    assert_eq!(browser.eval(&format!("Math.max(...{}) < 50000", sizes("v1/tasks"))), true);
    assert_eq!(browser.eval(&format!("Math.min(...{}.slice(-3)) < 4000", sizes("/history"))), true);
}

#[test]
#[ignore = "needs chromium, chromedriver and cwebp"]
fn the_failed_images_of_one_run_are_found_explained_and_rerun_through_a_stall_on_a_slow_link() {
    let convert = r#"command = ["sh", "-c", 'cwebp -resize 32 0 "$0" -o "$0.webp"', "{payload}"]"#;
    let daemon = Daemon::start(&file(&format!("[pools.p]\nworkers = 4\n{convert}")));
    let good = &include_bytes!("../../../docs/dashboard.png")[..];
    let run = |name: &str, count: usize| {
        let names = Vec::from_iter((0..count).map(|number| format!("{name}{number}.png")));
        for (number, name) in names.iter().enumerate() {
            daemon.write(name, if number % 10 == 7 { &good[..40] } else { good });
        }
        let ran = daemon.cli_with(&["submit", "p", "--lines", "--wait"], names.join("\n"));
        assert_eq!(ran.code, Some(1));
        names
    };
    run("earlier", 30);
    let names = run("photo", 200);

    let browser = Browser::signed_in(&daemon, "");
    browser.slow_link(700);
    browser.wait_text("#total", "23 failed tasks");
    browser.click("#tasks li:first-child .tag");
    browser.wait_text("#total", "20 failed tasks in p with label");
    let mut failed = Vec::from_iter(browser.text("#tasks .input").lines().map(String::from));
    failed.sort_by_key(|name| (name.len(), name.clone()));
    assert_eq!(failed, Vec::from_iter(names.iter().skip(7).step_by(10).cloned()));
    browser.photograph("images");
    browser.click("#tasks li:first-child a");
    browser.wait_text("#log", "libpng error");
    browser.photograph("task");
    browser.click("#close");

    failed.iter().for_each(|name| daemon.write(name, good));
    daemon.signal(Signal::STOP);
    browser.wait_text("#stale", "No answer");
    browser.click("#retry-all");
    assert!(browser.confirm().starts_with("Retry 20 tasks in p with label"));
    browser.wait_text("#said .blue", "Retry all");
    daemon.signal(Signal::CONT);
    browser.wait_text("#said .green", "20 retried");
    browser.wait_text("#total", "No failed tasks in p with label");
    let totals = daemon.get("/v1/pools/p?wait=1m").json()["totals"].take();
    assert_eq!([&totals["succeeded"], &totals["failed"]], [227, 23]);
    assert_eq!(daemon.list("state=failed").len(), 3);
}

#[test]
#[ignore = "needs chromium, chromedriver and nats-server"]
fn a_shared_pools_tasks_are_found_opened_and_retried_alike() {
    let daemon = Backend::Nats.start(&file(&format!("[pools.p]\nworkers = 2\n{FAILING}")));
    let id = daemon.submit_with("p", "wait=1m&label=ours", "a cause");
    daemon.submit_with("p", "wait=1m", "another");
    let browser = Browser::signed_in(&daemon, &format!("pool=p&label=ours&task={id}"));
    browser.wait_text("#input", "a cause");
    browser.wait_text("#log", "a cause");
    browser.click("#close");
    daemon.write("fixed", "");
    browser.click("#retry-all");
    assert_eq!(browser.confirm(), "Retry 1 task in p with label “ours” (1 failed)?");
    browser.wait_text(&row(&id), "succeeded");
    assert_eq!(daemon.list("state=failed").len(), 1);
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn the_note_on_recent_failures_agrees_with_the_list_that_it_opens() {
    let daemon = Daemon::start(&file(&format!("[pools.p]\nworkers = 1\n{FAILING}")));
    let ids = ["a", "b", "c"].map(|payload| daemon.submit_with("p", "wait=1m", payload));
    daemon.cancel(&daemon.submit_with("p", "delay=1h", "unwanted"));
    let browser = Browser::signed_in(&daemon, "");
    browser.wait_text("#notes", "3 failed. 3 left to retry.");
    daemon.write("fixed", "");
    daemon.cli(&["retry", &ids[0]]).ok();
    browser.wait_text("#notes", "3 failed. 2 left to retry.");
    browser.click("#notes a");
    browser.wait_text("#total", "2 failed, expired or dropped tasks in p from the last 5m");
    assert_eq!(browser.eval("$('[name=since]').selectedOptions[0].text"), "last 5m");
    daemon.cli(&["retry", "--pool", "p"]).ok();
    browser.wait_text("#notes", "3 failed. None is left to retry.");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn no_earlier_filter_hides_an_open_tasks_label_or_another_pools_failures() {
    let pools = ["a", "b"].map(|name| format!("[pools.{name}]\nworkers = 1\n{FAILING}\n"));
    let daemon = Daemon::start(&file(&pools.concat()));
    let id = daemon.submit_with("a", "delay=1h&label=+odd+", "later");
    daemon.submit_with("b", "wait=1m", "trouble");
    let browser = Browser::signed_in(&daemon, &format!("pool=a&state=failed&key=k&task={id}"));
    browser.click("#facts .tag");
    browser.wait_text("#total", "1 task in a with label “ odd ”");
    browser.type_in("[name=state]", "scheduled");
    browser.wait_text("#total", "1 scheduled task in a with label “ odd ”");
    browser.click(&tile("b"));
    browser.wait("$('#total').innerText == '1 failed task in b'");

    browser.go("pool=a&state=bogus");
    browser.wait_text("#tasks-stale", "bogus");
    assert_eq!(browser.text("#total"), "");
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn a_row_on_a_phone_shows_the_cause_and_the_label_and_says_the_state_once() {
    let daemon = Daemon::start(&file(&format!("[pools.p]\nworkers = 1\n{FAILING}")));
    daemon.submit_with("p", "wait=1m&label=run-of-monday", "no such customer: 4711");
    let cancelled = daemon.submit_with("p", "delay=1h", "unwanted");
    daemon.cancel(&cancelled);
    let browser = Browser::signed_in(&daemon, "pool=p&state=any");
    browser.resize(375, 740);
    browser.wait_text("#tasks", "exited with status 1: no such customer: 4711");
    assert_eq!(browser.text(&format!("{} .why", row(&cancelled))), "cancelled");
    let fits = "it.scrollWidth <= it.clientWidth && it.scrollHeight <= it.clientHeight + 1";
    browser.wait(&format!("$$('#tasks p').every((it) => {fits})"));
    browser.aim("#tasks");
    browser.photograph("rows-phone");
}

#[test]
#[ignore = "needs chromium, chromedriver and nats-server"]
fn a_list_that_nats_is_missing_from_says_so() {
    let mut nats = crate::shared::nats::Nats::start(1);
    let pool = "[pools.p]\nshared = true\nworkers = 0\ncommand = ['cat']\n";
    let shared = file(&format!("{}{pool}", nats.table()));
    let daemon = Daemon::start(&shared);
    daemon.wait_pool("p", |pool| pool["shared"]["connected"] == true);
    daemon.submit("p", "waiting");
    // The list of a pool that is still shared is refused outright.
    daemon.reconfigure(&shared.replace("shared = true", "")).expect(200);
    let browser = Browser::signed_in(&daemon, "pool=p&state=any");
    browser.wait_text("#total", "1 task in p");
    nats.kill(0);
    browser.wait_text("#total", "This list is not whole");
}
