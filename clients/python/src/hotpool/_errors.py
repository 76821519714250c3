"""What the client raises, and what a worker's function may raise."""

from ._types import Duration, Task


class HotpoolError(Exception):
    """The base of the client's errors."""

    idempotency_key: str | None = None
    """Set by a submit that failed. Repeating it with this key cannot make a second task."""


class Unavailable(HotpoolError):
    """The daemon stayed away, silent or unable to store tasks for the client's `patience`."""

    code: str | None = None
    """The API's code, if the daemon answered."""


class Refused(HotpoolError):
    """The daemon refused the request."""

    code: str
    """The API's code, such as "too_large"."""


class PoolFull(Refused):
    """The pool has no room now."""


class NotFound(Refused):
    """There is no such pool or task, or the task is no longer kept."""


class Denied(Refused):
    """The token is missing, wrong or lacks the right, or this user may not use the socket."""


class PartlySubmitted(HotpoolError):
    """Some payloads of a `submit_many` were accepted, and some were not."""

    results: list[str | HotpoolError]
    """For each payload, its task's id or the reason that it has none."""


class TaskError(HotpoolError):
    """An error about one task."""

    task: Task


class TaskFailed(TaskError):
    """The task ended without success: `task["state"]` says how."""


class WaitTimeout(TaskError, TimeoutError):
    """The task had not ended in time. It goes on."""


class BadOutput(TaskError):
    """The task succeeded, but its output was cut or is not JSON."""


class FinalError(Exception):
    """Raise it in a worker to fail the task for good, whatever `retries` says."""


class RetryAfter(Exception):
    """Raise it in a worker when the downstream asks for a pause. None means a second."""

    def __init__(
        self, delay: Duration | None = None, reason: str = "the worker asked for a pause"
    ) -> None:
        super().__init__(delay, reason)
        self.delay = delay

    def __str__(self) -> str:
        return str(self.args[1])


_BY_CODE: dict[str, type[Refused | Unavailable]] = {
    "full": PoolFull,
    "key_full": PoolFull,
    "unknown_pool": NotFound,
    "unknown_task": NotFound,
    "unauthorized": Denied,
    "forbidden": Denied,
    "overloaded": Unavailable,
    "slow_client": Unavailable,
    "stopping": Unavailable,
    "unavailable": Unavailable,
}


def refusal(code: str, detail: str) -> Refused | Unavailable:
    error = _BY_CODE.get(code, Refused)(detail)
    error.code = code
    return error


def about(task: Task, kind: type[TaskError], what: str) -> TaskError:
    error = kind(f"task {task['id']} {what}")
    error.task = task
    return error
