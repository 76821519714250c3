#!/usr/bin/env python3
"""Compares `adaptive = true` with a sweep of fixed limits, on real work.

    benches/adaptive/real.py target/release/hotpool [cpu] [postgres] [http] [--stretch 3]

`postgres` needs PostgreSQL's programs on the PATH, and psycopg. Each case takes about 80 s times
`--stretch`. The adaptive pool starts cold, and its start counts.
"""

import argparse
import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

HERE = Path(__file__).resolve().parent
BACKLOG = 1500


@dataclass
class Case:
    handler: str
    ceiling: int
    sweep: list[int]
    fixed_seconds: float
    adaptive_seconds: float
    stages: tuple[str, ...] = ("steady",)
    enter: Callable[[str], None] = lambda _stage: None


@dataclass
class Result:
    per_second: float
    run_seconds: float
    limits: list[int]

    @property
    def power(self) -> float:
        return self.per_second / self.run_seconds

    def __str__(self) -> str:
        return f"{self.per_second:7.1f} tasks/s {1000 * self.run_seconds:8.1f} ms"


class Daemon:
    """A daemon in the current folder, with one pool that is kept supplied with tasks."""

    def __init__(self, handler: str) -> None:
        self.handler = handler

    def call(self, path: str, body: str | None = None) -> str:
        connection = HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect("state/hotpool.sock")
        connection.request("GET" if body is None else "POST", path, body)
        reply = connection.getresponse()
        text = reply.read().decode()
        connection.close()
        if reply.status != 200:
            raise RuntimeError(f"{path}: {text}")
        return text

    def write(self, settings: str) -> None:
        pool = f"queue = 100000\n{settings}\n{self.handler}"
        Path("next.toml").write_text(f"[service]\nstate_dir = 'state'\n[pools.p]\n{pool}\n")
        Path("next.toml").replace("pool.toml")

    def configure(self, settings: str) -> None:
        self.write(settings)
        self.call("/v1/reload", "")

    def supply(self) -> tuple[int, int]:
        """Tops up the backlog, and returns the limit and the tasks that are running."""
        pool = json.loads(self.call("/v1/pools/p"))
        if pool["totals"]["failed"]:
            raise RuntimeError(f"tasks failed: {pool['advice']}")
        if pool["queued"] < BACKLOG:
            self.call("/v1/pools/p/batch", '{"payload":""}\n' * (BACKLOG + 100 - pool["queued"]))
        return pool["limit"], pool["running"]

    def attempts(self) -> tuple[float, float, float]:
        """The time, and the number and the total seconds of the attempts so far."""
        metrics = self.call("/metrics")
        count, seconds = (
            sum(map(float, re.findall(rf"^\w*run_seconds_{part}\S* (\S+)", metrics, re.MULTILINE)))
            for part in ("count", "sum")
        )
        return time.monotonic(), count, seconds

    def measure(self, seconds: float) -> Result:
        before, limits = self.attempts(), []
        while time.monotonic() < before[0] + seconds:
            limits.append(self.supply()[0])
            time.sleep(0.25)
        took, count, total = (b - a for a, b in zip(before, self.attempts(), strict=True))
        return Result(count / took, total / count, limits)

    def start_afresh(self, workers: int, adaptive: bool = False) -> None:
        """Lets running tasks end, so that they count for nothing, before these settings apply."""
        self.configure(f"workers = {workers}\npaused = true")
        while self.supply()[1] > 0:
            time.sleep(0.05)
        self.configure(f"workers = {workers}\nadaptive = {json.dumps(adaptive)}")


@contextmanager
def running(
    command: list[str], ready: Callable[[], bool], user: str | None = None
) -> Iterator[None]:
    with (
        Path("log").open("a") as log,
        subprocess.Popen(command, stdout=log, stderr=log, user=user) as process,
    ):
        try:
            while not ready():
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.05)
            yield
        except Exception:
            print(Path("log").read_text()[-2000:])
            raise
        finally:
            process.terminate()


