#!/usr/bin/env python3
"""A worker for `process = ["python3", "worker.py"]`, with no package. Put your work in `handle`."""

import json
import logging
import os
import sys

# The protocol moves to descriptors of its own, so that no print or child process can disturb it.
tasks, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.stdout = sys.stderr


def handle(payload: str) -> object:
    return payload.upper()


print(json.dumps({"ready": True}), file=replies)
for line in tasks:
    task = json.loads(line)
    try:
        reply = json.dumps({"id": task["id"], "output": handle(task["payload"])}, allow_nan=False)
    except Exception as error:
        logging.getLogger().exception("task %s failed", task["id"])
        reply = json.dumps({"id": task["id"], "error": repr(error)})
    print(reply, file=replies)
