"""A client and a worker for the hotpool daemon."""

from ._blocking import Client
from ._client import AsyncClient
from ._errors import (
    BadOutput,
    Denied,
    FinalError,
    HotpoolError,
    NotFound,
    PartlySubmitted,
    PoolFull,
    Refused,
    RetryAfter,
    TaskFailed,
    Unavailable,
    WaitTimeout,
)
from ._running import Cancelled, RunningTask
from ._types import Duration, Filter, Options, Progress, State, Task
from ._worker import Worker

__all__ = [
    "AsyncClient",
    "BadOutput",
    "Cancelled",
    "Client",
    "Denied",
    "Duration",
    "Filter",
    "FinalError",
    "HotpoolError",
    "NotFound",
    "Options",
    "PartlySubmitted",
    "PoolFull",
    "Progress",
    "Refused",
    "RetryAfter",
    "RunningTask",
    "State",
    "Task",
    "TaskFailed",
    "Unavailable",
    "WaitTimeout",
    "Worker",
]
