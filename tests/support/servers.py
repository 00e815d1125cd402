"""A web server and an S3 server on loopback, whose requests can fail, break off or be slow."""

import http.client
import random
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pytest

from tests.support.waiting import wait_until

KEY, SECRET = "test-key-id", "test-secret-key"


@dataclass
class Site:
    """What is in `folder` is served at `url`. Its other fields may be changed at any time."""

    folder: Path
    url: str = ""
    storage_options: dict = field(default_factory=dict)
    failing: float = 0
    """The share of requests that get a 503."""
    cutting: float = 0
    """The share whose body breaks off half way."""
    delay: float = 0
    """Seconds."""
    ranges: bool = True
    """Whether the web server honours Range."""
    password: str | None = None
    """What the web server looks for in a request's query or Authorization header."""
    requests: list = field(default_factory=list)
    faults: int = 0
    sent: int = 0


@contextmanager
def serving(site, upstream=None):
    """Serves the site's folder, or relays the server at the port `upstream`. Gives its port."""
    rng = random.Random(0)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            site.requests.append((self.command, self.path, self.headers["Range"]))
            sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
            time.sleep(site.delay)
            luck = rng.random()
            if luck < site.failing:
                status, headers, body = 503, {}, b""
            else:
                status, headers, body = (
                    _relay(self, sent, upstream) if upstream else _file(self, site)
                )
            self.send_response_only(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if luck < site.failing + site.cutting:
                body, self.close_connection = body[: len(body) // 2], True
                site.faults += 1
            site.sent += len(body)
            self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = do_POST = answer

        def handle(self):
            with suppress(ConnectionError):
                super().handle()

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _file(request, site):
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
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request(request.command, request.path, body or None, dict(request.headers))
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
def s3_site(folder):
    """`folder` is the bucket. Needs rclone."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        upstream = probe.getsockname()[1]
    command = ["rclone", "serve", "s3", folder.parent, "--addr", f"127.0.0.1:{upstream}"]
    command += ["--auth-key", f"{KEY},{SECRET}", "--config", "", "--dir-cache-time", "0s", "-q"]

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
