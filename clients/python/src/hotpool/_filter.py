"""Filters, as the API takes them."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from ._values import to_duration


def to_query(filter: Mapping[str, Any], *, strict: bool = False) -> dict[str, str]:
    """With `strict`, None is an error, since an action would then take more tasks than was meant."""
    query = {}
    for name, value in filter.items():
        if value is None and strict:
            raise TypeError(f"{name} is None; leave it out to choose tasks whatever their {name}")
        if value is None:
            continue
        if isinstance(value, datetime):
            query[name] = value.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        elif name in ("since", "until"):
            query[name] = to_duration(value)
        elif name == "state" and not isinstance(value, str):
            query[name] = ",".join(value)
        else:
            query[name] = value
    return query
