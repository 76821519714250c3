//! TLS on the TCP port, with certificates as `openssl` makes them.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;

use super::support::LISTEN;
use crate::harness::{Daemon, HOTPOOL, PATIENCE, Ran, run, wait_until};

const POOL: &str =
    "pools.p = { workers = 2, command = ['cat'], max_payload = '4MiB', max_output = '4MiB' }";
const TLS: &str = "service.tls = { cert_file = 'cert', key_file = 'key' }";
const EC: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";

/// Writes `NAME.pem` and `NAME.key`, for 127.0.0.1. It signs itself unless `how` names a CA.
fn make(daemon: &Daemon, name: &str, how: &str) {
    let request = format!(
        "req -x509 -nodes -keyout {name}.key -out {name}.pem -subj /CN={name} \
         -addext subjectAltName=IP:127.0.0.1 {how}"
    );
    let mut openssl = daemon.program("openssl");
    openssl.args(request.split(' '));
    run(openssl, "").ok();
}

fn install(daemon: &Daemon, name: &str) {
    daemon.write("cert", daemon.read(&format!("{name}.pem")));
    daemon.write("key", daemon.read(&format!("{name}.key")));
}

/// A daemon's folder, with the self-signed pair `first` in place.
fn prepare(service: &str) -> Daemon {
    let daemon = Daemon::new(&format!("{POOL}\n{TLS}\n{service}\n"));
    make(&daemon, "first", EC);
    install(&daemon, "first");
    daemon
}

fn start(service: &str) -> Daemon {
    let mut daemon = prepare(&format!("{LISTEN}\n{service}"));
    daemon.serve();
    daemon
}

fn echo(daemon: &Daemon, trusted: &str, payload: &str) -> Ran {
    let url = format!("https://{}", daemon.address());
    let place = ["--url", &url, "--token-file", ".hotpool/token", "--ca-file", trusted];
    daemon.cli_with(&[&["submit", "p", "--wait"][..], &place].concat(), payload)
}

#[test]
fn the_command_line_trusts_a_self_signed_certificate_or_a_private_ca_and_no_other() {
    let daemon = start("");
    let large = "0123456789".repeat(300_000);
    assert!(echo(&daemon, "first.pem", &large).ok() == large);
    assert!(daemon.cli(&["dashboard"]).ok().starts_with("https://127.0.0.1:"));
    daemon.wait_log(&format!("https://{}", daemon.address()));

    make(&daemon, "ca", EC);
    let leaf = "-newkey rsa:2048 -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    make(&daemon, "leaf", leaf);
    // As an editor on Windows would save it, with the key and the chain in one file.
    let all = ["leaf.key", "leaf.pem", "ca.pem"].map(|name| daemon.read(name)).concat();
    for name in ["cert", "key"] {
        daemon.write(name, format!("\u{feff}{}", all.replace('\n', "\r\n")));
    }
    assert_eq!(daemon.cli(&["reload"]).ok(), "service: tls changed\n");
    assert_eq!(echo(&daemon, "ca.pem", "a").ok(), "a");
    let refused = echo(&daemon, "first.pem", "a");
    assert!(refused.code == Some(69) && refused.stderr.contains("--ca-file"), "{refused:?}");
}

