"""The threads that plain functions run in."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue


class Threads:
    """Has a thread for each call under way, and is used from one event loop.

    It stands in for ThreadPoolExecutor, whose exit handler fails in a child that one of its threads
    has forked, so that a `multiprocessing.Process` that succeeds exits with status 1.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._started = self._busy = 0

    async def run(self, call: Callable[[], object]) -> object:
        """What `call` returns. It must not raise."""
        done, context = self._loop.create_future(), contextvars.copy_context()

        def finish(result: object) -> None:
            self._busy -= 1
            if not done.cancelled():
                done.set_result(result)

        def job() -> None:
            result = context.run(call)
            # The loop may have been closed meanwhile.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(finish, result)

        if self._busy == self._started:
            threading.Thread(target=self._work, name=f"hotpool_{self._started}").start()
            self._started += 1
        self._busy += 1
        self._jobs.put(job)
        return await done

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            # An idle thread must not keep a task's input alive.
            del job

    def close(self) -> None:
        """Each thread ends once it has no call."""
        for _ in range(self._started):
            self._jobs.put(None)
