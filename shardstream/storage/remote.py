"""Object stores and web servers, through fsspec.

Credentials stay in this object: the paths that it gives out, and its messages, hold none.
"""

import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from typing import Any, TypeVar
from urllib.parse import urlsplit

import fsspec
from fsspec.utils import glob_translate

from shardstream.errors import MissingExtraError, MissingFileError, StorageError, UsageError
from shardstream.storage import web
from shardstream.storage.counters import counters
from shardstream.storage.store import File, Store, stale

T = TypeVar("T")

ATTEMPTS = 9
FIRST_PAUSE = 0.05
_WEB = ("http", "https")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
# What the stores call an object's version, best first.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "created")


class Remote(Store):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._logins: dict[str, str] = {}
        self._queries: dict[str, str] = {}
        self._systems: dict[tuple[int, str], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_systems": {}}

    def resolve(self, path: str) -> str:
        scheme, _, rest = path.partition("://")
        host, slash, rest = rest.partition("/")
        scheme = scheme.lower()
        login, _, bare = host.rpartition("@")
        if ":" in login or (login and scheme in _WEB):  # Azure names a container before the @.
            host = bare
            self._logins[f"{scheme}://{host}"] = f"{scheme}://{login}@{host}"
        if scheme not in _WEB:
            return f"{scheme}://{host}{slash}{rest}".rstrip("/")
        rest, _, query = rest.partition("#")[0].partition("?")
        path = f"{scheme}://{host}{slash}{rest}"
        if query:  # It may be a signature, and it may be all that tells two files apart.
            path += f"#{blake2b(query.encode(), digest_size=6).hexdigest()}"
            self._queries[path] = query
        return path

    def stat(self, path: str) -> File | None:
        ask = web.info if _on_web(path) else lambda system, url: _fresh(system).info(url)
        info = self._call(path, ask)
        return None if info["type"] == "directory" else _file(path, info)

    def walk(self, folder: str) -> Iterator[File]:
        if _on_web(folder):
            return self._crawl(folder, "**")
        return self._list(folder, lambda system, url: system.find(url, detail=True))

    def glob(self, folder: str, pattern: str) -> Iterator[File]:
        if _on_web(folder):
            return self._crawl(folder, pattern)
        return self._list(folder, lambda system, url: system.glob(f"{url}/{pattern}", detail=True))

    def read(self, path: str, start: int, stop: int) -> bytes:
        def ask(system: Any, url: str) -> Any:
            if _on_web(path):
                return web.read(system, url, start, stop)
            return system.cat_file(url, start=start, end=stop)

        data: bytes = self._call(path, ask)
        counters.fetched += len(data)
        return data

    def upload(self, local_path: str, path: str) -> None:
        self._call(path, lambda system, url: system.put_file(local_path, url))

    def _list(self, folder: str, ask: Callable[[Any, str], dict[str, Any]]) -> Iterator[File]:
        folder = folder.rstrip("/")
        root, found = self._call(
            folder, lambda system, url: (system._strip_protocol(url), ask(_fresh(system), url))
        )
        for name, info in found.items():
            path = folder + name.removeprefix(root)
            if info["type"] == "directory":
                yield from self.walk(path)
            elif not name.endswith("/"):  # Consoles mark a folder with an empty object.
                yield _file(path, info)

    def _crawl(self, folder: str, pattern: str) -> Iterator[File]:
        """A web server lists a folder as a page of links."""
        folder = folder.rstrip("/") + "/"
        matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}").match
        pages, paths = [folder], []
        for page in pages:
            for name in self._call(page, web.links):
                if name.endswith("/") and not name.startswith("."):
                    pages.append(page + name)
                elif matches((page + name).removeprefix(folder)):
                    paths.append(page + name)
        with ThreadPoolExecutor(32) as threads:
            yield from filter(None, threads.map(self.stat, paths))

    def _call(self, path: str, ask: Callable[[Any, str], T]) -> T:
        """Clients retry little or not at all, and none retries a body that was cut short."""
        scheme = path.partition("://")[0]
        key = os.getpid(), scheme  # A client does not survive a fork.
        system = self._systems.get(key) or self._systems.setdefault(key, self._system(scheme))
        origin = "/".join(path.split("/", 3)[:3])
        url = self._logins.get(origin, origin) + path.removeprefix(origin)
        if query := self._queries.get(path):
            url = f"{url.partition('#')[0]}?{query}"
        for attempt in range(ATTEMPTS):
            try:
                return ask(system, url)
            except Exception as error:  # Each client has errors of its own.
                status = _status(error)
                if status in (404, 410):
                    raise MissingFileError(f"{path} does not exist.") from None
                if status == 416:  # The range begins past the end.
                    raise stale(path, "has changed in size") from None
                cause = self._describe(error, status)
                if status in (401, 403):
                    raise StorageError(
                        f"Access to {path} is denied ({cause}). Give credentials in "
                        "storage_options=, or in the store's own environment variables."
                    ) from None
                if not _transient(error, status):
                    raise StorageError(f"The request for {path} failed: {cause}") from None
            if attempt < ATTEMPTS - 1:
                time.sleep(FIRST_PAUSE * 2**attempt * random.SystemRandom().uniform(0.5, 1.5))
        raise StorageError(f"The request for {path} failed {ATTEMPTS} times: {cause}")

    def _system(self, scheme: str) -> Any:
        options = dict(self._options)
        try:
            if _EXTRAS.get(scheme) == "s3":
                options["config_kwargs"] = _s3_config() | options.get("config_kwargs", {})
            return fsspec.filesystem(scheme, **options)
        except ImportError as error:
            extra = _EXTRAS.get(scheme)
            remedy = f"Run: pip install 'shardstream[{extra}]'" if extra else error
            raise MissingExtraError(f"Reading {scheme}:// needs a package. {remedy}") from None
        except (ValueError, TypeError) as error:
            raise UsageError(f"{scheme}:// cannot be used: {self._describe(error, None)}") from None

    def _describe(self, error: Exception, status: int | None) -> str:
        if status and hasattr(error, "request_info"):
            return f"HTTP {status}"
        text = f"{type(error).__name__}: {error}"
        logins = [urlsplit(url).netloc.rpartition("@")[0] for url in self._logins.values()]
        for secret in (*logins, *self._queries.values()):
            text = text.replace(secret, "...")
        return text


