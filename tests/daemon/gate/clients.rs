//! Real clients, against an upstream that speaks TLS.

use std::process::{Child, Stdio};

use super::rig::{address, config};
use crate::harness::{Daemon, run, wait_for};

/// Debian's, which has the package `python3-requests`.
const PYTHON: &str = "/usr/bin/python3";

/// It echoes uploads, and sends a second event only once the client has asked for `/next`.
const UPSTREAM: &str = r#"
import gzip, http.server, os, ssl, sys, threading
seen = threading.Semaphore(0)
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = 'HTTP/1.1'
    def log_message(*_): pass
    def reply(self, status, body=b'', **fields):
        self.send_response(status)
        for name, value in {'Content_Length': len(body), **fields}.items():
            self.send_header(name.replace('_', '-'), value)
        self.end_headers()
        self.wfile.write(body)
    def do_GET(self):
        if self.path == '/v1/old':
            self.reply(302, Location=f"https://{self.headers['Host']}/v1/new?a=%20")
        elif self.path == '/v1/next':
            seen.release()
            self.reply(200)
        elif self.path == '/v1/events':
            self.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n')
            seen.acquire()
            self.wfile.write(b'data: 2\n\n')
            self.close_connection = True
        else:
            self.reply(200, gzip.compress(self.path.encode()), Content_Encoding='gzip')
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get('Content-Length', 0)))
        while self.headers['Transfer-Encoding'] and (size := int(self.rfile.readline(), 16), chunk := self.rfile.read(size + 2))[0]:
            body += chunk[:-2]
        self.reply(201, body)
server = http.server.ThreadingHTTPServer(('127.0.0.1', 0), Handler)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain('ca.pem', 'ca.key')
server.socket = tls.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
open('upload', 'wb').write(os.urandom(3_000_000))
open('port', 'w').write(str(server.server_port))
sys.stdin.read()"#;

const CURL: &str = r#"
curl -fsS --compressed -L "$0/old"; echo
curl -fsS --data-binary @upload --expect100-timeout 600 "$0/echo" | cmp - upload && echo sized
curl -fsS -X POST -T - "$0/echo" <upload | cmp - upload && echo streamed
curl -fsSN "$0/events" | { read -r first; echo "$first"; curl -fsS "$0/next"; grep data; }"#;

const REQUESTS: &str = r#"
import requests, sys
gate, upload, session = sys.argv[1], open('upload', 'rb').read(), requests.Session()
print(session.get(f'{gate}/old').text)
print('sized' if upload in session.post(f'{gate}/echo', files={'file': upload}).content else 'lost')
parts = (upload[at:at + 70000] for at in range(0, len(upload), 70000))
print('streamed' if session.post(f'{gate}/echo', data=parts).content == upload else 'lost')
events = filter(None, session.get(f'{gate}/events', stream=True).iter_lines(None, True))
print(next(events))
session.get(f'{gate}/next')
print(*events)"#;

const FETCH: &str = r#"
import fs from 'node:fs';
const gate = process.argv[1], upload = fs.readFileSync('upload');
const echoes = async (body) => {
  const reply = await fetch(`${gate}/echo`, { method: 'POST', body, duplex: 'half' });
  return upload.equals(Buffer.from(await reply.arrayBuffer()));
};
console.log(await (await fetch(`${gate}/old`)).text());
console.log(await echoes(upload) && 'sized');
console.log(await echoes(fs.createReadStream('upload')) && 'streamed');
for await (const event of (await fetch(`${gate}/events`)).body) {
  console.log(Buffer.from(event).toString().trim());
  await fetch(`${gate}/next`);
}"#;

/// It ends when its input does.
fn start_upstream(daemon: &Daemon) -> (Child, u16) {
    let request = "req -x509 -newkey ed25519 -nodes -keyout ca.key -out ca.pem -subj /CN=localhost";
    assert!(daemon.program("openssl").args(request.split(' ')).output().unwrap().status.success());
    let server = daemon.program(PYTHON).args(["-c", UPSTREAM]).stdin(Stdio::piped()).spawn();
    (server.unwrap(), wait_for("the upstream", || daemon.read("port").parse().ok()))
}

/// The client follows a redirect to a compressed page, uploads in two ways, and follows events.
fn works_unchanged(program: &str, arguments: &[&str]) {
    let mut daemon = Daemon::new("");
    let (mut server, port) = start_upstream(&daemon);
    let gate = "ca_file = 'ca.pem'\nheaders.X-Api-Key = 'hush'";
    daemon.write("pool.toml", config(&format!("https://localhost:{port}/v1"), "workers = 2", gate));
    daemon.serve();
    let mut client = daemon.program(program);
    client.args(arguments).arg(format!("http://{}", address(&daemon)));
    assert_eq!(run(client, "").ok(), "/v1/new?a=%20\nsized\nstreamed\ndata: 1\ndata: 2\n");
    let totals = &daemon.wait_pool("api", |pool| pool["running"] == 0)["totals"];
    assert_eq!(totals["succeeded"], totals["accepted"]);
    server.wait().unwrap();
}

#[test]
#[ignore = "needs curl, python3 and openssl"]
fn curl_works_unchanged() {
    works_unchanged("sh", &["-ec", CURL]);
}

#[test]
#[ignore = "needs python3-requests and openssl"]
fn pythons_requests_works_unchanged() {
    works_unchanged(PYTHON, &["-c", REQUESTS]);
}

#[test]
#[ignore = "needs node, python3 and openssl"]
fn nodes_fetch_works_unchanged() {
    works_unchanged("node", &["--input-type=module", "-e", FETCH]);
}
