"""Path arithmetic for manifests, on local paths and URLs alike.

A manifest names its files relative to its own folder, so that the two can be moved together.
"""

import posixpath
import re
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import quote

from shardstream.storage.filesystem import is_url

MANIFEST_NAME = "shardstream.manifest"
PARQUET_MANIFEST_NAME = f"_{MANIFEST_NAME}"
"""Its name in a folder that `write` fills with Parquet, whose other readers then pass over it."""
RECEIPT_NAME = ".shardstream-receipt.json"
FOLDER_MANIFEST = re.compile(r"_?shardstream(-[^/]+)?\.manifest")
"""The names of the manifests that indexing puts in a folder."""


def manifest_name(split: str | None) -> str:
    """The name, within its folder, of the manifest of one split or of the whole corpus."""
    return f"shardstream-{quote(split, safe='')}.manifest" if split else MANIFEST_NAME


def folder_of(path: str) -> str:
    """The folder that contains `path`, with a slash at its end."""
    return path[: path.rfind("/") + 1]


def common_folder(paths: Sequence[str]) -> str:
    """The deepest folder that holds all the paths, with a slash at its end, or ""."""
    return folder_of(posixpath.commonprefix(list(paths)))


def name_of(path: str) -> str:
    """The last part of a path, without the fragment if it is an HTTP URL."""
    name = path[path.rfind("/") + 1 :]
    return name.partition("#")[0] if path.startswith("http") else name


def relative(path: str, folder: str) -> str:
    """`path` relative to `folder`. It stays absolute if their hosts or top folders differ."""
    if path.startswith(folder):
        return path.removeprefix(folder)
    return _relative_folder(parent := folder_of(path), folder) + path.removeprefix(parent)


@lru_cache(maxsize=64)
def _relative_folder(path: str, folder: str) -> str:
    """`relative`, for a folder that is not within `folder`. Both end in a slash, as it does."""
    (host, rest), (folder_host, folder_path) = _split_host(path), _split_host(folder)
    if host != folder_host or (not host and rest.split("/")[1] != folder_path.split("/")[1]):
        return path
    return posixpath.relpath(rest, folder_path) + "/"


def absolute(path: str, folder: str) -> str:
    """The reverse of `relative`."""
    if path.startswith("/") or is_url(path):
        return path
    if folder.startswith(("http://", "https://")):  # The names are those on the server's disk.
        path = re.sub("[%?#]", lambda found: quote(found[0]), path)
    if not path.startswith("../"):
        return folder + path
    host, folder_path = _split_host(folder)
    return host + posixpath.normpath(folder_path + path)


def _split_host(path: str) -> tuple[str, str]:
    """Splits a URL into its scheme and host, and the rest. A local path's host is empty."""
    host = "/".join(path.split("/", 3)[:3]) if is_url(path) else ""
    return host, path.removeprefix(host)
