"""Reads object stores and web servers through fsspec, with retries and clear errors.

Credentials stay inside `RemoteFileSystem`: the paths that it returns, and its messages, hold none.
"""

import logging
import multiprocessing
import os
import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from itertools import count
from typing import Any, TypeVar

from fsspec.utils import glob_translate

from shardstream.errors import MissingFileError, ShardstreamError, StorageError, UsageError
from shardstream.storage import clients, failures, http, listing, waiting
from shardstream.storage.clients import Purpose
from shardstream.storage.counters import counters
from shardstream.storage.filesystem import File, FileSystem, UnavailableError, stale
from shardstream.storage.urls import Credentials, on_web, origin_of
from shardstream.storage.waiting import RETRIES, RequestLimits, RequestThreads

T = TypeVar("T")

log = logging.getLogger("shardstream")

FIRST_PAUSE = 0.25
"""Each pause is four times the last, up to 40 s. The first five add up to over a minute, so the
default retries leave four tries for after an outage of that length.
"""
_MOST_GROWTH = 160
_TYPO_RETRIES, _TYPO_GROWTH = 4, 32
"""An address that may be a typo is given 13 s: pauses of 0.25, 1, 4 and 8 s."""
_LONGEST_RETRY_AFTER = 600
_LEAST_PROGRESS = 1 << 20
"""Where bytes cannot be seen to move, a request gets another `stall_timeout` for each this many."""
_LARGE_UPLOAD = 100 << 20
# The keys under which fsspec's file systems give an object's version, best first.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "created")

_reached: set[str] = set()
"""The hosts and buckets that this process has reached, for any dataset. They are no typos."""


