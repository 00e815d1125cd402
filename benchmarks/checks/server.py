"""A web server on loopback for one corpus, which counts what it sends and can be made slow."""

import os
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # A loader that closes drops its requests.
            super().handle()

    def do_GET(self):
        time.sleep(self.server.delay)
        if self.path not in self.server.paths:
            self.send_error(404)
            return
        with open(self.server.paths[self.path], "rb") as file:
            size = os.fstat(file.fileno()).st_size
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, stop = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
            self.server.sent.append(stop - start)
            self.send_response(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
            self.send_header("Content-Length", str(stop - start))
            self.send_header("ETag", f'"{size}"')
            self.end_headers()
            self.connection.sendfile(file, start, stop - start)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, corpus):
        super().__init__(("127.0.0.1", 0), Handler)
        self.paths = {f"/{os.path.basename(path)}": path for path in corpus.paths}
        self.urls = [f"http://127.0.0.1:{self.server_port}{name}" for name in self.paths]
        self.delay = 0
        """Seconds added to every request."""
        self.sent = []
        """The size of every answer."""


@contextmanager
def serving(corpus):
    with Server(corpus) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