def _on_web(path: str) -> bool:
    return path.partition("://")[0] in _WEB


def _s3_config() -> dict[str, Any]:
    from botocore.config import Config

    wanted = {
        "max_pool_connections": 64,
        "retries": {"total_max_attempts": 1},  # Its attempts would multiply s3fs's and ours.
        # Some servers send a whole object's checksum with a range of it. We have our own.
        "response_checksum_validation": "when_required",
    }
    return {name: value for name, value in wanted.items() if name in Config.OPTION_DEFAULTS}


def _fresh(system: Any) -> Any:
    system.invalidate_cache()  # A listing that it remembers would hide a change.
    return system


def _file(path: str, info: Mapping[str, Any]) -> File:
    version = next((str(info[name]).strip('"') for name in _VERSIONS if info.get(name)), "")
    stamp = blake2b(version.encode(), digest_size=7).digest()
    return File(path, int(info["size"]), int.from_bytes(stamp))


def _status(error: BaseException) -> int | None:
    """The HTTP status that an error stands for, in any of the clients' ways of saying it."""
    if isinstance(error, FileNotFoundError):
        return 404
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return 403
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if isinstance(response, dict):  # botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:  # httpx, aiohttp, gcsfs
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
        status = status or getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 400 else None


def _transient(error: Exception, status: int | None) -> bool:
    if status:
        return status in (408, 429) or status >= 500
    return not isinstance(error, ValueError | TypeError | NotImplementedError)
