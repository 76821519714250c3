#!/usr/bin/env python3
"""Checks the manual's links, and follows its tutorial and recipes as a reader would.

Usage: tests/manual.py PATH/TO/hotpool [PAGE...]

Each page gets one bash, in a temporary folder that has a clone's examples and packages.

- A block after a paragraph that ends in "as `PATH`:" is saved to that path.
- In a `console` block, a line that starts with "$ " is a command, which a final backslash
  continues. The lines below it are all that it may print, apart from spacing. "…" stands for any
  text within a line or, alone, for any number of lines.
- A command must succeed, unless its comment says "exits with N".
- A command whose comment says "repeat until" is repeated until it gives what the page shows.
- Other blocks are not run. Ports on 127.0.0.1 are exchanged for free ones.
- A page must stop every process that it starts.
"""

import ctypes
import os
import re
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
# The seconds that one command may take, with its repeats. Only a page that fails waits this long.
PATIENCE = float(os.environ.get("HOTPOOL_PATIENCE", "120"))
PR_SET_CHILD_SUBREAPER = 36


class Failure(Exception):
    """The page says something that is not so."""


@dataclass
class Step:
    line: int
    command: str
    output: str = ""
    status: int = 0
    repeats: bool = False


def steps(text: str) -> Iterator[Step]:
    for block in BLOCK.finditer(text):
        language, body = block.groups()
        line = text.count("\n", 0, block.start(2)) + 1
        if saved := re.search(r"\bas\s`([^`]+)`:\s*\Z", text[: block.start()]):
            yield Step(line, f"printf %s {shlex.quote(body)} >{shlex.quote(saved[1])}")
        elif language == "console":
            if not body.startswith("$ "):
                raise Failure(f"line {line}: output with no command")
            for found in COMMAND.finditer(body):
                command, output = found.groups()
                status = re.search(r" # .*exits with (\d+)", command)
                yield Step(
                    line + body.count("\n", 0, found.start()),
                    command,
                    output,
                    status=int(status[1]) if status else 0,
                    repeats=bool(re.search(r" # .*repeat until", command)),
                )


def matches(shown: str, printed: str) -> bool:
    def lines(text: str) -> list[str]:
        return [" ".join(line.split()) for line in text.splitlines() if line.strip()]

    pattern = "".join(
        r"(?:.*\n)*" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + r"\n"
        for line in lines(shown)
    )
    return bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in lines(printed))))


def with_free_ports(text: str) -> str:
    with ExitStack() as held:
        free = {
            port: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in set(re.findall(r"127\.0\.0\.1:(\d+)", text))
        }
    return re.sub(r"\b\d+\b", lambda number: str(free.get(number[0], number[0])), text)


def run(step: Step, shell: subprocess.Popen[str], outputs: Path) -> None:
    assert shell.stdin and shell.stdout
    deadline = time.monotonic() + PATIENCE
    # The file is the step's own, since a background job goes on writing to it.
    output = outputs / str(step.line)
    while True:
        script = f"eval {shlex.quote(step.command)} </dev/null >{shlex.quote(str(output))} 2>&1"
        print(f"{script}; echo $?", file=shell.stdin, flush=True)
        ended, _, _ = select.select([shell.stdout], [], [], PATIENCE)
        status = shell.stdout.readline().strip() if ended else ""
        printed = output.read_text(errors="replace")
        if status == str(step.status) and matches(step.output, printed):
            return
        if not (status and step.repeats and time.monotonic() < deadline):
            ending = f"exited with {status}" if status else "did not return"
            raise Failure(
                f"line {step.line}: $ {step.command}\n"
                f"It should exit with {step.status}, and print:\n{step.output}"
                f"It {ending}, and printed:\n{printed}"
            )
        time.sleep(0.05)


def end_children() -> list[str]:
    """Kills this process's children, and the orphans that it adopts. Names those that were alive."""
    alive = []
    while True:
        children = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                name, _, rest = stat.read_text(errors="replace").rpartition(")")
                state, parent = rest.split()[:2]
                if int(parent) == os.getpid():
                    children.append(int(stat.parent.name))
                    alive += [] if state == "Z" else [f"{name})"]
        if not children:
            return alive
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def follow(page: Path, binary: Path, folder: Path) -> None:
    all_steps = list(steps(with_free_ports(page.read_text())))
    if not any(step.output for step in all_steps):
        raise Failure("it shows no output to check")
    clone, programs, outputs = folder / "clone", folder / "bin", folder / "outputs"
    for part in ("examples", "clients/python"):
        shutil.copytree(ROOT / part, clone / part, ignore=shutil.ignore_patterns(".*"))
    outputs.mkdir()
    programs.mkdir()
    (programs / "hotpool").symlink_to(binary)
    # No variable may lead a page to a daemon other than its own.
    foreign = ("HOTPOOL_", "STATE_DIRECTORY", "NOTIFY_SOCKET", "XDG_RUNTIME_DIR")
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    env |= {"PATH": f"{programs}:{env['PATH']}", "LC_ALL": "C.UTF-8", "no_proxy": "127.0.0.1"}
    shell = subprocess.Popen(
        ["bash", "-o", "pipefail"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=clone,
        env=env,
        text=True,
        start_new_session=True,
    )
    try:
        for step in all_steps:
            run(step, shell, outputs)
    except Failure as failure:
        logs = (f"{log.name}:\n{log.read_text()}" for log in clone.rglob("*.log"))
        raise Failure("\n".join([str(failure), *logs])) from None
    finally:
        shell.kill()
        shell.wait()
        left = end_children()
    if left:
        raise Failure(f"it leaves processes behind: {', '.join(left)}")


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links() -> Iterator[str]:
    index = ROOT / "README.md"
    unlisted = set(ROOT.glob("docs/*.md"))
    for page in [*ROOT.glob("*.md"), *unlisted, *ROOT.glob("clients/*/README.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page.relative_to(ROOT)}: the link to {link} leads nowhere"
            if page == index:
                unlisted.discard(target)
    yield from (f"README.md has no link to docs/{page.name}" for page in sorted(unlisted))


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    binary, *pages = (Path(argument).resolve(strict=True) for argument in sys.argv[1:])
    # Tasks leave the shell's session, so only adoption finds all that a page has started.
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        sys.exit("cannot adopt orphans")
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)

    failures = list(broken_links())
    for page in pages or [ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/recipe-*.md"))]:
        began = time.monotonic()
        try:
            with tempfile.TemporaryDirectory() as folder:
                follow(page, binary, Path(folder))
            print(f"ok {page.name}, {time.monotonic() - began:.1f} s", flush=True)
        except Failure as failure:
            failures.append(f"{page.name}: {failure}")
    for message in failures:
        print(f"FAILED {message}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
