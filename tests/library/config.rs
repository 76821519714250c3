//! Reading `pool.toml`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use hotpool::config::{self, Mode, PoolSettings, Settings};
use hotpool::{Config, Rate, Schedule, WhenFull};
use proptest::prelude::*;

const EVERY_KEY: &str = r#"
[service]
state_dir = "state"
listen = "localhost:8640"
token_file = "token"
log_format = "json"
max_connections = 7
client_timeout = "9s"
stop_timeout = "1h 30m"
retain = "2d"
retain_size = "1.5 MB"
backlog_size = "2GiB"
tls = { cert_file = "cert", key_file = "key" }
[tokens.shop]
secret = [{ file = "s" }, { env = "S" }]
allow = ["submit", "metrics"]
pools = ["a"]
[nats]
url = ["nats://a:4222", "tls://b"]
ack_wait = "3s"
credentials = "creds"
user = "us"
password = { file = "s" }
tls = { ca_file = "ca", cert_file = "cert", key_file = "key" }
replicas = 3
prefix = "ours"
[pools.a]
workers = 8
queue = 0
when_full = "drop-oldest"
schedule = "weighted"
classes = { urgent = 8, bulk = 1 }
promote_after = "10s"
per_key = 2
rate = "30/m"
burst = 4
submit_timeout = "0s"
queue_timeout = "10m"
timeout = "1.5s"
retries = 3
backoff = { min = "10m" }
max_waiters = 5
max_scheduled = 6
max_payload = "2KiB"
max_output = 100
keep_payload = true
command = ["sh", "{payload}"]
env = { A = "b", C = { env = "PATH" } }
dir = "work"
kill_grace = "1s"
max_memory = "1GiB"
final_exits = [2, 64]
callbacks.done = { url = "https://h/done", secret = { file = "s" }, retries = 1, ca_file = "ca" }
[pools.b]
workers = "2x"
process = ["sh"]
per_process = 4
rollout = "replace"
max_tasks = 10
ready_timeout = "2s"
[pools.c]
workers = 1
shared = true
total_workers = 2
total_rate = "5/s"
url = "https://[::1]:8/x?y=z"
headers = { Authorization = { file = "s", prefix = "Bearer " } }
ca_file = "ca"
max_hold = "1m"
health = "https://b/up"
[pools.d]
workers = 4
paused = true
queue_per_key = 3
rate_per_key = "10/s"
burst_per_key = 2
fair_keys = true
hold_by = "key"
keys.acme = { per_key = 2 }
adaptive = true
min_workers = 2
gate = { listen = "127.0.0.1:9001", upstream = "https://b" }
"#;

fn pool(keys: &str, dir: &Path) -> Result<PoolSettings, String> {
    let settings = Settings::parse(&format!("[pools.p]\n{keys}"), dir.join("f"), Mode::Daemon);
    let shown =
        |error: config::ConfigError| error.to_string().replace(&format!("{}/", dir.display()), "");
    settings.map(|mut settings| settings.pools.remove("p").unwrap()).map_err(shown)
}

#[track_caller]
fn assert_refused(result: Result<impl std::fmt::Debug, impl ToString>, start: &str) {
    let error = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(error.starts_with(start), "got: {error}\nwanted: {start}");
}

/// The daemon's settings are not public, but they show in `Debug`.
#[track_caller]
fn assert_holds(settings: &impl std::fmt::Debug, field: &str) {
    let shown = format!("{settings:?}");
    assert!(shown.contains(field), "no {field} in {shown}");
}

#[test]
fn the_shipped_file_loads_even_with_its_examples_switched_on() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("pool.toml");
    let settings = Settings::load(&path, Mode::Daemon).unwrap();
    assert_eq!(Vec::from_iter(settings.pools.keys()), ["checksum"]);
    assert_holds(&settings, "listen: None");

    let text = config::read(&path).unwrap();
    let setting = |line: &&str| line.starts_with('[') || line.contains(" = ");
    let lines = text.lines().map(|line| line.strip_prefix("# ").filter(setting).unwrap_or(line));
    let settings = Settings::parse(&Vec::from_iter(lines).join("\n"), &path, Mode::Client).unwrap();
    assert_eq!(settings.pools.len(), 2);
    assert_holds(&settings, "listen: Some(127.0.0.1:8640)");
}

