"""The worker under test. functions.mjs has the same functions."""

import asyncio
import math
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import hotpool

print("loading", end="", flush=True)
worker, client = hotpool.Worker(), hotpool.Client()


@worker.default
def shout(payload):
    return payload.upper()


@worker.function
def echo(value):
    return value


@worker.function
def describe(_, task):
    return {"id": task.id, "attempt": task.attempt, "key": task.key, "pid": os.getpid()}


@worker.function
def noisy(value):
    print('{"id":', end="")
    os.write(1, b"straight to descriptor 1")
    subprocess.run(["sh", "-c", "cat; echo from a child"], check=True)
    return value + sys.stdin.read()


@worker.function
def fail(how):
    raise {
        "plain": ValueError("no good"),
        "final": hotpool.FinalError("no good"),
        "later": hotpool.RetryAfter(60.5, "no good"),
        "odd": SystemExit("no good"),
        "huge": ValueError("no good \udc80" * 1_000_000),
    }[how]


@worker.function
def unsendable(what):
    return {
        "nan": [float("nan")],
        "set": {1},
        "bytes": {"inner": b"x"},
        "code": print,
        "lazy": iter([]),
    }[what]


@worker.function
def until_file(path, task):
    task.log("waiting for", path)
    try:
        task.progress(0.4, "waiting")
        while not Path(path).exists():
            task.raise_if_cancelled()
            time.sleep(0.005)
    finally:
        Path(f"{path}.cleaned").touch()
    return os.getpid()


@worker.function
def follow_up(path, task):
    until_file(path, task)
    return client.submit("w", "next", function="echo", idempotency_key=task.id)


@worker.function(batch=3, wait=3600)
def triple(values):
    return [ValueError("no good") if value == "bad" else [value, len(values)] for value in values]


@worker.function(batch=100, wait=0.01)
def prompt(values, tasks):
    return [] if "short" in values else [task.id for task in tasks]


@worker.function
def forks():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return [sum(pool.map(abs, [-1, -2])), threading.current_thread().name]


@worker.function(name="stop_iteration")
def exhausted():
    return next(iter([]))


@worker.function
def pause(what):
    raise hotpool.RetryAfter({"none": None, "nan": math.nan, "inf": math.inf}[what])


@worker.function
def unreadable():
    class Unreadable(hotpool.FinalError):
        def __str__(self):
            raise ValueError

    raise Unreadable


@worker.function
def children():
    child = multiprocessing.get_context("fork").Process()
    child.start()
    child.join()
    if (pid := os.fork()) == 0:
        sys.exit(3)
    return [child.exitcode, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]


@worker.function(batch=2, wait=3600)
def gated(paths, tasks):
    tasks[0].progress(0)
    for path in paths:
        while not Path(path).exists():
            time.sleep(0.005)
        yield os.getpid()


@worker.function
def slow_to_clean(path, task):
    try:
        task.progress(0)
        time.sleep(3600)
    finally:
        time.sleep(1.5)
        Path(f"{path}.cleaned").touch()


async def slow_to_clean_async(path, task):
    try:
        await forever("other", task)
    finally:
        await asyncio.sleep(1.5)
        Path(f"{path}.cleaned").touch()


async def in_background(path):
    asyncio.get_running_loop().call_later(0.05, Path(path).touch)


async def forever(path, task):
    task.progress(0)
    try:
        await asyncio.Event().wait()
    finally:
        Path(f"{path}.cleaned").touch()


if "async" in sys.argv:
    for function in (forever, slow_to_clean_async, in_background):
        worker.function(function)
worker.run()
