"""Teaches schemathesis JSON lines, whose schemas describe one line."""

import json

import schemathesis

NDJSON = "application/x-ndjson"


@schemathesis.serializer(NDJSON)
def one_line(_context: schemathesis.SerializationContext, value: object) -> bytes:
    return json.dumps(value).encode()


@schemathesis.deserializer(NDJSON)
def first_line(
    _context: schemathesis.DeserializationContext, response: schemathesis.Response
) -> object:
    if not response.content:
        raise NotImplementedError  # Schemathesis then has nothing to check.
    return json.loads(response.content.splitlines()[0])