#[test]
fn every_key_reaches_its_setting() {
    let settings = Settings::parse(EVERY_KEY, "/d/f", Mode::Client).unwrap();
    for field in [
        r#"state_dir: "/d/state""#,
        "listen: Some(127.0.0.1:8640)",
        "stop_timeout: 5400s",
        "retain_size: 1500000",
        r#"user: Some("us"), password: Some("#,
        r#"identity: Some(("/d/cert", "/d/key"))"#,
        "max_payload: 2048",
        "backlog_size: 2147483648",
        r#"secret_variables: {"PATH", "S"}"#,
    ] {
        assert_holds(&settings, field);
    }
    let (pools, seconds) = (settings.pools, Duration::from_secs);
    let expected = Config::new(8)
        .queue(0)
        .when_full(WhenFull::DropOldest)
        .schedule(Schedule::Weighted)
        .class("urgent", 8)
        .class("bulk", 1)
        .promote_after(seconds(10))
        .per_key(2)
        .rate(Rate::per_minute(30))
        .burst(4)
        .submit_timeout(Duration::ZERO)
        .queue_timeout(seconds(600))
        .timeout(Duration::from_millis(1500))
        .retries(3)
        .backoff(seconds(600), seconds(600))
        .max_waiters(5)
        .max_scheduled(6);
    assert_eq!(pools["a"].config, expected);
    assert_eq!(pools["b"].config.workers, 2 * std::thread::available_parallelism().unwrap().get());
    let defaults = Config::new(1).submit_timeout(seconds(5)).timeout(seconds(30)).max_waiters(4);
    assert_eq!(pools["c"].config, defaults);

    let library = Settings::parse(EVERY_KEY, "/d/f", Mode::Library).unwrap();
    assert_eq!(library.pools["c"].config, Config::new(1));
    assert_holds(&library.pools["c"], "handler: None");
}

#[test]
fn a_byte_order_mark_crlf_and_no_final_newline_change_nothing() {
    let parse = |text: &str| Settings::parse(text, "f", Mode::Client);
    let saved = format!("\u{feff}{}", EVERY_KEY.trim().replace('\n', "\r\n"));
    assert_eq!(parse(&saved).unwrap(), parse(EVERY_KEY).unwrap());
    assert_refused(parse("\u{feff}[pools.p]\r\n\r\nworkers = -1"), "f:3: pools.p.workers is -1");
}

