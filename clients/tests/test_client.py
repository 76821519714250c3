"""The Python client, in both forms, against the daemon."""

import asyncio
import contextlib
import gc
import http.server
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import socketserver
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import hotpool
import pytest
from harness import make_certificate, running, until

POOLS = """
[pools.cat]
workers = 4
command = ["cat"]
classes = { default = 1, urgent = 2 }
[pools.sh]
workers = 1
command = ["sh"]
max_output = 8
[pools.paused]
workers = 0
queue = 5000
command = ["cat"]
[pools.tiny]
workers = 0
queue = 2
when_full = "reject"
max_payload = 100
command = ["cat"]
"""
TCP = "[service]\nlisten = '127.0.0.1:0'\n" + POOLS


class OnLoop:
    """Gives an AsyncClient the blocking one's manners, so that one test serves both."""

    def __init__(self, runner, client):
        self.runner, self.client = runner, client

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.runner.run(getattr(self.client, name)(*args, **kwargs))


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    with asyncio.Runner() as runner, contextlib.ExitStack() as made:

        def new(*args, **options):
            if request.param == "blocking":
                return made.enter_context(hotpool.Client(*args, **options))
            client = OnLoop(runner, hotpool.AsyncClient(*args, **options))
            return made.enter_context(contextlib.closing(client))

        yield new


@pytest.fixture
def daemon(serve):
    return serve(POOLS)


@pytest.fixture
def client(daemon, connect):
    return connect(config=daemon.config)


def relay(daemon, lose=0):
    """A handler that passes requests to the daemon, and loses the first answers."""
    losses = [None] * lose

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as upstream:
                upstream.connect(daemon.cli("socket").strip())
                threading.Thread(target=pump, args=[self.request, upstream], daemon=True).start()
                if losses:
                    losses.pop()
                    upstream.recv(65536)
                else:
                    pump(upstream, self.request)

    return Relay


def test_text_and_bytes_go_as_they_are_and_other_values_as_json(client):
    payloads = ["é\u2028\n", b"\xff\x00", "", {"a": [1, None, "\udc80"]}, "x" * (1 << 20)]
    expected = [
        "é\u2028\n".encode(),
        b"\xff\x00",
        b"",
        b'{"a":[1,null,"\\udc80"]}',
        b"x" * (1 << 20),
    ]
    assert [client.output(client.submit("cat", each)) for each in payloads] == expected
    assert client.outputs(client.submit_many("cat", payloads)) == expected
    assert client.result(client.submit("cat", payloads[3])) == payloads[3]


def test_what_json_cannot_hold_is_refused_before_anything_is_sent(client):
    with pytest.raises(ValueError, match="not JSON compliant"):
        client.submit_many("paused", [1, float("nan")])
    with pytest.raises(TypeError, match="not one str"):
        client.submit_many("paused", "abc")
    with pytest.raises(ValueError, match="control character"):
        client.submit("paused", traceparent="a\r\nb: c")
    assert client.list() == []


def test_tasks_are_found_cancelled_and_retried_by_a_filter(client):
    first = client.submit("paused", b"\xff old", labels=["a&b", "é"], unique="u")
    assert client.submit("paused", b"\xff new", unique="u") == first
    ids = [first, *client.submit_many("paused", ["x", "y"], labels=["a&b"])]
    client.submit("paused", "other")
    assert client.payload(first) == b"\xff new"
    [task] = client.list(label="é", since=timedelta(hours=1))
    assert (task["labels"], task["input"]) == (["a&b", "é"], "\ufffd new")
    earlier = datetime.now(timezone(timedelta(hours=9))) - timedelta(hours=1)
    assert [client.count(since=earlier), client.count(until=earlier)] == [4, 0]
    with pytest.raises(TypeError, match="label is None"):
        client.cancel_all("paused", label=None)
    with pytest.raises(TypeError, match="not one str"):
        client.submit("paused", labels="ab")
    assert client.cancel_all("paused", label="a&b") == 3
    assert client.retry_all("paused", state=["cancelled", "failed"]) == ids
    assert client.count("paused", state="queued") == 4


