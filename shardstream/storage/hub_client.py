"""Sends requests to the Hugging Face Hub and its CDN, at a pace that the hub's quotas allow.

The hub counts requests in fixed windows of five minutes, with one quota for its API and another for
the URLs that "resolve" a file. Each answer says how much is left, and when the window ends. The CDN
that those URLs redirect to counts no requests, and must not be sent the user's token.
"""

import logging
import os
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from fsspec.asyn import sync

from shardstream._locks import Lock
from shardstream.errors import MissingExtraError, StorageError
from shardstream.storage.waiting import pause

try:
    import aiohttp  # noqa: F401
    from huggingface_hub import constants
    from huggingface_hub.utils import get_token_to_send
    from yarl import URL
except ImportError as error:
    raise MissingExtraError(
        "Reading hf:// needs a package. Run: pip install 'shardstream[hf]'"
    ) from error

log = logging.getLogger("shardstream")

API, RESOLVERS = "api", "resolvers"
_MAX_REDIRECTS = 10
_LONGEST_WAIT_SECONDS = 600
_RESERVE = 0.05
"""The share of a quota that is left for the requests which other threads and ranks have begun."""
_LIMIT = re.compile(r";\s*r\s*=\s*(\d+)\s*;\s*t\s*=\s*(\d+)")
_POLICY = re.compile(r";\s*q\s*=\s*(\d+)")
_REASONS = {
    "GatedRepo": "the repository is gated: accept its terms on the hub, and set HF_TOKEN",
    "RepoNotFound": "the repository does not exist, or is private and needs HF_TOKEN",
}


class Answer(NamedTuple):
    """A response to a request for `url`. In a long listing, it has the URL of the next page."""

    url: str
    headers: Mapping[str, str]
    body: bytes
    next_page: str | None


class HubError(Exception):
    """An answer with an HTTP error's `status`, from which `RemoteFileSystem` tells what to do."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        reason = _REASONS.get(headers.get("X-Error-Code", "")) or headers.get("X-Error-Message")
        super().__init__(f"HTTP {status}, {reason}" if reason else f"HTTP {status}")
        self.status, self.headers = status, headers


class HubClient:
    """One process's connection to the hub, over fsspec's HTTP file system `web`.

    `options` may have the "endpoint" and the "token", as for `huggingface_hub.HfFileSystem`.
    """

    def __init__(self, web: Any, options: Mapping[str, Any]) -> None:
        if constants.HF_HUB_OFFLINE:
            raise StorageError("hf:// cannot be read while HF_HUB_OFFLINE is set.")
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        self.endpoint = endpoint.rstrip("/")
        self._web = web
        self._token = get_token_to_send(options.get("token"))
        self._lock = Lock()
        self._reopens = dict.fromkeys((API, RESOLVERS), 0.0)
        """The time until which each quota is used up."""

    def get(self, quota: str, url: str, headers: Mapping[str, str] | None = None) -> Answer:
        """Downloads a URL, following redirects. Requests to the hub count against `quota`."""
        for _ in range(_MAX_REDIRECTS):
            answer = self._send(quota, "GET", url, headers or {})
            if "Location" not in answer.headers:
                return answer
            url = urljoin(url, answer.headers["Location"])
        raise ValueError("the hub redirects it too many times")

    def link(self, url: str) -> str:
        """Turns a file's "resolve" URL into the one that serves its bytes, usually for an hour.

        It asks for no range, because the CDN's link would then be signed for that range alone.
        """
        for _ in range(_MAX_REDIRECTS):
            headers = self._send(RESOLVERS, "HEAD", url, {}).headers
            if "Location" not in headers:
                return url
            url = urljoin(url, headers["Location"])
            if "X-Linked-Etag" in headers or not self._is_hub(url):
                return url
        raise ValueError("the hub redirects it too many times")

    def read(self, link: str, start: int, stop: int) -> bytes:
        answer = self.get(RESOLVERS, link, {"Range": f"bytes={start}-{stop - 1}"})
        if (sent := answer.headers.get("Content-Range")) is None:  # It is the whole file.
            return answer.body[start:stop]
        if not sent.startswith(f"bytes {start}-"):
            raise ValueError("the server sent another range than was asked for")
        return answer.body[: stop - start]

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]

    def _send(self, quota: str, method: str, url: str, headers: Mapping[str, str]) -> Answer:
        """Makes one request, after waiting for the next window if the quota is used up."""
        headers = {**headers, "Accept-Encoding": "identity"}
        if to_hub := self._is_hub(url):
            if self._token:
                headers["Authorization"] = f"Bearer {self._token}"
            while (seconds := self._reopens[quota] - time.monotonic()) > 0:
                pause(seconds)
        status, answer = sync(self._web.loop, self._request, method, url, headers)
        if to_hub:
            self._note_quota(quota, answer.headers)
        if status >= 400:
            raise HubError(status, answer.headers)
        answered: Answer = answer
        return answered

    async def _request(self, method: str, url: str, headers: dict[str, str]) -> tuple[int, Answer]:
        session = await self._web.set_session()
        async with session.request(
            method,
            URL(url, encoded=True),  # To quote it again would spoil its signature.
            headers=headers,
            allow_redirects=False,
        ) as response:
            following = re.search(r'<([^>]*)>\s*;\s*rel="?next', response.headers.get("Link", ""))
            page = urljoin(url, following[1]) if following else None
            return response.status, Answer(url, response.headers, await response.read(), page)

    def _note_quota(self, quota: str, headers: Mapping[str, str]) -> None:
        """Holds further requests back until the window ends, if little of the quota is left."""
        if not (limit := _LIMIT.search(headers.get("RateLimit", ""))):
            return
        policy = _POLICY.search(headers.get("RateLimit-Policy", ""))
        if int(limit[1]) > (_RESERVE * int(policy[1]) if policy else 0):
            return
        seconds = min(int(limit[2]) + 1, _LONGEST_WAIT_SECONDS)  # The hub gives whole seconds.
        with self._lock:
            if self._reopens[quota] > time.monotonic():
                return
            self._reopens[quota] = time.monotonic() + seconds
        log.warning(
            "The Hugging Face Hub's %r quota is used up, so further requests wait for %d s. %s",
            quota,
            seconds,
            "Its paid plans allow more." if self._token else "Set HF_TOKEN, which allows more.",
        )
