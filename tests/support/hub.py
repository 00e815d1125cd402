"""A mock of the Hugging Face Hub and of its CDN, on two ports of the loopback address.

It has one repository, `REPO`. What it does is taken from the hub's page on rate limits and from
what `huggingface_hub` sends and expects. `tests/storage/test_hub.py` has that client read from it.
"""

import json
import math
import re
import secrets
import threading
import time
from base64 import b64decode
from collections import Counter
from contextlib import contextmanager
from hashlib import sha1, sha256
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support import loopback

REPO = "owner/corpus"
URL = f"hf://datasets/{REPO}"
TOKEN = "hf_dummy_token"
ANONYMOUS = {"api": 500, "resolvers": 3000}
"""The requests that the hub allows in a window without a token, which is its smallest quota."""

_API = "/api/{}/([^/]+/[^/]+)(?:/(revision|tree|paths-info|preupload|commit)/([^/]+)(?:/(.*))?)?"
_RESOLVE = "{}/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)"
_SMALL_FILE = "/api/resolve-cache/{}/([^/]+/[^/]+)()/([^/]+)/(.*)"


class Blob:
    """A file's content. Text is kept in Git and served by the hub, and all else is in LFS."""

    def __init__(self, path, data):
        self.data, self.in_lfs = data, not path.endswith((".md", ".json", ".jsonl", "attributes"))
        self.sha256 = sha256(data).hexdigest()
        self.oid = sha1(self.sha256.encode()).hexdigest()

    def entry(self, path):
        lfs = {"lfs": {"oid": self.sha256, "size": len(self.data), "pointerSize": 131}}
        entry = {"type": "file", "oid": self.oid, "size": len(self.data), "path": path}
        return entry | lfs if self.in_lfs else entry


