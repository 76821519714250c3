"""The objects of the daemon's API."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal, NotRequired, TypedDict

Duration = float | timedelta | str
"""Seconds, a timedelta, or text as in pool.toml, such as "5m"."""

State = Literal[
    "scheduled", "queued", "running", "succeeded", "failed", "cancelled", "dropped", "expired"
]


class Options(TypedDict, total=False):
    """What a submit may say about a task. The daemon checks the values, and None leaves one out."""

    function: str | None
    """The worker's function to call with the payload."""
    key: str | None
    class_: str | None
    labels: list[str] | None
    """Up to 8 texts to find the task by."""
    unique: str | None
    """Merges it with a waiting task of this name."""
    delay: Duration | None
    timeout: Duration | None
    """The longest attempt."""
    retries: int | None
    submit_timeout: Duration | None
    """The longest wait for room in the pool."""
    callback: str | None
    idempotency_key: str | None
    content_type: str | None
    traceparent: str | None
    tracestate: str | None


class Filter(TypedDict, total=False):
    """Which tasks a call is about. A task must meet all that is given."""

    state: State | Sequence[State] | None
    label: str | None
    key: str | None
    since: datetime | Duration | None
    """A time, or how long ago. A task goes by its end or, if unfinished, by its acceptance."""
    until: datetime | Duration | None


class Progress(TypedDict, total=False):
    fraction: float
    message: str


# `class` is a keyword, so it cannot be declared with the other fields.
_Classed = TypedDict("_Classed", {"class": str}, total=False)


class Task(_Classed):
    """A task as the API shows it. Times are RFC 3339."""

    id: str
    pool: str
    state: State
    attempts: int
    error: str | None
    accepted_at: str
    started_at: str | None
    ended_at: str | None
    due_at: NotRequired[str]
    key: NotRequired[str]
    labels: NotRequired[list[str]]
    unique: NotRequired[str]
    input: NotRequired[str]
    callback: NotRequired[str]
    progress: NotRequired[Progress]
    stderr: NotRequired[str]
    output_cut: NotRequired[bool]
