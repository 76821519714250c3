"""Requests a second and CPU for each, and bodies of 1 GB."""

import re
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from proxies import Proxy, nginx, start

T = TypeVar("T")

# The proxy has one core, and the client and the upstream share the other.
PROXY_CORE, OTHER_CORE = 0, 1
SECONDS = 2
GIGABYTE, BLOCK = 10**9, 10**6

# A name, wrk's arguments, the path, and the limit.
SHAPES = [
    ("64 connections", ["-c64"], "/", 64),
    ("256 connections, limit 32", ["-c256"], "/", 32),
    ("64 connections, replies of 64 KB", ["-c64"], "/large", 64),
    ("a connection for each request", ["-c64", "-H", "Connection: close"], "/", 64),
    ("1 connection", ["-c1"], "/", 64),
]


def interleave(proxies: list[Proxy], rounds: int, run: Callable[[Proxy], T]) -> list[list[T]]:
    figures: list[list[T]] = [[] for _ in proxies]
    for first in range(rounds):
        for turn in range(len(proxies)):
            index = (first + turn) % len(proxies)
            figures[index].append(run(proxies[index]))
    return figures


def contenders(hotpool: str, limit: int) -> list[Proxy]:
    programs = [("hotpool", hotpool), ("HAProxy", "haproxy"), ("nginx", "nginx")]
    return [Proxy(name, program, limit) for name, program in programs]


def load(upstream: int, arguments: list[str], path: str, proxy: Proxy) -> tuple[float, float]:
    """Requests a second, and the proxy's microseconds of CPU for each."""
    with start(proxy, upstream, PROXY_CORE) as server:
        wrk = ["taskset", "-c", str(OTHER_CORE), "wrk", "-t1", f"-d{SECONDS}s", *arguments]
        before = server.cpu_seconds()
        report = subprocess.check_output([*wrk, f"http://127.0.0.1:{server.port}{path}"], text=True)
        cpu = server.cpu_seconds() - before
    found = re.search(r"(\d+) requests in .*Requests/sec: +([\d.]+)", report, re.DOTALL)
    if not found or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"{proxy.name} failed requests:\n{report}")
    return float(found[2]), 1e6 * cpu / int(found[1])


def requests(hotpool: str, rounds: int, wanted: str) -> None:
    print("| Requests a second (µs of CPU each) | hotpool | HAProxy | nginx | Rate | CPU |")
    print("|---|---|---|---|---|---|")
    replies = f'set $a {"x" * 1000}; location /large {{ return 200 "{"$a" * 64}"; }}'
    with nginx("", f"{replies} location / {{ return 200 ok; }}", OTHER_CORE) as upstream:
        for name, arguments, path, limit in SHAPES:
            if wanted not in name:
                continue
            run = partial(load, upstream.port, arguments, path)
            ours, *theirs = figures = interleave(contenders(hotpool, limit), rounds, run)
            medians = [[statistics.median(column) for column in zip(*one)] for one in figures]
            cells = " | ".join(f"{rate:,.0f} ({cpu:.1f})" for rate, cpu in medians)
            pairs = [list(zip(ours, peer)) for peer in theirs]
            rate = min(statistics.median(a[0] / b[0] for a, b in peer) for peer in pairs)
            cpu = min(statistics.median(b[1] / a[1] for a, b in peer) for peer in pairs)
            print(f"| {name} | {cells} | {rate:.2f} | {cpu:.2f} |", flush=True)


def send_body(connection: socket.socket, head: str) -> None:
    connection.sendall(f"{head}\r\nContent-Length: {GIGABYTE}\r\n\r\n".encode())
    block = bytes(BLOCK)
    for _ in range(GIGABYTE // BLOCK):
        connection.sendall(block)


def receive_body(connection: socket.socket) -> None:
    with connection.makefile("rb") as stream:
        while stream.readline().strip():
            pass
        block = bytearray(BLOCK)
        received = sum(stream.readinto(block) for _ in range(GIGABYTE // BLOCK))
    if received != GIGABYTE:
        raise RuntimeError(f"only {received} bytes came")


def round_trip(proxy: Proxy) -> tuple[float, float, float, float]:
    """Seconds, seconds of CPU, and the peak memory before and after 1 GB goes up and comes down."""

    def answer(listener: socket.socket) -> None:
        with listener.accept()[0] as connection:
            receive_body(connection)
            send_body(connection, "HTTP/1.1 200 OK")

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        start(proxy, listener.getsockname()[1], PROXY_CORE, streams=True) as server,
        socket.create_connection(("127.0.0.1", server.port), timeout=60) as client,
    ):
        threading.Thread(target=answer, args=[listener], daemon=True).start()
        began, cpu, idle = time.monotonic(), server.cpu_seconds(), server.peak_mebibytes()
        send_body(client, "PUT / HTTP/1.1\r\nHost: localhost")
        receive_body(client)
        return time.monotonic() - began, server.cpu_seconds() - cpu, idle, server.peak_mebibytes()


def bodies(hotpool: str, rounds: int) -> None:
    print("| 1 GB up, then 1 GB down | Seconds | CPU seconds | Peak MiB, before and after |")
    print("|---|---|---|---|")
    proxies = contenders(hotpool, 1)
    for proxy, figures in zip(proxies, interleave(proxies, rounds, round_trip)):
        seconds, cpu, idle, peak = (statistics.median(column) for column in zip(*figures))
        print(f"| {proxy.name} | {seconds:.2f} | {cpu:.2f} | {idle:.1f}, {peak:.1f} |", flush=True)
