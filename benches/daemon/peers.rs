//! The other queues, each with four consumers that do nothing.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use tempfile::TempDir;

use crate::WORKERS;
use crate::rig::{Connection, PAYLOAD, Server, feed, hammer, per_second, request, scratch, server};

/// The commands that a client of beanstalkd sends before it reads their answers.
#[derive(Clone, Copy)]
pub struct Depth {
    pub puts: usize,
    pub reserves: usize,
}

pub async fn beanstalkd(synced: bool, connections: usize, tasks: usize) -> f64 {
    beanstalkd_pipelined(synced, connections, Depth { puts: 1, reserves: 1 }, tasks).await
}

/// Put, reserved and deleted.
pub async fn beanstalkd_pipelined(
    synced: bool,
    connections: usize,
    depth: Depth,
    tasks: usize,
) -> f64 {
    let folder = scratch();
    let socket = folder.path().join("s");
    let mut command = server("beanstalkd");
    command.arg("-l").arg(format!("unix:{}", socket.display()));
    if synced {
        command.arg("-f0").arg("-b").arg(folder.path());
    }
    let server = Server::start(&mut command, socket).await;
    let put = format!("put 0 0 60 {}\r\n{PAYLOAD}\r\n", PAYLOAD.len());
    let puts = put.repeat(depth.puts);
    let producer = |_| async {
        let mut connection = Connection::open(&server.socket).await;
        for _ in 0..tasks / connections / depth.puts {
            connection.send(&puts).await;
            for _ in 0..depth.puts {
                assert!(connection.line().await.starts_with("INSERTED"));
            }
        }
    };
    let unclaimed = AtomicUsize::new(tasks / depth.reserves);
    let consumer = |_| async {
        let (mut connection, mut next, mut deletes) =
            (Connection::open(&server.socket).await, String::new(), 0);
        loop {
            let goes_on =
                unclaimed.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
            let reserves = if goes_on { depth.reserves } else { 0 };
            connection.send(&(std::mem::take(&mut next) + &"reserve\r\n".repeat(reserves))).await;
            for _ in 0..std::mem::replace(&mut deletes, reserves) {
                assert_eq!(connection.line().await, "DELETED");
            }
            for _ in 0..reserves {
                next +=
                    &format!("delete {}\r\n", connection.line().await.split(' ').nth(1).unwrap());
                assert_eq!(connection.line().await, PAYLOAD);
            }
            if !goes_on {
                return;
            }
        }
    };
    per_second(tasks, async {
        tokio::join!(
            join_all((0..connections).map(producer)),
            join_all((0..WORKERS).map(consumer))
        );
    })
    .await
}

/// On a Redis that syncs each write. The script times itself, to leave out Node's start.
pub async fn bullmq(adders: usize, bulk: usize, tasks: usize) -> f64 {
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bullmq");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/daemon/bullmq");
    std::fs::create_dir_all(&home).unwrap();
    for file in ["package.json", "run.mjs"] {
        std::fs::copy(source.join(file), home.join(file)).unwrap();
    }
    if !home.join("node_modules").exists() {
        feed(Command::new("npm").arg("install").current_dir(&home), &home, 0);
    }
    let folder = scratch();
    let socket = folder.path().join("s");
    let mut redis = server("redis-server");
    redis.args([
        "--port",
        "0",
        "--save",
        "",
        "--appendonly",
        "yes",
        "--appendfsync",
        "always",
        "--unixsocket",
    ]);
    let server = Server::start(redis.arg(&socket).current_dir(&folder), socket.clone()).await;
    let mut node = Command::new("node");
    node.arg(home.join("run.mjs"))
        .arg(&server.socket)
        .args([adders, bulk, tasks].map(|number| number.to_string()));
    String::from_utf8(feed(&mut node, folder.path(), 0)).unwrap().trim().parse().unwrap()
}

/// One nginx process with the given `server` directives, beside its socket.
pub struct Nginx {
    server: Server,
    _folder: TempDir,
}

impl Nginx {
    async fn start(upstream: &str, directives: &str) -> Self {
        let folder = scratch();
        let (path, socket) = (folder.path().display(), folder.path().join("s"));
        let temp = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {path};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid {path}/pid; events {{}}
            http {{ {temp} access_log off; keepalive_requests 100000000; {upstream}
            server {{ listen unix:{path}/s; {directives} }} }}"
        );
        std::fs::write(folder.path().join("conf"), config).unwrap();
        let mut command = Command::new("nginx");
        command.args(["-e", "stderr", "-c"]).arg(folder.path().join("conf"));
        Self { server: Server::start(&mut command, socket).await, _folder: folder }
    }

    /// A server that answers 200 on loopback, and its port.
    pub async fn downstream() -> (Self, u16) {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        (Self::start("", &format!("listen 127.0.0.1:{port}; return 200 ok;")).await, port)
    }
}

pub async fn nginx_proxy(connections: usize, tasks: usize) -> f64 {
    let (_downstream, port) = Nginx::downstream().await;
    let upstream = format!(
        "upstream down {{ server 127.0.0.1:{port}; keepalive 128; keepalive_requests 100000000; }}"
    );
    let pass = r#"location / { proxy_pass http://down; proxy_http_version 1.1; proxy_set_header Connection ""; }"#;
    let proxy = Nginx::start(&upstream, pass).await;
    per_second(
        tasks,
        hammer(&proxy.server.socket, connections, request("POST", "/", PAYLOAD), tasks),
    )
    .await
}

pub async fn xargs(tasks: usize) -> f64 {
    let (folder, mut xargs) = (scratch(), Command::new("xargs"));
    xargs.args([&format!("-P{WORKERS}"), "-n1", "/bin/true"]);
    per_second(tasks, async { drop(feed(&mut xargs, folder.path(), tasks)) }).await
}

pub async fn task_spooler(tasks: usize) -> f64 {
    let folder = scratch();
    let shell = |script: &str, lines| {
        let mut command = Command::new("sh");
        command
            .args(["-ec", script])
            .env("TS_SOCKET", folder.path().join("s"))
            .env("TMPDIR", folder.path());
        feed(command.env("TS_MAXFINISHED", "1000000"), folder.path(), lines)
    };
    shell(&format!("tsp -S {WORKERS}"), 0);
    let script = "while read -r line; do tsp -n /bin/true \"$line\"; done >/dev/null; tsp -w";
    let rate = per_second(tasks, async { drop(shell(script, tasks)) }).await;
    let listed = String::from_utf8(shell("tsp; tsp -K", 0)).unwrap();
    assert!(listed.matches(" finished ").count() > tasks - WORKERS);
    rate
}
