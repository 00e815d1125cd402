"""From a source to a manifest that is true of it, scanning only the files that none describes."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from shardstream.arguments import one_of, worker_count
from shardstream.errors import BadFileError, MissingFileError, ShardstreamWarning, UsageError
from shardstream.indexer.finding import find, is_manifest, some
from shardstream.indexer.request import Request
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.model import Indexed, Settings
from shardstream.manifest.paths import MANIFEST_NAME, name_of
from shardstream.manifest.public import unwrapped
from shardstream.manifest.writer import write_manifest
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.files import Storage
from shardstream.storage.store import File, is_url
from shardstream.workers.cores import usable_cores

if TYPE_CHECKING:
    from concurrent.futures import Executor

log = logging.getLogger("shardstream")


def open_manifest(source: Any, **how: Any) -> Manifest:
    """A manifest of `source`: one that is there already, or a new one in the user's cache."""
    return _Indexer(source, **how).open()


def index(
    source: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    workers: int | str = "auto",
    executor: "Executor | None" = None,
    rescan: bool = False,
    **how: Any,
) -> Manifest:
    """The work of `ss.index`. With `rescan`, no file is trusted for its size and time."""
    count = usable_cores() if worker_count(workers) == "auto" else max(int(workers), 1)
    scan = _Scan(count, executor, rescan)
    return _Indexer(source, **how).index(os.fspath(output) if output else None, scan)


def last_manifest(source: Any, **how: Any) -> tuple[Manifest, list[str]]:
    """The manifest of `source` as it was last written, and the data files that it does not name."""
    return _Indexer(source, **how).last()


class _Scan(NamedTuple):
    workers: int
    executor: "Executor | None" = None
    everything: bool = False