#[test]
fn a_refusal_gives_the_line_the_key_and_the_cause() {
    for (text, error) in [
        (" \n", "f: is empty"),
        ("# nothing", "f: pools is missing"),
        ("[pools.p]\nworkers = \n", "f:2: is not valid TOML"),
        ("[pools.p]\nworkers = 1\nworkers = 2", "f:3: is not valid TOML: duplicate key"),
        ("[pools.p]\nworkers\u{a0}= 1", "f:2: is not valid TOML: it has U+00A0"),
        ("[pools.p]\nrate = \u{201c}1/s\u{201d}", "f:2: is not valid TOML: it has U+201C"),
        ("```toml\n[pools.p]", "f:1: is not valid TOML: it has a Markdown fence"),
        ("[pool.p]", "f:1: pool is not a known key; the nearest is `pools`"),
        (
            "[pools.p]\nwrokers = 1",
            "f:2: pools.p.wrokers is not a known key; the nearest is `workers`",
        ),
        ("\n[pools.p]\nqueue = 1", "f:2: pools.p.workers is missing"),
        ("[pools.p]\nworkers = -1", "f:2: pools.p.workers is -1, expected 0 or more"),
        ("[pools.p]\nworkers = 'infx'", r#"f:2: pools.p.workers is "infx", expected a whole"#),
        ("[pools.p]\nworkers = 1", "f:1: pools.p has no handler"),
        ("[[pools.p]]\nworkers = 1", "f:1: pools.p is a list, expected a table"),
        ("[pools.'a/\u{e9}']\nworkers = 1", "f:1: pools.\"a/\u{e9}\" is not a valid name"),
        ("service.listen = '8640'", r#"f:1: service.listen is "8640", expected an IP address"#),
        ("service.state_dir = '~/x'", "f:1: service.state_dir starts with ~"),
    ] {
        assert_refused(Settings::parse(text, "f", Mode::Daemon), error);
    }
    for (line, error) in [
        ("when-full = 'block'", "when-full is not a known key; the nearest is `when_full`"),
        ("when_full = 'drop'", r#"when_full is "drop", expected one of "block", "reject""#),
        ("timeout = 30", "timeout is 30, expected a duration with a unit"),
        ("timeout = '5M'", r#"timeout is "5M", expected a duration"#),
        ("timeout = '0s'", "timeout is 0, which no task can meet"),
        ("queue = '5'", r#"queue is "5", expected a whole number, without quotes"#),
        ("rate = '0/s'", "rate is not above 0"),
        ("rate = 100", "rate is 100, expected a rate"),
        ("classes = { a = 0 }", "classes.a is 0, expected 1 or more"),
        ("backoff = { min = '2s', max = '1s' }", "backoff has min 2s above max 1s"),
        ("max_payload = '1GiB'", r#"max_payload is "1GiB", expected at most 256MiB"#),
        ("url = 'http://h'", "url is a second handler"),
        ("max_tasks = 1", "max_tasks is for process pools, and this has command"),
        ("headers = { a = 'b' }", "headers is for url pools"),
        ("env = { HOTPOOL_POOL = 'x' }", "env.HOTPOOL_POOL is set by hotpool"),
        ("dir = 'nowhere'", "dir names"),
        ("shared = true", "shared needs a [nats] table"),
    ] {
        let refused = pool(&format!("workers = 1\ncommand = ['sh']\n{line}"), "/none".as_ref());
        assert_refused(refused, &format!("f:4: pools.p.{error}"));
    }
}

#[test]
fn another_tools_word_points_at_ours_and_nothing_is_guessed() {
    for (key, hint) in [
        ("concurrency", "hotpool's key for that is `workers`"),
        ("MAX-RETRIES", "hotpool's key for that is `retries`"),
        ("cwd", "hotpool's key for that is `dir`"),
        ("user", "tasks run as the daemon's user"),
        ("cron", "have cron or a systemd timer"),
        ("max_speed", "this table takes workers, "),
        ("port", "this table takes"),
    ] {
        let refused = pool(&format!("{key} = 1"), "/none".as_ref());
        assert_refused(refused, &format!("f:2: pools.p.{key} is not a known key; {hint}"));
    }
}

#[test]
fn ranked_classes_take_effect_with_no_schedule() {
    let schedule = |keys: &str| {
        let settings =
            Settings::parse(&format!("[pools.p]\nworkers = 1\n{keys}"), "f", Mode::Library);
        settings.unwrap().pools["p"].config.schedule
    };
    assert_eq!(schedule("classes.urgent = 8"), Schedule::Priority);
    assert_eq!(schedule("classes.urgent = 8\nschedule = 'fifo'"), Schedule::Fifo);
    assert_eq!(schedule("classes.other = 1"), Schedule::Fifo);
}

#[test]
fn what_a_handler_or_a_shared_pool_cannot_honour_is_refused() {
    for (keys, error) in [
        ("command = 'sh -c x'", "command is a string, expected a list of strings"),
        ("command = ['sh -c x']", "command runs \"sh …\", which is not on PATH; each argument"),
        ("command = ['{payload}']", "command starts with {payload}"),
        ("command = ['sh', '--in={payload}']", "command holds {payload} inside"),
        ("process = ['sh', '{payload}']", "process holds {payload}, but"),
        (
            "when_full = 'caller-runs'\nprocess = ['sh']",
            "when_full is \"caller-runs\", but a process",
        ),
        ("url = 'h/x'", "url must start with http://"),
        ("url = 'http://h:99999'", "url has no valid host and port"),
        ("url = 'http://h/a b'", "url holds a space"),
        ("env = {}\nurl = 'http://h'", "env is for command and process pools"),
        ("ca_file = 'x'\nurl = 'http://h'", "ca_file is for https"),
        ("headers.a = \"b\\nc\"\nurl = 'http://h'", "headers.a holds a line break"),
        ("queue_per_key = 0\nshared = true\nurl = 'http://h'", "queue_per_key is 0, but"),
        (
            "when_full = 'drop-oldest'\nshared = true\nurl = 'http://h'",
            "when_full is \"drop-oldest\"",
        ),
    ] {
        let refused = pool(&format!("workers = 1\n{keys}\n[nats]\nurl = 'h'"), "/none".as_ref());
        assert_refused(refused, &format!("f:3: pools.p.{error}"));
    }
}

#[test]
fn a_program_that_cannot_run_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let run = |name: &str| pool(&format!("workers = 1\ncommand = ['{name}']"), dir.path());
    let script = |text: &str, mode| {
        std::fs::write(dir.path().join("job"), text).unwrap();
        std::fs::set_permissions(dir.path().join("job"), PermissionsExt::from_mode(mode)).unwrap();
        run("./job")
    };
    for (result, why) in [
        (run("./job"), "cannot be found"),
        (script("#!/bin/sh\n", 0o644), "is not executable"),
        (script("echo\n", 0o755), "is a script with no #! line"),
        (script("#!/bin/sh\r\n", 0o755), "has CRLF line ends"),
        (script("#!/usr/bin/env no-node\n", 0o755), "needs the interpreter \"no-node\""),
        (script("#!/usr/bin/env -S no-node -x\n", 0o755), "needs the interpreter \"no-node\""),
        (script("#!/usr/bin/env sh -e\n", 0o755), "gives \"sh\" arguments in its #! line"),
        (script("#! /no/sh -e\n", 0o755), "needs the missing interpreter \"/no/sh\""),
    ] {
        assert_refused(result, &format!("f:3: pools.p.command runs \"./job\", which {why}"));
    }
    assert_holds(&script("#!/bin/sh\n", 0o755), &format!("path: {:?}", dir.path().join("job")));
    script("#!/usr/bin/env sh\n", 0o755).unwrap();
    let own_path = pool("workers = 1\ncommand = ['./job']\nenv.PATH = '$HOME/bin'", dir.path());
    assert!(own_path.unwrap_err().ends_with("other than $PATH are not expanded"));
    assert!(run("job").unwrap_err().ends_with("start with ./"));
}

#[test]
fn a_secret_is_never_shown() {
    let dir = tempfile::tempdir().unwrap();
    for keys in [
        "url = 'http://u:hunter2@h'",
        "url = 'ftp://h?hunter2'",
        "url = 'http://h'\nheaders = 'hunter2'",
        "url = 'http://h'\nheaders = { a = hunter2 }",
        "url = 'http://h'\nheaders = { a = \"hunter2 }",
        "url = 'http://h'\nheaders = { a = { env = 'hunter2' } }",
        "url = 'http://h'\nheader = { a = 'hunter2' }",
        "url = 'http://h'\ncallbacks.c = { url = 'http://h', secret = 'hunter2' }",
        "command = ['sh']\nenv = { A = ['hunter2'] }",
        "command = ['curl -u hunter2']",
    ] {
        let error = pool(&format!("workers = 1\n{keys}"), dir.path()).unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
    }
    let with_secret = |secret: &str| {
        std::fs::write(dir.path().join("s"), secret).unwrap();
        pool("workers = 1\nurl = 'http://h'\nheaders.A = { file = 's', prefix = 'B ' }", dir.path())
    };
    let (old, new) = (with_secret("\u{feff}hunter2\r\n").unwrap(), with_secret("hunter3").unwrap());
    let plain = pool("workers = 1\nurl = 'http://h'\nheaders.a = 'B hunter2'", dir.path());
    assert_eq!(old, plain.unwrap());
    assert!(!format!("{old:?}").contains("hunter"));
    assert_eq!(config::diff(&old, &new)[0].to_string(), "headers changed");
    assert_refused(
        with_secret("\n"),
        "f:4: pools.p.headers.A comes from a variable or file that is empty",
    );
}

#[test]
fn leaving_out_any_key_of_a_pool_is_a_change_of_that_key() {
    let all = Settings::parse(EVERY_KEY, "f", Mode::Client).unwrap();
    let lines: Vec<_> = EVERY_KEY[EVERY_KEY.find("[pools.a]").unwrap()..].lines().collect();
    let mut needed = Vec::new();
    for line in lines {
        let without = EVERY_KEY.replace(&format!("\n{line}\n"), "\n");
        let key = line.split([' ', '.']).next().unwrap();
        let Ok(less) = Settings::parse(&without, "f", Mode::Client) else {
            needed.push(key);
            continue;
        };
        let changes = all.pools.iter().flat_map(|(name, old)| config::diff(old, &less.pools[name]));
        assert_eq!(Vec::from_iter(changes.map(|change| change.key)), [key]);
    }
    // Every line but these has been compared.
    let own: [&[_]; 4] = [&["command"], &["process"], &["shared", "url"], &["gate"]];
    assert_eq!(needed, own.map(|own| [&["[pools", "workers"], own].concat()).concat());
}

#[test]
fn oversized_and_endless_input_is_refused() {
    let parse = |text: String| Settings::parse(&text, "f", Mode::Library);
    assert_refused(parse("#".repeat(config::MAX_FILE + 1)), "f: is larger than 1MiB");
    for nested in ["[", "{a="] {
        assert_refused(parse(format!("a = {}", nested.repeat(100_000))), "f:1: is not valid TOML");
    }
    assert_refused(parse(format!("{}a = 1", "a.".repeat(100_000))), "f:");
    let pools = (0..=config::MAX_POOLS).map(|n| format!("pools.p{n}.workers = 1\n")).collect();
    assert_refused(parse(pools), "f:1: pools has 1025 entries");
    assert_refused(config::read("/dev/zero".as_ref()), "/dev/zero: cannot be read: not a regular");
}

#[cfg(feature = "daemon")]
#[test]
fn the_schema_and_the_manual_cover_every_key() {
    let (schema, manual) = (config::schema(), include_str!("../../docs/config.md"));
    for table in ["Service", "Token", "Nats", "Pool"] {
        assert_eq!(schema["definitions"][table]["additionalProperties"], false);
        for (key, rule) in schema["definitions"][table]["properties"].as_object().unwrap() {
            assert!(rule["description"].is_string() && !rule.to_string().contains("null"), "{key}");
            assert!(EVERY_KEY.contains(&format!("\n{key}")), "{key} is not tested");
            assert!(manual.contains(&format!("`{key}`")), "{key} is not in docs/config.md");
        }
    }
}

fn value() -> impl Strategy<Value = String> {
    let text = "[0-9.]{0,22} ?(x|s|ms|ns|m|h|d|y|/s|/0s|/9999y|B|TiB|\u{e9})?|\\PC{0,8}";
    prop_oneof![
        any::<i64>().prop_map(|number| number.to_string()),
        text.prop_map(|text| format!("'{text}'")),
        text.prop_map(|text| format!("['{text}']")),
        text.prop_map(|text| format!("{{ min = '{text}' }}")),
        "nan|-inf|true|1979-05-27|\\[\\]|\\{\\}|\\PC{0,8}",
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_damage_gives_usable_settings_or_an_error_within_the_file(
        at: prop::sample::Index,
        value in value(),
        cut: Option<prop::sample::Index>,
    ) {
        let mut lines: Vec<_> = EVERY_KEY.lines().map(String::from).collect();
        let line = at.get_mut(&mut lines);
        *line = format!("{} = {value}", line.split(" = ").next().unwrap());
        let mut text = lines.join("\n");
        if let Some(cut) = cut {
            text.truncate(text.floor_char_boundary(cut.index(text.len())));
        }
        match Settings::parse(&text, "f", Mode::Client) {
            Ok(settings) => prop_assert!(settings.pools.values().all(|p| p.config.check().is_ok())),
            Err(error) => prop_assert!(error.line.unwrap_or(1) <= lines.len(), "{error}"),
        }
    }
}
