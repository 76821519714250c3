"""An upstream loses nine tenths of its capacity, under clients that wait for one second."""

import asyncio
import gc
import heapq
import itertools
import random
import socket
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial

from proxies import Proxy, start

OFFERED, DEADLINE = 300, 1.0
# A request needs this many seconds of one of the upstream's slots.
WORK = 0.1
HEALTHY_SLOTS, INCIDENT_SLOTS = 40, 4
# The phases, each with its seconds and the upstream's slots.
PHASES = [(10, HEALTHY_SLOTS), (30, INCIDENT_SLOTS), (10, HEALTHY_SLOTS)]
# Each further set of requests as large as its slots costs the upstream this share in overhead.
OVERHEADS = {"collapses": 0.2, "only slows": 0.0}


class Upstream:
    """Shares its slots among all its requests, and finishes even those that nobody awaits."""

    def __init__(self, overhead: float) -> None:
        self.overhead, self.slots, self.random = overhead, HEALTHY_SLOTS, random.Random(1)
        # The work that a request has got, had it been here from the start.
        self.progress, self.updated = 0.0, time.monotonic()
        self.running: list[tuple[float, int, asyncio.Event]] = []
        self.numbers = itertools.count()
        self.timer: asyncio.TimerHandle | None = None

    def speed(self) -> float:
        load = max(1.0, len(self.running) / self.slots)
        return 1 / load / (1 + self.overhead * (load - 1))

    def advance(self) -> None:
        now = time.monotonic()
        self.progress += (now - self.updated) * self.speed()
        self.updated = now
        while self.running and self.running[0][0] <= self.progress:
            heapq.heappop(self.running)[2].set()
        if self.timer:
            self.timer.cancel()
        if self.running:
            wait = (self.running[0][0] - self.progress) / self.speed()
            self.timer = asyncio.get_running_loop().call_later(wait, self.advance)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                self.advance()
                end, done = self.progress + WORK * self.random.uniform(0.5, 1.5), asyncio.Event()
                heapq.heappush(self.running, (end, next(self.numbers), done))
                self.advance()
                await done.wait()
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        writer.close()


async def call(port: int) -> bool:
    """Whether a 200 came within the deadline. The client hangs up then."""
    loop = asyncio.get_running_loop()
    with socket.create_connection(("127.0.0.1", port)) as client, suppress(OSError):
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        client.setblocking(False)
        async with asyncio.timeout(DEADLINE):
            return (await loop.sock_recv(client, 4096)).startswith(b"HTTP/1.1 200")
    return False


async def night(upstream: Upstream, port: int, seed: int) -> list[float]:
    """The answers a second in each phase. Requests come at random, however the last ones fared."""
    arrivals, due = random.Random(seed), time.monotonic()
    calls: list[list[asyncio.Task[bool]]] = []
    for seconds, slots in PHASES:
        upstream.advance()
        upstream.slots, end = slots, due + seconds
        calls.append([])
        while (due := due + arrivals.expovariate(OFFERED)) < end:
            await asyncio.sleep(due - time.monotonic())
            if time.monotonic() - due > DEADLINE / 4:
                raise RuntimeError("the machine is too busy to keep the pace")
            calls[-1].append(asyncio.create_task(call(port)))
    return [sum(await asyncio.gather(*made)) / phase[0] for made, phase in zip(calls, PHASES)]


def run(overhead: float, seed: int, proxy: Proxy) -> list[float]:
    async def main() -> list[float]:
        upstream = Upstream(overhead)
        listener = await asyncio.start_server(upstream.serve, "127.0.0.1", 0, backlog=1024)
        with start(proxy, listener.sockets[0].getsockname()[1], None) as server:
            return await night(upstream, server.port, seed)

    # A collection would stall the clients and the upstream.
    gc.disable()
    return asyncio.run(main())


def report(hotpool: str, rounds: int, wanted: str) -> None:
    proxies = [
        Proxy("hotpool, adaptive up to 200", hotpool, 200, adaptive=True),
        Proxy("the same, waits of 250 ms", hotpool, 200, adaptive=True, wait_ms=250),
        Proxy("HAProxy, 40, abortonclose", "haproxy", HEALTHY_SLOTS),
        Proxy("HAProxy, 40, waits of 250 ms", "haproxy", HEALTHY_SLOTS, wait_ms=250),
        Proxy("HAProxy, 4, waits of 250 ms", "haproxy", INCIDENT_SLOTS, wait_ms=250),
        Proxy("nginx, no limit", "nginx", 0),
    ]
    for name, overhead in OVERHEADS.items():
        if wanted not in name:
            continue
        print(f"| Answers a second; the upstream {name} | Before | During | After |")
        print("|---|---|---|---|")
        # They all run at once, each with an upstream of its own and the same arrivals.
        with ProcessPoolExecutor(len(proxies)) as pool:
            runs = [list(pool.map(partial(run, overhead, seed), proxies)) for seed in range(rounds)]
        for proxy, figures in zip(proxies, zip(*runs)):
            cells = " | ".join(f"{statistics.median(phase):.1f}" for phase in zip(*figures))
            print(f"| {proxy.name} | {cells} |", flush=True)
