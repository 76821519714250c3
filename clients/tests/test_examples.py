"""The examples, as they are in examples/."""

import http.server
import json
import shutil
import socket
import subprocess
import threading
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from harness import HERE, running, until


@pytest.fixture
def example(serve, tmp_path):
    def start(name):
        shutil.copytree(HERE.parent / "examples" / name, tmp_path, dirs_exist_ok=True)
        (tmp_path / "node_modules").symlink_to(HERE.parent / "node_modules")
        return serve((tmp_path / "pool.toml").read_text())

    return start


@pytest.fixture
def webapp(example):
    """The daemon, and the address of the app under a server that forks."""
    daemon = example("webapp")
    with socket.create_server(("127.0.0.1", 0)) as port:
        command = f"gunicorn --preload --workers 2 --bind fd://{port.fileno()} app:app".split()
        with subprocess.Popen(command, cwd=daemon.folder, pass_fds=[port.fileno()]) as server:
            yield daemon, f"http://127.0.0.1:{port.getsockname()[1]}/reports"
            server.terminate()


def fetch(url, body=None):
    with urlopen(url, body, timeout=30) as answer:
        return json.load(answer)


# The example's worker, which holds a job after its follow-up until the file `go` exists.
GATED = """
import os, time, app
submit = app.client.submit

def gated(*arguments, **options):
    submit(*arguments, **options)
    while not os.path.exists("go"):
        time.sleep(0.01)

app.client.submit = gated
app.worker.run()
"""


def test_the_web_app_shows_progress_and_a_result_and_runs_a_follow_up(webapp):
    daemon, url = webapp
    (daemon.folder / "gated.py").write_text(GATED)
    # The follow-up finds neither a free worker nor room in the queue.
    process = '["python3", "gated.py"]'
    daemon.cli("set", "jobs.workers", "1", "jobs.queue", "0", "jobs.process", process)
    id = fetch(url, b"a B b\fb a c")["id"]
    last_page = {"fraction": 1, "message": "page 2 of 2"}
    until(
        lambda: fetch(f"{url}/{id}") == {"state": "running", "progress": last_page, "words": None}
    )
    (daemon.folder / "go").touch()
    assert until(lambda: fetch(f"{url}/{id}")["words"]) == {"b": 3, "a": 2, "c": 1}
    assert [daemon.client.wait(task["id"])["state"] for task in daemon.client.list()] == [
        "succeeded"
    ] * 2
    assert (daemon.folder / f"{id}.txt").read_text() == f"Report {id} is ready.\n"
    with pytest.raises(HTTPError, match="404"):
        fetch(f"{url}/unknown")


class SlowServer(http.server.ThreadingHTTPServer):
    """Answers a call only when the test allows it."""

    request_queue_size = 1024

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server = self.server
            with server.lock:
                server.held += 1
                server.held_at_arrival.append(server.held)
            server.answers.acquire()
            with server.lock:
                server.held -= 1
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(self.path.encode())

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.lock, self.answers = threading.Lock(), threading.Semaphore(0)
        self.held, self.held_at_arrival = 0, []


def test_one_node_process_holds_200_calls_and_obeys_a_shrink_to_20(example):
    daemon, paths = example("fetch"), [f"/{number}" for number in range(300)]
    with running(SlowServer()) as server:
        urls = [f"http://127.0.0.1:{server.server_port}{path}" for path in paths]
        ids = daemon.client.submit_many("fetch", urls)
        until(lambda: server.held == 200)
        [process] = daemon.children()

        daemon.cli("set", "fetch.workers", "20")
        server.answers.release(200)
        for arrived in (220, 240, 260, 280, 300):
            until(lambda arrived=arrived: len(server.held_at_arrival) >= arrived)
            assert daemon.children() == [process]
            server.answers.release(20)
        assert daemon.client.outputs(ids) == [path.encode() for path in paths]
    assert max(server.held_at_arrival[:200]) == 200
    assert max(server.held_at_arrival[200:]) == 20
    assert {task["attempts"] for task in daemon.client.list(limit=None)} == {1}
