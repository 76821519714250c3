//! Replays an incident on loopback, first without hotpool and then with it.
//!
//! ```sh
//! cargo run --release --example incident [REQUESTS_PER_SECOND [PICTURE.svg]]
//! ```
//!
//! A service makes ten downstream calls for each request. The downstream loses nine tenths of its
//! capacity, hangs, answers 429 and then 503, and recovers. The service is a child process that dies
//! at a memory limit. With hotpool, the pool is adaptive and nobody touches it, from the first task
//! to the end of the backlog: the log's lines are all that whoever is on call would see.
//!
//! Given a picture to write, it runs only with hotpool. `DAEMON=path` saves building the daemon.

#[path = "incident/picture.rs"]
mod picture;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use axum::extract::State;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep, sleep_until};

const CALLS_PER_REQUEST: u64 = 10;
const MEMORY_LIMIT_MIB: u64 = 100;

/// How long the service takes requests.
const SECONDS: u64 = 34;
/// How long a call takes when it does not queue.
const CALL: Duration = Duration::from_millis(50);

/// What the downstream does from each second on.
const TIMELINE: [(u64, &str, Phase); 6] = [
    (0, "healthy", HEALTHY),
    (6, "a tenth of its capacity", Phase::Serves(0.1)),
    (18, "hangs", Phase::Hangs),
    (21, "429", Phase::Answers(StatusCode::TOO_MANY_REQUESTS)),
    (24, "503", Phase::Answers(StatusCode::SERVICE_UNAVAILABLE)),
    (27, "healthy", HEALTHY),
];
const HEALTHY: Phase = Phase::Serves(1.0);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// With this share of its capacity. Calls beyond that queue.
    Serves(f64),
    Hangs,
    Answers(StatusCode),
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files)?;

    let args: Vec<_> = env::args().skip(1).collect();
    if let [role, rate, url, token @ ..] = &args[..]
        && role == "service"
    {
        return service(rate.parse()?, url, token.first()).await;
    }
    let rate = args.first().map_or(Ok(200), |rate| rate.parse());
    let rate: u64 = rate.ok().filter(|&rate| rate > 0).context("expected requests a second")?;
    let daemon = build_daemon().await?;

    println!(
        "{rate} requests a second, {CALLS_PER_REQUEST} calls each, {MEMORY_LIMIT_MIB} MiB for the service"
    );
    if let Some(path) = args.get(1) {
        let (with, samples) = with_hotpool(rate, &daemon).await?;
        let picture = draw(rate, &with, &samples);
        return fs::write(path, picture).with_context(|| format!("cannot write {path}"));
    }
    println!("\nWithout hotpool");
    let without = without_hotpool(rate).await?;
    println!("\nWith hotpool");
    let (with, _) = with_hotpool(rate, &daemon).await?;

    println!("\n{:30}{:>10}{:>10}", "", "without", "with");
    for ((label, without), (_, with)) in without.rows().into_iter().zip(with.rows()) {
        println!("{label:30}{without:>10}{with:>10}");
    }
    ensure!(with.lost() == 0 && with.repeated == 0, "hotpool lost or repeated tasks");
    Ok(())
}

/// What the service reports, completed by what the downstream saw.
#[derive(Default, Serialize, Deserialize)]
struct Figures {
    accepted: u64,
    refused: u64,
    memory_mib: u64,
    answered: u64,
    repeated: u64,
    concurrency: u64,
}

impl Figures {
    fn lost(&self) -> u64 {
        self.accepted.saturating_sub(self.answered)
    }

    fn rows(&self) -> [(&str, u64); 6] {
        [
            ("peak downstream concurrency", self.concurrency),
            ("peak memory, MiB", self.memory_mib),
            ("tasks accepted", self.accepted),
            ("tasks refused", self.refused),
            ("tasks acted on twice", self.repeated),
            ("tasks lost", self.lost()),
        ]
    }
}

async fn without_hotpool(rate: u64) -> Result<Figures> {
    let (downstream, url) = Downstream::start(rate).await?;
    let figures = replay(rate, &downstream, &[&url]).await?;
    Ok(downstream.complete(figures))
}

