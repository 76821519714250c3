"""One job, on each Python queue. It only marks that it ran, with a byte in the file `done`."""

import os

import hotpool

SOCKET = os.path.abspath("redis.sock")
DONE = os.open("done", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def job(_payload: str) -> None:
    os.write(DONE, b".")


if __name__ == "__main__":
    worker = hotpool.Worker()
    worker.function(job)
    worker.run()