def test_options_reach_the_daemon(client):
    options = {"key": "a&b=é", "class_": "urgent", "delay": timedelta(hours=1), "callback": None}
    for id in [client.submit("cat", **options), *client.submit_many("cat", [1], **options)]:
        task = client.get(id)
        assert (task["key"], task["class"], task["state"]) == ("a&b=é", "urgent", "scheduled")
        assert client.cancel(id)["state"] == "cancelled"
    ids = client.submit_many("cat", ["a", "b"], key="all", each=lambda name: {"key": name})
    assert [client.get(id)["key"] for id in ids] == ["a", "b"]
    with pytest.raises(hotpool.Refused, match="kee"):
        client.submit("cat", kee="a")


def test_an_idempotency_key_is_the_same_alone_and_in_a_batch(client):
    key = 'é "\r\n'
    assert client.submit_many("paused", [1, 2], idempotency_key=key)[1] == client.submit(
        "paused", 2, idempotency_key=f"{key}:2"
    )


def test_each_refusal_has_its_type(client):
    client.submit_many("tiny", [1, 2])
    for kind, code, call in [
        (hotpool.NotFound, "unknown_pool", lambda: client.submit("no/such")),
        (hotpool.NotFound, "unknown_pool", lambda: client.submit_many("none", [1])),
        (hotpool.NotFound, "unknown_task", lambda: client.get("no such")),
        (hotpool.NotFound, "unknown_task", lambda: client.result("no such")),
        (hotpool.PoolFull, "full", lambda: client.submit("tiny")),
        (hotpool.Refused, "too_large", lambda: client.submit("tiny", bytes(20 << 20))),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert pickle.loads(pickle.dumps(caught.value)).code == code


def test_a_result_is_whole_or_an_error(client):
    scripts = ["echo 7", "echo why >&2; exit 3", "echo 1234567890", "echo no"]
    ids = client.submit_many("sh", scripts)
    good, failed, cut, text = client.results(ids, return_exceptions=True)
    assert good == 7
    assert (type(failed), failed.task["stderr"]) == (hotpool.TaskFailed, "why\n")
    assert (type(cut), cut.task["output_cut"]) == (hotpool.BadOutput, True)
    assert (type(text), client.output(ids[3])) == (hotpool.BadOutput, b"no\n")
    assert client.wait(ids[1])["state"] == "failed"
    with pytest.raises(hotpool.TaskFailed, match="3"):
        client.results(ids)


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_wait_that_times_out_leaves_the_task_alone(client, timeout):
    done, stuck = client.submit("cat", 1), client.submit("paused")
    client.wait(done)
    late, value = client.results([stuck, done], timeout, return_exceptions=True)
    assert (type(late), late.task["state"], value) == (hotpool.WaitTimeout, "queued", 1)
    with pytest.raises(TimeoutError):
        client.wait(stuck, timeout)


def test_many_tasks_keep_their_order_across_requests_and_pages(client):
    ids = client.submit_many("paused", range(2500))
    assert [task["id"] for task in client.list("paused", limit=None)] == ids[::-1]
    assert len(client.list(state="queued", limit=1001)) == 1001
    assert [late.task["id"] for late in client.results(ids, 0, return_exceptions=True)] == ids


def test_submit_many_waits_for_room(daemon, client):
    daemon.cli("set", "tiny.workers", "1")
    assert client.results(client.submit_many("tiny", range(30))) == list(range(30))


def test_submit_many_says_which_payloads_were_not_accepted(client):
    with pytest.raises(hotpool.PartlySubmitted, match="2 of 3") as caught:
        client.submit_many("tiny", ["a", "b" * 101, "c"])
    first, refused, last = caught.value.results
    assert refused.code == "too_large"
    assert [task["id"] for task in client.list()] == [last, first]


def test_submit_many_gives_the_ids_of_payloads_behind_a_full_key(daemon, client):
    daemon.cli("set", "tiny.queue_per_key", "1")
    with pytest.raises(hotpool.PartlySubmitted, match="2 of 3") as caught:
        client.submit_many("tiny", [*"aab"], each=lambda key: {"key": key}, submit_timeout=0)
    first, refused, last = caught.value.results
    assert isinstance(refused, hotpool.PoolFull)
    assert [task["id"] for task in client.list()] == [last, first]


def test_a_submit_whose_answer_is_lost_makes_one_task(daemon, connect):
    for name, submit in [
        ("one", lambda client: [client.submit("paused", key="one")]),
        ("many", lambda client: client.submit_many("paused", [1, 2, 3], key="many")),
    ]:
        path = str(daemon.folder / name)
        with running(socketserver.ThreadingUnixStreamServer(path, relay(daemon, lose=2))):
            ids = submit(connect(socket=path))
        assert [task["id"] for task in daemon.client.list() if task["key"] == name] == ids[::-1]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_submits_and_waits_ride_out_a_restart(daemon, client, how):
    ids, restarted = [], threading.Event()

    def produce():
        while not restarted.is_set() and len(ids) < 4000:
            ids.append(client.submit("paused", len(ids)))

    with ThreadPoolExecutor() as threads:
        first = daemon.client.submit("paused", "first")
        waiting, producing = threads.submit(daemon.client.wait, first), threads.submit(produce)
        until(lambda: len(ids) > 20)
        daemon.stop(how)
        daemon.start()
        restarted.set()
        producing.result()
        client.cancel(first)
        assert waiting.result()["state"] == "cancelled"
    assert [task["id"] for task in client.list(state="queued", limit=None)] == ids[::-1]


def test_a_daemon_that_stays_away_is_an_error_with_the_key_to_repeat(daemon, connect):
    client = connect(config=daemon.config, patience=0.05)
    daemon.stop()
    with pytest.raises(hotpool.Unavailable, match=r"hotpool\.sock") as caught:
        client.submit("cat")
    assert caught.value.idempotency_key
    with pytest.raises(hotpool.Unavailable):
        connect(config=daemon.config, patience=3600).result("any", timeout=0.05)


def test_the_daemon_is_found_as_the_command_line_finds_it(serve, connect, tmp_path, monkeypatch):
    daemon = serve(f"[service]\nstate_dir = '{'long' * 30}'\n{POOLS}", tmp_path / "project")
    socket_path = daemon.cli("socket").strip()
    for name, value in [("HOTPOOL_CONFIG", daemon.config), ("HOTPOOL_SOCKET", socket_path)]:
        with monkeypatch.context() as variables:
            variables.setenv(name, str(value))
            assert connect().list() == []
    monkeypatch.chdir(daemon.folder)
    assert connect().list() == []
    monkeypatch.setenv("HOTPOOL_URL", "not a url://")
    assert connect(config="pool.toml").list() == []


def test_the_default_socket_is_found_with_no_command_line(daemon, connect, monkeypatch):
    monkeypatch.chdir(daemon.folder)
    with monkeypatch.context() as variables:
        variables.setenv("PATH", "/nowhere")
        assert shutil.which("hotpool") is None
        assert connect().list() == []


def test_tcp_needs_the_token(serve, connect):
    daemon = serve(TCP)
    url, token_file = daemon.status()["listen"], daemon.folder / ".hotpool/token"
    client = connect(url, token_file=token_file)
    assert client.result(client.submit("cat", 1)) == 1
    for token in ["wrong", None]:
        with pytest.raises(hotpool.Denied):
            connect(url, token=token).list()


@pytest.mark.parametrize("trusted", ["leaf", "ca"])
def test_a_submitter_works_over_tls_through_a_rotation(serve, connect, tmp_path, trusted):
    make_certificate(tmp_path, "ca")
    make_certificate(tmp_path, "other")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    make_certificate(tmp_path, "leaf", *(signed if trusted == "ca" else []))
    token_file = tmp_path / "shop.token"
    token_file.write_text("the-first-secret-of-shop")
    daemon = serve(
        f"{TCP}\n[service.tls]\ncert_file = 'leaf.pem'\nkey_file = 'leaf.key'\n"
        "[tokens.shop]\nsecret.file = 'shop.token'\nallow = ['submit']\npools = ['cat']\n"
    )
    url, other = f"https://{daemon.status()['listen']}", daemon.client.submit("cat", 0)
    client = connect(url, token_file=token_file, ca_file=tmp_path / f"{trusted}.pem")
    ids = client.submit_many("cat", [1, ["x" * 500_000]])

    token_file.write_text("the-second-secret-of-shop")
    daemon.cli("reload")
    assert client.results(ids) == [1, ["x" * 500_000]]
    assert {task["id"] for task in client.list()} == set(ids)
    with pytest.raises(hotpool.Refused, match="no task"):
        client.get(other)
    with pytest.raises(hotpool.Denied, match="may not use pool"):
        client.submit("sh", "true")
    with pytest.raises(hotpool.Unavailable, match=r"certificate.*HOTPOOL_CA_FILE"):
        connect(url, token="t", ca_file=tmp_path / "other.pem", patience=0).list()
    with pytest.raises(ValueError, match="cannot read certificates"):
        connect(url, token="t", ca_file=token_file).list()


def test_https_checks_the_certificate(daemon, connect, monkeypatch):
    make_certificate(daemon.folder, "proxy")
    pem = str(daemon.folder / "proxy.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, daemon.folder / "proxy.key")

    class Answer(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path.startswith("/under/v1/") else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"tasks":[],"next":null}')

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Answer)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with running(server):
        url = f"https://127.0.0.1:{server.server_port}"
        with pytest.raises(hotpool.Unavailable, match="certificate"):
            connect(url, token="t", patience=0).list()
        monkeypatch.setenv("SSL_CERT_FILE", pem)
        assert connect(f"{url}/under/", token="t").list() == []
        with pytest.raises(hotpool.Refused, match="404, and the answer is not hotpool's"):
            connect(url, token="t").list()


def test_a_list_or_count_that_leaves_out_shared_pools_is_an_error(connect):
    class Answer(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"tasks":[],"next":null,"partial":true,"count":{"exact":false}}')

    with running(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Answer)) as server:
        client = connect(f"http://127.0.0.1:{server.server_port}", token="t")
        for search in client.list, client.count:
            with pytest.raises(hotpool.Unavailable, match="NATS is away"):
                search()


