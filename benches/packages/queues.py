"""Whole jobs a second, from one producer, beside other queues. See docs/packages.md."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, chdir
from functools import partial
from pathlib import Path
from statistics import median

import hotpool
import redis
from rig import HERE, daemon, server, until

PAYLOAD = "x" * 200
BULK = 1000
POOLS = f"""
[pools.python]
workers = 4
process = ["{sys.executable}", "{HERE}/jobs.py"]
[pools.node]
workers = 64
per_process = 64
process = ["node", "node.mjs"]
"""
EACH, IN_BULK = "a call for each job", "in bulk"


def in_python(
    seconds: float, send: Callable[[], object], size: int = 1, end: Callable[[], object] = int
) -> float:
    """Calls `send`, which submits `size` jobs, for a while. The time ends when all have run."""

    def run(seconds: float) -> float:
        began, before, sent = time.monotonic(), os.path.getsize("marks/done"), 0
        while time.monotonic() < began + seconds:
            send()
            sent += size
        until(lambda: os.path.getsize("marks/done") == before + sent, "the jobs")
        end()
        return sent / (time.monotonic() - began)

    # This wakes consumers that have backed off.
    run(0.02)
    return run(seconds)


def in_node(*arguments: object) -> float:
    return float(subprocess.check_output(["node", *map(str, arguments)]))


def set_synced(store: redis.Redis, synced: bool) -> None:
    for key in store.scan_iter("bull:*", 100_000):
        store.unlink(key)
    store.config_set("appendonly", "yes" if synced else "no")

    def settled() -> bool:
        info = store.info("persistence")
        return not (info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"])

    until(settled, "Redis")


def measure(rounds: int, seconds: float) -> dict[tuple[str, str], list[float]]:
    """The rate in each round, by contender and shape."""
    # It opens files in the current folder.
    import peers

    client, store = hotpool.Client(), redis.Redis(unix_socket_path="redis.sock")

    def stored() -> None:
        """hotpool's time also includes syncing the last outcomes."""
        client.results(task["id"] for task in client.list("python", limit=64))

    one = partial(client.submit, "python", PAYLOAD, function="job")
    many = partial(client.submit_many, "python", [PAYLOAD] * BULK, function="job")
    few, lots = int(3000 * seconds), int(15 * seconds + 1) * BULK
    ours = {
        ("hotpool, Python", EACH): partial(in_python, seconds, one, 1, stored),
        ("hotpool, Python", IN_BULK): partial(in_python, seconds, many, BULK, stored),
        ("hotpool, Node", EACH): partial(in_node, "node.mjs", 1, few),
        ("hotpool, Node", IN_BULK): partial(in_node, "node.mjs", BULK, lots),
    }
    # The Python queues have no call that sends many jobs in one round trip.
    theirs = {
        ("Huey", EACH): partial(in_python, seconds, partial(peers.on_huey, PAYLOAD)),
        ("Dramatiq", EACH): partial(in_python, seconds, partial(peers.on_dramatiq.send, PAYLOAD)),
        ("Celery", EACH): partial(in_python, seconds, partial(peers.on_celery.delay, PAYLOAD)),
        ("BullMQ", EACH): partial(in_node, "run.mjs", "redis.sock", 1, 1, few),
        ("BullMQ", IN_BULK): partial(in_node, "run.mjs", "redis.sock", 1, BULK, lots),
    }
    rates = defaultdict(list)
    for _ in range(rounds):
        for (name, shape), run in ours.items():
            rates[name, shape].append(run())
        for mode in ("synced", "no disk"):
            set_synced(store, mode == "synced")
            for (name, shape), run in theirs.items():
                rates[f"{name}, {mode}", shape].append(run())
    if client.list(state="failed"):
        raise RuntimeError("a task failed")
    return rates


def report(rates: dict[tuple[str, str], list[float]]) -> None:
    print("| Contender | Shape | Jobs a second | Rounds |\n|---|---|---|---|")
    for (name, shape), each in rates.items():
        print(f"| {name} | {shape} | {median(each):,.0f} | {min(each):,.0f} to {max(each):,.0f} |")
    print()
    for shape, mode in [(EACH, "synced"), (IN_BULK, "no disk")]:
        # A peer with no bulk call competes with the call that it has.
        peers = [key for key in rates if key[0].endswith(mode) and key[1] in (EACH, shape)]
        for language in ("Python", "Node"):
            alike = [key for key in peers if key[0].startswith("BullMQ") == (language == "Node")]
            ours = rates[f"hotpool, {language}", shape]
            for best in {max(keys, key=lambda key: median(rates[key])) for keys in (alike, peers)}:
                ratio = median(a / b for a, b in zip(ours, rates[best], strict=True))
                print(f"hotpool, {language}, {shape}: {ratio:.2f} times {', '.join(best)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.8, help="of submitting, in each run")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(HERE)
    with ExitStack() as stack:
        # Not /tmp, which may be in memory, where a sync costs nothing.
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=HERE.parents[1] / "target"))
        stack.enter_context(chdir(folder))
        for file in (HERE / "node.mjs", *(HERE.parent / "daemon/bullmq").iterdir()):
            shutil.copy(file, ".")
        package = str(HERE.parents[1] / "clients/node")
        subprocess.run(["npm", "install", "--silent", package], check=True)
        redis_options = "--port 0 --unixsocket redis.sock --appendfsync always --save"
        stack.enter_context(server("redis-server", *redis_options.split(), ""))
        until(Path("redis.sock").exists, "Redis")
        stack.enter_context(daemon(POOLS))
        for consumer in (
            "huey_consumer peers.huey --workers 4 --worker-type process --quiet",
            "dramatiq peers",
            "celery --app peers worker --concurrency 4 --without-gossip --without-mingle",
        ):
            stack.enter_context(server(*consumer.split()))
        report(measure(options.rounds, options.seconds))


if __name__ == "__main__":
    main()
