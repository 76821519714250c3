"""The two ways to wait for the network. All else in the client is written once, above these."""

import asyncio
import os
import socket
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from time import sleep
from typing import Protocol

from ._address import Tcp, Unix
from ._errors import Unavailable

_READ_SIZE = 1 << 16
# The requests of one kind that an event loop has under way. Others wait their turn, so that a
# `gather` of thousands does not take every connection of the daemon.
MAX_REQUESTS = 64


class Stream(Protocol):
    """Each wait raises TimeoutError once nothing has moved for `timeout` seconds."""

    async def send(self, data: bytes, timeout: float) -> None: ...
    async def receive(self, timeout: float) -> bytes: ...
    def close(self) -> None: ...


class Network(Protocol):
    async def connect(self, address: Tcp | Unix, timeout: float) -> Stream: ...
    async def sleep(self, seconds: float) -> None: ...
    def turn(self, kind: str, timeout: float) -> AbstractAsyncContextManager[None]: ...
    def owner(self) -> object:
        """A connection may be used again only while this is the same."""


class BlockingStream:
    def __init__(self, stream: socket.socket) -> None:
        self._socket = stream

    async def send(self, data: bytes, timeout: float) -> None:
        if self._socket.gettimeout() != timeout:
            self._socket.settimeout(timeout)
        self._socket.sendall(data)

    async def receive(self, timeout: float) -> bytes:
        return self._socket.recv(_READ_SIZE)

    def close(self) -> None:
        self._socket.close()


class BlockingNetwork:
    """Its coroutines never suspend, so they need no event loop."""

    _no_wait = nullcontext()

    async def connect(self, address: Tcp | Unix, timeout: float) -> Stream:
        if isinstance(address, Unix):
            return BlockingStream(address.connect(timeout))
        stream = socket.create_connection((address.host, address.port), timeout)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if address.tls:
            stream = address.tls.wrap_socket(stream, server_hostname=address.host)
        return BlockingStream(stream)

    async def sleep(self, seconds: float) -> None:
        sleep(seconds)  # noqa: ASYNC251

    def turn(self, kind: str, timeout: float) -> AbstractAsyncContextManager[None]:
        return self._no_wait

    def owner(self) -> object:
        return os.getpid()


class AsyncioStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._open = _keep_open(writer)
        _step(self._open.asend(None))

    async def send(self, data: bytes, timeout: float) -> None:
        # The transport sends the rest while the answer is awaited, and a refusal may come first.
        self._writer.write(data)

    async def receive(self, timeout: float) -> bytes:
        async with asyncio.timeout(timeout):
            return await self._reader.read(_READ_SIZE)

    def close(self) -> None:
        _step(self._open.aclose())


async def _keep_open(writer: asyncio.StreamWriter) -> AsyncGenerator[None, None]:
    """Ties a connection to its event loop, which closes its generators before it ends."""
    try:
        yield
    finally:
        # A loop that is run by hand may have been closed without that.
        with suppress(RuntimeError):
            writer.transport.abort()


def _step(step: Awaitable[None]) -> None:
    """Takes a step of a generator that never waits."""
    next(step.__await__(), None)


class AsyncioNetwork:
    def __init__(self) -> None:
        self._thread = threading.local()

    async def connect(self, address: Tcp | Unix, timeout: float) -> Stream:
        async with asyncio.timeout(timeout):
            if isinstance(address, Tcp):
                opening = asyncio.open_connection(address.host, address.port, ssl=address.tls)
            else:
                # A Unix socket connects or fails at once. Only the search for it takes a few
                # milliseconds, and running it here makes concurrent calls share one.
                opening = asyncio.open_unix_connection(sock=address.connect(timeout))
            return AsyncioStream(*await opening)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    @asynccontextmanager
    async def turn(self, kind: str, timeout: float) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        if getattr(self._thread, "loop", None) is not loop:
            self._thread.loop = loop
            self._thread.turns = defaultdict(lambda: asyncio.Semaphore(MAX_REQUESTS))
        turns: asyncio.Semaphore = self._thread.turns[kind]
        try:
            async with asyncio.timeout(timeout):
                await turns.acquire()
        except TimeoutError as error:
            raise Unavailable(f"this client's earlier requests took over {timeout:g} s") from error
        try:
            yield
        finally:
            turns.release()

    def owner(self) -> object:
        return asyncio.get_running_loop()