async fn with_hotpool(rate: u64, binary: &Path) -> Result<(Figures, Vec<Sample>)> {
    let (downstream, url) = Downstream::start(rate).await?;
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("pool.toml");
    let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let hotpool = |args: &[&str]| {
        let mut command = Command::new(binary);
        command.args(args).arg("--config").arg(&file);
        command.stdout(Stdio::null()).kill_on_drop(true);
        command
    };

    let queue = rate * CALLS_PER_REQUEST * SECONDS;
    let pool =
        format!("workers = 2000\nadaptive = true\nqueue = {queue}\nretries = 3\nurl = '{url}'");
    let service = format!("state_dir = 'state'\nlisten = '{address}'");
    fs::write(&file, format!("[service]\n{service}\n[pools.calls]\n{pool}\n"))?;
    let mut daemon = hotpool(&["serve"]).spawn()?;
    let token = loop {
        sleep(Duration::from_millis(50)).await;
        ensure!(daemon.try_wait()?.is_none(), "the daemon did not start");
        match fs::read_to_string(dir.path().join("state/token")) {
            Ok(token) if !token.is_empty() => break token,
            _ => {}
        }
    };
    let (pool, token) = (format!("http://{address}/v1/pools/calls"), token.trim());
    let incident = async {
        let figures = replay(rate, &downstream, &[&format!("{pool}/batch"), token]).await?;
        let waited = hotpool(&["wait", "--pool", "calls"]).status().await?;
        ensure!(waited.success(), "some tasks failed");
        // The picture ends with the pool at rest.
        sleep(Duration::from_secs(1)).await;
        Ok(figures)
    };
    let mut samples = Vec::new();
    let mut figures = tokio::select! {
        figures = incident => figures?,
        Err(error) = watch(&pool, token, &downstream, &mut samples) => return Err(error),
    };
    figures.memory_mib += peak_memory_mib(daemon.id().context("the daemon died")?)?;
    daemon.kill().await?;
    Ok((downstream.complete(figures), samples))
}

/// The pool, as the API gives it, and the downstream at one moment.
#[derive(Deserialize)]
struct Sample {
    limit: f64,
    queued: f64,
    #[serde(skip)]
    second: f64,
    #[serde(skip)]
    capacity: f64,
    #[serde(skip)]
    inside: f64,
}

/// Takes five samples a second until it is dropped.
async fn watch(
    pool: &str,
    token: &str,
    downstream: &Downstream,
    samples: &mut Vec<Sample>,
) -> Result<()> {
    let client = Client::builder(TokioExecutor::new()).build(HttpConnector::new());
    let (start, mut ticks) = (Instant::now(), interval(Duration::from_millis(200)));
    loop {
        ticks.tick().await;
        let request = hyper::Request::get(pool).header("authorization", format!("Bearer {token}"));
        let response = client.request(request.body(Full::<Bytes>::default())?).await?;
        let pool = serde_json::from_slice(&response.into_body().collect().await?.to_bytes())?;
        let (second, inside) = (start.elapsed().as_secs_f64(), downstream.now.load(Relaxed) as f64);
        samples.push(Sample { second, capacity: downstream.capacity(), inside, ..pool });
    }
}

fn draw(rate: u64, with: &Figures, samples: &[Sample]) -> String {
    let line = |label, colour, value: fn(&Sample) -> f64| {
        let points = samples.iter().map(|sample| (sample.second, value(sample))).collect();
        picture::Line { label, colour, points }
    };
    let at_once = vec![
        line("calls that the downstream can serve at once", "#888", |sample| sample.capacity),
        line("calls in flight", "#e08a00", |sample| sample.inside),
        line("the pool's limit", "#1565c0", |sample| sample.limit),
    ];
    let backlog = vec![line("tasks in the backlog", "#6a1b9a", |sample| sample.queued)];
    let heading = format!(
        "{} calls a second for {SECONDS} s, and nobody touches the file: {} accepted, {} refused, {} lost",
        rate * CALLS_PER_REQUEST,
        with.accepted,
        with.refused,
        with.lost()
    );
    let stages = TIMELINE.map(|(from, name, phase)| (from as f64, name, phase != HEALTHY));
    picture::draw(&heading, &stages, &[at_once, backlog])
}

/// Runs the service through the timeline.
async fn replay(rate: u64, downstream: &Downstream, target: &[&str]) -> Result<Figures> {
    let mut service = Command::new(env::current_exe()?);
    service.args(["service", &rate.to_string()]).args(target).stdout(Stdio::piped());
    let mut report = std::pin::pin!(service.kill_on_drop(true).spawn()?.wait_with_output());
    let (start, mut second) = (Instant::now(), 0);
    loop {
        second += 1;
        tokio::select! {
            report = &mut report => return Ok(serde_json::from_slice(&report?.stdout)?),
            () = sleep_until(start + Duration::from_secs(second)) => {}
        }
        println!("{second:3} s  {:5} calls at the downstream", downstream.now.load(Relaxed));
        if let Some((_, name, phase)) = TIMELINE.iter().find(|(from, ..)| *from == second) {
            println!("       the downstream now: {name}");
            *downstream.phase.lock() = *phase;
        }
    }
}

struct Downstream {
    phase: Mutex<Phase>,
    /// The calls that it serves at once while it is healthy, and when it can next begin one.
    full_capacity: f64,
    next_turn: Mutex<Instant>,
    now: AtomicU64,
    peak: AtomicU64,
    /// How often each call was acted on while its caller was still there.
    acted: Mutex<HashMap<Bytes, u32>>,
}

