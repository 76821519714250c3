"""The client's calls."""

import builtins
import math
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, Self, Unpack
from urllib.parse import quote, urlencode

from . import _address
from ._address import StrPath
from ._errors import (
    BadOutput,
    HotpoolError,
    PartlySubmitted,
    PoolFull,
    TaskFailed,
    Unavailable,
    WaitTimeout,
    about,
    refusal,
)
from ._filter import to_query
from ._http import Retries, Session
from ._streams import MAX_REQUESTS, AsyncioNetwork, Network
from ._submit import Submit, blame_base64, new_key
from ._types import Filter, Options, Task
from ._values import from_field, parse, to_bytes, to_duration, to_json

# The most tasks in one request, and about the most bytes.
_CHUNK = 1000
_CHUNK_BYTES = 1 << 20
# The longest that the daemon is asked to hold an answer, so that a dead link is noticed.
_HOLD = 20.0
# The longest that a bulk action is given, which in a shared pool takes its tasks one by one.
_ACTION = 600.0

Line = dict[str, Any]


class AsyncClient:
    """Submits tasks to a daemon and reads their outcomes, with asyncio.

    It connects when first used. With no `url`, `socket` or `config` (the path of pool.toml), it
    finds the daemon as the command line does. A call keeps trying for `patience` seconds while the
    daemon is away, and never makes a task twice.
    """

    _new_network: Callable[[], Network] = AsyncioNetwork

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
        self._network = type(self)._new_network()
        address = _address.choose(url, socket, config, token, token_file, ca_file)
        self._session = Session(address, self._network, patience)
        self._held: set[object] = set()

    async def submit(self, pool: str, payload: object = None, **options: Unpack[Options]) -> str:
        """Returns the task's id, once it is on disk.

        With `function`, the payload is that function's input: any JSON value, or bytes. Without
        it, text and bytes are sent as they are, and any other value as JSON.
        """
        submit = Submit.of(options)
        key = submit.key or new_key()
        request = submit.request(pool, payload, key)
        try:
            answer = await self._session.request("POST", *request, kind=pool, held=submit.room_wait)
        except HotpoolError as error:
            error.idempotency_key = key
            if submit.is_base64(payload):
                blame_base64(error)
            raise
        task: Task = parse(answer.decode())
        return task["id"]

    async def submit_many(
        self,
        pool: str,
        payloads: Iterable[Any],
        *,
        each: Callable[[Any], Options] | None = None,
        **options: Unpack[Options],
    ) -> builtins.list[str]:
        """Submits a task for each payload, in order, and returns their ids.

        It waits for room for as long as that takes, unless `submit_timeout` is given. `each` gives
        a payload options of its own. With `idempotency_key`, payload N (from 1) has the key
        `KEY:N`. If only some are accepted, it raises PartlySubmitted.
        """
        if isinstance(payloads, (str, bytes, dict)):
            raise TypeError(f"expected many payloads, not one {type(payloads).__name__}")
        shared = Submit.of(options)
        key = shared.key or new_key()
        lines, in_base64 = [], []
        # A payload that cannot be encoded is found before any is sent.
        for number, payload in enumerate(payloads, 1):
            own = Submit.of({**options, "idempotency_key": None, **each(payload)}) if each else None
            lines.append((own or shared).line(payload, (own and own.key) or f"{key}:{number}"))
            if (own or shared).is_base64(payload):
                in_base64.append(number - 1)

        results: builtins.list[str | HotpoolError] = []
        # The ids of lines that were accepted behind one whose key was full, by their index.
        ahead: dict[int, str] = {}
        try:
            await self._send_lines(pool, lines, shared, results, ahead)
        except HotpoolError as error:
            results += [ahead.get(index) or error for index in range(len(results), len(lines))]
        ids = [result for result in results if isinstance(result, str)]
        if len(ids) == len(lines):
            return ids
        for result in {results[index] for index in in_base64}:
            if not isinstance(result, str):
                blame_base64(result)
        first = failure = next(result for result in results if not isinstance(result, str))
        if ids:
            failure = PartlySubmitted(f"{len(ids)} of {len(lines)} were accepted: {first}")
            failure.results, failure.__cause__ = results, first
        failure.idempotency_key = key
        raise failure

    async def _send_lines(
        self,
        pool: str,
        lines: builtins.list[bytes],
        submit: Submit,
        results: builtins.list[str | HotpoolError],
        ahead: dict[int, str],
    ) -> None:
        path, retries = f"/v1/pools/{quote(pool, safe='')}/batch", Retries(self._network)
        while (start := len(results)) < len(lines):
            body = bytearray()
            for line in lines[start : start + _CHUNK]:
                body += line
                if len(body) > _CHUNK_BYTES:
                    break
            answer = await self._session.request(
                "POST", path, bytes(body), kind=pool, held=submit.room_wait
            )
            obstacle: PoolFull | Unavailable = Unavailable("the daemon left a batch unanswered")
            answers = [*_lines(answer)]
            for result in answers:
                outcome = result.get("id") or refusal(result["code"], result["error"])
                if isinstance(outcome, (PoolFull, Unavailable)):
                    # All are sent again from here. Idempotency keys keep each to one task.
                    ahead.update((n, it["id"]) for n, it in enumerate(answers, start) if "id" in it)
                    obstacle = outcome
                    break
                results.append(outcome)
            if isinstance(obstacle, Unavailable):
                limit = self._session.patience()
            elif "submit_timeout" in submit.fields:
                raise obstacle
            else:
                limit = math.inf
            if len(results) > start:
                retries = Retries(self._network)
            elif not await retries.pause(limit):
                raise obstacle

    async def get(self, id: str) -> Task:
        """The task as it stands."""
        task: Task = await self._json("GET", f"/v1/tasks/{quote(id, safe='')}")
        return task

    async def payload(self, id: str) -> bytes:
        """What was submitted. A task that succeeded has it only under its pool's `keep_payload`."""
        return bytes(await self._session.request("GET", f"/v1/tasks/{quote(id, safe='')}/payload"))

    async def logs(self, id: str) -> str:
        """The end of what the task has printed so far."""
        answer = await self._session.request("GET", f"/v1/tasks/{quote(id, safe='')}/logs")
        return "".join(line.get("text", "") for line in _lines(answer))

    async def cancel(self, id: str) -> Task:
        """Cancels the task. One that is running may take a moment to stop, or finish first."""
        task: Task = await self._json("DELETE", f"/v1/tasks/{quote(id, safe='')}")
        return task

    async def wait(self, id: str, timeout: float | None = None) -> Task:
        """The task once it has ended, in any way. After `timeout` seconds, raises WaitTimeout."""
        [outcome] = await self._outcomes([id], timeout, output=False)
        return _ended(outcome)

    async def result(self, id: str, timeout: float | None = None) -> Any:
        """Waits for the task, and returns its output as read from JSON, or raises TaskFailed."""
        [outcome] = await self._outcomes([id], timeout, output=True)
        return _result(outcome)

    async def output(self, id: str, timeout: float | None = None) -> bytes:
        """As `result`, but byte for byte: for a command, a url, or a function that gives bytes."""
        [outcome] = await self._outcomes([id], timeout, output=True)
        return _output(outcome)

    async def results(
        self, ids: Iterable[str], timeout: float | None = None, *, return_exceptions: bool = False
    ) -> builtins.list[Any]:
        """The `result` of each task, in order, once all have ended.

        With `return_exceptions`, a task's error takes its place and is not raised.
        """
        return _read(await self._outcomes(ids, timeout, output=True), _result, return_exceptions)

    async def outputs(
        self, ids: Iterable[str], timeout: float | None = None, *, return_exceptions: bool = False
    ) -> builtins.list[Any]:
        """As `results`, with the `output` of each task."""
        return _read(await self._outcomes(ids, timeout, output=True), _output, return_exceptions)

    async def _outcomes(
        self, ids: Iterable[str], timeout: float | None, *, output: bool
    ) -> builtins.list[Line]:
        """A line for each id, once its task has ended or the time is up."""
        if isinstance(ids, str):
            raise TypeError("expected many ids, not one")
        ids = builtins.list(ids)
        deadline = math.inf if timeout is None else monotonic() + timeout
        found: dict[str, Line] = {}
        pending, retries = deque(dict.fromkeys(ids)), Retries(self._network)
        while pending:
            asked = [pending.popleft() for _ in range(min(_CHUNK, len(pending)))]
            last_look = monotonic() >= deadline
            found.update((line["id"], line) for line in await self._ask(asked, deadline, output))
            unfinished = [id for id in asked if id not in found or _unfinished(found[id])]
            again = [id for id in unfinished if not last_look or id not in found]
            pending.extendleft(reversed(again))
            if len(again) == len(asked):
                await retries.pause(math.inf, deadline)
            else:
                retries = Retries(self._network)
        return [found[id] for id in ids]

    async def _ask(
        self, ids: builtins.list[str], deadline: float, output: bool
    ) -> builtins.list[Line]:
        """Lines for at least the first id. It is repeated here, to wait only for the time left."""
        outage = None
        while True:
            hold = max(0, min(deadline - monotonic(), _HOLD))
            try:
                # Where too many requests are being held already, this one is not.
                if hold and len(self._held) < MAX_REQUESTS:
                    self._held.add(mark := object())
                    try:
                        if lines := await self._ask_once(ids, hold, deadline, output):
                            return lines
                    finally:
                        self._held.discard(mark)
                if lines := await self._ask_once(ids, 0, deadline, output):
                    return lines
                raise Unavailable("the daemon cannot read its tasks now")
            except Unavailable:
                outage = outage or Retries(self._network)
                if not await outage.pause(self._session.patience(), deadline):
                    raise

    async def _ask_once(
        self, ids: builtins.list[str], hold: float, deadline: float, output: bool
    ) -> builtins.list[Line]:
        body = to_json({"ids": ids, "output": output, "wait": to_duration(hold)})
        answer = await self._session.request(
            "POST",
            "/v1/outcomes",
            body,
            kind="/" if hold else "",
            held=hold,
            deadline=deadline,
            repeat=False,
        )
        return _lines(answer)

    async def list(
        self, pool: str | None = None, *, limit: int | None = 100, **filter: Unpack[Filter]
    ) -> builtins.list[Task]:
        """Up to `limit` tasks, or all with None: newest first, and the unfinished before the rest."""
        tasks: builtins.list[Task] = []
        query = to_query({"pool": pool, **filter})
        while limit is None or len(tasks) < limit:
            size = _CHUNK if limit is None else min(_CHUNK, limit - len(tasks))
            page = await self._json("GET", f"/v1/tasks?limit={size}&{urlencode(query)}")
            if page.get("partial"):
                raise refusal("unavailable", "shared pools cannot be searched while NATS is away")
            tasks += page["tasks"]
            if page["next"] is None:
                break
            query["after"] = page["next"]
        return tasks

    async def count(self, pool: str | None = None, **filter: Unpack[Filter]) -> int:
        """How many tasks match."""
        query = urlencode(to_query({"pool": pool, **filter}))
        count = (await self._json("GET", f"/v1/tasks?count=true&limit=1&{query}"))["count"]
        return (
            count["total"] if count["exact"] else len(await self.list(pool, limit=None, **filter))
        )

    async def cancel_all(self, pool: str, **filter: Unpack[Filter]) -> int:
        """Cancels the pool's unfinished tasks that match, and returns how many.

        Running tasks count, although they may take a moment to stop, or finish first.
        """
        done = await self._act(pool, "cancel", to_query(filter, strict=True))
        return int(done["cancelled"] + done["stopping"])

    async def retry_all(self, pool: str, **filter: Unpack[Filter]) -> builtins.list[str]:
        """Queues the pool's failed tasks again, or those that match, and returns their ids.

        It waits for room for as long as that takes.
        """
        query = {**to_query(filter, strict=True), "ids": "true", "wait": "5s"}
        ids: builtins.list[str] = []
        retries = Retries(self._network)
        while True:
            done = await self._act(pool, "retry", query)
            ids += done["ids"]
            if "next" not in done:
                return ids
            query["after"] = done["next"]
            if done["ids"]:
                retries = Retries(self._network)
            await retries.pause(math.inf)

    async def _act(self, pool: str, action: str, query: dict[str, str]) -> Any:
        """It is not repeated, since the second answer would leave out what the first try did."""
        path = f"/v1/pools/{quote(pool, safe='')}/{action}?{urlencode(query)}"
        return parse(
            (await self._session.request("POST", path, held=_ACTION, repeat=False)).decode()
        )

    async def _json(self, method: str, path: str) -> Any:
        return parse((await self._session.request(method, path)).decode())

    async def close(self) -> None:
        """Closes the idle connections. The client can still be used."""
        self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _lines(answer: bytearray) -> list[Line]:
    # One parse of an array is several times faster than one for each line.
    lines: list[Line] = parse("[" + answer.strip().replace(b"\n", b",").decode() + "]")
    return lines


