//! A daemon with a gate, and both ends of its connections in the test's hands.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use crate::harness::{Daemon, PATIENCE, wait_for};

pub const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

/// A reply with no body, after which the connection is not used again. `fields` are whole lines.
pub fn closing(status: u16, fields: &str) -> String {
    format!("HTTP/1.1 {status} X\r\n{fields}Connection: close\r\nContent-Length: 0\r\n\r\n")
}

/// A pool `api`, with `pool` among its keys and `gate` among its gate's.
pub fn config(upstream: &str, pool: &str, gate: &str) -> String {
    let listen = if gate.contains("listen") { "" } else { "listen = '127.0.0.1:0'" };
    format!("[pools.api]\n{pool}\n[pools.api.gate]\nupstream = '{upstream}'\n{listen}\n{gate}\n")
}

/// Where the gate of `api` is reached on loopback.
pub fn address(daemon: &Daemon) -> SocketAddr {
    let bound: SocketAddr = daemon.pool("api")["gate"].as_str().unwrap().parse().unwrap();
    ([127, 0, 0, 1], bound.port()).into()
}

pub struct Rig {
    pub daemon: Daemon,
    pub upstream: Upstream,
}

impl Rig {
    pub fn start(pool: &str, gate: &str) -> Self {
        Self::below("", pool, gate)
    }

    /// The upstream's address has this path.
    pub fn below(path: &str, pool: &str, gate: &str) -> Self {
        let upstream = Upstream::new();
        let daemon = Daemon::start(&config(&format!("{}{path}", upstream.url), pool, gate));
        Self { daemon, upstream }
    }

    /// A new client that has sent these bytes.
    pub fn send(&self, bytes: &str) -> Peer {
        let mut client = Peer::connect(address(&self.daemon));
        client.send(bytes);
        client
    }

    pub fn get(&self, path: &str) -> Peer {
        self.get_with(path, "")
    }

    /// `fields` are whole lines.
    pub fn get_with(&self, path: &str, fields: &str) -> Peer {
        self.send(&format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{fields}\r\n"))
    }

    /// A client, and the upstream's end of its request, which has yet to be answered.
    pub fn running(&self, path: &str) -> (Peer, Peer) {
        let (client, mut server) = (self.get(path), self.upstream.accept());
        assert_eq!(server.head().path(), path);
        (client, server)
    }

    /// Has one path served, and then another fail 20 times.
    pub fn break_one_path(&self) {
        let (mut client, mut server) = self.running("/good");
        server.send(OK);
        client.expect_ok();
        for _ in 0..20 {
            let mut client = self.get("/broken");
            server.head();
            server.send("HTTP/1.1 500 Oops\r\nContent-Length: 0\r\n\r\n");
            assert_eq!(client.head().status(), 500);
        }
    }

    /// Fails five requests of the key that `fields` name, and waits out the pause of its hold.
    pub fn fail_until_probe_is_due(&self, fields: &str) {
        for _ in 0..5 {
            let (mut client, mut server) = (self.get_with("/", fields), self.upstream.accept());
            server.head();
            server.send(closing(500, ""));
            client.head();
        }
        self.daemon
            .wait_pool("api", |pool| pool["held_keys"][0]["hold"]["remaining_seconds"] == 0.0);
    }

    /// A whole request, on a connection to the upstream that the reply closes.
    #[track_caller]
    pub fn exchange(&self, path: &str, status: u16) {
        let (mut client, mut server) = self.running(path);
        server.send(closing(status, ""));
        assert_eq!(client.head().status(), status);
    }

    #[track_caller]
    pub fn wait_queued(&self, count: u64) {
        self.daemon.wait_pool("api", |pool| pool["queued"] == count);
    }

    /// One of the pool's totals, once no request runs.
    pub fn total(&self, name: &str) -> u64 {
        let pool = self.daemon.wait_pool("api", |pool| pool["running"] == 0);
        pool["totals"][name].as_u64().unwrap()
    }
}

pub struct Upstream {
    pub url: String,
    listener: TcpListener,
}

impl Upstream {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { url: format!("http://{}", listener.local_addr().unwrap()), listener }
    }

    #[track_caller]
    pub fn accept(&self) -> Peer {
        wait_for("the gate to connect", || self.try_accept())
    }

    pub fn try_accept(&self) -> Option<Peer> {
        self.listener.accept().ok().map(|(stream, _)| Peer::new(stream))
    }
}

/// The first line of a message, and its fields.
#[derive(Debug)]
pub struct Head(pub String);

impl Head {
    pub fn line(&self) -> &str {
        self.0.lines().next().unwrap()
    }

    pub fn path(&self) -> &str {
        self.line().split(' ').nth(1).unwrap()
    }

    pub fn status(&self) -> u16 {
        self.line().strip_prefix("HTTP/1.1 ").unwrap()[..3].parse().unwrap()
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        let fields = self.0.lines().filter_map(|line| line.split_once(": "));
        fields.filter(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value).collect()
    }
}

pub struct Peer(BufReader<TcpStream>);

impl Peer {
    fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).unwrap())
    }

    /// A client that has asked for `/`. `fields` are whole lines.
    pub fn get(address: SocketAddr, fields: &str) -> Self {
        let mut client = Self::connect(address);
        client.send(format!("GET / HTTP/1.1\r\nHost: a\r\n{fields}\r\n"));
        client
    }

    pub fn stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// Closes it with a reset.
    pub fn abort(self) {
        rustix::net::sockopt::set_socket_linger(self.stream(), Some(Duration::ZERO)).unwrap();
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.0.read_line(&mut line).unwrap() > 0, "the connection was closed");
        line
    }

    /// Reads up to an empty line, so it also reads trailers.
    #[track_caller]
    pub fn head(&mut self) -> Head {
        Head(std::iter::repeat_with(|| self.line()).take_while(|line| line != "\r\n").collect())
    }

    #[track_caller]
    pub fn bytes(&mut self, count: usize) -> String {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    /// The next chunk, which is empty before the trailers.
    #[track_caller]
    pub fn chunk(&mut self) -> String {
        match usize::from_str_radix(self.line().trim(), 16).unwrap() {
            0 => String::new(),
            size => self.bytes(size + 2)[..size].into(),
        }
    }

    /// A message with a `Content-Length`.
    #[track_caller]
    pub fn message(&mut self) -> (Head, String) {
        let head = self.head();
        let body = self.bytes(head.all("content-length")[0].parse().unwrap());
        (head, body)
    }

    #[track_caller]
    pub fn expect_ok(&mut self) -> Head {
        let (head, body) = self.message();
        assert_eq!((head.status(), body.as_str()), (200, "ok"), "{head:?}");
        head
    }

    /// An answer that the gate made itself.
    #[track_caller]
    pub fn expect_refusal(&mut self, status: u16, code: &str) -> Head {
        let (head, body) = self.message();
        assert_eq!((head.status(), head.all("hotpool-error")), (status, vec![code]), "{body}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&body).unwrap()["code"], code);
        head
    }

    /// All that comes before the connection ends.
    #[track_caller]
    pub fn rest(&mut self) -> String {
        let mut rest = Vec::new();
        if let Err(error) = self.0.read_to_end(&mut rest) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the connection stayed open");
        }
        String::from_utf8(rest).unwrap()
    }
}