impl Downstream {
    async fn start(rate: u64) -> Result<(Arc<Self>, String)> {
        let (now, peak, acted) = Default::default();
        // By Little's law, this is twice what the service needs.
        let full_capacity = 2.0 * (rate * CALLS_PER_REQUEST) as f64 * CALL.as_secs_f64();
        let (phase, next_turn) = (Mutex::new(HEALTHY), Mutex::new(Instant::now()));
        let this = Arc::new(Self { phase, full_capacity, next_turn, now, peak, acted });
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let url = format!("http://{}/", socket.local_addr()?);
        let app = axum::Router::new().fallback(Self::answer).with_state(this.clone());
        tokio::spawn(axum::serve(socket.listen(4096)?, app).into_future());
        Ok((this, url))
    }

    fn capacity(&self) -> f64 {
        if let Phase::Serves(share) = *self.phase.lock() { share * self.full_capacity } else { 0.0 }
    }

    /// When a call that comes now is answered.
    fn take_turn(&self, share: f64) -> Instant {
        let mut next_turn = self.next_turn.lock();
        let begins = Instant::now().max(*next_turn);
        *next_turn = begins + CALL.div_f64(share * self.full_capacity);
        begins + CALL
    }

    async fn answer(State(this): State<Arc<Self>>, call: Bytes) -> StatusCode {
        this.peak.fetch_max(this.now.fetch_add(1, Relaxed) + 1, Relaxed);
        let status = loop {
            let phase = *this.phase.lock();
            match phase {
                Phase::Hangs => sleep(Duration::from_millis(100)).await,
                Phase::Answers(status) => break status,
                Phase::Serves(share) => {
                    sleep_until(this.take_turn(share)).await;
                    *this.acted.lock().entry(Bytes::copy_from_slice(&call)).or_default() += 1;
                    break StatusCode::OK;
                }
            }
        };
        this.now.fetch_sub(1, Relaxed);
        status
    }

    fn complete(&self, figures: Figures) -> Figures {
        let acted = self.acted.lock();
        let repeated = acted.values().filter(|times| **times > 1).count() as u64;
        let (answered, concurrency) = (acted.len() as u64, self.peak.load(Relaxed));
        Figures { answered, repeated, concurrency, ..figures }
    }
}

/// Makes each request's calls itself or, given a token, submits them to hotpool as one batch.
async fn service(rate: u64, url: &str, token: Option<&String>) -> Result<()> {
    let client = Client::builder(TokioExecutor::new()).build(HttpConnector::new());
    let post = |body: String| {
        let mut request = hyper::Request::post(url);
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.body(Full::<Bytes>::from(body)).map(|it| client.request(it));
        async { anyhow::Ok(response?.await?.into_body().collect().await?.to_bytes()) }
    };

    let (mut figures, mut in_flight) = (Figures::default(), JoinSet::new());
    let mut requests = interval(Duration::from_secs(1).div_f64(rate as f64));
    for request in 0..rate * SECONDS {
        requests.tick().await;
        let calls = (0..CALLS_PER_REQUEST).map(|call| format!("{request}.{call}"));
        if token.is_some() {
            in_flight
                .spawn(post(calls.map(|call| format!("{{\"payload\":\"{call}\"}}\n")).collect()));
        } else {
            figures.accepted += calls.map(|call| in_flight.spawn(post(call))).count() as u64;
        }
        if peak_memory_mib(std::process::id())? >= MEMORY_LIMIT_MIB {
            eprintln!("       the service is out of memory, and dies with its calls in flight");
            in_flight.detach_all();
            break;
        }
    }
    let answers = in_flight.join_all().await;
    if token.is_some() {
        for answer in answers {
            let answer = answer.unwrap_or_default();
            let accepted = String::from_utf8_lossy(&answer).matches("\"id\":").count() as u64;
            figures.accepted += accepted;
            figures.refused += CALLS_PER_REQUEST - accepted;
        }
    }
    figures.memory_mib = peak_memory_mib(std::process::id())?;
    println!("{}", serde_json::to_string(&figures)?);
    std::process::exit(0)
}

fn peak_memory_mib(pid: u32) -> Result<u64> {
    let status = procfs::process::Process::new(pid as i32)?.status()?;
    Ok(status.vmhwm.context("the process has ended")? / 1024)
}

/// Builds the daemon in this example's profile, since `cargo run --example` does not.
async fn build_daemon() -> Result<PathBuf> {
    if let Some(built) = env::var_os("DAEMON") {
        return Ok(built.into());
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--bin", "hotpool"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    ensure!(cargo.status().await?.success(), "cannot build the daemon");
    Ok(env::current_exe()?.with_file_name("../hotpool"))
}
