"""Both workers, with the test in the daemon's place, so that it decides the order of events."""

import json
import os
import subprocess

import pytest
from harness import PROGRAMS, until


class Pipes:
    def __init__(self, program, per_process, folder):
        environment = {**os.environ, "HOTPOOL_PER_PROCESS": str(per_process)}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(PROGRAMS[program], cwd=folder, env=environment, **pipes)
        assert self.process.stdout.readline() == b"loading\n"
        assert self.read() == {"ready": True}

    def write(self, line):
        self.process.stdin.write(json.dumps(line).encode() + b"\n")
        self.process.stdin.flush()

    def call(self, id, function, value=None):
        payload = json.dumps({"function": function, "input": value})
        self.write({"id": id, "attempt": 1, "payload": payload})

    def read(self, having=None):
        while True:
            line = json.loads(self.process.stdout.readline())
            if having is None or having in line:
                return line

    def replies(self, count):
        lines = [self.read("id") for _ in range(count)]
        return {line["id"]: line.get("error") or json.loads(line["output"]) for line in lines}


@pytest.fixture
def start(tmp_path):
    started = []

    def new(program, per_process):
        started.append(Pipes(program, per_process, tmp_path))
        return started[-1]

    yield new
    for pipes in started:
        with pipes.process:
            pipes.process.kill()


@pytest.fixture(params=["asyncio", "node"])
def worker(request, start):
    return start(request.param, 8)


def test_tasks_run_at_once_and_are_answered_as_they_end(worker, tmp_path):
    worker.call("slow", "until_file", "gate")
    assert worker.read() == {"task": "slow", "log": "waiting for gate"}
    assert worker.read() == {"task": "slow", "progress": 0.4, "message": "waiting"}
    worker.call("quick", "echo", 1)
    assert worker.replies(1) == {"quick": 1}
    (tmp_path / "gate").touch()
    assert worker.replies(1) == {"slow": worker.process.pid}


@pytest.mark.parametrize("function", ["until_file", "forever"])
def test_a_cancel_is_answered_once_the_function_has_cleaned_up(worker, tmp_path, function):
    worker.call("a", function, "gate")
    worker.read("progress")
    worker.write({"cancel": "a"})
    assert worker.replies(1) == {"a": "cancelled"}
    assert (tmp_path / "gate.cleaned").exists()
    worker.write({"cancel": "a"})
    worker.call("a", "echo", "the next attempt")
    assert worker.replies(1) == {"a": "the next attempt"}


def test_a_full_batch_starts_at_once_and_each_task_has_its_own_result(worker):
    worker.call("gone", "triple", 0)
    worker.write({"cancel": "gone"})
    assert worker.replies(1) == {"gone": "cancelled"}
    for id, value in [("a", 1), ("b", "bad"), ("c", 3), ("d", 4)]:
        worker.call(id, "triple", value)
    replies = worker.replies(3)
    assert replies.pop("b").endswith("Error: no good")
    assert replies == {"a": [1, 3], "c": [3, 3]}
    worker.process.stdin.close()
    assert worker.replies(1) == {"d": [4, 1]}
    assert worker.process.wait() == 0


def test_a_batch_that_is_not_full_starts_after_its_wait(worker):
    worker.call("a", "prompt")
    assert worker.replies(1) == {"a": "a"}
    worker.call("b", "prompt", "short")
    assert worker.replies(1) == {"b": "a batch of 1 gave 0 results"}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("per_process", [1, 2])
def test_a_batch_never_waits_for_more_tasks_than_a_process_is_given(start, program, per_process):
    worker = start(program, per_process)
    ids = ["a", "b"][:per_process]
    for id in ids:
        worker.call(id, "triple", id)
    assert worker.replies(per_process) == {id: [id, per_process] for id in ids}


@pytest.mark.parametrize("program", PROGRAMS)
def test_sigterm_lets_a_function_clean_up_and_gives_no_outcome(start, program, tmp_path):
    worker = start(program, 1)
    worker.call("a", "until_file", "gate")
    worker.read("progress")
    worker.process.terminate()
    assert worker.process.stdout.read() == b""
    assert (tmp_path / "gate.cleaned").exists()


def test_a_pause_is_asked_for_as_a_duration(worker):
    worker.call("a", "fail", "later")
    assert worker.read("id") == {"id": "a", "error": "no good", "retry_after": "60500ms"}


@pytest.mark.parametrize("program", ["python", "asyncio"])
def test_one_task_at_a_time_runs_on_pythons_main_thread_and_may_fork(start, program):
    worker = start(program, 1)
    for id in "ab":
        worker.call(id, "forks")
        assert worker.replies(1) == {id: [3, "MainThread"]}


def test_stop_iteration_in_a_thread_fails_its_task(start):
    worker = start("python", 2)
    worker.call("a", "stop_iteration")
    assert worker.replies(1) == {"a": "StopIteration"}


@pytest.mark.parametrize("program", ["python", "node"])
@pytest.mark.parametrize("per_process", [1, 2])
def test_a_task_is_answered_whatever_its_error_holds(start, program, per_process):
    worker = start(program, per_process)
    for what, pause in [("none", "1000ms"), ("nan", "1000ms"), ("inf", "86400000ms")]:
        worker.call("a", "pause", what)
        assert worker.read("id")["retry_after"] == pause
    worker.call("a", "unreadable")
    assert worker.read("id")["retry"] is False


@pytest.mark.parametrize("per_process", [1, 2])
def test_a_forked_child_exits_with_its_own_status(start, per_process):
    worker = start("python", per_process)
    worker.call("a", "children")
    assert worker.replies(1) == {"a": [0, 3]}


@pytest.mark.parametrize(
    ("program", "function"),
    [
        ("asyncio", "slow_to_clean"),
        ("asyncio", "slow_to_clean_async"),
        ("node", "slow_to_clean_async"),
    ],
)
def test_only_the_daemon_limits_a_clean_up_after_sigterm(start, tmp_path, program, function):
    worker = start(program, 1)
    worker.call("a", function, "slow")
    worker.read("progress")
    worker.process.terminate()
    assert worker.process.wait() == 1
    assert (tmp_path / "slow.cleaned").exists()


def test_the_event_loop_goes_on_between_tasks(start, tmp_path):
    start("asyncio", 1).call("a", "in_background", "done")
    until((tmp_path / "done").exists)


def test_a_batch_names_its_tasks_before_it_runs(worker):
    for id in "ab":
        worker.call(id, "gated", "gate")
    assert worker.read() == {"batch": ["a", "b"]}


def test_a_batch_that_is_a_generator_holds_up_no_other_task(start):
    worker = start("python", 3)
    for id in "ab":
        worker.call(id, "gated", "gate")
    worker.read("progress")
    worker.call("c", "echo", 1)
    assert worker.replies(1) == {"c": 1}
