#!/usr/bin/env python3
"""A worker for `process = ["python3", "worker.py"]`. Put your own work in `handle`."""

import json
import logging
import sys


def handle(payload: str) -> str:
    return payload.upper()


print(json.dumps({"ready": True}), flush=True)
for line in sys.stdin:
    task = json.loads(line)
    try:
        reply = {"output": handle(task["payload"])}
    except Exception as error:
        logging.getLogger().exception("task %s failed", task["id"])
        reply = {"error": repr(error)}
    print(json.dumps({"id": task["id"], **reply}), flush=True)
