"""Submits, as the API takes them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from time import time
from typing import Any
from urllib.parse import quote, urlencode

from ._errors import HotpoolError, Refused
from ._values import (
    BYTES,
    NOT_A_CALL,
    is_call,
    to_bytes,
    to_call,
    to_duration,
    to_field,
    to_json,
    to_seconds,
)

_DURATIONS = ("delay", "timeout", "submit_timeout")
_HEADERS = ("content_type", "traceparent", "tracestate")


def new_key() -> str:
    """An idempotency key that no other submit has, even in a forked process.

    By this form, the daemon stores the keys of one moment together, which is several times faster.
    """
    return f"hotpool~{int(time()) & 0xFFFFFFFF:08x}~{os.urandom(16).hex()}"


def blame_base64(error: HotpoolError) -> None:
    """Explains why bytes that are within a limit were refused for their size."""
    if isinstance(error, Refused) and error.code == "too_large":
        error.args = (f"{error}; bytes for a function go as base64, which is a third larger",)


@dataclass(slots=True)
class Submit:
    """What one or many submits say besides the payload."""

    function: str | None
    key: str | None
    room_wait: float
    """The seconds that the daemon is asked to wait for room."""
    fields: dict[str, Any]

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Submit":
        fields = {name.rstrip("_"): value for name, value in options.items() if value is not None}
        if isinstance(fields.get("labels"), str):
            raise TypeError("expected a list of labels, not one str")
        wait = max(0, to_seconds(fields.get("submit_timeout", 0)))
        for name in _DURATIONS:
            if name in fields:
                fields[name] = to_duration(fields[name])
        function, key = fields.pop("function", None), fields.pop("idempotency_key", None)
        return cls(function, key, wait, fields)

    def _encode(self, payload: object) -> tuple[bytes, dict[str, Any]]:
        if self.function is not None:
            return to_call(self.function, payload), self.fields
        if isinstance(payload, (str, *BYTES)):
            return to_bytes(payload), self.fields
        mark = NOT_A_CALL.encode() if is_call(payload) else b""
        return mark + to_json(payload), {"content_type": "application/json", **self.fields}

    def is_base64(self, payload: object) -> bool:
        return self.function is not None and isinstance(payload, BYTES)

    def request(self, pool: str, payload: object, key: str) -> tuple[str, bytes, str]:
        """The path, the body and the headers that submit one task."""
        body, fields = self._encode(payload)
        path = f"/v1/pools/{quote(pool, safe='')}/tasks"
        # In quotes, a key may hold any character.
        headers = f"idempotency-key: {to_json(key).decode()}\r\n"
        query = {}
        for name, value in fields.items():
            if name not in _HEADERS:
                query["label" if name == "labels" else name] = value
            elif value.isprintable():
                headers += f"{name.replace('_', '-')}: {value}\r\n"
            else:
                raise ValueError(f"{name} holds a control character")
        return f"{path}?{urlencode(query, doseq=True)}" if query else path, body, headers

    def line(self, payload: object, key: str) -> bytes:
        """One task's line in a batch."""
        body, fields = self._encode(payload)
        more = b"," + to_json(fields)[1:-1] if fields else b""
        return b'{%b,"idempotency_key":%b%b}\n' % (to_field(b"payload", body), to_json(key), more)
