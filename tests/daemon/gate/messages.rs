//! What passes through, and how.

use std::io::{ErrorKind, Read, Write};

use super::rig::{OK, Rig};

#[test]
fn a_request_and_its_reply_pass_without_the_fields_of_their_connections() {
    let rig = Rig::below("/v1/", "workers = 1", "");
    let mut client = rig.send(
        "PATCH /a%2Fb?x=..%2F&y HTTP/1.1\r\nHost: gate\r\nX-Two: 1\r\nX-Two: 2\r\nVia: 1.1 edge\r\n\
         Connection: X-Hop, Content-Length\r\nX-Hop: 1\r\nKeep-Alive: 5\r\nTE: gzip\r\n\
         Proxy-Authorization: x\r\nUpgrade: h2c\r\nAuthorization: mine\r\nContent-Length: 2\r\n\r\nhi",
    );
    let mut server = rig.upstream.accept();
    let (head, body) = server.message();
    let host = &rig.upstream.url["http://".len()..];
    let expected = format!(
        "PATCH /v1/a%2Fb?x=..%2F&y HTTP/1.1\r\nHost: {host}\r\nX-Two: 1\r\nX-Two: 2\r\n\
         Via: 1.1 edge\r\nAuthorization: mine\r\nContent-Length: 2\r\nVia: 1.1 hotpool\r\n"
    );
    assert_eq!((head.0, body.as_str()), (expected, "hi"));

    server.send(
        "HTTP/1.1 418 Short And Stout\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nDate: then\r\n\
         Connection: x-hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\nContent-Length: 3\r\n\r\ntea",
    );
    let (head, body) = client.message();
    let expected = "HTTP/1.1 418 Short And Stout\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\n\
        Date: then\r\nContent-Length: 3\r\n";
    assert_eq!((head.0.as_str(), body.as_str()), (expected, "tea"));
    assert_eq!((rig.total("accepted"), rig.total("succeeded")), (1, 1));
}

#[test]
fn replies_with_no_body_leave_both_connections_in_step() {
    let rig = Rig::start("workers = 1", "");
    let requests =
        ["HEAD", "GET", "DELETE", "GET"].map(|it| format!("{it} / HTTP/1.1\r\nHost: a\r\n\r\n"));
    let (mut client, mut server) = (rig.send(&requests.join("\r\n")), rig.upstream.accept());
    for (status, length) in [(200, vec!["9"]), (304, vec!["9"]), (204, vec![])] {
        server.head();
        server.send(format!("HTTP/1.1 {status} X\r\nContent-Length: 9\r\n\r\n"));
        let head = client.head();
        assert_eq!((head.status(), head.all("content-length")), (status, length));
        assert_eq!(head.all("date").len(), 1);
    }
    server.head();
    server.send(OK);
    client.expect_ok();
}

#[test]
fn both_bodies_flow_at_once_and_keep_their_trailers() {
    let rig = Rig::start("workers = 1", "");
    let mut client = rig.send(
        "POST / HTTP/1.1\r\nHost: a\r\nTE: trailers\r\nConnection: te\r\n\
         Transfer-Encoding: chunked\r\n\r\n3;x=y\r\none\r\n",
    );
    let mut server = rig.upstream.accept();
    assert_eq!((server.head().all("te"), server.chunk()), (vec!["trailers"], "one".into()));
    server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nONE\r\n");
    assert_eq!((client.head().status(), client.chunk()), (200, "ONE".into()));
    client.send("0\r\nSum: 1\r\nHost: b\r\n\r\n");
    assert_eq!((server.chunk(), server.head().0), ("".into(), "Sum: 1\r\n".into()));
    server.send("0\r\nSum: 2\r\n\r\n");
    assert_eq!((client.chunk(), client.head().0), ("".into(), "Sum: 2\r\n".into()));
}

#[test]
fn the_upstream_decides_whether_a_client_continues() {
    let rig = Rig::start("workers = 1", "");
    let ask = "PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n";
    let (mut client, mut server) = (rig.send(ask), rig.upstream.accept());
    assert_eq!(server.head().all("expect"), ["100-continue"]);
    server.send("HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n");
    assert_eq!(client.head().all("link"), ["</a>"]);
    assert_eq!(client.head().status(), 100);
    client.send("body");
    assert_eq!(server.bytes(4), "body");
    server.send(OK);
    client.expect_ok();

    client.send(ask);
    server.head();
    server.send("HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n");
    let head = client.head();
    assert_eq!((head.status(), head.all("connection")), (401, vec!["close"]));
    assert_eq!((client.rest(), server.rest()), ("".into(), "".into()));
}

#[test]
fn an_early_reply_reaches_a_client_that_reads_only_after_its_upload() {
    let rig = Rig::start("workers = 1", "");
    let mut client = rig.send("PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 30000000\r\n\r\n");
    let mut stream = client.stream().try_clone().unwrap();
    let upload = std::thread::spawn(move || stream.write_all(&vec![b'x'; 30_000_000]));
    let mut server = rig.upstream.accept();
    server.head();
    server.send("HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno");
    drop(server);
    upload.join().unwrap().unwrap();
    let (head, body) = client.message();
    assert_eq!((head.status(), body.as_str()), (413, "no"));
}

