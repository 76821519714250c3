//! Named tokens and sign-ins, as the file changes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use super::support::{LISTEN, link_code, secret, sign_in, token, write_secrets};
use crate::harness::{Client, Daemon, PATIENCE, wait_for, wait_until};

fn file(tokens: &str) -> String {
    format!("{LISTEN}\npools.p = {{ workers = 2, command = ['cat'] }}\n{tokens}")
}

fn start(tokens: &str) -> Daemon {
    let mut daemon = Daemon::new(&file(tokens));
    write_secrets(&daemon, ["shop", "next", "ops"]);
    daemon.serve();
    daemon
}

/// A stream of outcomes whose head has arrived, and that now waits for a task.
fn stream_outcome(client: &Client, id: &str) -> BufReader<TcpStream> {
    let Client::Tcp { address, token: Some(token) } = client else { unreachable!() };
    let (mut stream, body) =
        (TcpStream::connect(address).unwrap(), format!(r#"{{"ids":["{id}"]}}"#));
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let head = format!("authorization: Bearer {token}\r\ncontent-length: {}", body.len());
    write!(stream, "POST /v1/outcomes HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
    let (mut stream, mut status) = (BufReader::new(stream), String::new());
    stream.read_line(&mut status).unwrap();
    assert!(status.contains("200"), "{status}");
    stream
}

fn rest(mut stream: BufReader<TcpStream>) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn a_token_is_rotated_with_no_gap_and_keeps_its_tasks() {
    let with =
        |secrets: &str| format!("tokens.shop = {{ secret = {secrets}, allow = ['submit'] }}");
    let daemon = start(&with("{ file = 'shop.token' }"));
    let (old, new) = (daemon.holder("shop"), daemon.holder("next"));
    let id = old.submit_with("p", "delay=1h", "a");
    new.get("/v1/tasks").expect(401);

    let both =
        daemon.reconfigure(&file(&with("[{ file = 'shop.token' }, { file = 'next.token' }]")));
    assert!(both.expect(200).text().contains("token shop (submit) -> shop (submit; 2 secrets)"));
    assert_eq!(old.task(&id), new.task(&id));
    let waiting = stream_outcome(&new, &id);

    daemon.reconfigure(&file(&with("{ file = 'next.token' }"))).expect(200);
    old.get("/v1/tasks").expect(401);
    assert_eq!(new.list(""), [id.as_str()]);
    daemon.cancel(&id).expect(200);
    assert!(rest(waiting).contains("cancelled"));

    // A secret that is replaced in its file takes effect at the next reload.
    daemon.write("next.token", format!("\u{feff}{}\r\n", secret("third")));
    assert!(daemon.cli(&["reload"]).ok().contains("with another secret"));
    new.get("/v1/tasks").expect(401);
    daemon.holder("third").task(&id);
    assert!(
        !daemon.log().contains("long-secret")
            && !daemon.status().to_string().contains("long-secret")
    );
}

#[test]
fn a_command_that_is_waiting_lives_through_a_rotation() {
    let daemon = start(&token("shop", &["submit"], None));
    let url = format!("http://{}", daemon.address());
    let args = ["submit", "p", "a", "--wait", "--delay=1h", "--url", &url, "--token-file=mine"];
    daemon.write("mine", secret("shop"));
    daemon.write("shop-2.token", secret("shop-2"));
    std::thread::scope(|scope| {
        let command = scope.spawn(|| daemon.cli(&args));
        let id = wait_for("the task", || daemon.list("").pop());
        let with =
            |secrets| file(&format!("tokens.shop = {{ allow = ['submit'], secret = {secrets} }}"));
        daemon
            .reconfigure(&with("[{ file = 'shop.token' }, { file = 'shop-2.token' }]"))
            .expect(200);
        daemon.write("mine", secret("shop-2"));
        daemon.reconfigure(&with("{ file = 'shop-2.token' }")).expect(200);
        daemon.cancel(&id).expect(200);
        let ran = command.join().unwrap();
        assert!(ran.code == Some(1) && ran.stderr.contains("cancelled"), "{ran:?}");
    });
}

#[test]
fn a_token_that_is_removed_or_narrowed_loses_its_streams_links_and_sign_ins_at_once() {
    let ops = token("ops", &["read"], None);
    let daemon = start(&(token("shop", &["read"], None) + &token("next", &["read"], None) + &ops));
    let (id, shop) = (daemon.submit_with("p", "delay=1h", "a"), daemon.holder("shop"));
    let (session, unused) = (sign_in(&daemon, &link_code(&shop, "")), link_code(&shop, ""));
    let cut = [&shop, &session, &daemon.holder("next")].map(|client| stream_outcome(client, &id));
    let reader = sign_in(&daemon, &link_code(&daemon.holder("ops"), ""));
    let widened = stream_outcome(&daemon.holder("ops"), &id);

    let tokens = token("next", &["submit"], None) + &token("ops", &["operate"], None);
    daemon.reconfigure(&file(&tokens)).expect(200);
    for stream in cut {
        assert!(!rest(stream).contains(&id));
    }
    shop.get("/v1/status").expect(401);
    assert!(session.get("/v1/status").expect(401).text().contains("sign-in has ended"));
    daemon.with_token(Some(&unused)).post("/v1/session", "").expect(401);
    reader.cancel(&id).expect(403);
    daemon.holder("ops").cancel(&id).expect(200);
    assert!(rest(widened).contains("cancelled"));
}

#[test]
fn a_bad_token_table_changes_nothing_and_shows_no_secret() {
    let shop = token("shop", &["submit"], None);
    let daemon = start(&shop);
    daemon.write("short.token", "hunter2");
    daemon.write("two.token", format!("{}\n{}\n", secret("a"), secret("b")));
    let table = |keys: &str| format!("tokens.x = {{ {keys} }}");
    let from = |path: &str| table(&format!("secret.file = '{path}', allow = ['read']"));
    for (bad, cause) in [
        (from("short.token"), "tokens.x.secret must be 16 or more"),
        (from("two.token"), "on one line"),
        (from("none.token"), "cannot be read"),
        (from("shop.token"), "is that of tokens.shop too"),
        (from(".hotpool/token"), "is the owner's token"),
        (table("secret = 'hunter2', allow = ['read']"), "expected { file"),
        (table("secret = ['hunter2'], allow = ['read']"), "expected a table"),
        ("tokens.x = 'hunter2'".into(), "tokens.x is a string"),
        (table("secret.file = 'ops.token'"), "tokens.x.allow is missing"),
        (token("ops", &["admin"], None), r#"one of "submit", "read""#),
        (token("ops", &["read"], Some(&[])), "tokens.ops.pools is an empty list"),
        (token("owner", &["read"], None), "the daemon's own token"),
    ] {
        let refusal = daemon.reconfigure(&file(&format!("{shop}{bad}"))).expect(422).json();
        let detail = refusal["detail"].as_str().unwrap();
        assert!(detail.contains(cause) && !detail.contains("hunter2"), "{bad}: {detail}");
        daemon.holder("shop").submit("p", "a");
    }

    // One lost secret keeps nobody from retuning, and one mistyped pool is pointed out.
    std::fs::remove_file(daemon.path("shop.token")).unwrap();
    let file = file(&(shop + &token("ops", &["read"], Some(&["q"])))).replace("= 2", "= 3");
    let warnings = daemon.reconfigure(&file).expect(200).json()["warnings"].to_string();
    assert!(warnings.contains("lets nobody in") && warnings.contains("is no pool"));
}

#[test]
fn a_secret_whose_file_is_deleted_or_emptied_lets_nobody_in_until_it_is_back() {
    let mut daemon = start(&(token("shop", &["read"], None) + &token("ops", &["read"], None)));
    let id = daemon.submit_with("p", "delay=1h", "a");
    let stream = stream_outcome(&daemon.holder("shop"), &id);
    std::fs::remove_file(daemon.path("shop.token")).unwrap();
    daemon.write("ops.token", "");
    assert!(daemon.cli(&["reload"]).ok().contains("shop (read; 0 secrets)"));
    assert!(!rest(stream).contains(&id));
    for _ in 0..2 {
        for client in [daemon.holder("shop"), daemon.holder("ops"), daemon.with_token(Some(""))] {
            client.get("/v1/status").expect(401);
        }
        daemon.restart();
    }
    write_secrets(&daemon, ["shop"]);
    wait_until("the secret to work", || daemon.holder("shop").get("/v1/status").status == 200);
}

#[test]
fn a_revocation_neither_waits_for_new_workers_nor_fails_with_them() {
    for worker in ["['sleep', '600']", "['false']"] {
        let daemon = start(&token("shop", &["read"], None));
        let pool = format!("pools.q = {{ workers = 1, ready_timeout = '1h', process = {worker} }}");
        daemon.write("pool.toml", file(&(pool + "\n")));
        wait_until("the revocation", || daemon.holder("shop").get("/v1/status").status == 401);
        assert!(daemon.status()["pools"]["q"].is_null());
    }
}

#[test]
fn one_token_leaves_connections_and_waits_for_the_others() {
    let tokens = token("shop", &["submit"], None) + &token("ops", &["submit"], None);
    let daemon = start(&(tokens + "service.max_connections = 16\n"));
    let (head, address) = (format!("authorization: Bearer {}", secret("shop")), daemon.address());
    let connect = |_| {
        let (mut stream, mut status) = (TcpStream::connect(address).unwrap(), [0; 12]);
        write!(stream, "GET /v1/tasks HTTP/1.1\r\nhost: a\r\n{head}\r\n\r\n").unwrap();
        stream.read_exact(&mut status).unwrap();
        status.ends_with(b"200").then_some(stream)
    };
    let seated = Vec::from_iter((0..20).filter_map(connect));
    assert_eq!(seated.len(), 8);
    assert!(daemon.holder("shop").get("/v1/tasks").expect(503).text().contains("has its share"));
    daemon.holder("ops").post("/v1/pools/p/tasks?wait=1m", "a").expect(200);
}

#[test]
fn a_unique_name_belongs_to_its_token_before_and_after_a_restart() {
    let mut daemon = start(&(token("shop", &["submit"], None) + &token("ops", &["submit"], None)));
    let submit_all = |daemon: &Daemon, round: &str| {
        let callers = [daemon.holder("shop"), daemon.holder("ops"), daemon.tcp()];
        let submit = |(n, caller): (usize, &Client)| {
            caller.submit_with("p", "unique=user-1&delay=1h", format!("{round} of {n}"))
        };
        Vec::from_iter(callers.iter().enumerate().map(submit))
    };
    let ids = submit_all(&daemon, "first");
    daemon.restart();
    assert_eq!(submit_all(&daemon, "second"), ids);
    for (n, id) in ids.iter().enumerate() {
        assert_eq!(daemon.get(&format!("/v1/tasks/{id}/payload")).text(), format!("second of {n}"));
    }
}

#[test]
fn the_dashboard_link_works_once_expires_and_holds_no_token() {
    let mut daemon = start(&token("ops", &["operate"], None));
    let code = |daemon: &Daemon, flags: &[&str]| {
        let link = daemon.cli(&[&["dashboard"], flags].concat()).ok();
        let code = link.trim().strip_prefix(&format!("http://{}/#code=", daemon.address()));
        code.unwrap_or_else(|| panic!("{link}")).to_owned()
    };
    let (first, late) = (code(&daemon, &["--read-only"]), code(&daemon, &["--valid-for=0s"]));
    let Client::Tcp { token: session, .. } = sign_in(&daemon, &first) else { unreachable!() };
    for code in [first, late] {
        let refusal = daemon.with_token(Some(&code)).post("/v1/session", "").expect(401);
        assert!(refusal.text().contains("has been used or has expired"));
    }
    daemon.post("/v1/links?valid_for=25h", "").expect(400);

    daemon.restart();
    let caller = daemon.with_token(session.as_deref()).get("/v1/caller").expect(200).json();
    assert_eq!(caller, serde_json::json!({"name": "owner", "allow": ["read"], "pools": null}));
}

#[test]
fn whoever_operates_is_named_in_the_log() {
    let daemon = start(&(token("ops", &["operate"], None) + &token("shop", &["submit"], None)));
    let (ops, id) = (daemon.holder("ops"), daemon.submit_with("p", "delay=1h", "a"));
    daemon.holder("shop").cancel(&id).expect(403);
    ops.cancel(&id).expect(200);
    sign_in(&daemon, &link_code(&ops, "")).retry(&id).expect(202);
    daemon.cli(&["reload"]).ok();
    ops.get("/v1/backup").expect(200);
    ops.post("/v1/pools/p/cancel?label=l", "").expect(200);
    for line in [
        "backup by token ops: GET /v1/backup, answered 200".into(),
        "by token ops: POST /v1/pools/p/cancel?label=l, answered 200".into(),
        format!("cancel by token shop: DELETE /v1/tasks/{id}, answered 403"),
        format!("cancel by token ops: DELETE /v1/tasks/{id}, answered 200"),
        format!("retry by token ops in the dashboard: POST /v1/tasks/{id}/retry, answered 202"),
        "reload by token owner: POST /v1/reload, answered 200".into(),
    ] {
        daemon.wait_log(&line);
    }
}

#[test]
fn the_command_line_submits_and_waits_with_a_token_that_may_only_submit() {
    let daemon = start(&token("shop", &["submit"], Some(&["p"])));
    let (url, other) = (format!("http://{}", daemon.address()), daemon.submit("p", "other"));
    let cli = |args: &[&str], input: &str| {
        daemon.cli_with(&[args, &["--url", &url, "--token-file", "shop.token"]].concat(), input)
    };
    assert_eq!(cli(&["submit", "p", "--wait"], "piped").ok(), "piped");
    assert_eq!(cli(&["submit", "p", "--lines", "--wait"], "a\nb\n").ok(), "a\nb\n");
    let id = cli(&["submit", "p", "mine"], "").ok();
    assert_eq!(cli(&["wait", id.trim()], "").ok(), "mine");
    cli(&["show", id.trim()], "").ok();
    assert_eq!(cli(&["list", "p", "--json"], "").ok().lines().count(), 4);
    assert_eq!(cli(&["show", &other], "").code, Some(65));
    for denied in [&["status"][..], &["cancel", id.trim()], &["submit", "q", "a"], &["dashboard"]] {
        let ran = cli(denied, "");
        assert!(ran.code == Some(77) && ran.stderr.contains("the token shop"), "{ran:?}");
    }
}