#[test]
fn a_bad_pair_changes_nothing_and_its_cause_is_named() {
    let mut daemon = start("");
    make(&daemon, "second", EC);
    make(&daemon, "locked", EC);
    daemon.script(
        "spoil",
        "openssl pkey -in locked.key -aes128 -passout pass:1234 -out locked.enc &&
        openssl x509 -in second.pem -signkey second.key -days 0 -out expired.pem &&
        openssl x509 -in second.pem -signkey second.key -days -1 -out backwards.pem &&
        printf '[ca]\\ndefault_ca=c\\n[c]\\ndatabase=db\\nserial=serial\\npolicy=p\\n[p]\\nCN=supplied\\n' >ca.cnf &&
        printf 'subjectAltName=IP:127.0.0.1' >extensions && touch db &&
        openssl req -new -key second.key -subj /CN=early -out early.csr &&
        openssl ca -batch -config ca.cnf -selfsign -keyfile second.key -md sha256 -create_serial \
            -startdate 21000101000000Z -enddate 21010101000000Z -extfile extensions -notext \
            -outdir . -in early.csr -out early.pem",
    );
    run(daemon.program("./spoil"), "").ok();
    let expired = std::time::Instant::now();
    let [cert, key] = ["second.pem", "second.key"].map(|name| daemon.read(name));
    let file = daemon.read("pool.toml");
    for (cert, key, cause) in [
        (&cert[..], &daemon.read("first.key")[..], "key_file that does not match"),
        (&cert[..200], &key, "cert_file whose PEM is damaged or cut short"),
        (&key, &cert, "cert_file that holds no certificate"),
        (&cert, "", "key_file that holds no unencrypted private key"),
        (&daemon.read("locked.pem"), &daemon.read("locked.enc"), "no unencrypted private key"),
        (&daemon.read("expired.pem"), &key, "has expired"),
        (&daemon.read("backwards.pem"), &key, "ends before it begins"),
        (&daemon.read("early.pem"), &key, "is not valid yet"),
    ] {
        // A certificate is good until the end of its last second.
        wait_until("its end", || cause != "has expired" || expired.elapsed().as_secs() >= 1);
        // Files that the save brings in refuse it. The same files as before are only warned of.
        for folder in ["", "new-"] {
            daemon.write(&format!("{folder}cert"), cert);
            daemon.write(&format!("{folder}key"), key);
        }
        let refusal = daemon.reconfigure(&file.replace("_file = '", "_file = 'new-")).expect(422);
        assert!(refusal.text().contains(cause), "{}", refusal.text());
        let reload = daemon.reconfigure(&file).expect(200).json();
        assert!(reload["warnings"][0].as_str().unwrap().contains(cause), "{reload}");
        assert_eq!(echo(&daemon, "first.pem", "a").ok(), "a");
    }
    daemon.stop();
    daemon.write("key", daemon.read("first.key"));
    let refused = daemon.cli(&["serve"]);
    assert!(refused.code == Some(78) && refused.stderr.contains("does not match"), "{refused:?}");
}

#[test]
fn tls_is_turned_off_and_on_by_a_reload_and_plain_http_is_told_of_it() {
    let daemon = start("");
    let file = daemon.read("pool.toml");
    daemon.reconfigure(&file.replace(TLS, "")).expect(200);
    daemon.tcp().status();
    daemon.reconfigure(&file).expect(200);
    assert!(daemon.tcp().get("/v1/status").expect(400).text().contains("use https://"));
    assert_eq!(echo(&daemon, "first.pem", "a").ok(), "a");
}

#[test]
fn a_port_that_systemd_passes_speaks_tls_too() {
    let (mut daemon, port) = (prepare(""), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut serve = daemon.program("sh");
    serve.args(["-c", r#"LISTEN_FDS=1 LISTEN_PID=$$ exec "$0" serve 3<&0 </dev/null"#, HOTPOOL]);
    serve.stdin(OwnedFd::from(port));
    daemon.spawn(serve);
    daemon.wait_ready();
    assert_eq!(echo(&daemon, "first.pem", "a").ok(), "a");
}

#[test]
fn stalled_handshakes_shut_nobody_out_and_are_cut_off() {
    let daemon = start("service.max_connections = 16\nservice.client_timeout = '1h'");
    let address = daemon.address();
    // More than there is room for, silent or halfway through their first message.
    let stalled = Vec::from_iter((0..300).map(|n| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(&b"\x16\x03\x01\x02\x00\x01"[..n % 2 * 6]).unwrap();
        stream
    }));
    assert_eq!(echo(&daemon, "first.pem", "a").ok(), "a");
    for mut stream in stalled {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}
