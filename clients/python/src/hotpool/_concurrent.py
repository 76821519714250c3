"""Runs many tasks at once: async functions on the event loop, and plain ones in threads."""

import asyncio
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Coroutine
from typing import Any

from ._channel import Channel
from ._errors import FinalError
from ._functions import Call, Function, choose
from ._running import RunningTask, reply
from ._threads import Threads
from ._values import parse, to_json


class Dispatcher(asyncio.Protocol):
    def __init__(self, functions: dict[str | None, Function], channel: Channel) -> None:
        self._functions, self._channel = functions, channel
        self._loop = asyncio.get_running_loop()
        self._threads = Threads()
        self._unread = bytearray()
        self._input_ended = asyncio.Event()
        self._terminated = False
        self._tasks: dict[str, RunningTask] = {}
        self._runs: set[asyncio.Task[None]] = set()
        # The runs that a cancel can interrupt, with their calls, by the id of each task.
        self._awaiting: dict[str, tuple[asyncio.Task[Any], list[Call]]] = {}
        # For each batch function: the calls gathered, with when each came, and its timer.
        self._gathered: dict[Function, dict[str, tuple[float, Call]]] = defaultdict(dict)
        self._timers: dict[Function, asyncio.TimerHandle] = {}
        self._busy: set[Function] = set()
        self._free_since: dict[Function, float] = {}

    async def serve(self) -> None:
        """Returns once the input has ended and every task is answered."""
        pipe = os.fdopen(self._channel.input, "rb", buffering=0, closefd=False)
        transport, _ = await self._loop.connect_read_pipe(lambda: self, pipe)
        try:
            await self._input_ended.wait()
            transport.close()
            self._channel.close_input()
            for function in list(self._gathered):
                self._start_batches(function)
            while self._runs:
                await asyncio.wait(self._runs)
        finally:
            transport.close()
            self._threads.close()
        if self._terminated:
            sys.exit(1)

    def terminate(self) -> None:
        """Cancels every task, and answers none, so that the daemon decides what became of them.

        It sets no limit on their clean-up, since the daemon kills the process after `kill_grace`.
        """
        self._terminated = True
        for id in list(self._tasks):
            self._cancel(id)
        self._input_ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._input_ended.set()

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                self._take(parse(line.decode()))
            for function in self._gathered:
                self._start_batches(function)

    def _take(self, line: dict[str, Any]) -> None:
        if "cancel" in line:
            self._cancel(line["cancel"])
        if "id" not in line or self._terminated:
            return
        task = RunningTask(line, self._channel.send)
        try:
            function, value = choose(self._functions, line)
        except (FinalError, LookupError) as error:
            self._channel.send(reply(task, error.with_traceback(None)))
            return
        self._tasks[task.id] = task
        if function.batch:
            self._gathered[function][task.id] = self._loop.time(), (task, value)
        else:
            self._spawn(self._run(function, [(task, value)]))

    def _cancel(self, id: str) -> None:
        task = self._tasks.get(id)
        if task is None or task.cancelled:
            return
        task.cancelled = True
        if id in self._awaiting:
            run, calls = self._awaiting[id]
            if _all_cancelled(calls):
                run.cancel()
        for gathered in self._gathered.values():
            if call := gathered.pop(id, None):
                self._answer([call[1]], reply(task, None))

    def _start_batches(self, function: Function) -> None:
        """Starts those that are full or due. A plain function gets one at a time."""
        gathered = self._gathered[function]
        size = min(function.batch or 1, self._channel.per_process)
        if timer := self._timers.pop(function, None):
            timer.cancel()
        while gathered and function not in self._busy:
            # The wait counts only once the function is free. Otherwise a backlog that was once
            # split into two small batches would stay so.
            arrived, _ = next(iter(gathered.values()))
            due = max(arrived, self._free_since.get(function, 0)) + function.wait
            if len(gathered) < size and self._loop.time() < due and not self._input_ended.is_set():
                self._timers[function] = self._loop.call_at(due, self._start_batches, function)
                return
            if not function.is_async:
                self._busy.add(function)
            self._spawn(self._run(function, [gathered.pop(id)[1] for id in list(gathered)[:size]]))

    def _spawn(self, run: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(run)
        self._runs.add(task)
        task.add_done_callback(self._runs.discard)

    async def _run(self, function: Function, calls: list[Call]) -> None:
        result = None
        try:
            if not _all_cancelled(calls):
                result = await self._call(function, calls)
        except BaseException as error:  # noqa: BLE001
            # Even `sys.exit` fails only its own task.
            result = error
        self._channel.exit_if_forked(result)
        if function in self._busy:
            self._busy.remove(function)
            self._free_since[function] = self._loop.time()
            self._start_batches(function)
        self._answer(calls, function.replies(calls, result))

    async def _call(self, function: Function, calls: list[Call]) -> object:
        if len(calls) > 1:
            self._channel.send(to_json({"batch": [task.id for task, _ in calls]}) + b"\n")
        if function.is_async:
            result = function.call(calls)
        else:
            result = await self._threads.run(lambda: self._call_in_thread(function, calls))
        if not inspect.isawaitable(result):
            return result
        if current := asyncio.current_task():
            self._awaiting.update((task.id, (current, calls)) for task, _ in calls)
            # A decorator may have hidden that the function is async, and a cancel come meanwhile.
            if _all_cancelled(calls):
                current.cancel()
        return await result

    def _call_in_thread(self, function: Function, calls: list[Call]) -> object:
        """A future cannot carry StopIteration, so an exception is returned as a value."""
        try:
            result = function.call(calls)
        except BaseException as error:  # noqa: BLE001
            result = error
        self._channel.exit_if_forked(result)
        return result

    def _answer(self, calls: list[Call], lines: bytes) -> None:
        for task, _ in calls:
            self._tasks.pop(task.id, None)
            self._awaiting.pop(task.id, None)
        if not self._terminated:
            self._channel.send(lines)


def _all_cancelled(calls: list[Call]) -> bool:
    return all(task.cancelled for task, _ in calls)
