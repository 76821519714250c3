"""Starts hotpool, HAProxy or nginx in front of an upstream on loopback, and reads what it uses."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Proxy:
    """`program` is `haproxy`, `nginx`, or the path of hotpool. nginx has no queue, so no limit."""

    name: str
    program: str
    limit: int
    adaptive: bool = False
    # The longest wait in the queue, if not the program's default.
    wait_ms: int | None = None


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def peak_mebibytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def serve(command: list[str], config: str, port: int, core: int | None) -> Iterator[Server]:
    """Runs `command` in a folder whose file `conf` holds `config`, until the block ends."""
    pinned = [] if core is None else ["taskset", "-c", str(core)]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        Path(folder, "conf").write_text(config)
        process = subprocess.Popen(pinned + command, cwd=folder, stdout=log, stderr=log)
        try:
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start: {log.read()}")
                time.sleep(0.01)
            yield Server(process.pid, port)
        finally:
            process.kill()
            process.wait()


@contextmanager
def nginx(around: str, within: str, core: int | None) -> Iterator[Server]:
    port = free_port()
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    config = f"""daemon off; master_process off; pid pid; events {{ worker_connections 4096; }}
        http {{ {"".join(f"{kind}_temp_path .;" for kind in kinds)}
        access_log off; keepalive_requests 100000000; client_max_body_size 0; {around}
        server {{ listen 127.0.0.1:{port} backlog=4096; {within} }} }}"""
    with serve(["nginx", "-p", ".", "-e", "stderr", "-c", "conf"], config, port, core) as server:
        yield server


@contextmanager
def start(proxy: Proxy, upstream: int, core: int | None, streams: bool = False) -> Iterator[Server]:
    """With `streams`, nginx is told not to keep bodies on disk, which the others never do."""
    port, wait = free_port(), proxy.wait_ms
    if proxy.program == "nginx":
        around = f"""upstream up {{ server 127.0.0.1:{upstream};
            keepalive 512; keepalive_requests 100000000; }}"""
        unbuffered = """proxy_buffering off; proxy_request_buffering off;
            proxy_buffer_size 64k; proxy_buffers 4 64k; client_body_buffer_size 64k;"""
        within = f"""location / {{ proxy_pass http://up; proxy_http_version 1.1;
            proxy_set_header Connection ""; {unbuffered if streams else ""} }}"""
        started = nginx(around, within, core)
    elif proxy.program == "haproxy":
        # abortonclose drops waiting clients that have left, but also frees the slots of those that
        # run. With a short wait, HAProxy does better without it.
        config = f"""global
            maxconn 4000
        listen gate
            mode http
            bind 127.0.0.1:{port}
            {"" if wait else "option abortonclose"}
            http-reuse always
            timeout connect 5s
            timeout client 60s
            timeout server 30s
            timeout queue {wait or 10_000}ms
            server up 127.0.0.1:{upstream} maxconn {proxy.limit}\n"""
        started = serve(["haproxy", "-db", "-f", "conf"], config, port, core)
    else:
        config = f"""[pools.api]
            workers = {proxy.limit}
            {"adaptive = true" if proxy.adaptive else ""}
            {f'queue_timeout = "{wait}ms"' if wait else ""}
            gate = {{ listen = "127.0.0.1:{port}", upstream = "http://127.0.0.1:{upstream}" }}"""
        started = serve([proxy.program, "serve", "--config", "conf"], config, port, core)
    with started as server:
        yield server
