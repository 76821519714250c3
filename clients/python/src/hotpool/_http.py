"""Requests to the daemon, on kept connections, repeated until they are answered.

This speaks the little HTTP/1.1 that is needed, since `http.client` takes longer over a request
than the daemon takes to sync it, and has no asyncio form.
"""

import json
import math
import os
import re
from contextlib import suppress
from time import monotonic

from ._address import Tcp, Unix
from ._errors import HotpoolError, Unavailable, refusal
from ._streams import Network, Stream

_MAX_IDLE = 64
_MAX_HEAD = 1 << 16
# A daemon that this client has never reached gets less time, since the address may be wrong.
_FIRST_PATIENCE = 3.0
# The least that an answer is waited for. It is over the default `submit_timeout` of a pool.
_MIN_SILENCE = 10.0
# How long an answer is waited for once the time of its call is up.
_LAST_SILENCE = 1.0

_STATUS = re.compile(rb"http/1\.[01] (\d{3})")
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d+)")
_CHUNKED = re.compile(rb"\r\ntransfer-encoding:[ \t]*chunked")
_CHUNK_SIZE = re.compile(rb"[0-9a-fA-F]+")
_OWN_TYPE = re.compile(rb"\r\ncontent-type:[ \t]*application/([a-z+-]*json|octet-stream)")


class Connection:
    def __init__(self, stream: Stream, headers: str, owner: object) -> None:
        self.stream, self.headers, self.owner = stream, headers, owner
        self.reusable = True
        self._unread = bytearray()
        self._timeout = 0.0

    async def exchange(self, request: bytes, timeout: float) -> tuple[int, bytearray | None]:
        """The answer's status, and its body if that has a type that the daemon sends."""
        self._timeout = timeout
        try:
            await self.stream.send(request, timeout)
        except ConnectionError:
            # A payload that is too large is refused before all of it is sent.
            self.reusable = False
        head = (await self._until(b"\r\n\r\n")).lower()
        status = _STATUS.match(head)
        if not status:
            raise ConnectionError("the answer is not HTTP")
        if not _OWN_TYPE.search(head):
            self.reusable = False
            return int(status[1]), None
        if length := _LENGTH.search(head):
            body = await self._exactly(int(length[1]))
        elif _CHUNKED.search(head):
            body = await self._chunks()
        else:
            self.reusable, body = False, self._unread
            while data := await self.stream.receive(timeout):
                body += data
        return int(status[1]), body

    async def _chunks(self) -> bytearray:
        body = bytearray()
        while digits := _CHUNK_SIZE.match(await self._until(b"\r\n")):
            size = int(digits[0], 16)
            body += await self._exactly(size)
            await self._until(b"\r\n")
            if size == 0:
                return body
        raise ConnectionError("a chunk of the answer has no size")

    async def _until(self, end: bytes) -> bytearray:
        while (at := self._unread.find(end)) < 0:
            if len(self._unread) > _MAX_HEAD:
                raise ConnectionError("the answer is not HTTP")
            await self._read()
        return await self._exactly(at + len(end))

    async def _exactly(self, size: int) -> bytearray:
        while len(self._unread) < size:
            await self._read()
        data = self._unread[:size]
        del self._unread[:size]
        return data

    async def _read(self) -> None:
        data = await self.stream.receive(self._timeout)
        if not data:
            raise ConnectionError("the connection closed")
        self._unread += data


