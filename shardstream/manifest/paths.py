"""A manifest names its files relative to its own folder, so that the two can move together."""

import posixpath

from shardstream.storage.store import is_url

MANIFEST_NAME = "shardstream.manifest"


def folder_of(path: str) -> str:
    """With a slash at its end."""
    return path[: path.rfind("/") + 1]


def name_of(path: str) -> str:
    name = path[path.rfind("/") + 1 :]
    return name.partition("#")[0] if path.startswith("http") else name


def relative(path: str, folder: str) -> str:
    """A path stays whole if it is on another host than `folder`, or shares no folder with it."""
    if path.startswith(folder):
        return path.removeprefix(folder)
    (host, rest), (home, within) = _split(path), _split(folder)
    if host != home or (not host and rest.split("/")[1] != within.split("/")[1]):
        return path
    return posixpath.relpath(rest, within)


def absolute(path: str, folder: str) -> str:
    if path.startswith("/") or is_url(path):
        return path
    if not path.startswith("../"):
        return folder + path
    host, within = _split(folder)
    return host + posixpath.normpath(within + path)


def _split(path: str) -> tuple[str, str]:
    """A URL's scheme and host, or nothing, and the rest."""
    host = "/".join(path.split("/", 3)[:3]) if is_url(path) else ""
    return host, path.removeprefix(host)
