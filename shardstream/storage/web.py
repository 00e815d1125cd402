"""Files on a web server, over fsspec's session.

fsspec's own `cat_file` takes any answer for the range that it asked for, and its `info` takes a
server's failure for a missing file.
"""

import html
import re
import warnings
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from fsspec.asyn import sync

from shardstream.errors import ShardstreamWarning

_SILENCE_SECONDS = 60
_STEP = 1 << 20
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=(["'])(.*?)\1""", re.IGNORECASE)
_SLOW_BYTES = 32 << 20


def info(system: Any, url: str) -> dict[str, Any]:
    """It asks for one byte, since a signed URL allows no HEAD."""
    found: dict[str, Any] = sync(system.loop, _info, system, url)
    return found


def read(system: Any, url: str, start: int, stop: int) -> bytes:
    data, passed = sync(system.loop, _read, system, url, start, stop)
    if passed > _SLOW_BYTES:
        warnings.warn(
            "The web server ignores ranges, so each shard costs a download from the start of its "
            "file. Copy the corpus to a disk, or serve it with Range requests.",
            ShardstreamWarning,
            stacklevel=1,
        )
    return bytes(data)


def links(system: Any, url: str) -> list[str]:
    """The names in a folder, by its page. Those of folders end in a slash."""
    page, _ = sync(system.loop, _read, system, url, 0, 1 << 40)
    folder, names = unquote(urlsplit(url).path), set()
    for _, link in _LINK.findall(page.decode(errors="replace")):
        target = urlsplit(urljoin(url, html.unescape(link)))
        parent, _, name = unquote(target.path).rstrip("/").rpartition("/")
        if f"{parent}/" == folder and name and target.netloc == urlsplit(url).netloc:
            # Names are as a disk has them, but for what a URL would take as its own syntax.
            name = re.sub("[%?#]", lambda found: quote(found[0]), name)
            names.add(name + "/" * target.path.endswith("/"))
    return sorted(names)


async def _get(system: Any, url: str, start: int, stop: int) -> Any:
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    options = {"timeout": timeout, **system.kwargs, "auto_decompress": False}
    asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    options["headers"] = {**options.get("headers", {}), **asked}
    session = await system.set_session()
    return await session.get(system.encode_url(url), **options)


async def _info(system: Any, url: str) -> dict[str, Any]:
    async with await _get(system, url, 0, 1) as response:
        size = 0
        if response.status != 416:  # An empty file has no first byte.
            response.raise_for_status()
            if response.status == 206:
                size = int(response.headers.get("Content-Range", "").rpartition("/")[2])
                await response.read()
            elif (size := response.content_length) is None:
                size = sum([len(data) async for data in response.content.iter_chunked(_STEP)])
    return {
        "type": "directory"
        if response.url.path.endswith("/") and not response.url.query
        else "file",
        "size": size,
        "ETag": response.headers.get("ETag"),
        "mtime": response.headers.get("Last-Modified"),
    }


async def _read(system: Any, url: str, start: int, stop: int) -> tuple[bytes, int]:
    """The bytes, and how many came before them."""
    async with await _get(system, url, start, stop) as response:
        response.raise_for_status()
        first = 0
        if response.status == 206:
            first = int(response.headers.get("Content-Range", "").split()[-1].partition("-")[0])
        if first > start:
            raise ValueError("the server sent another range than was asked for")
        parts, position = [], first
        async for data in response.content.iter_chunked(_STEP):
            parts.append(data[max(start - position, 0) : stop - position])
            position += len(data)
            if position >= stop:
                break
    return b"".join(parts), start - first