def _unfinished(outcome: Line) -> bool:
    return outcome["task"] is not None and outcome["task"]["ended_at"] is None


def _ended(outcome: Line) -> Task:
    task: Task | None = outcome["task"]
    if task is None:
        raise refusal(
            "unknown_task", f"there is no task {outcome['id']!r}, or it is no longer kept"
        )
    if _unfinished(outcome):
        raise about(task, WaitTimeout, f"is still {task['state']}")
    return task


def _whole_output(outcome: Line) -> str | bytes:
    task = _ended(outcome)
    if task["state"] != "succeeded":
        reason = f": {task['error']}" if task["error"] else ""
        error = about(task, TaskFailed, task["state"] + reason)
        if "stderr" in task:
            error.add_note(task["stderr"].rstrip())
        raise error
    if task.get("output_cut"):
        raise about(task, BadOutput, "succeeded, but its output was cut at the pool's max_output")
    return from_field("output", outcome)


def _output(outcome: Line) -> bytes:
    return to_bytes(_whole_output(outcome))


def _result(outcome: Line) -> Any:
    output = _whole_output(outcome)
    try:
        return parse(output if isinstance(output, str) else output.decode()) if output else None
    except ValueError as error:
        what = "succeeded, but its output is not JSON; read it with `output`"
        raise about(outcome["task"], BadOutput, what) from error


def _read(outcomes: list[Line], read: Callable[[Line], Any], return_exceptions: bool) -> list[Any]:
    values = []
    for outcome in outcomes:
        try:
            values.append(read(outcome))
        except HotpoolError as error:
            if not return_exceptions:
                raise
            values.append(error)
    return values
