//! The daemon beside its peers: `cargo bench --bench daemon [-- PART_OF_A_ROW'S_NAME]`.
//! `docs/benchmarks.md` lists what to install.

mod crowd;
mod features;
mod flood;
#[path = "../../tests/daemon/shared/nats.rs"]
mod nats;
mod overload;
mod peers;
mod rig;
mod scale;
mod search;
mod shared;
mod storage;
mod subject;
#[path = "../support/mod.rs"]
mod support;

use std::time::Duration;

use futures_util::FutureExt;
use peers::{Depth, Nginx, beanstalkd, beanstalkd_pipelined, bullmq};
use subject::{COMMAND_HANDLER, Daemon, contenders, process_handler};
use support::{Bench, entrant, heading};

const WORKERS: usize = 4;
/// Calls to the downstream at once, as many as the proxy's clients make.
const URL_WORKERS: usize = 64;
const BATCH: usize = 1000;
/// The tasks that each worker holds at once, where they are pipelined.
const PER_PROCESS: usize = 32;

async fn singly(connections: usize, tasks: usize) -> f64 {
    let daemon = Daemon::start(WORKERS, process_handler()).await;
    daemon.lives(tasks, daemon.submit_singly(connections, tasks)).await
}

async fn batches(tasks: usize) -> f64 {
    let daemon = Daemon::start(WORKERS, process_handler()).await;
    daemon.lives(tasks, daemon.submit_batches(tasks)).await
}

async fn pipelined(in_batches: bool, tasks: usize) -> f64 {
    let handler = format!("{}\nper_process = {PER_PROCESS}", process_handler());
    let daemon = Daemon::start(WORKERS * PER_PROCESS, handler).await;
    match in_batches {
        true => daemon.lives(tasks, daemon.submit_batches(tasks)).await,
        false => daemon.lives(tasks, daemon.submit_singly(64, tasks)).await,
    }
}

async fn lines(tasks: usize) -> f64 {
    let daemon = Daemon::start(WORKERS, process_handler()).await;
    daemon.lives(tasks, daemon.submit_lines(tasks)).await
}

/// Tasks a second and the reciprocal of the p99 wait, with or without ten resizes a second.
async fn measure(
    daemon: &Daemon,
    workers: Option<usize>,
    tasks: usize,
    submit: impl Future<Output = ()>,
) -> (f64, f64) {
    let resize = async {
        for extra in [1, 0].into_iter().cycle() {
            tokio::time::sleep(Duration::from_millis(100)).await;
            workers.inspect(|workers| daemon.save(workers + extra));
        }
    };
    let rate = tokio::select! {
        rate = daemon.lives(tasks, submit) => rate,
        () = resize => unreachable!(),
    };
    let pool = daemon.call("GET", "/v1/pools/p").await;
    assert_eq!(pool["generation"].as_u64().unwrap() > 2, workers.is_some());
    (rate, 1.0 / pool["recent"]["wait"]["p99_seconds"].as_f64().unwrap())
}

async fn url(resize: bool) -> (f64, f64) {
    let (_downstream, port) = Nginx::downstream().await;
    let daemon = Daemon::start(URL_WORKERS, format!("url = \"http://127.0.0.1:{port}/\"")).await;
    measure(&daemon, resize.then_some(URL_WORKERS), 32_000, daemon.submit_singly(64, 32_000)).await
}

async fn command(resize: bool) -> (f64, f64) {
    let daemon = Daemon::start(WORKERS, COMMAND_HANDLER).await;
    measure(&daemon, resize.then_some(WORKERS), 3000, daemon.submit_lines(3000)).await
}

fn whole(rate: f64) -> String {
    format!("{rate:.0}")
}

