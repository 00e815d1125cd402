"""Reads `hf://` URLs, of repositories on the Hugging Face Hub, with as few requests as will do.

A branch is read at the commit that it had when it was first used, so a listing and a link stay
true, and both are kept. The API is then asked once for each 1,000 files, and a file is resolved
once. Its ranges come straight from the CDN. Paths keep the branch's name, so that indexing a later
commit scans only the files that have changed.
"""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, unquote

from fsspec.utils import glob_translate

from shardstream._locks import KeyedLocks, Lock
from shardstream.errors import MissingFileError
from shardstream.storage import clients
from shardstream.storage.counters import counters
from shardstream.storage.filesystem import File
from shardstream.storage.hub_client import API, HubClient, HubError
from shardstream.storage.remote import RemoteFileSystem, check_pattern, stamp_of
from shardstream.storage.waiting import RequestLimits

_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|model|space|kernel)s/)?+(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?:/(?P<inside>.*))?",
    re.DOTALL,
)
_COMMIT = re.compile("[0-9a-f]{40}")
_MAX_LINKS = 4096
_MANY_LISTINGS = 32
"""Once this many folders below one have been listed, that one is listed whole."""

_Contents: TypeAlias = dict[str, tuple[int, int] | None]
"""What a folder holds, by path in the repository: a file's size and stamp, or None for a folder."""


class _Revision(NamedTuple):
    """A branch, tag or commit of a repository, whose `kind` is "dataset", "model" and so on."""

    kind: str
    name: str
    revision: str


class _Tree:
    """What has been listed of one commit. Paths count from its root, which is ""."""

    def __init__(self) -> None:
        self.folders: dict[str, _Contents] = {}
        self.whole: set[str] = set()
        """The folders that have been listed at every depth."""
        self.listings: Counter[str] = Counter()
        """How many listings have been made at or below each folder."""


