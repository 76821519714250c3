"""Where the daemon is."""

import os
import shutil
import socket
import ssl
import subprocess
import time
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from ._errors import Unavailable, refusal

StrPath = str | os.PathLike[str]

# The longest path that fits in the address of a Unix socket.
_MAX_PATH = 107


class Tcp:
    def __init__(
        self, url: str, token: str | None, token_file: StrPath | None, ca_file: StrPath | None
    ) -> None:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("the url must be like http://HOST:PORT")
        self.host, self.secure = parts.hostname, parts.scheme == "https"
        self.port = parts.port or (443 if self.secure else 80)
        self.name = parts.netloc.rpartition("@")[2]
        self.prefix = parts.path.rstrip("/")
        self._token_file = None if token else token_file or os.getenv("HOTPOOL_TOKEN_FILE")
        self._token = token or os.getenv("HOTPOOL_TOKEN", "")
        self._ca_file = ca_file or os.getenv("HOTPOOL_CA_FILE") or None

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        if not self.secure:
            return None
        try:
            context = ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise ValueError(f"cannot read certificates from {self._ca_file}: {error}") from error
        if self._ca_file:
            # Since Python 3.13 this flag refuses a CA as `openssl req -x509` makes it.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context

    def headers(self) -> str:
        """Called for each connection, so a token's file may be replaced."""
        try:
            text = (
                Path(self._token_file).read_text("utf-8-sig") if self._token_file else self._token
            )
        except (OSError, UnicodeError) as error:
            raise refusal("unauthorized", f"cannot read the token: {error}") from error
        token = text.strip()
        if not token or not token.isprintable():
            raise refusal(
                "unauthorized",
                "a url needs a token of one line: give token or token_file, or set HOTPOOL_TOKEN",
            )
        return f"host: {self.name}\r\nauthorization: Bearer {token}\r\n"


class Unix:
    prefix = ""

    def __init__(self, path: StrPath | None, config: StrPath | None) -> None:
        self._named, self._config = bool(path), config
        self.name = os.path.abspath(path) if path else ""
        self._next_search = 0.0
        self._missing = ""

    def headers(self) -> str:
        return "host: localhost\r\n"

    def connect(self, timeout: float) -> socket.socket:
        if not self.name:
            # Of many calls that wait for a daemon to start, few need to search.
            if self._missing and time.monotonic() < self._next_search:
                raise Unavailable(self._missing)
            self.name = self._search()
        try:
            return _connect(self.name, timeout)
        except (FileNotFoundError, ConnectionRefusedError):
            # The next daemon may have another state_dir.
            if not self._named and time.monotonic() > self._next_search:
                self.name = self._search()
            raise

    def _search(self) -> str:
        """Asks the command line, which knows every place where a daemon may be."""
        self._next_search = time.monotonic() + 0.5
        program = shutil.which("hotpool")
        if program is None:
            folder = Path(self._config or "pool.toml").absolute().parent
            return str(folder / ".hotpool" / "hotpool.sock")
        found = subprocess.run(
            [program, "socket", *([f"--config={os.fspath(self._config)}"] if self._config else [])],
            # The caller has chosen a socket, whatever these say.
            env={k: v for k, v in os.environ.items() if k not in ("HOTPOOL_URL", "HOTPOOL_SOCKET")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if found.returncode == 0:
            return os.fsdecode(found.stdout.removesuffix(b"\n"))
        detail = found.stderr.decode(errors="replace").strip()
        if found.returncode == os.EX_NOPERM:
            raise refusal("forbidden", detail)
        self._missing = detail
        raise Unavailable(detail)


def _connect(path: str, timeout: float) -> socket.socket:
    if len(os.fsencode(path)) > _MAX_PATH:
        folder = os.open(os.path.dirname(path), os.O_PATH)
        try:
            return _connect(f"/proc/self/fd/{folder}/{os.path.basename(path)[:64]}", timeout)
        finally:
            os.close(folder)
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.settimeout(timeout)
        stream.connect(path)
    except BaseException:
        stream.close()
        raise
    return stream


def choose(
    url: str | None,
    path: StrPath | None,
    config: StrPath | None,
    token: str | None,
    token_file: StrPath | None,
    ca_file: StrPath | None,
) -> Tcp | Unix:
    """Any argument comes before every variable."""
    if not (url or path or config):
        url, path, config = (os.getenv(f"HOTPOOL_{name}") for name in ("URL", "SOCKET", "CONFIG"))
    if not (url or path or config):
        path = os.getenv("HOTPOOL_DAEMON_SOCKET")
    return Tcp(url, token, token_file, ca_file) if url else Unix(path, config)