class Retries:
    """Paces the repeats of one call, and ends them."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._began = monotonic()
        self._pause = 0.005

    async def pause(self, limit: float, deadline: float = math.inf) -> bool:
        """False, at once, if `limit` seconds have passed since the start, or the deadline has."""
        left = min(self._began + limit, deadline) - monotonic()
        if left > 0:
            await self._network.sleep(min(self._pause, left))
            self._pause = min(self._pause * 2, 0.5)
        return left > 0


class Session:
    def __init__(self, address: Tcp | Unix, network: Network, patience: float) -> None:
        self._address, self._network, self._patience = address, network, patience
        self._idle: list[Connection] = []
        self._reached = False

    async def request(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        headers: str = "",
        *,
        kind: str = "",
        held: float = 0,
        deadline: float = math.inf,
        repeat: bool = True,
    ) -> bytearray:
        """The body of a successful answer. With `repeat`, the request must be safe to repeat.

        It takes turns only with others of its `kind`, and the daemon may hold the answer back for
        `held` seconds. A silence ends it soon after the `deadline`.
        """
        timeout = max(self._patience, _MIN_SILENCE) + held
        retries = None
        while True:
            try:
                async with self._network.turn(kind, timeout):
                    silence = min(timeout, max(0, deadline - monotonic()) + _LAST_SILENCE)
                    return await self._once(method, path, body, headers, silence)
            except Unavailable as error:
                retries = retries or Retries(self._network)
                # A silence has taken all the patience already.
                silent = isinstance(error.__cause__, TimeoutError)
                if silent or not repeat or not await retries.pause(self.patience()):
                    raise

    def patience(self) -> float:
        """How long to keep trying."""
        return self._patience if self._reached else min(self._patience, _FIRST_PATIENCE)

    async def _once(
        self, method: str, path: str, body: bytes, headers: str, timeout: float
    ) -> bytearray:
        kept = self._take_idle()
        connection = kept or await self._connect(timeout)
        head = (
            f"{method} {self._address.prefix}{path} HTTP/1.1\r\n"
            f"{connection.headers}{headers}content-length: {len(body)}\r\n\r\n"
        )
        try:
            status, answer = await connection.exchange(head.encode() + body, timeout)
        except BaseException as error:
            connection.stream.close()
            if kept and isinstance(error, OSError) and not isinstance(error, TimeoutError):
                # The daemon closes idle connections, which says nothing of its health.
                return await self._once(method, path, body, headers, timeout)
            if isinstance(error, OSError):
                why = f"no answer in {timeout:.0f} s" if isinstance(error, TimeoutError) else error
                raise Unavailable(f"lost the daemon at {self._address.name}: {why}") from error
            raise
        self._reached = True
        succeeded = 200 <= status < 300
        if succeeded and connection.reusable and len(self._idle) < _MAX_IDLE:
            self._idle.append(connection)
        else:
            connection.stream.close()
        if succeeded and answer is not None:
            return answer
        if kept and status == 401:
            # The token's file may have been replaced since that connection was made.
            return await self._once(method, path, body, headers, timeout)
        raise self._refusal(status, answer)

    def _refusal(self, status: int, answer: bytearray | None) -> HotpoolError:
        with suppress(ValueError):
            match json.loads(answer or b""):
                case {"code": str(code), "detail": str(detail)}:
                    return refusal(code, detail)
        detail = f"{self._address.name} answered {status}, and the answer is not hotpool's"
        if status in (408, 429, 502, 503, 504):
            return Unavailable(detail)
        return refusal("forbidden" if status in (401, 403) else "not_hotpool", detail)

    async def _connect(self, timeout: float) -> Connection:
        headers = self._address.headers()
        # The daemon gives this to its processes, and by it knows a submit of a running task.
        if (parent := os.getenv("HOTPOOL_PARENT", "")).isalnum():
            headers += f"hotpool-parent: {parent}\r\n"
        try:
            stream = await self._network.connect(self._address, timeout)
        except PermissionError as error:
            raise refusal("forbidden", f"may not use the daemon's socket: {error}") from error
        except OSError as error:
            hint = "HOTPOOL_SOCKET or HOTPOOL_URL can name one"
            if "certificate verify failed" in str(error):
                hint = "ca_file or HOTPOOL_CA_FILE can name a CA to trust"
            raise Unavailable(
                f"cannot reach a daemon at {self._address.name}: "
                f"{str(error) or 'timed out'} ({hint})"
            ) from error
        return Connection(stream, headers, self._network.owner())

    def _take_idle(self) -> Connection | None:
        owner = self._network.owner()
        try:
            # One from before a fork, or from another event loop, is dropped and never used.
            while (connection := self._idle.pop()).owner != owner:
                pass
        except IndexError:
            return None
        return connection

    def close(self) -> None:
        while connection := self._take_idle():
            connection.stream.close()