@contextmanager
def cpu() -> Iterator[Case]:
    """Commands that each hash a file."""
    Path("data").write_bytes(os.urandom(24 << 20))
    cores = len(os.sched_getaffinity(0))
    sweep = sorted({max(1, cores // 2), cores, cores + 1, 2 * cores, 4 * cores, 16 * cores})
    yield Case("command = ['b2sum', 'data']", 32 * cores, sweep, 5, 40)


@contextmanager
def postgres() -> Iterator[Case]:
    """Worker processes that each run a transaction of a report, two updates and a commit."""
    user, folder = "postgres" if os.geteuid() == 0 else None, Path("db").resolve()
    folder.mkdir()
    if user:
        folder.parent.chmod(0o755)
        shutil.chown(folder, user)
    initdb = ["initdb", "--no-sync", "--auth=trust", "--username=bench", str(folder)]
    subprocess.run(initdb, check=True, capture_output=True, user=user)
    os.environ.update(PGHOST=str(folder), PGUSER="bench", PGDATABASE="postgres")
    server = ["postgres", "-D", str(folder), "-k", str(folder), "-c", "listen_addresses="]
    with running(server, lambda: subprocess.call(["pg_isready", "-q"]) == 0, user):
        subprocess.run(["pgbench", "--initialize", "--scale=2"], check=True, capture_output=True)
        worker = json.dumps([sys.executable, str(HERE / "transaction.py")])
        yield Case(f"process = {worker}", 24, [1, 2, 3, 4, 6, 12, 24], 4, 30)


@contextmanager
def http() -> Iterator[Case]:
    """A server that takes 100 ms for a call, and queues those beyond its capacity."""
    capacity, loop = 60, asyncio.new_event_loop()
    busy_until = [0.0] * capacity

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while line := await reader.readline():
            if line == b"\r\n":
                # A call begins once all but `capacity - 1` of those before it have ended.
                begins = max(loop.time(), busy_until[-capacity])
                busy_until.append(begins + 0.1)
                await asyncio.sleep(begins + 0.1 - loop.time())
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")

    def enter(stage: str) -> None:
        nonlocal capacity
        capacity = int(stage.split()[0])

    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    url = f"url = 'http://127.0.0.1:{server.sockets[0].getsockname()[1]}/'"
    yield Case(url, 500, [6, 20, 60, 90], 2, 18, ("60 at once", "6 at once", "60 at once"), enter)


def compare(binary: str, case: Case, stretch: float) -> None:
    daemon = Daemon(case.handler)
    daemon.write("workers = 0")
    fixed: dict[int, dict[str, Result]] = {limit: {} for limit in case.sweep}
    with running([binary, "serve", "--config", "pool.toml"], Path("state/hotpool.sock").exists):
        for limit in case.sweep:
            for stage in dict.fromkeys(case.stages):
                case.enter(stage)
                daemon.start_afresh(limit)
                daemon.measure(1.5 if len(case.stages) > 1 else 0.75)
                result = fixed[limit][stage] = daemon.measure(case.fixed_seconds * stretch)
                print(f"  workers = {limit:<4} {stage:12}{result}")
        case.enter(case.stages[0])
        daemon.start_afresh(case.ceiling, adaptive=True)
        adaptive = []
        for stage in case.stages:
            case.enter(stage)
            adaptive.append(result := daemon.measure(case.adaptive_seconds * stretch))
            print(f"  adaptive       {stage:12}{result}   limits", *result.limits[::4])

    for figure, name in ("per_second", "throughput"), ("power", "throughput over run time"):

        def share(results: list[Result], figure: str = figure) -> float:
            """The mean over the stages, each as a share of its best fixed limit."""
            bests = (max(getattr(run[s], figure) for run in fixed.values()) for s in case.stages)
            pairs = zip(results, bests, strict=True)
            return sum(float(getattr(got, figure) / best) for got, best in pairs) / len(results)

        best, limit = max((share([run[s] for s in case.stages]), n) for n, run in fixed.items())
        line = f"  {name}: {share(adaptive) / best:.0%} of the best fixed limit ({limit})"
        print(line + (f", {share(adaptive):.0%} of each stage's best" if case.stages[1:] else ""))


def main() -> None:
    cases = {"cpu": cpu, "postgres": postgres, "http": http}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda path: str(Path(path).resolve()))
    parser.add_argument("cases", nargs="*", help=", ".join(cases))
    parser.add_argument("--stretch", type=float, default=1.0)
    arguments = parser.parse_args()
    for name in arguments.cases or cases:
        print(name)
        with tempfile.TemporaryDirectory() as folder, chdir(folder), cases[name]() as case:
            compare(arguments.binary, case, arguments.stretch)


if __name__ == "__main__":
    main()
