"""The blocking client: the same calls, on sockets that block."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ._address import StrPath
from ._client import AsyncClient
from ._streams import BlockingNetwork

P = ParamSpec("P")
T = TypeVar("T")


class _Calls(AsyncClient):
    _new_network = BlockingNetwork


def _blocking(
    call: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(call)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            # Nothing below suspends, so one step runs the coroutine to its end.
            call(self._calls, *args, **kwargs).send(None)
        except StopIteration as end:
            value: T = end.value
            return value
        raise AssertionError("a blocking call was suspended")

    return method


class Client:
    """Submits tasks to a daemon and reads their outcomes. See AsyncClient for the arguments.

    Threads may share one, and it may be made before a fork.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        socket: StrPath | None = None,
        config: StrPath | None = None,
        token: str | None = None,
        token_file: StrPath | None = None,
        ca_file: StrPath | None = None,
        patience: float = 30,
    ) -> None:
        self._calls = _Calls(
            url,
            socket=socket,
            config=config,
            token=token,
            token_file=token_file,
            ca_file=ca_file,
            patience=patience,
        )

    submit = _blocking(AsyncClient.submit)
    submit_many = _blocking(AsyncClient.submit_many)
    get = _blocking(AsyncClient.get)
    logs = _blocking(AsyncClient.logs)
    cancel = _blocking(AsyncClient.cancel)
    wait = _blocking(AsyncClient.wait)
    result = _blocking(AsyncClient.result)
    output = _blocking(AsyncClient.output)
    results = _blocking(AsyncClient.results)
    outputs = _blocking(AsyncClient.outputs)
    list = _blocking(AsyncClient.list)
    payload = _blocking(AsyncClient.payload)
    count = _blocking(AsyncClient.count)
    cancel_all = _blocking(AsyncClient.cancel_all)
    retry_all = _blocking(AsyncClient.retry_all)
    close = _blocking(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
