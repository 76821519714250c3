//! The `url` handler against servers that close, stall and sign as real ones do.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use crate::command::output_of;
use crate::harness::{Daemon, wait_for};

/// A daemon whose pool `p` calls a bare server, and the connections that the server accepts.
fn bare_server(scheme: &str, settings: &str) -> (Daemon, Receiver<TcpStream>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("{scheme}://{}", listener.local_addr().unwrap());
    let (tell, accepted) = channel();
    std::thread::spawn(move || listener.incoming().try_for_each(|it| tell.send(it.unwrap())));
    (Daemon::start(&format!("[pools.p]\nworkers = 1\nurl = '{url}'\n{settings}")), accepted)
}

/// Reads a whole request, and gives its head.
fn read_request(stream: &TcpStream) -> String {
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while reader.read_line(&mut head).unwrap() > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    reader.read_exact(&mut vec![0; length.parse().unwrap()]).unwrap();
    head
}

fn answer(mut stream: &TcpStream) -> String {
    let head = read_request(stream);
    stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").unwrap();
    head
}

/// A connection that has carried one task, and is kept for the next.
fn kept_connection(daemon: &Daemon, accepted: &Receiver<TcpStream>) -> TcpStream {
    let (id, stream) = (daemon.submit("p", "first"), accepted.recv().unwrap());
    answer(&stream);
    daemon.wait(&id);
    stream
}

#[test]
fn a_request_that_a_closing_server_never_read_is_sent_on_a_new_connection() {
    for shuts_down_first in [false, true] {
        let (daemon, accepted) = bare_server("http", "");
        let stream = kept_connection(&daemon, &accepted);
        let closer = std::thread::spawn(move || {
            stream.peek(&mut [0]).unwrap();
            if shuts_down_first {
                stream.shutdown(Shutdown::Write).unwrap();
            }
        });
        let id = daemon.submit("p", "second");
        closer.join().unwrap();
        answer(&wait_for("a new connection", || accepted.try_recv().ok()));
        let task = daemon.wait(&id);
        assert!(task["state"] == "succeeded" && task["attempts"] == 1, "{task}");
    }
}

#[test]
fn a_request_that_was_read_is_not_sent_again() {
    for is_kept in [false, true] {
        let (daemon, accepted) = bare_server("http", "");
        let kept = is_kept.then(|| kept_connection(&daemon, &accepted));
        let id = daemon.submit("p", "pay");
        read_request(&kept.unwrap_or_else(|| accepted.recv().unwrap()));
        let task = daemon.wait(&id);
        assert!(task["error"].as_str().unwrap().starts_with("no reply from"), "{task}");
        assert!(accepted.try_recv().is_err());
    }
}

#[test]
fn a_request_that_was_read_on_a_new_connection_is_not_sent_again_after_a_reset() {
    use rustix::net::sockopt;

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    // A server delays its acknowledgements like this after a TLS handshake, and HAProxy always.
    sockopt::set_tcp_quickack(&listener, false).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let daemon = Daemon::start(&format!("[pools.p]\nworkers = 1\nurl = '{url}'"));
    let (tell, read) = channel();
    std::thread::spawn(move || {
        listener.incoming().map(Result::unwrap).try_for_each(|stream| {
            sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
            tell.send(read_request(&stream))
        })
    });
    let id = daemon.submit("p", "pay");
    read.recv().unwrap();
    wait_for("the task's end", || {
        assert!(read.try_recv().is_err(), "it was sent again");
        (daemon.task(&id)["state"] == "failed").then_some(())
    });
}

#[test]
fn a_request_that_drew_part_of_a_reply_is_not_sent_again_after_a_reset() {
    let (daemon, accepted) = bare_server("http", "");
    let mut stream = kept_connection(&daemon, &accepted);
    let closer = std::thread::spawn(move || {
        stream.peek(&mut [0]).unwrap();
        stream.write_all(b"HTTP/1.1 200 OK\r\n").unwrap();
    });
    let id = daemon.submit("p", "pay");
    closer.join().unwrap();
    wait_for("the task's end", || {
        assert!(accepted.try_recv().is_err(), "it was sent again");
        (daemon.task(&id)["state"] == "failed").then_some(())
    });
}