def test_threads_and_forked_children_share_a_client(daemon):
    client = daemon.client

    def round_trips(name):
        values = [[name, number] for number in range(30)]
        assert [client.result(client.submit("cat", value)) for value in values] == values

    round_trips("before the fork")
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=lambda: round_trips(os.getpid())) for _ in range(3)]
    for child in children:
        child.start()
    with ThreadPoolExecutor() as threads:
        list(threads.map(round_trips, range(3)))
    for child in children:
        child.join()
        assert child.exitcode == 0


def test_a_crowd_of_coroutines_stays_within_the_daemons_connections(serve):
    daemon = serve(f"[service]\nmax_connections = 256\n{POOLS}")
    client = hotpool.AsyncClient(config=daemon.config, patience=0)

    async def crowd():
        async with client:
            ids = await asyncio.gather(*(client.submit("paused", n) for n in range(400)))
            results = asyncio.gather(*map(client.result, ids))
            await asyncio.to_thread(daemon.cli, "set", "paused.workers", "4")
            return await results

    assert asyncio.run(crowd()) == list(range(400))
    # The client outlives its first event loop.
    assert len(asyncio.run(client.list())) == 100


def test_a_call_that_is_abandoned_leaves_no_answer_for_the_next(daemon):
    async def abandon():
        async with hotpool.AsyncClient(config=daemon.config) as client:
            stuck = await client.submit("paused")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.wait(stuck), 0.05)
            await client.cancel(stuck)
            return await client.result(await client.submit("cat", 5))

    assert asyncio.run(abandon()) == 5


