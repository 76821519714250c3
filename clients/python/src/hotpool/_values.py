"""How values travel: as payloads, as outputs, and within lines of JSON."""

import json
import math
import re
from base64 import b64decode, b64encode
from datetime import timedelta
from typing import Any, cast

from ._types import Duration

BYTES = (bytes, bytearray, memoryview)
# Put before JSON that only looks like a call, it sends that to a worker's default function.
NOT_A_CALL = " "

_CALL_FIELDS = {"function", "input", "input_base64"}
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
parse = json.JSONDecoder().decode


def to_json(value: object) -> bytes:
    # Half of a surrogate pair has no UTF-8, and Python's escape for it is also JSON's.
    return _encode(value).encode(errors="backslashreplace")


def to_bytes(value: object) -> bytes:
    """Text and bytes as they are, and any other value as JSON."""
    if isinstance(value, str):
        return value.encode()
    return bytes(value) if isinstance(value, BYTES) else to_json(value)


def to_call(function: str, value: object) -> bytes:
    """The payload that calls a worker's function."""
    if isinstance(value, BYTES):
        return b'{"function":%b,"input_base64":"%b"}' % (to_json(function), b64encode(value))
    return b'{"function":%b,"input":%b}' % (to_json(function), to_json(value))


def is_call(value: object) -> bool:
    """Whether a JSON value names a function, and has nothing else but its input."""
    names_one = isinstance(value, dict) and isinstance(value.get("function"), str)
    return names_one and _CALL_FIELDS.issuperset(cast(dict[str, object], value))


def from_call(payload: str | bytes) -> tuple[str, Any] | None:
    """The function that a payload names and its input, if it is a call."""
    try:
        if isinstance(payload, str) and is_call(call := parse(payload)):
            encoded = call.get("input_base64")
            value = b64decode(encoded) if isinstance(encoded, str) else call.get("input")
            return call["function"], value
    except (ValueError, RecursionError):
        pass
    return None


def to_field(name: bytes, data: bytes) -> bytes:
    """`"name":"text"`, or `"name_base64":"…"` for bytes that are not UTF-8."""
    try:
        return b'"%b":%b' % (name, to_json(data.decode()))
    except UnicodeDecodeError:
        return b'"%b_base64":"%b"' % (name, b64encode(data))


def from_field(name: str, line: dict[str, Any]) -> str | bytes:
    text: str | None = line.get(name)
    return b64decode(line.get(f"{name}_base64", "")) if text is None else text


def to_seconds(duration: Duration) -> float:
    """Text that is no duration counts as 0, and is the daemon's to refuse."""
    if isinstance(duration, str):
        parts = re.findall(r"(\d+(?:\.\d+)?)\s*(ms|[smhd])", duration)
        return sum(float(number) * _UNITS[unit] for number, unit in parts)
    return duration.total_seconds() if isinstance(duration, timedelta) else float(duration)


def to_duration(duration: Duration) -> str:
    if isinstance(duration, str):
        return duration
    # A time that has passed, as in `delay=due - now`, means at once.
    return f"{max(0, math.ceil(to_seconds(duration) * 1000))}ms"
