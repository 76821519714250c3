"""What the benchmarks of the packages share."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent


def until(condition: Callable[[], object], what: str, pause: float = 0.002) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited a minute for {what}")
        time.sleep(pause)


@contextmanager
def server(*command: str) -> Iterator[None]:
    """Runs a program in the current folder, and shows its log if the benchmark fails."""
    log = Path(f"{Path(command[0]).name}.log")
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield
        except Exception:
            print(f"{log}: {log.read_text()[-2000:]}")
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def cli(*arguments: str) -> str:
    return subprocess.check_output(["hotpool", *arguments], text=True)


@contextmanager
def daemon(config: str) -> Iterator[None]:
    Path("pool.toml").write_text(config)
    with server("hotpool", "serve"):
        until(Path(".hotpool/hotpool.sock").exists, "the daemon")
        yield