class HubFileSystem(RemoteFileSystem):
    """The files of the hub's repositories. Writing is left to `huggingface_hub`'s file system.

    Commits and links are handed on to workers, which so read the same data and resolve less. A
    branch that is being written to is looked up anew for each `walk`, since writers wait for one
    another by listing.
    """

    def __init__(self, options: Mapping[str, Any], limits: RequestLimits) -> None:
        super().__init__(options, limits)
        self._writer = RemoteFileSystem(options, limits)
        self._commits: dict[_Revision, _Revision] = {}
        self._written: set[_Revision] = set()
        self._links: dict[tuple[_Revision, str], str] = {}
        self._trees: dict[_Revision, _Tree] = {}
        self._locks = KeyedLocks(Lock)
        """They let one thread make a request whose answer others need too."""

    def __getstate__(self) -> dict[str, Any]:
        shared = {"_commits": self._commits.copy(), "_links": self._links.copy()}
        return super().__getstate__() | shared | {"_trees": {}, "_locks": KeyedLocks(Lock)}

    def inherit(self, other: "HubFileSystem") -> None:
        """Takes over the links of `other`. Each is of one commit, so it suits any later use."""
        self._links |= other._links

    def pin(self, path: str) -> None:
        self._locate(path)

    def stat(self, path: str) -> File | None:
        commit, inside = self._locate(path)
        if not inside:
            return None
        found = self._listed(path, commit, posixpath.dirname(inside), whole=False)
        if inside not in found:
            raise MissingFileError(f"{path} does not exist.")
        return File(path, *entry) if (entry := found[inside]) else None

    def walk(self, folder: str) -> Iterator[File]:
        if _parse(folder)[0] in self._written:
            self._unpin(folder)
        return self._files_below(folder)

    def glob(self, folder: str, pattern: str) -> Iterator[File]:
        """Lists subfolders only where the pattern reaches into them, since they may be vast."""
        check_pattern(folder, pattern)
        folder, deep = folder.rstrip("/"), "/" in pattern or "**" in pattern
        matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}").match
        for path, file in self._below(folder, whole=deep):
            if matches(path.removeprefix(f"{folder}/")):
                yield from [File(path, *file)] if file else self._files_below(path)

    def read(self, path: str, start: int, stop: int) -> bytes:
        """Reads a range from the file's link, which is renewed if it has expired."""
        place = self._locate(path)

        def request(client: HubClient, _: str) -> bytes:
            link = self._link(client, *place)
            try:
                return client.read(link, start, stop)
            except HubError as error:
                if error.status in (408, 416, 429) or error.status >= 500:
                    raise
            return client.read(self._link(client, *place, refused=link), start, stop)

        data = self._call(path, request)
        counters.fetched += len(data)
        return data

    def upload(self, local_path: str, path: str) -> None:
        self._writer.upload(local_path, path)
        self._unpin(path)

    def read_whole(self, path: str) -> bytes:
        self._unpin(path)
        return self._writer.read_whole(path)

    def write(self, path: str, data: bytes) -> None:
        self._writer.write(path, data)
        self._unpin(path)

    def copy(self, path: str, new_path: str) -> None:
        self._writer.copy(path, new_path)
        self._unpin(new_path)

    def delete(self, paths: list[str]) -> None:
        self._writer.delete(paths)
        for path in paths:
            self._unpin(path)

    def _system(self, origin: str, purpose: clients.Purpose) -> HubClient:
        web = clients.create("https://", {}, self._limits.stall_timeout, purpose)
        return HubClient(web, self._options)

    def _notices_stalls(self, path: str) -> bool:
        return True

    def _locate(self, path: str) -> tuple[_Revision, str]:
        """The commit at which `path` is read, and the path inside it."""
        asked, inside = _parse(path)
        if _COMMIT.fullmatch(asked.revision):
            return asked, inside

        def request(client: HubClient, _: str) -> str:
            url = _api_url(client, asked, "revision") + "?expand=sha"
            return str(json.loads(client.get(API, url).body)["sha"])

        with self._locks.get("commit", asked):
            if not (commit := self._commits.get(asked)):
                commit = self._commits[asked] = asked._replace(revision=self._call(path, request))
        return commit, inside

    def _unpin(self, path: str) -> None:
        """Notes that the branch of `path` is being written to, and forgets which commit it had."""
        self._written.add(asked := _parse(path)[0])
        with self._locks.get("commit", asked):  # A look-up under way may give the earlier commit.
            self._trees.pop(self._commits.pop(asked, asked), None)

    def _link(
        self, client: HubClient, commit: _Revision, inside: str, refused: str | None = None
    ) -> str:
        """The URL that serves a file: the last one, unless that has been `refused`."""
        with self._locks.get("link", key := (commit, inside)):
            if (link := self._links.get(key, refused)) is None or link == refused:
                kind = "" if commit.kind == "model" else f"{commit.kind}s/"
                repository = f"{client.endpoint}/{kind}{commit.name}"
                link = client.link(f"{repository}/resolve/{commit.revision}/{quote(inside)}")
                self._links.pop(key, None)
                self._links[key] = link
                for oldest in list(self._links)[:-_MAX_LINKS]:
                    self._links.pop(oldest, None)
        return link

    def _files_below(self, folder: str) -> Iterator[File]:
        return (File(path, *file) for path, file in self._below(folder, whole=True) if file)

    def _below(self, folder: str, whole: bool) -> Iterator[tuple[str, tuple[int, int] | None]]:
        """Yields a folder's contents by URL. With `whole`, a subfolder's files take its place."""
        commit, top = self._locate(folder := folder.rstrip("/"))
        root, folders = folder.removesuffix(top).rstrip("/"), [top]
        for current in folders:
            for inside, entry in self._listed(folder, commit, current, whole).items():
                if whole and not entry:
                    folders.append(inside)
                else:
                    yield f"{root}/{inside}", entry

    def _listed(self, path: str, commit: _Revision, folder: str, whole: bool) -> _Contents:
        """What a folder holds. `whole` says that its subfolders will be asked for too."""
        with self._locks.get("tree", commit):
            tree, above = self._trees.setdefault(commit, _Tree()), _at_and_above(folder)
            if tree.whole.isdisjoint(above) and (whole or folder not in tree.folders):
                tree.listings.update(above)
                crowded = [one for one in above if tree.listings[one] >= _MANY_LISTINGS]
                top, whole = (crowded[0], True) if crowded else (folder, whole)
                tree.folders |= self._download_listing(path, commit, top, whole)
                if whole:
                    tree.whole.add(top)
            return tree.folders.get(folder, {})

    def _download_listing(
        self, path: str, commit: _Revision, top: str, recursive: bool
    ) -> dict[str, _Contents]:
        """Fetches every page of the listing of `top`. It is empty if there is no such folder."""
        folders: dict[str, _Contents] = {top: {}}
        next_page = None

        def request(client: HubClient, _: str) -> tuple[list[dict[str, Any]], str | None]:
            url = f"{_api_url(client, commit, 'tree')}/{quote(top, safe='')}".rstrip("/")
            try:
                answer = client.get(API, next_page or f"{url}?recursive={str(recursive).lower()}")
            except HubError as error:
                if next_page or error.headers.get("X-Error-Code") != "EntryNotFound":
                    raise
                return [], None
            return json.loads(answer.body), answer.next_page

        while True:
            entries, next_page = self._call(path, request)
            for entry in entries:
                if (inside := entry["path"]) != top:  # The listing of a file is that file.
                    folders.setdefault(posixpath.dirname(inside), {})[inside] = _described(entry)
            if not next_page:
                return folders


def _parse(path: str) -> tuple[_Revision, str]:
    """Splits a URL into the revision that it names, and the path inside that."""
    if not (match := _URL.fullmatch(path)):
        raise MissingFileError(
            f"{path} names no repository. Write hf://datasets/OWNER/NAME, then perhaps @REVISION, "
            "and then any /PATH."
        )
    revision = unquote(match["revision"] or "main")
    return _Revision(match["kind"] or "model", match["name"], revision), match["inside"] or ""


def _described(entry: dict[str, Any]) -> tuple[int, int] | None:
    """The size and stamp of a file in a listing. Its Git object id changes with its bytes."""
    if entry["type"] != "file":
        return None
    return entry["size"], stamp_of(entry["oid"])


def _api_url(client: HubClient, at: _Revision, call: str) -> str:
    return f"{client.endpoint}/api/{at.kind}s/{at.name}/{call}/{quote(at.revision, safe='')}"


def _at_and_above(folder: str) -> list[str]:
    """A folder and those that hold it, from the deepest to the root."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:count]) for count in range(len(parts), -1, -1)]
