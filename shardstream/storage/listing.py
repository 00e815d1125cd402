"""Lists the files of an object store that match a pattern.

fsspec's `glob` and `find` will not do: they take a folder whose listing failed for an empty one,
and so would leave files out of a corpus unannounced. Here each request is retried, or raises.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from fsspec.utils import glob_translate

from shardstream.errors import MissingFileError
from shardstream.storage.clients import kind_of

Call: TypeAlias = Callable[..., Any]
"""`RemoteFileSystem._call`."""
Entry: TypeAlias = tuple[str, Mapping[str, Any]]
"""A path, and fsspec's description of what is there."""


def matching(call: Call, folder: str, pattern: str) -> Iterator[Entry]:
    """Yields the files that match `pattern`, and those in folders that match."""
    first, _, rest = pattern.partition("/")
    deep = "**" in first
    wanted = [pattern, f"{pattern}/**"] if deep else [first]
    matches = re.compile("|".join(map(glob_translate, wanted)), re.DOTALL).match
    for name, info in _entries(call, folder, re.split(r"[*?[]", first)[0], deep):
        if matches(name) and info["type"] == "directory":
            yield from matching(call, f"{folder}/{name}", rest or "**")
        elif matches(name) and (deep or not rest):
            yield f"{folder}/{name}", info


def _entries(call: Call, folder: str, prefix: str, deep: bool) -> Iterator[Entry]:
    """A folder's files and subfolders by name or, if `deep`, its files at any depth.

    Those whose names do not begin with `prefix` may be left out.
    """
    try:
        if kind_of(folder) == "s3":
            yield from _s3_entries(call, folder, prefix, deep)
            return
        flat = deep and kind_of(folder) == "gcs"  # Its `find` is one listing, which raises.
        found: list[Entry] = call(folder, partial(_list, flat), "series")
    except MissingFileError:
        return
    for name, info in found:
        if info["type"] != "directory" or not deep:
            yield name, info
        elif not flat:
            below = _entries(call, f"{folder}/{name}", "", deep)
            yield from ((f"{name}/{inner}", file) for inner, file in below)


def _list(flat: bool, system: Any, url: str) -> list[Entry]:
    """One listing, less the folder itself and the empty objects with which consoles mark one."""
    system.invalidate_cache()  # A cached listing would hide a change.
    root = system._strip_protocol(url).strip("/")
    found = system.find(url, detail=True).values() if flat else system.ls(url, detail=True)
    entries = []
    for info in found:
        path = info["name"].strip("/")
        if path != root and (info["type"] == "directory" or not info["name"].endswith("/")):
            entries.append((path.removeprefix(f"{root}/") if flat else path.split("/")[-1], info))
    return entries


def _s3_entries(call: Call, folder: str, prefix: str, deep: bool) -> Iterator[Entry]:
    """`_entries` for S3, a page at a time. With s3fs, one failed page would repeat them all."""
    bucket, _, root = f"{folder}/".partition("://")[2].partition("/")
    asked = {"Bucket": bucket, "Prefix": root + prefix, **({} if deep else {"Delimiter": "/"})}
    while True:
        page = call(folder, partial(_s3_page, asked))
        for item in page.get("CommonPrefixes", ()):
            yield item["Prefix"].removeprefix(root).removesuffix("/"), {"type": "directory"}
        for item in page.get("Contents", ()):
            if not item["Key"].endswith("/"):
                yield item["Key"].removeprefix(root), item | {"type": "file", "size": item["Size"]}
        if not page.get("IsTruncated"):
            return
        asked["ContinuationToken"] = page["NextContinuationToken"]


def _s3_page(asked: Mapping[str, str], s3: Any, _: str) -> Any:
    """One page of a listing. It raises for any answer that would end the listing too soon."""
    try:
        page = s3.call_s3("list_objects_v2", **asked, **s3.req_kw)
    except FileNotFoundError:
        if "ContinuationToken" not in asked:
            raise
        page = {}
    # botocore takes a body that is empty, or is any other XML, for a page with no files.
    if not page.keys() & {"IsTruncated", "KeyCount", "Name", "Contents", "CommonPrefixes"}:
        raise ConnectionError("a page of its listing did not come")
    if page.get("IsTruncated") and not page.get("NextContinuationToken"):
        raise ValueError("the store sent a part of its listing, and no token for the rest")
    return page
