"""The worker of a `process` pool."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, overload

from ._channel import Channel, open_channel
from ._concurrent import Dispatcher
from ._functions import Function
from ._in_turn import InTurn

F = TypeVar("F", bound=Callable[..., Any])

# The first line break ends anything that was printed before the pipes were taken.
_READY = b'\n{"ready":true}\n'


class Worker:
    """The functions that a `process` pool runs. Any program may import the module that has one."""

    def __init__(self) -> None:
        self._functions: dict[str | None, Function] = {}
        if "HOTPOOL_PER_PROCESS" in os.environ:
            # The daemon started this process, and the rest of the module may start children.
            open_channel()

    @overload
    def function(self, code: F, /) -> F: ...
    @overload
    def function(
        self, /, *, name: str | None = None, batch: int | None = None, wait: float = 0.01
    ) -> Callable[[F], F]: ...
    def function(
        self,
        code: F | None = None,
        /,
        *,
        name: str | None = None,
        batch: int | None = None,
        wait: float = 0.01,
    ) -> F | Callable[[F], F]:
        """A decorator for a plain or async function, which a submit then names with `function`.

        It is given the input and, if it has a parameter `task`, the RunningTask.

        With `batch`, it is given a list of up to that many inputs (and `tasks`), gathered for up to
        `wait` seconds. It returns a result for each, and an exception among them fails that task.
        """

        def add(code: F) -> F:
            self._add(name or code.__name__, Function(code, batch, wait, raw=False))
            return code

        return add(code) if code else add

    @overload
    def default(self, code: F, /) -> F: ...
    @overload
    def default(self, /, *, batch: int | None = None, wait: float = 0.01) -> Callable[[F], F]: ...
    def default(
        self, code: F | None = None, /, *, batch: int | None = None, wait: float = 0.01
    ) -> F | Callable[[F], F]:
        """As `function`, for the payloads that name none, such as those of `submit --lines`.

        It is given the payload as text, or as bytes if that is not UTF-8. Text or bytes that it
        returns are the output as they are, and any other value is written as JSON.
        """

        def add(code: F) -> F:
            self._add(None, Function(code, batch, wait, raw=True))
            return code

        return add(code) if code else add

    def _add(self, name: str | None, function: Function) -> None:
        if self._functions.setdefault(name, function) is not function:
            raise ValueError(f"this worker already has a function {name or 'for the default'}")

    def run(self) -> None:
        """Reports ready, and runs tasks until the daemon has no more for this process."""
        channel = self._open()
        if channel.per_process > 1:
            return asyncio.run(self.serve())
        in_turn = InTurn(self._functions, channel)
        with _on_sigterm(in_turn.terminate):
            channel.send(_READY)
            in_turn.serve()

    async def serve(self) -> None:
        """As `run`, on the running event loop, for a worker that has async resources to open."""
        channel = self._open()
        dispatcher, loop = Dispatcher(self._functions, channel), asyncio.get_running_loop()
        with _on_sigterm(lambda: loop.call_soon_threadsafe(dispatcher.terminate)):
            channel.send(_READY)
            await dispatcher.serve()

    def _open(self) -> Channel:
        if not self._functions:
            raise ValueError("this worker has no functions; add one with @worker.function")
        return open_channel()


class _Sigterm:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def __call__(self, *_: object) -> None:
        # A second signal ends the process at once.
        _release_sigterm()
        self._action()


@contextmanager
def _on_sigterm(action: Callable[[], object]) -> Iterator[None]:
    """Lets `finally` blocks run, unless the program handles the signal itself."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _Sigterm(action))
        os.register_at_fork(after_in_child=_release_sigterm)
    try:
        yield
    finally:
        _release_sigterm()


def _release_sigterm() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), _Sigterm):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
