"""A web server and an S3 server on loopback, whose requests can fail, break off or stall."""

import http.client
import random
import re
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pytest

from tests.support import loopback
from tests.support.waiting import wait_until

KEY, SECRET = "test-key-id", "test-secret-key"


@dataclass
class Site:
    """A test server's settings and request log. The files in `folder` are served at `url`.

    The settings for faults may be changed at any time.
    """

    folder: Path
    url: str = ""
    storage_options: dict = field(default_factory=dict)
    failing: float = 0
    """The share of requests that get a 503."""
    cutting: float = 0
    """The share of responses whose body breaks off half way."""
    stalling: float = 0
    """The share of requests that stall for good: half before the headers, half in the body."""
    throttling: float = 0
    """The share of requests that get a 429, with a Retry-After of `retry_after` seconds."""
    retry_after: int = 0
    down_until: float = 0
    """Until this `time.monotonic()`, requests get a 503 or have their connection closed."""
    meddle: Callable = lambda request: None
    """May return the status, headers and body that answer a request instead."""
    delay: float = 0
    """Seconds to wait before each response."""
    ranges: bool = True
    """Whether the web server honours Range."""
    password: str | None = None
    """What the web server looks for in a request's query or Authorization header."""
    requests: list = field(default_factory=list)
    faults: int = 0
    sent: int = 0


@contextmanager
def serving(site, upstream=None):
    """Runs a server that adds the site's faults to its responses, and yields its port.

    It serves the site's folder, or relays the server at the port `upstream` if that is given.
    """
    rng, closing = random.Random(0), threading.Event()

    class Handler(loopback.QuietHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            site.requests.append((self.command, self.path, self.headers["Range"]))
            sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
            time.sleep(site.delay)
            fault = _fault(site, rng)
            site.faults += fault is not None
            self.close_connection |= fault in ("close", "cut", "stall", "stall in body")
            if fault == "stall":
                closing.wait()
            if fault in ("close", "stall"):
                return
            if fault == "fail":
                status, headers, body = 503, {}, b""
            elif fault == "throttle":
                status, headers, body = 429, {"Retry-After": site.retry_after}, b""
            else:
                status, headers, body = site.meddle(self) or (
                    _relay(self, sent, upstream) if upstream else file_answer(self, site)
                )
            self.send_response_only(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            if fault in ("cut", "stall in body"):
                body = body[: len(body) // 2]
            site.sent += len(body)
            self.wfile.write(body)
            if fault == "stall in body":
                closing.wait()

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = answer

    with loopback.listening(Handler) as port:
        try:
            yield port
        finally:
            closing.set()


def _fault(site, rng):
    """Draws what goes wrong with a request, if anything does."""
    luck = rng.random()
    if time.monotonic() < site.down_until:
        return "fail" if luck < 0.5 else "close"
    shares = {"fail": site.failing, "cut": site.cutting, "throttle": site.throttling}
    shares |= {"stall": site.stalling / 2, "stall in body": site.stalling / 2}
    for fault, share in shares.items():
        if (luck := luck - share) < 0:
            return fault
    return None


def file_answer(request, site):
    """The status, headers and body that answer a request for a file or a folder's page of links."""
    url = urlsplit(request.path)
    if site.password and site.password not in f"{url.query} {request.headers['Authorization']}":
        return 403, {}, b""
    path = site.folder / unquote(url.path).lstrip("/")
    if path.is_dir():
        if not url.path.endswith("/"):
            return 301, {"Location": f"{url.path}/"}, b""
        names = [quote(child.name) + "/" * child.is_dir() for child in path.iterdir()]
        links = [f'<a href="{name}">' for name in ("../", "?sort=size", *names)]
        return 200, {}, "".join(links).encode()
    if not path.is_file():
        return 404, {}, b""
    size = path.stat().st_size
    status, headers, start, stop = 200, {"ETag": f'"{path.stat().st_mtime_ns}"'}, 0, size
    if site.ranges and (
        asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"] or "")
    ):
        status, start, stop = 206, int(asked[1]), min(int(asked[2]) + 1, size)
        if start >= size:
            return 416, headers, b""
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    with path.open("rb") as file:
        file.seek(start)
        return status, headers, file.read(stop - start)


def _relay(request, body, port):
    """Passes a request to the server at `port`, and returns its status, headers and body."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        target = re.sub("^http://[^/]*", "", request.path)  # A proxy is sent the whole URL.
        connection.request(request.command, target, body or None, dict(request.headers))
        response = connection.getresponse()
        headers = {
            name: value for name, value in response.getheaders() if name != "Transfer-Encoding"
        }
        return response.status, headers, response.read()
    finally:
        connection.close()


@contextmanager
def web_site(folder):
    site = Site(folder)
    with serving(site) as port:
        site.url = f"http://127.0.0.1:{port}"
        yield site


@contextmanager
def s3_site(folder, listings_last="0s"):
    """Serves `folder` as an S3 bucket, with rclone behind the server that adds faults.

    Keeping listings makes rclone much faster, but it then misses changes made past it.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        upstream = probe.getsockname()[1]
    command = ["rclone", "serve", "s3", folder.parent, "--addr", f"127.0.0.1:{upstream}"]
    command += ["--auth-key", f"{KEY},{SECRET}", "--config", "", "-q"]
    command += ["--dir-cache-time", listings_last]

    def listening():
        assert process.poll() is None, "rclone has ended"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", upstream)) == 0

    site = Site(folder, f"s3://{folder.name}")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(listening)
            with serving(site, upstream) as port:
                site.storage_options = {
                    "key": KEY,
                    "secret": SECRET,
                    "endpoint_url": f"http://127.0.0.1:{port}",
                    "client_kwargs": {"region_name": "us-east-1"},
                }
                yield site
        finally:
            process.kill()


@pytest.fixture
def web(tmp_path):
    pytest.importorskip("aiohttp")
    (tmp_path / "site").mkdir()
    with web_site(tmp_path / "site") as site:
        yield site


@pytest.fixture
def s3(tmp_path):
    pytest.importorskip("s3fs")
    if not shutil.which("rclone"):
        pytest.skip("rclone is not on PATH")
    (tmp_path / "buckets" / "bucket").mkdir(parents=True)
    with s3_site(tmp_path / "buckets" / "bucket") as site:
        yield site
