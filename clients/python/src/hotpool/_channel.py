"""A worker's two pipes to the daemon."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from io import TextIOWrapper


class Channel:
    """Takes the pipes off descriptors 0 and 1, which then lead to /dev/null and to stderr.

    No print, library or child process can then read a task or break a reply.
    """

    def __init__(self) -> None:
        # The variable is removed, so that a child that imports the same module keeps its streams.
        self.per_process = int(os.environ.pop("HOTPOOL_PER_PROCESS", "1"))
        self.input, self._output = os.dup(0), os.dup(1)
        self._lock = threading.Lock()
        self._is_forked = False
        self._null = os.open(os.devnull, os.O_RDWR)
        os.dup2(self._null, 0)
        os.dup2(2, 1)
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        os.register_at_fork(after_in_child=self._detach)

    def _detach(self) -> None:
        self._lock, self._is_forked = threading.Lock(), True
        self.close_input()
        os.dup2(self._null, self._output, inheritable=False)

    def close_input(self) -> None:
        """The daemon then gives its next task to another process."""
        os.dup2(self._null, self.input, inheritable=False)

    def exit_if_forked(self, result: object) -> None:
        """Ends a forked child that has left its function, with the status that Python would give.

        It is no worker, and the program's own clean-up is its parent's.
        """
        if not self._is_forked:
            return
        status = 1
        with suppress(Exception):
            if not isinstance(result, BaseException):
                status = 0
            elif not isinstance(result, SystemExit):
                traceback.print_exception(result)
            elif isinstance(result.code, int | None):
                status = (result.code or 0) & 0xFF
            else:
                print(result.code, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)

    def lines(self, wait: Callable[[], object]) -> Iterator[bytearray]:
        """The lines of the input. `wait` is called before each read, which may block."""
        unread = bytearray()
        while True:
            wait()
            if not (data := os.read(self.input, 1 << 16)):
                return
            unread += data
            if b"\n" in data:
                *lines, unread = unread.split(b"\n")
                yield from lines

    def send(self, lines: bytes) -> None:
        with self._lock:
            try:
                while lines:
                    lines = lines[os.write(self._output, lines) :]
            except BrokenPipeError:
                # The daemon has died, and the next one runs these tasks again.
                os._exit(1)


open_channel = cache(Channel)
