//! Servers in a scratch folder, and the least client that can talk to them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

pub const PAYLOAD: &str = match std::str::from_utf8(&[b'x'; 200]) {
    Ok(text) => text,
    Err(_) => unreachable!(),
};

/// Under `target`, since `/tmp` may be in memory, where a sync costs nothing.
pub fn scratch() -> TempDir {
    tempfile::Builder::new()
        .prefix("")
        .rand_bytes(4)
        .tempdir_in(env!("CARGO_TARGET_TMPDIR"))
        .unwrap()
}

tokio::task_local! {
    /// Within its scope, each sync of a [`server`] takes 5 ms longer, as on a cloud's disk.
    pub static SLOW_DISK: ();
}

/// The command that starts a program which stores tasks.
pub fn server(program: impl AsRef<OsStr>) -> Command {
    static SLOW_SYNC: LazyLock<PathBuf> = LazyLock::new(|| {
        let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("slow_sync.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/daemon/slow_sync.rs");
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "--crate-type=cdylib", source, "-o"]).arg(&library);
        assert!(rustc.status().unwrap().success());
        library
    });
    let mut command = Command::new(program);
    command.envs(SLOW_DISK.try_with(|()| ("LD_PRELOAD", &*SLOW_SYNC)));
    command
}

/// A process that listens on a Unix socket. Dropping it stops it.
pub struct Server {
    pub child: Child,
    pub socket: PathBuf,
}

impl Server {
    pub async fn start(command: &mut Command, socket: PathBuf) -> Self {
        let started = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        let child =
            started.unwrap_or_else(|error| panic!("{command:?}: {error}; see docs/benchmarks.md"));
        let (mut server, began) = (Self { child, socket }, Instant::now());
        while UnixStream::connect(&server.socket).await.is_err() {
            assert!(
                server.child.try_wait().unwrap().is_none() && began.elapsed().as_secs() < 120,
                "{command:?} did not start"
            );
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        let _ = self.child.wait();
    }
}

pub struct Connection(pub BufReader<UnixStream>, String);

impl Connection {
    pub async fn open(socket: &Path) -> Self {
        Self(BufReader::new(UnixStream::connect(socket).await.unwrap()), String::new())
    }

    pub async fn send(&mut self, bytes: &str) {
        self.0.write_all(bytes.as_bytes()).await.unwrap();
    }

    pub async fn line(&mut self) -> &str {
        line(&mut self.0, &mut self.1).await
    }

    /// One HTTP exchange. Gives the answer's status code.
    pub async fn status_of(&mut self, request: &str) -> String {
        self.send(request).await;
        let status = self.line().await[9..12].to_owned();
        headers_and_body(&mut self.0, &mut self.1).await;
        status
    }

    /// One HTTP exchange that must succeed. Gives the answer's body.
    pub async fn http(&mut self, request: &str) -> Vec<u8> {
        let (reader, mut writer) = tokio::io::split(&mut self.0);
        if request.len() < 4096 {
            writer.write_all(request.as_bytes()).await.unwrap();
            return answer(reader.unsplit(writer), &mut self.1).await;
        }
        // A long request is answered while it is still being sent.
        let mut reader = BufReader::new(reader);
        let (sent, body) =
            tokio::join!(writer.write_all(request.as_bytes()), answer(&mut reader, &mut self.1));
        sent.unwrap();
        body
    }
}

async fn line<'a>(reader: &mut (impl AsyncBufRead + Unpin), buffer: &'a mut String) -> &'a str {
    buffer.clear();
    assert_ne!(reader.read_line(buffer).await.unwrap(), 0, "the server hung up");
    buffer.trim_end()
}

async fn answer(reader: &mut (impl AsyncBufRead + Unpin), buffer: &mut String) -> Vec<u8> {
    let status = line(reader, buffer).await;
    assert!(status.starts_with("HTTP/1.1 2"), "{status}");
    headers_and_body(reader, buffer).await
}

async fn headers_and_body(
    reader: &mut (impl AsyncBufRead + Unpin),
    buffer: &mut String,
) -> Vec<u8> {
    let (mut length, mut body) = (None, Vec::new());
    while let Some((name, value)) = line(reader, buffer).await.split_once(": ") {
        length =
            length.or(name.eq_ignore_ascii_case("content-length").then(|| value.parse().unwrap()));
    }
    loop {
        let part = match length {
            Some(length) => length,
            None => usize::from_str_radix(line(reader, buffer).await, 16).unwrap(),
        };
        let start = body.len();
        body.resize(start + part, 0);
        reader.read_exact(&mut body[start..]).await.unwrap();
        if length.is_some() || (line(reader, buffer).await.is_empty() && part == 0) {
            return body;
        }
    }
}

pub fn request(method: &str, path: &str, body: &str) -> String {
    format!(
        "{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// Sends one HTTP request so many times in all, over so many connections.
pub async fn hammer(socket: &Path, connections: usize, request: String, times: usize) {
    let client = |_| async {
        let mut connection = Connection::open(socket).await;
        for _ in 0..times / connections {
            connection.http(&request).await;
        }
    };
    futures_util::future::join_all((0..connections).map(client)).await;
}

pub async fn per_second(tasks: usize, run: impl Future<Output = ()>) -> f64 {
    let began = Instant::now();
    run.await;
    tasks as f64 / began.elapsed().as_secs_f64()
}

/// Runs a command on these lines, and gives what it printed.
pub fn feed(command: &mut Command, folder: &Path, lines: usize) -> Vec<u8> {
    let input = folder.join("lines");
    std::fs::write(&input, format!("{PAYLOAD}\n").repeat(lines)).unwrap();
    let output = command.stdin(std::fs::File::open(input).unwrap()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
