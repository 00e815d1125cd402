"""Ranges of a file on a web server, over fsspec's session.

fsspec's own `cat_file` takes any answer for the range that it asked for, and its `info` takes a
server's failure for a missing file.
"""

import warnings
from typing import Any

from fsspec.asyn import sync

from shardstream.errors import ShardstreamWarning

_SILENCE_SECONDS = 60
_STEP = 1 << 20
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
        headers = response.headers
    return {"size": size, "ETag": headers.get("ETag"), "mtime": headers.get("Last-Modified")}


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