class RemoteFileSystem(FileSystem):
    """The files behind every kind of URL: S3, GCS, HTTP and whatever else fsspec knows."""

    def __init__(self, options: Mapping[str, Any], limits: RequestLimits | None = None) -> None:
        self._options = options
        self._limits = limits or RequestLimits()
        self.credentials = Credentials()
        self._named: set[str] = set()
        """The hosts that the user has named in this process, unlike those within a manifest."""
        self.content_encodings: dict[str, str] = {}
        self._systems: dict[tuple[int, str, Purpose], Any] = {}
        """fsspec's, by process id (a client does not survive a fork), host and purpose."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_systems": {}, "content_encodings": {}, "_named": set()}

    def resolve(self, path: str) -> str:
        """Returns a URL without its login and query, which are kept for making requests."""
        path = self.credentials.take_off(path)
        self._named.add(origin_of(path))
        versioned = clients.kind_of(path) == "s3" and "?versionId=" in path
        if versioned and not self._client(path, "request").version_aware:
            raise UsageError(
                f"{path} names a version, but s3fs would read the latest. Give "
                'storage_options={"version_aware": True}.'
            )
        return path

    def stat(self, path: str) -> File | None:
        request = http.info if on_web(path) else lambda system, url: _uncached(system).info(url)
        info = self._call(path, request)
        return None if info["type"] == "directory" else self._file(path, info)

    def walk(self, folder: str) -> Iterator[File]:
        return self.glob(folder, "**")

    def glob(self, folder: str, pattern: str) -> Iterator[File]:
        check_pattern(folder, pattern)
        if on_web(folder):
            return self._crawl(folder, pattern)
        found = listing.matching(self._call, folder.rstrip("/"), pattern)
        return (self._file(path, info) for path, info in found)

    def read(self, path: str, start: int, stop: int) -> bytes:
        def request(system: Any, url: str) -> Any:
            if on_web(path):
                return http.read(system, url, start, stop)
            return system.cat_file(url, start=start, end=stop)

        data: bytes = self._call(path, request, "download", stop - start)
        if len(data) > stop - start:
            raise StorageError(
                f"The store sent more of {path} than the range that was asked for. If the object "
                "has a Content-Encoding, take that off its metadata."
            )
        counters.fetched += len(data)
        return data

    def upload(self, local_path: str, path: str) -> None:
        self._send(path, lambda s, url: s.put_file(local_path, url), os.path.getsize(local_path))

    def read_whole(self, path: str) -> bytes:
        return bytes(self._call(path, lambda system, url: _uncached(system).cat_file(url)))

    def write(self, path: str, data: bytes) -> None:
        self._send(path, lambda system, url: system.pipe_file(url, data), len(data))

    def copy(self, path: str, new_path: str) -> None:
        new_url = self.credentials.put_back(new_path)
        self._call(path, lambda system, url: _uncached(system).cp_file(url, new_url))

    def delete(self, paths: list[str]) -> None:
        def delete_one(path: str) -> None:
            with suppress(MissingFileError):
                self._call(path, lambda system, url: system.rm_file(url))

        with RequestThreads() as threads:  # `rm` would take the paths for patterns.
            list(threads.map(delete_one, paths))

    def _crawl(self, folder: str, pattern: str) -> Iterator[File]:
        """Yields a web folder's files that match `pattern`, by following its pages of links."""
        folder = folder.rstrip("/") + "/"
        matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}").match
        pages, paths = [folder], []
        for page in pages:
            for name in self._call(page, http.links):
                if name.endswith("/") and not name.startswith("."):
                    pages.append(page + name)
                elif matches((page + name).removeprefix(folder)):
                    paths.append(page + name)
        with RequestThreads() as threads:
            yield from filter(None, threads.map(self.stat, paths))

    def _file(self, path: str, info: Mapping[str, Any]) -> File:
        """Converts one of fsspec's descriptions of a file."""
        if (encoding := str(info.get("contentEncoding")).lower()) in http.COMPRESSIONS:
            self.content_encodings[path] = encoding.removeprefix("x-")
        version = next((str(info[name]).strip('"') for name in _VERSIONS if info.get(name)), "")
        return File(path, int(info["size"]), stamp_of(version))

    def _send(self, path: str, request: Callable[[Any, str], object], size: int) -> None:
        purpose: Purpose = "series" if size >= _LARGE_UPLOAD else "request"
        self._call(path, request, purpose, size, sends=True)

    def _call(
        self,
        path: str,
        request: Callable[[Any, str], T],
        purpose: Purpose = "request",
        size: int = 0,
        sends: bool = False,
    ) -> T:
        """Runs `request(system, url)` with the URL's credentials put back, retrying if it fails.

        Only failures that may pass are retried, and every error is turned into one of
        shardstream's. `size` is the number of bytes that the request receives, or that it `sends`.
        """
        if timeout := waiting.loader_timeout.get():  # It is not set on the thread that this starts.
            call = partial(self._call, path, request, purpose, size, sends)
            return waiting.run_within(timeout, call, waiting.timed_out(path, timeout))
        url, stall_timeout = self.credentials.put_back(path), self._limits.stall_timeout
        # No client notices that the server has stopped reading what it sends.
        client_watches = self._notices_stalls(path) and not sends
        allowed = stall_timeout * (1 + size // _LEAST_PROGRESS)

        def attempt() -> T:
            return request(self._client(path, purpose), url)

        for retry in count(1):
            late = TimeoutError(f"it did not finish in {allowed:g} s")
            try:
                result = attempt() if client_watches else waiting.run_within(allowed, attempt, late)
            except ShardstreamError:
                raise
            except Exception as error:  # Each client has errors of its own.
                cause = (
                    str(late) if error is late else self._describe(error, failures.status_of(error))
                )
                if not failures.is_unreached(error):
                    _reached.add(origin_of(path))
                final = self._final_error(path, error, cause, retry)
                asked = min(failures.retry_after(error), _LONGEST_RETRY_AFTER)
                if error is late:  # It may only have been slow.
                    allowed *= 2
                    self._drop_client(path, purpose)
            else:
                _reached.add(origin_of(path))
                return result
            # Not in the `except`, where it would keep the client's error. That may hold a signed
            # URL, and cannot be pickled, as Dask would try to.
            if final:
                raise final from None
            retries, growth = self._limits.retries, _MOST_GROWTH
            if self._may_be_typo(path):
                retries, growth = min(retries, _TYPO_RETRIES), _TYPO_GROWTH
            seconds = max(asked, _backoff(retry, growth))
            message = "The request for %s failed: %s. Retry %d of %d follows in %.1f s."
            log.warning(message, path, cause.rstrip("."), retry, retries, seconds)
            waiting.pause(seconds)
        raise AssertionError

    def _final_error(self, path: str, error: Exception, cause: str, tries: int) -> Exception | None:
        """The error to raise for a request that has failed `tries` times, or None to try again."""
        status = failures.status_of(error)
        if status in (404, 410):
            return MissingFileError(f"{path} does not exist.")
        if status == 416:  # The range begins past the end.
            return stale(path, "has changed in size")
        if status in (401, 403):
            remedy = (
                "Give credentials in storage_options=, or in the store's own environment variables."
            )
            if on_web(path):
                remedy += (
                    " A signed URL may have expired, and a manifest does not keep its signature."
                )
            return StorageError(f"Access to {path} is denied ({cause}). {remedy}")
        if not failures.is_transient(error):
            return StorageError(f"The request for {path} failed: {cause}")
        if tries > 1 and self._may_be_typo(path) and failures.is_unknown_host(error):
            return UnavailableError(
                f"The host for {path} is not known ({cause}). Check the address, and any proxy."
            )
        if tries > _TYPO_RETRIES and self._may_be_typo(path):
            return UnavailableError(
                f"No server was found for {path} in {tries} tries ({cause}). Check the address, "
                f"and any proxy. To wait for a server that is down, set retries= above {RETRIES}."
            )
        if tries > self._limits.retries:
            times = "once" if tries == 1 else f"{tries} times"
            return UnavailableError(
                f"The request for {path} failed {times}: {cause.rstrip('.')}. To wait longer for "
                "the store, raise retries= or stall_timeout=."
            )
        return None

    def _may_be_typo(self, path: str) -> bool:
        """Whether the user has just named this host, and nothing shows that it was ever there.

        A host that fails a worker, or a user who has raised `retries=`, is taken to be down.
        """
        if waiting.in_worker.is_set() or multiprocessing.parent_process():
            return False
        origin = origin_of(path)
        return origin in self._named and origin not in _reached and self._limits.retries <= RETRIES

    def _client(self, path: str, purpose: Purpose) -> Any:
        """fsspec's file system for a path, which is made when it is first needed."""
        key = os.getpid(), origin_of(path), purpose
        return self._systems.get(key) or self._systems.setdefault(key, self._system(*key[1:]))

    def _system(self, origin: str, purpose: Purpose) -> Any:
        """Creates fsspec's file system for a scheme and host."""
        url = self.credentials.put_back(origin)
        try:
            return clients.create(url, self._options, self._limits.stall_timeout, purpose)
        except (ValueError, TypeError) as error:
            scheme = origin.partition("://")[0]
            raise UsageError(f"{scheme}:// cannot be used: {self._describe(error, None)}") from None

    def _notices_stalls(self, path: str) -> bool:
        """Whether the client for `path` raises by itself when a response stalls."""
        return clients.kind_of(path) is not None

    def _drop_client(self, path: str, purpose: Purpose) -> None:
        """Has a new client made for the next try, if the old one's only connection may be stuck."""
        key = os.getpid(), origin_of(path), purpose
        if not self._notices_stalls(path) and (system := self._systems.pop(key, None)):
            system._cache.pop(system._fs_token, None)  # Or fsspec would give the same one again.

    def _describe(self, error: Exception, status: int | None) -> str:
        """A client's error in words, with logins and queries blanked out."""
        if status and hasattr(error, "request_info"):
            return f"HTTP {status}"
        if not status and failures.is_stall(error):
            return f"no byte came for {self._limits.stall_timeout:g} s"
        return self.credentials.blank_out(f"{type(error).__name__}: {error}")


def check_pattern(folder: str, pattern: str) -> None:
    """Raises for a `**` within a name, which fsspec cannot translate."""
    if any("**" in name and name != "**" for name in pattern.split("/")):
        raise UsageError(f"In {folder}{pattern}, ** must stand alone between slashes.")


def stamp_of(version: str) -> int:
    """The number that stands for a remote file's version, as its time does for a local file."""
    return int.from_bytes(blake2b(version.encode(), digest_size=7).digest())


def _backoff(retry: int, most_growth: int) -> float:
    """The pause before a retry. It is lengthened at random, so that ranks do not retry together."""
    growth: int = min(4 ** (retry - 1), most_growth)
    return FIRST_PAUSE * growth * random.SystemRandom().uniform(1, 1.25)


def _uncached(system: Any) -> Any:
    system.invalidate_cache()  # A cached listing would hide a change.
    return system