#[test]
fn an_empty_payload_has_a_length_and_an_empty_path_a_slash() {
    let (daemon, accepted) = bare_server("http", "");
    daemon.submit("p", "");
    let head = answer(&accepted.recv().unwrap());
    assert!(head.starts_with("POST / HTTP/1.1") && head.contains("content-length: 0"), "{head}");
}

#[test]
fn a_reply_that_stops_short_of_its_length_is_no_success() {
    let (daemon, accepted) = bare_server("http", "");
    let (id, mut stream) = (daemon.submit("p", ""), accepted.recv().unwrap());
    read_request(&stream);
    stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf").unwrap();
    drop(stream);
    assert!(daemon.wait(&id)["error"].as_str().unwrap().starts_with("broken reply from"));
}

#[test]
#[ignore = "needs ca-certificates"]
fn a_handshake_that_stalls_is_a_failure_to_connect_and_costs_no_task() {
    let (daemon, _accepted) = bare_server("https", "timeout = '100ms'");
    let pause = daemon.read("pool.toml").replace("workers = 1", "workers = 0");
    daemon.reconfigure(&pause).expect(200);
    daemon.post("/v1/pools/p/batch", "{\"payload\":\"\"}\n".repeat(3)).expect(200);
    daemon.reconfigure(&pause.replace("workers = 0", "workers = 1")).expect(200);
    assert!(daemon.wait_log("held: cannot connect to").contains("no answer within 100ms"));
    assert_eq!(daemon.pool("p")["totals"]["failed"], 0);
}

/// Keeps the connection after `keep`, and closes it unanswered after `drop`. It answers anything else
/// with no length, and closes with no close_notify.
const TLS_SERVER: &str = "
import http.server, ssl, sys, threading
class Hello(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers['content-length']))
        open('read', 'ab').write(body)
        self.close_connection = body != b'keep'
        replies = {b'keep': b'HTTP/1.1 200 OK\\r\\ncontent-length: 0\\r\\n\\r\\n', b'drop': b''}
        self.wfile.write(replies.get(body, b'HTTP/1.0 200 OK\\r\\n\\r\\nhi'))
server = http.server.HTTPServer(('127.0.0.1', 0), Hello)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain('ours.pem', 'ours.key')
server.socket = tls.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
open('port', 'w').write(str(server.server_port))
sys.stdin.read()";

#[test]
#[ignore = "needs python3 and openssl"]
fn https_trusts_a_self_signed_ca_file_for_its_own_name_and_no_stranger() {
    for (names, host, wrong_host) in [
        (
            "/CN=x -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false",
            "127.0.0.1",
            "localhost",
        ),
        ("/CN=localhost -addext subjectAltName=IP:127.0.0.1", "127.0.0.1", "localhost"),
        ("/CN=localhost", "localhost", "127.0.0.1"),
    ] {
        let mut daemon = Daemon::new("");
        for file in ["ours", "other"] {
            let request = format!(
                "req -x509 -newkey ed25519 -nodes -keyout {file}.key -out {file}.pem -subj {names}"
            );
            let made = daemon.program("openssl").args(request.split(' ')).output().unwrap();
            assert!(made.status.success());
        }
        let mut python = daemon.program("python3");
        let mut server =
            python.args(["-c", TLS_SERVER]).stdin(std::process::Stdio::piped()).spawn().unwrap();
        let port: u16 = wait_for("the server", || daemon.read("port").parse().ok());
        let config = |host, file| {
            format!(
                "[pools.p]\nworkers = 1\nurl = 'https://{host}:{port}/'\nca_file = '{file}.pem'"
            )
        };
        daemon.write("pool.toml", config(host, "ours"));
        daemon.serve();
        assert_eq!(output_of(&daemon, "p", ""), "hi");
        output_of(&daemon, "p", "keep");
        assert_eq!(daemon.wait(&daemon.submit("p", "drop"))["state"], "failed");
        assert_eq!(daemon.read("read"), "keepdrop", "a request that was read is sent once");
        for stranger in [config(host, "other"), config(wrong_host, "ours")] {
            daemon.reconfigure(&stranger).expect(200);
            let task = daemon.wait(&daemon.submit("p", ""));
            assert!(task["error"].as_str().unwrap().contains("certificate"), "{task}");
        }
        server.wait().unwrap();
    }
}
