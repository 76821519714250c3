"""One job, on each Python queue. It only marks that it ran, with a byte in a file."""

import os

import hotpool

SOCKET = os.path.abspath("redis.sock")
# Not beside pool.toml, whose folder the daemon watches whichever queue is being timed.
MARKS = "marks/done"
os.makedirs("marks", exist_ok=True)
DONE = os.open(MARKS, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def job(_payload: str) -> None:
    os.write(DONE, b".")


if __name__ == "__main__":
    worker = hotpool.Worker()
    worker.function(job)
    worker.run()
