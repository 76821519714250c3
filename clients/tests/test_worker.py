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
        *(("unsendable", what, 1, "cannot be sent as JSON") for what in ["nan", "set", "bytes"]),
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