#[test]
fn a_client_can_tell_a_whole_reply_from_one_that_broke_off() {
    let rig = Rig::start("workers = 1", "");
    let (mut client, mut server) = rig.running("/");
    server.send("HTTP/1.0 200 OK\r\n\r\nall");
    drop(server);
    assert_eq!(client.head().all("transfer-encoding"), ["chunked"]);
    assert_eq!([client.chunk(), client.chunk()], ["all", ""]);

    for (framing, part) in
        [("Content-Length: 9", "part"), ("Transfer-Encoding: chunked", "4\r\npart\r\n")]
    {
        let (mut client, mut server) = rig.running("/");
        server.send(format!("HTTP/1.1 200 OK\r\n{framing}\r\n\r\n{part}"));
        drop(server);
        assert_eq!((client.head().status(), client.rest()), (200, part.into()));
    }
    assert_eq!((rig.total("succeeded"), rig.total("failed")), (1, 2));
}

#[test]
fn a_client_of_http_1_0_gets_no_chunks_and_no_interim_reply() {
    let rig = Rig::start("workers = 1", "");
    let mut client = rig.send("GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
    let mut server = rig.upstream.accept();
    assert_eq!(server.head().all("via"), ["1.0 hotpool"]);
    server.send(format!("HTTP/1.1 103 Early Hints\r\n\r\n{OK}"));
    assert_eq!(client.expect_ok().all("connection"), ["keep-alive"]);
    client.send("GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
    server.head();
    server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n");
    assert_eq!((client.head().all("connection"), client.rest()), (vec!["close"], "ok".into()));
}

#[test]
fn an_upgraded_connection_carries_any_bytes_and_keeps_its_worker() {
    let rig = Rig::start("workers = 1\nqueue = 0", "");
    let mut client = rig.get_with("/", "Connection: Upgrade\r\nUpgrade: h2c, websocket\r\n");
    let mut server = rig.upstream.accept();
    assert_eq!(server.head().all("upgrade"), ["websocket"]);
    server.send("HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\nhi");
    assert_eq!((client.head().all("upgrade"), client.bytes(2)), (vec!["websocket"], "hi".into()));
    client.send("\0\r\n");
    assert_eq!(server.bytes(3), "\0\r\n");
    rig.get("/").expect_refusal(429, "full");
    drop(client);
    assert_eq!(server.rest(), "");
    assert_eq!(rig.total("succeeded"), 1);
}

#[test]
fn a_location_means_the_same_to_the_client_as_it_did_to_the_upstream() {
    let rig = Rig::below("/v1", "workers = 1", "");
    let (url, mut server) = (&rig.upstream.url, None);
    for (given, expected) in [
        (format!("{url}/v1/a?b"), "/a?b".to_owned()),
        ("/v1/a".into(), "/a".into()),
        ("/v1?a".into(), "/?a".into()),
        (format!("{}/v1/a", &url["http:".len()..]), "/a".into()),
        ("/v1//other.example".into(), "/.//other.example".into()),
        ("/v10".into(), format!("{url}/v10")),
        (format!("{url}0/v1/a"), format!("{url}0/v1/a")),
        ("https://other.example/v1/a".into(), "https://other.example/v1/a".into()),
        ("next".into(), "next".into()),
    ] {
        let mut client = rig.get("/from");
        let server = server.get_or_insert_with(|| rig.upstream.accept());
        server.head();
        server
            .send(format!("HTTP/1.1 302 Found\r\nLocation: {given}\r\nContent-Length: 0\r\n\r\n"));
        assert_eq!(client.head().all("location"), [expected]);
    }
}

#[test]
fn a_request_that_could_be_read_in_two_ways_never_reaches_the_upstream() {
    let rig = Rig::start("workers = 1", "");
    for rest in [
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "Content-Length: 1\r\nContent-Length: 2\r\n\r\n",
        "Content-Length: +1\r\n\r\n",
        "Content-Length : 1\r\n\r\n",
        "Transfer-Encoding: chunked, identity\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        "X: a\r\n Content-Length: 1\r\n\r\n",
        "Host: b\r\n\r\n",
    ] {
        let mut client = rig.send(&format!("POST / HTTP/1.1\r\nHost: a\r\n{rest}"));
        client.expect_refusal(400, "bad_request");
        assert_eq!(client.rest(), "", "{rest}");
    }
    rig.get_with("/", &format!("X: {}\r\n", "x".repeat(70_000))).expect_refusal(431, "too_large");
    rig.get_with("/", &"X: x\r\n".repeat(300)).expect_refusal(431, "too_large");
    let mut last_hop = rig.send("OPTIONS * HTTP/1.1\r\nHost: a\r\nMax-Forwards: 0\r\n\r\n");
    assert_eq!(last_hop.head().status(), 204);
    assert!(rig.upstream.try_accept().is_none());
}

#[test]
fn a_reply_that_is_not_sound_http_gives_502() {
    let rig = Rig::start("workers = 1", "");
    for reply in [
        "SSH-2.0\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
        "HTTP/1.1 101 Switching\r\nUpgrade: h2c\r\n\r\n",
        "HTTP/1.1 200 OK\r\nConte",
    ] {
        let (mut client, mut server) = rig.running("/");
        server.send(reply);
        drop(server);
        assert!(client.expect_refusal(502, "bad_reply").all("retry-after").is_empty());
    }
}

#[test]
fn a_kept_connection_that_has_gone_bad_is_replaced_and_no_request_is_sent_twice() {
    let rig = Rig::start("workers = 1", "");
    let (mut client, mut server) = rig.running("/");
    server.send(format!("{OK}HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nextra"));
    client.expect_ok();
    let (mut client, mut server) = rig.running("/after-extra");
    server.send(OK);
    client.expect_ok();
    drop(server);
    let (mut client, mut server) = rig.running("/after-close");
    server.send(OK);
    client.expect_ok();

    let mut client = rig.get("/read-and-dropped");
    server.head();
    server.abort();
    client.expect_refusal(502, "bad_reply");
    assert!(rig.upstream.try_accept().is_none());
}

#[test]
fn an_upload_that_the_upstream_accepts_early_still_arrives_whole() {
    let rig = Rig::start("workers = 1", "");
    let mut client = rig.send("PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 6\r\n\r\none");
    let mut server = rig.upstream.accept();
    server.head();
    server.send(OK);
    client.expect_ok();
    client.send("two");
    assert_eq!(server.rest(), "onetwo");
}

#[test]
fn a_client_of_http_1_0_learns_by_a_reset_that_its_reply_broke_off() {
    let rig = Rig::start("workers = 1", "");
    let (mut client, mut server) = (rig.send("GET / HTTP/1.0\r\n\r\n"), rig.upstream.accept());
    server.head();
    server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n");
    assert_eq!((client.head().status(), client.bytes(4)), (200, "part".into()));
    drop(server);
    let end = client.stream().read(&mut [0]).map_err(|error| error.kind());
    assert_eq!(end, Err(ErrorKind::ConnectionReset));

    let (mut client, mut server) = (rig.send("GET / HTTP/1.0\r\n\r\n"), rig.upstream.accept());
    server.head();
    server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nall\r\n0\r\n\r\n");
    assert_eq!((client.head().status(), client.bytes(3)), (200, "all".into()));
    assert_eq!(client.stream().read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_redirect_to_the_host_that_the_gate_gave_leads_back_through_it() {
    let rig = Rig::start("workers = 1", "headers.Host = 'api.example'");
    let (mut client, mut server) = rig.running("/");
    server.send("HTTP/1.1 302 Found\r\nLocation: http://api.example/a\r\n\r\n");
    assert_eq!(client.head().all("location"), ["/a"]);
}

#[test]
fn cookies_come_back_and_no_reply_loops_or_poses_as_the_gates_own() {
    let rig = Rig::below("/api/v1", "workers = 1", "");
    let (mut client, mut server) = (rig.get("/"), rig.upstream.accept());
    server.head();
    let cookies = |paths: [&str; 5]| paths.map(|path| format!("path=/api; Path={path}; HttpOnly"));
    server.send("HTTP/1.1 302 Found\r\nLocation: /api/v1\r\nHotpool-Error: full\r\n");
    for cookie in cookies(["/api/v1", "/api/v1/a", "/api/", "/", "/api/v10"]) {
        server.send(format!("Set-Cookie: {cookie}\r\n"));
    }
    server.send("\r\n");
    let head = client.head();
    assert_eq!(head.all("set-cookie"), cookies(["/", "/a", "/", "/", "/api/v10"]));
    assert_eq!(head.all("location"), [format!("{}/api/v1", rig.upstream.url)]);
    assert!(head.all("hotpool-error").is_empty());
}

#[test]
fn a_destination_stays_below_the_upstreams_path() {
    let rig = Rig::below("/dav", "workers = 4", "");
    let send = |to: &str| {
        rig.send(&format!("MOVE /a HTTP/1.1\r\nHost: gate:81\r\nDestination: {to}\r\n\r\n"))
    };
    let whole = format!("{}/dav/b%20c", rig.upstream.url);
    for (to, passed) in [("/b?c", "/dav/b?c"), ("HTTP://Gate:81/b%20c", &whole)] {
        let (_client, mut server) = (send(to), rig.upstream.accept());
        assert_eq!(server.head().all("destination"), [passed]);
        server.send("HTTP/1.1 204 Moved\r\nConnection: close\r\n\r\n");
    }
    let outside = format!("{}/other", rig.upstream.url);
    for to in [
        "b",
        "",
        "?b",
        "/../b",
        "http://gate:81/%2e%2e/b",
        "../b",
        "..",
        "//gate:81/../b",
        &outside,
    ] {
        send(to).expect_refusal(400, "bad_request");
    }
}
