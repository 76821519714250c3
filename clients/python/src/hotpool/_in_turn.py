"""Runs one task at a time, on the thread that imported the functions."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable
from typing import Any

from ._channel import Channel
from ._errors import FinalError
from ._functions import Function, choose
from ._running import Cancelled, RunningTask, reply
from ._values import parse


class InTurn:
    """Plain functions run outside the event loop, which the first async one starts."""

    def __init__(self, functions: dict[str | None, Function], channel: Channel) -> None:
        self._functions, self._channel = functions, channel
        self._runner = asyncio.Runner()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: RunningTask | None = None
        self._awaited: asyncio.Future[Any] | None = None

    def serve(self) -> None:
        """Returns once the input has ended."""
        try:
            for text in self._channel.lines(self._idle):
                if "id" in (line := parse(text.decode())):
                    self._channel.send(self._run(line))
        finally:
            self._runner.close()

    def terminate(self) -> None:
        """Interrupts the task, from a signal's handler. The process exits once it has ended."""
        if self._task is None:
            sys.exit(1)
        self._task.cancelled = True
        if self._awaited is None:
            raise Cancelled
        self._awaited.get_loop().call_soon_threadsafe(self._awaited.cancel)

    def _idle(self) -> None:
        """Lets what async functions have left on the loop go on, until there is input."""
        if loop := self._loop:
            loop.add_reader(self._channel.input, loop.stop)
            loop.run_forever()
            loop.remove_reader(self._channel.input)

    def _run(self, line: dict[str, Any]) -> bytes:
        task = RunningTask(line, self._channel.send)
        try:
            function, value = choose(self._functions, line)
        except (FinalError, LookupError) as error:
            return reply(task, error.with_traceback(None))
        calls = [(task, value)]
        try:
            self._task = task
            result = function.call(calls)
            if inspect.isawaitable(result):
                self._loop = self._runner.get_loop()
                self._awaited = self._loop.create_task(self._caught(result))
                result = self._loop.run_until_complete(self._awaited)
        except BaseException as error:  # noqa: BLE001
            result = error
        self._task = self._awaited = None
        self._channel.exit_if_forked(result)
        if task.cancelled:
            # The daemon sent the signal, or takes the exit for a crash. It wants no reply.
            sys.exit(1)
        return function.replies(calls, result)

    async def _caught(self, awaitable: Awaitable[object]) -> object:
        try:
            result = await awaitable
        except BaseException as error:  # noqa: BLE001
            result = error
        # A forked child must not touch the loop, whose descriptors are its parent's too.
        self._channel.exit_if_forked(result)
        return result
