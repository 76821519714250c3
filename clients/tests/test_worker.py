"""Both workers, under the daemon."""

import json
import random
import sys

import hotpool
import pytest
from harness import HERE, PROGRAMS, until, worker_pool


@pytest.fixture(params=PROGRAMS)
def daemon(request, serve):
    keys = "workers = 1\nretries = 1\nbackoff = { min = '1ms', max = '1ms' }"
    return serve(worker_pool(request.param, keys))


def call(daemon, function, value=None):
    return daemon.client.submit("w", value, function=function)


def any_json(rng, depth=3):
    text = "".join(rng.choices('a"\\\n\0é\u2028\u2029\ufeff\ud800😀', k=rng.randrange(6)))
    kinds = [None, True, rng.randrange(-(2**53), 2**53), rng.uniform(-1e9, 1e9), text]
    if depth:
        kinds += [[any_json(rng, depth - 1), text], {text: any_json(rng, depth - 1)}]
    return rng.choice(kinds)


def test_json_and_bytes_come_back_as_they_went(daemon):
    client, rng = daemon.client, random.Random(1)
    values = ["123", 123, "", "null", "😀\u2028" * 140_000, *(any_json(rng) for _ in range(200))]
    assert client.results(client.submit_many("w", values, function="echo")) == values
    blobs = [b"", b"123", rng.randbytes(700_000)]
    assert client.outputs(client.submit_many("w", blobs, function="echo")) == blobs


def test_the_default_function_takes_text_and_bytes_as_they_are(daemon):
    assert daemon.cli("submit", "w", "abc", "--wait").strip() == "ABC"
    ids = daemon.client.submit_many("w", ["null", b"\xff", "[" * 100_000])
    assert daemon.client.outputs(ids) == [b"NULL", b"\xff", b"[" * 100_000]


def test_the_default_function_gets_json_that_only_looks_like_a_call(daemon):
    values = [{"function": "echo", "input": 1}, {"function": "sin"}]
    ids = daemon.client.submit_many("w", [*values, '{"function":"echo","name":"y"}'])
    assert [result["FUNCTION"] for result in daemon.client.results(ids)] == ["ECHO", "SIN", "ECHO"]


def test_prints_and_children_are_harmless(daemon):
    ids = daemon.client.submit_many("w", ["a", "b"], function="noisy")
    assert daemon.client.results(ids, 30) == ["a", "b"]
    until(lambda: "from a child" in daemon.log())


def test_only_a_failure_that_may_pass_is_retried_and_the_process_lives_on(daemon):
    before = daemon.client.result(call(daemon, "describe"))["pid"]
    for function, value, attempts, error in [
        ("fail", "plain", 2, "Error: no good"),
        ("fail", "odd", 2, "no good"),
        ("fail", "huge", 2, "no good"),
        ("missing", None, 2, "no function 'missing', only: echo"),
        ("fail", "final", 1, "no good"),
        *(
            ("unsendable", what, 1, "cannot be sent as JSON")
            for what in ["nan", "set", "bytes", "code", "lazy"]
        ),
    ]:
        task = daemon.client.wait(call(daemon, function, value))
        assert (task["state"], task["attempts"]) == ("failed", attempts)
        assert error in task["error"]
    assert daemon.client.result(call(daemon, "describe"))["pid"] == before


def test_the_plain_example_is_immune_to_prints_children_and_nan(serve, tmp_path):
    work = 'print("x", end="", flush=True); os.system("cat"); return float(payload)'
    code = (HERE.parent / "examples/worker.py").read_text().replace("return payload.upper()", work)
    (tmp_path / "worker.py").write_text(code)
    client = serve(
        f"[pools.w]\nworkers = 1\nprocess = {json.dumps([sys.executable, 'worker.py'])}"
    ).client
    with pytest.raises(hotpool.TaskFailed, match="not JSON compliant"):
        client.result(client.submit("w", "nan"), 30)
    assert client.result(client.submit("w", "1.5"), 30) == 1.5


