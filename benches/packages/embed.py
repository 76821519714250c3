"""Embeds sentences through a pool that is resized and rolled, and in a plain loop.

See docs/packages.md. It fails if a task fails, a vector differs, or a resize restarts a worker.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import hotpool
import numpy as np
from huggingface_hub import hf_hub_download
from model import BATCH, Model
from rig import HERE, cli, daemon, until

CORES = len(os.sched_getaffinity(0))


def download() -> Path:
    hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).parent


def read_sentences(count: int) -> list[str]:
    """From Debian's package `fortunes`."""
    files = [file for file in Path("/usr/share/games/fortunes").iterdir() if not file.suffix]
    text = " ".join(" ".join(file.read_text(errors="replace").split()) for file in sorted(files))
    found = dict.fromkeys(re.findall(r"(?<=[%.!?] )[A-Z][a-zA-Z,;' -]{20,100}[.!?]", text))
    if len(found) < count:
        sys.exit(f"there are only {len(found)} sentences")
    return list(found)[:count]


def batches() -> list[tuple[int, ...]]:
    """The version, the process and the size of each batch so far."""
    return [tuple(map(int, line.split())) for line in Path("batches").read_text().splitlines()]


def alive() -> set[int]:
    return {pid for _, pid, _ in batches() if Path(f"/proc/{pid}").exists()}


def retune(count: int) -> None:
    """Grows by a process, shrinks again, and rolls out new code, as the work goes on."""

    def reach(share: float) -> None:
        until(lambda: sum(size for _, _, size in batches()) >= share * count, "work", pause=0.05)

    def resize(processes: int) -> set[int]:
        cli("set", "model.workers", str(processes * BATCH))
        until(lambda: len(alive()) == processes, f"{processes} processes", pause=0.05)
        return alive()

    reach(0.15)
    first = resize(CORES)
    grown = resize(CORES + 1)
    reach(0.4)
    if not first < grown > resize(CORES):
        raise RuntimeError("a resize restarted a worker")
    reach(0.55)
    code = Path("model.py")
    code.write_text(code.read_text().replace("VERSION = 1", "VERSION = 2"))
    cli("reload", "--restart", "model")


def through_pool(folder: Path, sentences: list[str]) -> tuple[list[bytes], float]:
    Path("model.py").write_text((HERE / "model.py").read_text())
    Path("batches").touch()
    pool = f"""
        [pools.model]
        workers = {CORES * BATCH}
        per_process = {BATCH}
        process = ["{sys.executable}", "model.py", "{folder}"]
    """
    with daemon(pool), hotpool.Client() as client, ThreadPoolExecutor() as threads:
        client.outputs(client.submit_many("model", sentences[: CORES * BATCH], function="embed"))
        began, retuning = time.monotonic(), threads.submit(retune, len(sentences))
        vectors = client.outputs(client.submit_many("model", sentences, function="embed"))
        took = time.monotonic() - began
        retuning.result()
    if batches()[-1][0] != 2:
        raise RuntimeError("the work ended before the new code ran; give more sentences")
    return vectors, took


def in_loop(model: Model, sentences: list[str]) -> tuple[list[bytes], float]:
    model.embed(sentences[:BATCH])
    began, starts = time.monotonic(), range(0, len(sentences), BATCH)
    vectors = [vector for at in starts for vector in model.embed(sentences[at : at + BATCH])]
    return vectors, time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=10_000)
    count = parser.parse_args().sentences
    folder, sentences = download(), read_sentences(count)
    model, half = Model(folder, threads=CORES), count // 2 // BATCH * BATCH
    # Half of the loop runs before the pool and half after, in case the machine's speed drifts.
    head, before = in_loop(model, sentences[:half])
    with tempfile.TemporaryDirectory(dir=HERE.parents[1] / "target") as scratch, chdir(scratch):
        pooled, took = through_pool(folder, sentences)
        sizes = [size for _, _, size in batches()]
    tail, after = in_loop(model, sentences[half:])

    expected, got = (np.frombuffer(b"".join(each), np.float32) for each in (head + tail, pooled))
    np.testing.assert_allclose(got, expected, atol=1e-5)
    print(f"plain loop, {CORES} threads: {count / (before + after):,.0f} sentences a second")
    print(f"pool, {CORES} processes: {count / took:,.0f} ({(before + after) / took:.2f} times)")
    print(
        f"{np.mean(sizes):.1f} sentences a batch; largest difference {abs(got - expected).max():.1e}"
    )


if __name__ == "__main__":
    main()