def test_a_wait_on_a_frozen_daemon_ends_near_its_timeout(daemon, connect):
    client = connect(config=daemon.config, patience=3600)
    id = client.submit("paused")
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(hotpool.Unavailable, match="no answer in 1 s"):
            client.result(id, timeout=0.05)
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_bytes_for_a_function_that_are_too_large_are_explained(client):
    with pytest.raises(hotpool.Refused, match="base64"):
        client.submit("tiny", bytes(90), function="f")
    with pytest.raises(hotpool.Refused, match="base64"):
        client.submit_many("tiny", [bytes(90)], function="f")


def test_a_submit_timeout_in_text_is_waited_out(serve, monkeypatch):
    monkeypatch.setattr("hotpool._http._MIN_SILENCE", 0.5)
    daemon = serve("[pools.p]\nworkers = 0\nqueue = 1\ncommand = ['cat']")
    daemon.client.submit("p")
    with pytest.raises(hotpool.PoolFull):
        hotpool.Client(config=daemon.config, patience=0).submit("p", submit_timeout="1s")


def test_an_event_loop_that_ends_takes_its_connections_with_it(daemon):
    client = hotpool.AsyncClient(config=daemon.config)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        asyncio.run(client.submit("paused"))
    assert len(os.listdir("/proc/self/fd")) <= before
