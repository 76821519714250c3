"""The gate beside HAProxy and nginx. docs/benchmarks.md has the method, and what to install."""

import argparse
import resource
from pathlib import Path

import incident
import speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hotpool", type=Path, help="the daemon's binary")
    parser.add_argument("table", nargs="?", choices=["requests", "bodies", "incident"])
    parser.add_argument("rows", nargs="?", default="", help="part of a row's or an upstream's name")
    parser.add_argument("--rounds", type=int, help="default 5, and 1 for the incident")
    given = parser.parse_args()
    hotpool = str(given.hotpool.resolve())
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if given.table in (None, "requests"):
        speed.requests(hotpool, given.rounds or 5, given.rows)
    if given.table in (None, "bodies"):
        speed.bodies(hotpool, given.rounds or 5)
    if given.table in (None, "incident"):
        incident.report(hotpool, given.rounds or 1, given.rows)


if __name__ == "__main__":
    main()
