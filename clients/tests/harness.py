"""A real daemon in a folder of its own. The `hotpool` on PATH is the one under test."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import hotpool

HERE = Path(__file__).parent
PROGRAMS = {
    "python": [sys.executable, str(HERE / "functions.py")],
    "asyncio": [sys.executable, str(HERE / "functions.py"), "async"],
    "node": ["node", str(HERE / "functions.mjs")],
}


def until(condition):
    """The condition's first true value."""
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


@contextlib.contextmanager
def running(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def make_certificate(folder, name, *how):
    """Writes NAME.pem and NAME.key, for 127.0.0.1. It signs itself unless `how` names a CA."""
    request = f"openssl req -x509 -newkey ed25519 -nodes -keyout {name}.key -out {name}.pem"
    names = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    command = [*request.split(), *names.split(), *how]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def worker_pool(program, keys="workers = 1"):
    return f"[pools.w]\nprocess = {json.dumps(PROGRAMS[program])}\n{keys}\n"


class Daemon:
    def __init__(self, folder, config, name="pool.toml"):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.config = folder, folder / name
        self.config.write_text(config)
        self.client = hotpool.Client(config=self.config)

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(["hotpool", "serve", "-c", self.config], stderr=log)
        until(lambda: self.process.poll() is not None or self._run("status").returncode == 0)
        assert self.process.poll() is None, self.log()

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait(30)

    def close(self):
        self.client.close()
        self.process.terminate()
        # A second signal interrupts the tasks that still run.
        try:
            self.stop(signal.SIGINT)
        finally:
            self.process.kill()

    def _run(self, *args):
        command = ["hotpool", "-c", self.config, *args]
        return subprocess.run(command, capture_output=True, text=True, check=False, timeout=30)

    def cli(self, *args):
        done = self._run(*args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def status(self):
        return json.loads(self.cli("status", "--json"))

    def children(self):
        listed = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [pid for file in listed for pid in file.read_text().split()]

    def log(self):
        return (self.folder / "log").read_text(errors="replace")
