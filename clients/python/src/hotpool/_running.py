"""A task within a worker, and its reply."""

import math
import traceback
from collections.abc import Callable
from typing import Any

from ._errors import FinalError, RetryAfter
from ._types import Duration
from ._values import BYTES, to_bytes, to_duration, to_field, to_json, to_seconds

# The characters sent of a message. The daemon keeps no more, and ends a worker for a huge line.
_MAX_TEXT = 8192
# The seconds of a pause whose length is not given, and the most that are asked for.
_USUAL_PAUSE, _MAX_PAUSE = 1, 86400


class Cancelled(BaseException):
    """The task was cancelled or timed out. As with KeyboardInterrupt, let it pass."""


class RunningTask:
    """What a function gets in its parameter `task`. Any thread may use it."""

    __slots__ = ("_line", "_send", "cancelled", "id")

    def __init__(self, line: dict[str, Any], send: Callable[[bytes], None]) -> None:
        self._line, self._send = line, send
        self.id: str = line["id"]
        """The same for every attempt."""
        self.cancelled = False
        """Whether the task was cancelled or timed out. Its result is then dropped."""

    @property
    def attempt(self) -> int:
        """From 1."""
        return int(self._line["attempt"])

    @property
    def key(self) -> str | None:
        return self._line.get("key")

    @property
    def class_(self) -> str | None:
        return self._line.get("class")

    @property
    def traceparent(self) -> str | None:
        return self._line.get("traceparent")

    @property
    def tracestate(self) -> str | None:
        return self._line.get("tracestate")

    def progress(self, fraction: float, message: str | None = None) -> None:
        """Shows how far the task is, from 0 to 1."""
        line = {"task": self.id, "progress": min(1.0, max(0.0, float(fraction)))}
        if message is not None:
            line["message"] = _text(message)
        self._send(to_json(line) + b"\n")

    def log(self, *values: object) -> None:
        """Adds to this task's own log, as `print` would write it."""
        self._send(_log_line(self, " ".join(map(str, values))))

    def raise_if_cancelled(self) -> None:
        """Call it now and then in a plain function, which nothing else can stop in its thread."""
        if self.cancelled:
            raise Cancelled


def _text(value: object) -> str:
    text = str(value)
    if len(text) > _MAX_TEXT:
        text = f"{text[: _MAX_TEXT // 2]} … {text[-_MAX_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _log_line(task: RunningTask, text: str) -> bytes:
    return to_json({"task": task.id, "log": _text(text)}) + b"\n"


def reply(task: RunningTask, result: object, *, raw: bool = False) -> bytes:
    """The lines that end a task with a value or an exception. With `raw`, text is not quoted."""
    try:
        return _reply(task, result, raw)
    except Exception as error:  # noqa: BLE001
        # The result's own methods may raise, and a task with no reply would run for ever.
        why = f"{type(result).__name__} cannot be sent: {_summary(error)}"
        retry = isinstance(result, BaseException) and not isinstance(result, FinalError)
        return to_json({"id": task.id, "error": _text(why), "retry": retry}) + b"\n"


def _reply(task: RunningTask, result: object, raw: bool) -> bytes:
    if task.cancelled:
        # A function that saw the cancel may have returned with half of its work done.
        return to_json({"id": task.id, "error": "cancelled"}) + b"\n"
    if isinstance(result, BaseException):
        return _failure(task, result)
    try:
        output = to_bytes(result) if raw or isinstance(result, BYTES) else to_json(result)
    except Exception as error:  # noqa: BLE001
        # The work is done, and another attempt would only repeat it.
        return _failure(task, FinalError(f"the result cannot be sent as JSON: {error}"))
    return b'{"id":%b,%b}\n' % (to_json(task.id), to_field(b"output", output))


def _failure(task: RunningTask, error: BaseException) -> bytes:
    line: dict[str, object] = {"id": task.id}
    if isinstance(error, FinalError):
        line["retry"] = False
    if isinstance(error, RetryAfter):
        line["retry_after"] = _pause(error.delay)
    if isinstance(error, (FinalError, RetryAfter)):
        summary = str(error) or type(error).__name__
    else:
        summary = _summary(error)
    line["error"] = _text(summary)
    trace = "".join(traceback.format_exception(error)).rstrip() if error.__traceback__ else ""
    return (_log_line(task, trace) if trace else b"") + to_json(line) + b"\n"


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _pause(delay: Duration | None) -> str:
    if isinstance(delay, str):
        return _text(delay)
    seconds = math.nan if delay is None else to_seconds(delay)
    return to_duration(_USUAL_PAUSE if math.isnan(seconds) else max(0, min(seconds, _MAX_PAUSE)))