class Hub:
    """The mock's content, settings and counts. The settings may be changed at any time."""

    def __init__(self):
        self.endpoint = self.cdn = ""
        self.quota, self.window, self.page = dict(ANONYMOUS), 300, 1000
        self.kind, self.gated = "datasets", False
        self.faults = []
        """What the CDN does to its next requests: answer with a status, or wait for an event."""
        self.requests = Counter()
        """The requests so far to "api", "resolvers" and "cdn", and those "refused" with a 429."""
        self.most = Counter()
        """The most requests that each bucket has had in one window."""
        self.sent = 0
        """The bytes of files that have been sent."""
        self.tokens_at_cdn = 0
        self.signatures = {}
        """Each valid link's blob, and the one range that it is for if it was asked for with one."""
        self.branches, self._commits = {}, {}
        self._lock = threading.RLock()
        self.new_window()

    def commit(self, files, branch="main"):
        """Adds, replaces or (for None) deletes files, by path, and returns the commit's hash."""
        blobs = {path: data is not None and Blob(path, data) for path, data in files.items()}
        with self._lock:
            name = sha1(b"%d" % len(self._commits)).hexdigest()
            blobs = self._commits.get(self.branches.get(branch), {}) | blobs
            self._commits[name] = {path: blob for path, blob in blobs.items() if blob}
            self.branches[branch] = name
        return name

    def files(self, branch="main"):
        return {path: blob.data for path, blob in self._commits[self.branches[branch]].items()}

    def new_window(self):
        self._began, self._used = time.monotonic(), Counter()

    def spend(self, bucket, count=1):
        """Counts requests against the quota. Returns whether it allows them, and the headers."""
        with self._lock:
            if time.monotonic() >= self._began + self.window:
                self.new_window()
            self._used[bucket] += count
            self.most[bucket] = max(self.most[bucket], self._used[bucket])
            left = self.quota[bucket] - self._used[bucket]
            self.requests[bucket if left >= 0 else "refused"] += count
            seconds = math.ceil(self._began + self.window - time.monotonic())
        policy = f'"fixed window";"{bucket}";q={self.quota[bucket]};w={self.window}'
        limit = f'"{bucket}";r={max(left, 0)};t={seconds}'
        return left >= 0, {"RateLimit": limit, "RateLimit-Policy": policy}

    def answer(self, request, body):
        """The status, headers and body of the hub's answer."""
        url = urlsplit(request.path)
        large = _RESOLVE.format("" if self.kind == "models" else f"/{self.kind}")
        small = _SMALL_FILE.format(self.kind)
        resolver = re.fullmatch(large, url.path) or re.fullmatch(small, url.path)
        allowed, limits = self.spend("resolvers" if resolver else "api")
        if not allowed:
            return 429, limits, b""
        match = resolver or re.fullmatch(_API.format(self.kind), url.path)
        status, headers, body = self._route(request, match, body.decode() or url.query)
        return status, headers | limits, body

    def answer_at_cdn(self, request, body):
        with self._lock:
            self.requests["cdn"] += 1
            self.tokens_at_cdn += "Authorization" in request.headers
            fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return fault, {}, b""
        if fault:
            fault.wait()
        blob, only = self.signatures.get(request.path, (None, None))
        if blob is None or only not in (None, request.headers["Range"]):
            return 403, {}, b"Request has expired, or its signature is not for this range"
        return self._content(request, blob, {"ETag": f'"{blob.sha256}"'})

    def _route(self, request, match, text):
        """`text` is the request's body, or else its query."""
        known = request.headers["Authorization"] == f"Bearer {TOKEN}"
        if not match or match[1] != REPO:
            return 404 if known else 401, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, path = match[2], unquote(match[3] or "main"), unquote(match[4] or "")
        commit = self.branches.get(revision, revision)
        if (files := self._commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if kind in (None, "revision"):
            return 200, {}, json.dumps({"id": REPO, "sha": commit}).encode()
        if kind == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            modes = [mode | {"path": file["path"]} for file in json.loads(text)["files"]]
            return 200, {}, json.dumps({"files": modes}).encode()
        if kind == "commit":
            return self._push(revision, files, text)
        query = parse_qs(text)
        if kind == "paths-info":
            found = [entry for entry in _entries(files) if entry["path"] in query["paths"]]
            return 200, {}, json.dumps(found).encode()
        if kind == "tree":
            return self._tree(request, files, path, query)
        if self.gated and not known:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if path not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return self._resolve(request, commit, path, files[path], redirect=kind == "resolve")

    def _push(self, branch, files, lines):
        """Makes a commit of the operations, each of which is a line of JSON."""
        in_lfs, changes = {blob.sha256: blob.data for blob in files.values()}, {}
        for line in map(json.loads, lines.splitlines()[1:]):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile" and value["path"] not in files:
                return 404, {"X-Error-Code": "EntryNotFound"}, b""
            data = b64decode(value["content"]) if kind == "file" else None
            changes[value["path"]] = in_lfs[value["oid"]] if kind == "lfsFile" else data
        name = self.commit(changes, branch)
        url = f"{self.endpoint}/datasets/{REPO}/commit/{name}"
        return 200, {}, json.dumps({"commitOid": name, "commitUrl": url}).encode()

    def _tree(self, request, files, folder, query):
        """One page of a listing, with a link to the next."""
        prefix = f"{folder}/".lstrip("/")
        found = [entry for entry in _entries(files) if entry["path"].startswith(prefix)]
        if not found:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if (recursive := query.get("recursive", [""])[0].lower()) != "true":
            found = [entry for entry in found if "/" not in entry["path"].removeprefix(prefix)]
        start, headers = int(query.get("cursor", [0])[0]), {}
        if (stop := start + self.page) < len(found):
            page = f"{urlsplit(request.path).path}?recursive={recursive}&cursor={stop}"
            headers["Link"] = f'<{self.endpoint}{page}>; rel="next"'
        return 200, headers, json.dumps(found[start:stop]).encode()

    def _resolve(self, request, commit, path, blob, redirect):
        """Redirects to where a file is, or serves a small one."""
        headers = {"X-Repo-Commit": commit}
        if not redirect:
            return self._content(request, blob, headers | {"ETag": f'"{blob.oid}"'})
        if not blob.in_lfs:
            location = f"/api/resolve-cache/{self.kind}/{REPO}/{commit}/{quote(path)}"
            return 307, headers | {"Location": location}, b""
        # A client that quotes these characters in its own way spoils the signature.
        link = f"/xet/{blob.sha256}?name=a%3Bb%2Fc%7E%27+d&Signature={secrets.token_hex(16)}"
        self.signatures[link] = blob, request.headers["Range"]
        linked = {"X-Linked-Etag": f'"{blob.sha256}"', "X-Linked-Size": len(blob.data)}
        return 302, headers | linked | {"Location": self.cdn + link}, b""

    def _content(self, request, blob, headers):
        status, data = 200, memoryview(blob.data)
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or ""):
            start = int(asked[1])
            status, data = 206, data[start : int(asked[2] or len(data)) + 1]
            if not data:
                return 416, {}, b""
            headers["Content-Range"] = f"bytes {start}-{start + len(data) - 1}/{len(blob.data)}"
        with self._lock:
            self.sent += len(data) * (request.command == "GET")
        return status, headers, data


def _entries(files):
    """A commit's folders, and then its files."""
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    described = {"type": "directory", "oid": "0" * 40, "size": 0}
    entries = [described | {"path": path} for path in sorted(folders)]
    return entries + [files[path].entry(path) for path in sorted(files)]


@contextmanager
def _serving(answer):
    class Handler(loopback.QuietHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def respond(self):
            status, headers, body = answer(
                self, self.rfile.read(int(self.headers["Content-Length"] or 0))
            )
            self.send_response_only(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = respond

    with loopback.listening(Handler) as port:
        yield f"http://127.0.0.1:{port}"


@contextmanager
def mock_hub():
    hub = Hub()
    with _serving(hub.answer) as hub.endpoint, _serving(hub.answer_at_cdn) as hub.cdn:
        yield hub
