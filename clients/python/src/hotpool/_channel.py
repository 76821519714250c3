"""A worker's two pipes to the daemon."""

import os
import sys
import threading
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
        self._null = os.open(os.devnull, os.O_RDWR)
        os.dup2(self._null, 0)
        os.dup2(2, 1)
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        os.register_at_fork(after_in_child=self._detach)

    def _detach(self) -> None:
        self._lock = threading.Lock()
        for descriptor in (self.input, self._output):
            os.dup2(self._null, descriptor, inheritable=False)

    def send(self, lines: bytes) -> None:
        with self._lock:
            try:
                while lines:
                    lines = lines[os.write(self._output, lines) :]
            except BrokenPipeError:
                # The daemon has died, and the next one runs these tasks again.
                os._exit(1)


open_channel = cache(Channel)