fn main() {
    if std::env::args().any(|argument| argument == "--worker") {
        return subject::serve_as_worker();
    }
    // One thread, so that the client takes as little of the machine as it can.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    if std::env::args().any(|argument| argument.starts_with("limits")) {
        return limits(&Bench::new(runtime, 1));
    }
    let bench = Bench::new(runtime, 5);
    if std::env::args().any(|argument| argument == "overload") {
        return bench.runtime.block_on(overload::report());
    }
    if std::env::args().any(|argument| argument.starts_with("flood")) {
        return flood::report(&bench);
    }
    let row = |name, entrants| bench.row(name, whole, entrants);
    let no_disk = || entrant("beanstalkd with no disk", || beanstalkd(false, 64, 64_000));
    heading("tasks a second");
    row(
        "64 connections, a task a request",
        contenders(
            || singly(64, 32_000),
            vec![
                no_disk(),
                entrant("beanstalkd synced", || beanstalkd(true, 64, 3200)),
                entrant("BullMQ synced", || bullmq(64, 1, 6400)),
            ],
        ),
    );
    row(
        "batches of 1,000",
        contenders(
            || batches(64_000),
            vec![no_disk(), entrant("BullMQ synced, in bulk", || bullmq(1, BATCH, 8000))],
        ),
    );
    // With many more puts at once, the answers would fill the socket before they are read.
    for (name, connections, puts) in
        [("pipelined, 64 connections", 64, 1), ("pipelined, in batches", 1, 100)]
    {
        let depth = Depth { puts, reserves: PER_PROCESS };
        let peer = entrant("the same, pipelined", move || {
            beanstalkd_pipelined(false, connections, depth, 64_000)
        });
        row(name, contenders(move || pipelined(puts > 1, 64_000), vec![no_disk(), peer]));
    }
    row(
        "1 connection, a task a request",
        contenders(
            || singly(1, 3000),
            vec![
                entrant("beanstalkd synced", || beanstalkd(true, 1, 3000)),
                entrant("BullMQ synced", || bullmq(1, 1, 1500)),
            ],
        ),
    );
    row(
        "`submit --lines --wait`",
        contenders(|| lines(64_000), vec![entrant("batches", || batches(64_000))]),
    );
    row(
        "`url` handler, 64 connections",
        contenders(
            || async { url(false).await.0 },
            vec![entrant("nginx as a bare proxy", || peers::nginx_proxy(64, 32_000))],
        ),
    );
    row(
        "`command`, /bin/true, 4 at once",
        contenders(
            || async { command(false).await.0 },
            vec![
                entrant("xargs", || peers::xargs(3000)),
                entrant("task-spooler", || peers::task_spooler(800)),
            ],
        ),
    );
    features::report(&bench);
    row(
        "shared, sleeping tasks, 3 daemons",
        contenders(|| shared::sleeping(3), vec![entrant("1 daemon", || shared::sleeping(1))]),
    );
    for (name, clients, batched, tasks) in [
        ("shared, no-op, 1 connection", 1, false, 8000),
        ("shared, no-op, 64 connections", 64, false, 32_000),
        ("shared, no-op, batches", 1, true, 64_000),
    ] {
        let bare =
            |name, outcomes| entrant(name, move || shared::bare(clients, batched, outcomes, tasks));
        let peers = vec![bare("bare async-nats", false), bare("storing outcomes", true)];
        row(name, contenders(move || shared::no_op(clients, batched, tasks), peers));
    }
    for keys in [1, 100] {
        let round = move || shared::keyed(keys, 1000);
        bench.row(&format!("shared, per_key = 1, keys: {keys}"), whole, contenders(round, vec![]));
    }
    for daemons in [1, 3, 10] {
        let (round, percent) =
            (move || shared::total_in_use(daemons), |it| format!("{:.1}%", 1e2 * it));
        let name = format!("shared, total_workers in use, daemons: {daemons}");
        bench.row(&name, percent, contenders(round, vec![]));
    }
    resizes(&bench, "url", url);
    resizes(&bench, "command", command);
    let cancel = || search::cancel_seconds(200_000).map(f64::recip);
    let seconds = |reciprocal| format!("{:.2} s", 1.0 / reciprocal);
    bench.row("one cancel of 200,000 queued tasks", seconds, contenders(cancel, vec![]));
    if bench.wants("search") {
        bench.runtime.block_on(search::report());
    }
    if bench.wants("scale") {
        bench.runtime.block_on(scale::report());
    }
}

/// Rows that write gigabytes, and so run only when asked for, and once.
fn limits(bench: &Bench) {
    let mebibytes = |reciprocal: f64| format!("{:.0} MiB", 1.0 / reciprocal / f64::from(1 << 20));
    heading("at its limits");
    let singly = crowd::LOADS.map(|(name, load)| (name, vec![load]));
    let together = ("all of these", crowd::LOADS.map(|(_, load)| load).to_vec());
    for (name, loads) in singly.into_iter().chain([together]) {
        let round = move || crowd::peak_bytes(loads.clone()).map(f64::recip);
        bench.row(&format!("limits, memory: {name}"), mebibytes, contenders(round, vec![]));
    }
    let round = || storage::undelivered_bytes().map(f64::recip);
    bench.row("limits, disk: 50 MiB await a callback", mebibytes, contenders(round, vec![]));
    let one = entrant("1 pool", || storage::submits_at_retain_size(1));
    let many = contenders(|| storage::submits_at_retain_size(1000), vec![one]);
    bench.row("limits, submits a second: 1,000 pools at `retain_size`", whole, many);
    let round = || storage::cold_start_seconds().map(f64::recip);
    let seconds = |reciprocal| format!("{:.2} s", 1.0 / reciprocal);
    bench.row("limits, cold start: 2 GiB of finished tasks", seconds, contenders(round, vec![]));
}

fn resizes<F: Future<Output = (f64, f64)> + Send + 'static>(
    bench: &Bench,
    handler: &str,
    run: fn(bool) -> F,
) {
    let pair = |figure: fn((f64, f64)) -> f64| {
        let round = |resize| move || run(resize).map(figure);
        contenders(round(true), vec![entrant("no resizes", round(false))])
    };
    bench.row(&format!("ten resizes a second, {handler}"), whole, pair(|figures| figures.0));
    let millis = |reciprocal| format!("{:.1} ms", 1e3 / reciprocal);
    bench.row(&format!("p99 wait under resizes, {handler}"), millis, pair(|figures| figures.1));
}