class _Indexer:
    def __init__(
        self,
        source: Any,
        *,
        format: str | None = None,
        on_bad: str = "error",
        encoding: str = "utf-8",
        storage_options: Mapping[str, Any] | None = None,
        **format_options: Any,
    ) -> None:
        self._request = Request.of(format, encoding, format_options)
        self._skip = one_of("on_bad", on_bad, "error", "skip") == "skip"
        source = unwrapped(source)
        reuse = isinstance(source, Manifest) and storage_options is None
        self._storage = source.storage if reuse else Storage(storage_options)
        self._found = find(source, self._storage, chosen=format is not None)
        self._others: list[str] = []

    def open(self) -> Manifest:
        found = self._found
        if len(found.names) == 1 and found.manifests:
            self._request.agreed(found.manifests)
            return self._report(found.manifests[0])
        beside = list(self._load(*found.beside))
        for manifest in beside:
            # If any file has kept its time, the others were not merely copied.
            if manifest.moved and set(manifest.files).isdisjoint(found.files):
                # Copying gives files new times. Checksums will vouch for them as they are read.
                copied = {file[:2]: file for file in manifest.files}
                found.files = [copied.get(file[:2], file) for file in found.files]
        target = self._in_cache()
        earlier = [*beside, *self._load(target)]
        settings, files = self._choose(earlier, beside)
        for manifest in earlier:
            # A folder's own manifest is its owner's word on its bad records.
            if self._current(manifest, settings, files, tolerant=manifest in beside):
                return self._report(manifest)
        return self._report(self._build(target, settings, files, earlier, _Scan(usable_cores())))

    def index(self, output: str | None, scan: _Scan) -> Manifest:
        found = self._found
        if len(found.names) == 1 and found.manifests:
            return self._refresh(found.manifests[0], output, scan)
        if output:
            target = self._output(output)
        elif found.folder and not is_url(found.folder) and os.access(found.folder, os.W_OK):
            target = os.path.join(found.folder, MANIFEST_NAME)
        else:
            target = self._in_cache()
        earlier = list(self._load(target, *found.beside, self._in_cache(), whole=True))
        beside = [manifest for manifest in earlier if manifest.path in found.beside]
        settings, files = self._choose(earlier, beside)
        in_place = earlier and earlier[0].path == target
        if in_place and not scan.everything and self._current(earlier[0], settings, files):
            return self._report(earlier[0])
        return self._report(self._build(target, settings, files, earlier, scan))

    def last(self) -> tuple[Manifest, list[str]]:
        found = self._found
        if len(found.names) == 1 and found.manifests:
            return found.manifests[0], []
        try:
            manifest = Manifest(
                found.beside[0] if found.folder and found.beside else self._in_cache(),
                self._storage,
            )
        except MissingFileError:
            raise MissingFileError(
                f"{some(found.names)} has no manifest to be compared with. `shardstream index` "
                "makes one, and checks every record as it does."
            ) from None
        from shardstream.indexer.choosing import choose

        _, files, _ = choose(found, manifest.format.name, self._storage)
        listed = {file.path for file in manifest.files}
        return manifest, [file.path for file in files if file.path not in listed]

    def _refresh(self, manifest: Manifest, output: str | None, scan: _Scan) -> Manifest:
        """Brings a manifest up to date with the files that it names."""
        if manifest.selection:
            raise UsageError(
                f"{manifest.path} is one part of a split. Index the corpus, and split it again."
            )
        settings = self._request.agreed([manifest])
        try:
            found = find([file.path for file in manifest.files], self._storage, manifest.chosen)
        except MissingFileError as error:
            raise MissingFileError(
                f"{error} To leave it out, index the files that remain, or their folder, with "
                f"{manifest.path} as the output."
            ) from None
        target = self._output(output) if output else manifest.path
        self._skip |= bool(manifest.bad_records)
        self._request = Request.behind(manifest)
        self._found.manifests = []
        return self._report(self._build(target, settings, found.files, [manifest], scan))

    def _in_cache(self) -> str:
        request = self._request
        options = sorted(request.options.items())
        key = hashed_name(self._found.names, request.format, options, request.encoding)
        return Cache.configured().path("manifests", f"{key}.manifest")

    def _output(self, output: str) -> str:
        store = self._storage[output]
        path = store.resolve(output)
        try:
            there = store.stat(path)
        except MissingFileError:
            return f"{path.rstrip('/')}/{MANIFEST_NAME}" if output.endswith("/") else path
        if there is None:
            return f"{path}/{MANIFEST_NAME}"
        self._found.files = [file for file in self._found.files if file != there]
        if path in self._found.named or (there.size and not is_manifest(there, self._storage)):
            raise UsageError(f"{path} is not a manifest, and will not be overwritten.")
        return path

    def _load(self, *paths: str, whole: bool = False, quiet: bool = False) -> Iterator[Manifest]:
        """The manifests that are there and can be used. They only ever save a scan."""
        for path in dict.fromkeys(paths):
            try:
                manifest = Manifest(path, self._storage)
                if whole:
                    manifest.check()
                _ = manifest.files
            except MissingFileError:
                continue
            except BadFileError as error:
                if not quiet:
                    log.warning("The corpus is being indexed again. %s", error)
                continue
            if not manifest.selection:
                yield manifest

    def _choose(
        self, earlier: list[Manifest], beside: list[Manifest]
    ) -> tuple[Settings, list[File]]:
        found = self._found
        if found.folder and beside and self._request == Request():
            # A call that says nothing reads a folder as its owner indexed it.
            self._request = Request.behind(beside[0])
        if found.manifests:
            for manifest in found.manifests:
                if manifest.selection:
                    raise UsageError(
                        f"{manifest.path} is one part of a split. Open it by itself, and join "
                        "datasets with ss.concat."
                    )
            self._request = Request(*self._request.agreed(found.manifests))
        asked = self._request.format
        for manifest in earlier:
            alike = asked == (manifest.settings.format if manifest.chosen else None)
            if alike and manifest.files == found.files:
                return self._request.settle(manifest.settings.format), found.files
        from shardstream.indexer.choosing import choose, twins

        name, files, self._others = choose(found, asked, self._storage)
        if doubled := twins([file for file in files if file.path not in found.named]):
            log.warning(
                "These may be the same records, compressed and not, and all are read: %s. Remove "
                "the copies, or use a pattern that matches one kind.",
                some(doubled),
            )
        return self._request.settle(name), files

    def _current(
        self, manifest: Manifest, settings: Settings, files: list[File], tolerant: bool = False
    ) -> bool:
        allowed = tolerant or self._skip or not manifest.bad_records
        return allowed and manifest.settings == settings and manifest.files == files

    def _build(
        self,
        target: str,
        settings: Settings,
        files: list[File],
        earlier: list[Manifest],
        scan: _Scan,
    ) -> Manifest:
        # Opening a corpus that is indexed needs none of these.
        from shardstream.indexer.journal import journal_for
        from shardstream.indexer.parallel import scan_files
        from shardstream.indexer.scanning import Scanner

        if target.startswith((cache := Cache.configured()).path("manifests")):
            cache.prepare("manifests")
        with journal_for(target, settings, self._skip) as journal:
            known = {}
            if not scan.everything:
                for manifest in self._load(target, whole=True, quiet=True):
                    if self._current(manifest, settings, files):  # Another indexer has been first.
                        return manifest
                known = self._known(earlier, settings)
            new = [f for f in dict.fromkeys(files) if f not in known and f not in journal]
            log.info("Scanning %d of %d files.", len(new), len(files))
            if new:
                scanner = Scanner(settings, self._storage, self._skip)
                scan_files(scanner, new, journal, scan.workers, scan.executor)

            def indexed(file: File) -> Indexed:
                return Manifest.indexed(*known[file]) if file in known else journal[file]

            chosen = self._request.format is not None
            write_manifest(target, self._storage, settings, map(indexed, files), chosen=chosen)
            return Manifest(target, self._storage)

    def _known(
        self, earlier: list[Manifest], settings: Settings
    ) -> dict[File, tuple[Manifest, int]]:
        """Where each file is described. The first manifest counts: a rescan mends only that."""
        named = self._found.manifests
        known: dict[File, tuple[Manifest, int]] = {}
        for manifest in (*named, *earlier):
            if manifest.settings == settings or manifest in named:
                tolerant = self._skip or manifest in named or not manifest.bad_records
                for number, file in enumerate(manifest.files):
                    if tolerant or not manifest.skipped_in(number):
                        known.setdefault(file, (manifest, number))
        return known

    def _report(self, manifest: Manifest) -> Manifest:
        ours = (MANIFEST_NAME, ".shardstream-")
        companions = [path for path in self._found.companions if not name_of(path).startswith(ours)]
        manifest.passed_over = sorted(companions + self._others)
        manifest.searched = self._found.searched
        if companions:
            log.info("Passed over, as hidden or not data: %s.", some(companions))
        if self._others:
            log.warning("Passed over, as not %s: %s.", manifest.format.name, some(self._others))
        if manifest.bad_records:
            examples = "".join(f"\n  {problem}" for problem in islice(manifest.problems(), 5))
            count = f"{manifest.bad_records:,} bad record{'s' * (manifest.bad_records > 1)}"
            warnings.warn(f"Left out {count}:{examples}", ShardstreamWarning, stacklevel=5)
        return manifest