def test_progress_logs_and_a_tasks_own_options_are_passed_on(daemon):
    client, gate = daemon.client, daemon.folder / "gate"
    id = call(daemon, "until_file", str(gate))
    assert until(lambda: client.get(id).get("progress")) == {"fraction": 0.4, "message": "waiting"}
    gate.touch()
    assert f"waiting for {gate}" in client.wait(id)["stderr"]
    assert f"waiting for {gate}" in client.logs(id)
    assert client.result(client.submit("w", function="describe", key="k"))["key"] == "k"
    failed = client.wait(client.submit("w", "plain", function="fail", retries=2))
    assert failed["attempts"] == 3
    assert "functions." in failed["stderr"], "the traceback names the worker's file"


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_cancel_or_a_timeout_spares_the_process_and_its_other_tasks(serve, program):
    daemon = serve(worker_pool(program, "workers = 3\nper_process = 3"))
    client, pid = daemon.client, daemon.client.result(call(daemon, "describe"))["pid"]
    spared, cancelled = call(daemon, "until_file", "gate"), call(daemon, "until_file", "never")
    late = client.submit("w", "never", function="until_file", timeout=0.05)
    until(lambda: client.get(cancelled).get("progress"))
    client.cancel(cancelled)
    assert client.wait(cancelled)["state"] == "cancelled"
    assert "timed out" in client.wait(late)["error"]
    (daemon.folder / "gate").touch()
    assert client.result(spared) == pid == client.result(call(daemon, "describe"))["pid"]


@pytest.mark.parametrize("program", ["python", "node"])
def test_tasks_from_the_daemon_are_gathered_into_batches(serve, program):
    client = serve(worker_pool(program, "workers = 6\nper_process = 6")).client
    ids = client.submit_many("w", range(30), function="triple")
    assert client.results(ids) == [[number, 3] for number in range(30)]


@pytest.mark.parametrize("program", ["python", "node"])
def test_a_task_finds_its_own_daemon_and_can_submit_while_that_stops(serve, program):
    config = f"[service]\nstate_dir = 'elsewhere'\n{worker_pool(program)}"
    daemon = serve(config, name="unusual.toml")
    id = call(daemon, "follow_up", "gate")
    until(lambda: daemon.client.get(id).get("progress"))
    daemon.process.terminate()
    until(lambda: "STOPPING" in daemon.cli("status"))
    (daemon.folder / "gate").touch()
    daemon.process.wait(30)
    daemon.start()
    assert daemon.client.result(daemon.client.result(id)) == "next"


def test_retry_after_pauses_the_pool(daemon):
    call(daemon, "fail", "later")
    until(lambda: daemon.status()["pools"]["w"].get("hold"))
    assert until(lambda: daemon.client.list(state="queued"))[0]["attempts"] == 0


def test_submit_many_with_a_submit_timeout_does_not_wait_for_room(serve):
    client = serve("[pools.p]\nworkers = 0\nqueue = 2\ncommand = ['cat']").client
    with pytest.raises(hotpool.PartlySubmitted, match="2 of 3") as caught:
        client.submit_many("p", range(3), submit_timeout=0)
    assert isinstance(caught.value.results[2], hotpool.PoolFull)


@pytest.mark.parametrize("program", ["python", "node"])
def test_a_follow_up_passes_a_full_queue(serve, program):
    daemon = serve(worker_pool(program, "workers = 1\nqueue = 1\nwhen_full = 'reject'"))
    daemon.client.wait(call(daemon, "echo"))
    id = call(daemon, "follow_up", "gate")
    until(lambda: daemon.client.get(id).get("progress"))
    call(daemon, "echo")
    (daemon.folder / "gate").touch()
    assert daemon.client.result(daemon.client.result(id)) == "next"


@pytest.mark.parametrize("program", ["python", "node"])
def test_a_cancel_within_a_long_batch_spares_the_process(serve, program):
    daemon = serve(worker_pool(program, "workers = 2\nper_process = 2\nkill_grace = '50ms'"))
    client = daemon.client
    cancelled, wanted = client.submit_many("w", ["gate"] * 2, function="gated")
    until(lambda: any(client.get(id).get("progress") for id in (cancelled, wanted)))
    client.cancel(cancelled)
    with pytest.raises(hotpool.WaitTimeout):
        client.wait(cancelled, 0.3)
    (daemon.folder / "gate").touch()
    assert client.result(wanted) == client.result(call(daemon, "describe"))["pid"]
