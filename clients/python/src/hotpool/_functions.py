"""A worker's functions, and the choice of one for a task."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ._errors import FinalError
from ._running import RunningTask, reply
from ._values import NOT_A_CALL, from_call, from_field

Call = tuple[RunningTask, Any]
"""A task and its input."""


class Function:
    def __init__(self, code: Callable[..., Any], batch: int | None, wait: float, raw: bool) -> None:
        if batch is not None and batch < 1:
            raise ValueError(f"batch is {batch}, expected 1 or more")
        self.code, self.batch, self.wait, self._raw = code, batch, wait, raw
        self.is_async = inspect.iscoroutinefunction(code)
        parameters = list(inspect.signature(code).parameters)
        self._task_parameter = "tasks" if batch else "task"
        self._takes_task = self._task_parameter in parameters
        self._takes_input = len(parameters) > self._takes_task
        if self._takes_input and parameters[0] == self._task_parameter:
            raise TypeError(f"the input comes first, and `{parameters[0]}` after it")

    def call(self, calls: list[Call]) -> Any:
        task, value = map(list, zip(*calls, strict=True)) if self.batch else calls[0]
        inputs = (value,) if self._takes_input else ()
        result = self.code(*inputs, **{self._task_parameter: task} if self._takes_task else {})
        # A generator does its work as it is read, which must be here and not on the event loop.
        return list(result) if self.batch and isinstance(result, Iterator) else result

    def replies(self, calls: list[Call], result: object) -> bytes:
        """The lines for what `call` returned or raised."""
        if not self.batch:
            return reply(calls[0][0], result, raw=self._raw)
        results = _spread(result, len(calls))
        pairs = zip(calls, results, strict=True)
        return b"".join(reply(task, each, raw=self._raw) for (task, _), each in pairs)


def _spread(result: object, count: int) -> list[object]:
    if isinstance(result, BaseException):
        return [result] * count
    if not isinstance(result, Iterable) or isinstance(result, (str, bytes, Mapping)):
        return [FinalError(f"a batch must give a list, not {type(result).__name__}")] * count
    try:
        results = list(result)
    except Exception as error:  # noqa: BLE001
        return [error] * count
    if len(results) != count:
        return [FinalError(f"a batch of {count} gave {len(results)} results")] * count
    return results


def choose(functions: dict[str | None, Function], line: dict[str, Any]) -> tuple[Function, Any]:
    """The function for a task's line, and its input. The default function is under None."""
    payload = from_field("payload", line)
    # A worker with only a default function takes every payload as it is.
    is_data = None in functions and (len(functions) == 1 or payload[:1] == NOT_A_CALL)
    call = None if is_data else from_call(payload)
    name, value = call or (None, payload)
    if name in functions:
        return functions[name], value
    names = ", ".join(filter(None, functions))
    if name is None:
        raise FinalError(
            f'expected a payload like {{"function":"…","input":…}}, for one of: {names}'
        )
    # This is worth a retry, since the code that has the function may be on its way.
    raise LookupError(f"this worker has no function {name!r}, only: {names}")
