"""Reads files from a web server, using the session of fsspec's HTTP file system (`system`).

fsspec's own methods will not do: `cat_file` takes any answer for the range that it asked for, and
`info` takes a server's failure for a missing file.
"""

import html
import re
import string
import warnings
from collections.abc import Callable, Coroutine
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from fsspec.asyn import sync

from shardstream.errors import ShardstreamWarning

T = TypeVar("T")

COMPRESSIONS = ("gzip", "x-gzip", "zstd", "br", "deflate", "compress")
"""The values of `Content-Encoding` that change the bytes. Stores hold others too, like "UTF-8"."""
_STEP = 1 << 20
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=(?:"(.*?)"|'(.*?)'|([^\s"'>]+))""", re.IGNORECASE)
_SLOW_BYTES = 32 << 20
_RANGE = re.compile(r"(\d+)-(\d+)/(\d+|\*)")
_STRAY_PERCENT = re.compile("%(?![0-9A-Fa-f]{2})")
_SAFE_IN_PATH = "!$%&'()*+,/:;=@"


def session_options(stall_timeout: float) -> dict[str, Any]:
    """Options for an aiohttp session that sends URLs as given, uses proxies and notices stalls."""
    from aiohttp import ClientTimeout

    return {
        "timeout": ClientTimeout(sock_connect=stall_timeout, sock_read=stall_timeout),
        "requote_redirect_url": False,
        "request_class": _request_class(),
    }


def info(system: Any, url: str) -> Any:
    """A URL's type, size and version, in the form of fsspec's `info`."""
    return _confirmed(_info, system, url, key=lambda found: found.get("size"))


def read(system: Any, url: str, start: int, stop: int) -> bytes:
    """Downloads a range of a file, and warns if the server makes that slow by ignoring ranges."""
    data, skipped = _confirmed(_read, system, url, start, stop)
    if skipped > _SLOW_BYTES:
        warnings.warn(
            "The web server ignores ranges, so each shard costs a download from the start of its "
            "file. Copy the corpus to a disk, or serve it with Range requests.",
            ShardstreamWarning,
            stacklevel=1,
        )
    return data


def links(system: Any, url: str) -> list[str]:
    """The names in a folder, taken from the links on its page. Subfolders' end in a slash."""
    return _confirmed(_links, system, url)


def _confirmed(
    request: Callable[..., Coroutine[Any, Any, tuple[T, bool]]],
    system: Any,
    *args: Any,
    key: Callable[[T], object] = lambda result: result,
) -> T:
    """Runs a request, which gives its result and whether that is known to be complete.

    A body that ends only by its connection's closing looks the same if it is cut short, so it must
    come out the same twice, as compared by `key`.
    """
    result: T
    result, complete = sync(system.loop, request, system, *args)
    if not complete and key(sync(system.loop, request, system, *args)[0]) != key(result):
        raise ConnectionError("the response broke off, or differs each time")
    return result


def _names_on(page: str, url: str) -> list[str]:
    """The names of the links on a folder's page that lead to what is directly in the folder."""
    folder, names = unquote(urlsplit(url).path), set()
    for link in map("".join, _LINK.findall(page)):
        target = urlsplit(urljoin(url, html.unescape(link)))
        parent, _, name = unquote(target.path).rstrip("/").rpartition("/")
        if f"{parent}/" == folder and name and target.netloc == urlsplit(url).netloc:
            # Names are unquoted, as on a disk, except for characters that are URL syntax.
            name = re.sub("[%?#]", lambda found: quote(found[0]), name)
            names.add(name + "/" * target.path.endswith("/"))
    return sorted(names)


@cache
def _request_class() -> type:
    """The class of aiohttp's requests, of which it makes another for each redirect.

    Its own `trust_env` would find the proxies too, but would also send logins from ~/.netrc.
    """
    from aiohttp import ClientRequest
    from yarl import URL

    def __init__(self: Any, method: str, url: URL, **options: Any) -> None:
        target = _escaped(url.raw_path, _SAFE_IN_PATH)
        if url.raw_query_string:
            target += "?" + _escaped(url.raw_query_string, string.punctuation)
        origin = URL(f"{url.scheme}://{url.raw_authority}")  # This encodes a host that needs it.
        if not options.get("proxy") and (proxy := _proxy_for(url.scheme, origin.raw_authority)):
            options["proxy"] = URL(proxy)
        # Servers expect a client to resolve "." and "..", but that could break a signature.
        dotted = not url.raw_query_string and not {".", ".."}.isdisjoint(target.split("/"))
        url = URL(str(origin).rstrip("/") + target, encoded=not dotted)
        ClientRequest.__init__(self, method, url, **options)

    return type("Request", (ClientRequest,), {"__init__": __init__})


def _escaped(text: str, safe: str) -> str:
    """Escapes only what cannot be sent as it is, since any other change may break a signature."""
    return quote(_STRAY_PERCENT.sub("%25", text), safe, errors="surrogateescape")


def _proxy_for(scheme: str, host: str) -> str | None:
    """The proxy that `http_proxy` or `https_proxy` names, unless `no_proxy` exempts the host."""
    from urllib.request import getproxies, proxy_bypass

    if not (proxy := getproxies().get(scheme)) or proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


async def _get(system: Any, url: str, start: int = 0, stop: int | None = None) -> Any:
    """Requests a range of the bytes as they are stored or, with no `stop`, a page decoded."""
    from yarl import URL

    options = {**system.kwargs, "auto_decompress": stop is None}
    asked = {"Range": f"bytes={start}-{stop - 1}"} if stop is not None else {}
    options["headers"] = {**options.get("headers", {}), **asked, "Accept-Encoding": "identity"}
    session = await system.set_session()
    return await session.get(URL(url, encoded=True), **options)


def _require_content(response: Any) -> None:
    """Raises unless the body is of the file. That of a 202 or of a 3xx, for example, is not."""
    response.raise_for_status()
    if response.status == 202:
        raise ConnectionError("HTTP 202, so the server does not have the file ready")
    if response.status not in (200, 203, 204, 206):
        raise ValueError(f"the server answered with HTTP {response.status}, and not with the file")


def _marks_its_end(response: Any) -> bool:
    """Whether aiohttp would have raised if the body had been cut short."""
    chunked = "chunked" in response.headers.get("Transfer-Encoding", "").lower()
    return chunked or response.content_length is not None


async def _links(system: Any, url: str) -> tuple[list[str], bool]:
    async with await _get(system, url) as response:
        _require_content(response)
        page = await response.read()
    return _names_on(page.decode(errors="replace"), url), _marks_its_end(response)


async def _info(system: Any, url: str) -> tuple[dict[str, Any], bool]:
    """Does the work of `info`. It asks for one byte, since a signed URL allows no HEAD."""
    async with await _get(system, url, 0, 1) as response:
        size: int | None = 0
        complete = True
        if response.status == 416:  # An empty file has no first byte.
            if re.search(r"/0*[1-9]", response.headers.get("Content-Range", "")):
                raise ValueError("the server refuses the file's first byte with HTTP 416")
        else:
            _require_content(response)
            if _is_partial(response):
                _, _, size = _range_of(response)
                if size is None:
                    raise ValueError("the server does not tell the file's size")
                await response.read()
            elif (size := response.content_length) is None:
                size = sum([len(data) async for data in response.content.iter_chunked(_STEP)])
                complete = _marks_its_end(response)
    is_folder = response.url.path.endswith("/") and not response.url.query
    if is_folder:  # Its page may differ each time.
        return {"type": "directory"}, True
    return {
        "type": "file",
        "size": size,
        "ETag": response.headers.get("ETag"),
        "mtime": response.headers.get("Last-Modified"),
        "contentEncoding": response.headers.get("Content-Encoding"),
    }, complete


def _is_partial(response: Any) -> bool:
    """Whether a response holds only a range. Some servers, such as rclone's, send one as a 200."""
    match = _RANGE.search(response.headers.get("Content-Range", ""))
    return response.status == 206 or bool(match and match[3] != str(response.content_length))


def _range_of(response: Any) -> tuple[int, int, int | None]:
    """The start and stop of a partial response, and the size of the whole file if it is told."""
    if not (match := _RANGE.search(response.headers.get("Content-Range", ""))):
        raise ValueError("the server sent a part of the file, and did not say which")
    start, stop = int(match[1]), int(match[2]) + 1
    compressed = response.headers.get("Content-Encoding", "").lower() in COMPRESSIONS
    if compressed and response.content_length != stop - start:
        raise ValueError(
            "the server compresses each range that it sends, though it was asked not to. Turn that "
            "off, or copy the corpus to a disk."
        )
    if (response.content_length or 0) > stop - start:
        raise ValueError("the server sent more than the range that it named")
    return start, stop, None if match[3] == "*" else int(match[3])


async def _read(system: Any, url: str, start: int, stop: int) -> tuple[tuple[bytes, int], bool]:
    """Gets a range's bytes, and how many unwanted bytes the server sent before them."""
    parts, skipped, complete = [], 0, True
    while start < stop:  # A server may send less of a range than it was asked for.
        async with await _get(system, url, start, stop) as response:
            _require_content(response)
            first, end, size = _range_of(response) if _is_partial(response) else (0, None, None)
            if first > start or (end is not None and end <= start):
                raise ValueError("the server sent another range than was asked for")
            position, skipped = first, skipped + start - first
            async for data in response.content.iter_chunked(_STEP):
                parts.append(data[max(start - position, 0) : stop - position])
                position += len(data)
                if position >= stop:
                    break
        if end is not None and position < min(end, stop):
            raise ConnectionError("the response broke off")
        complete = position >= stop or end is not None or _marks_its_end(response)
        if size is None or position >= size:
            break
        start = position
    return (b"".join(parts), skipped), complete
