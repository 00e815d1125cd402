"""Getting an up-to-date manifest of a source, scanning only the files that no manifest describes.

`how` stands for the keyword arguments of `ss.open` that say how files are read.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardstream import formats
from shardstream._platform import usable_cores
from shardstream.arguments import one_of, whole, worker_count
from shardstream.errors import MissingFileError, UsageError
from shardstream.indexer.content_encoding import check_content_encodings
from shardstream.indexer.data_files import token_format
from shardstream.indexer.doubts import allowed_kinds
from shardstream.indexer.find import find
from shardstream.indexer.labelling import Labelled, label, label_stored
from shardstream.indexer.places import Places, is_indexed_as_files
from shardstream.indexer.read_options import ReadOptions
from shardstream.indexer.reporting import report
from shardstream.indexer.search import name_some
from shardstream.indexer.split_names import ALL
from shardstream.indexer.update import Updater, Wanted
from shardstream.manifest.entries import Settings
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import MANIFEST_NAME, manifest_name, name_of
from shardstream.plugins import Format
from shardstream.storage.address_space import explaining_limit
from shardstream.storage.compression import split_suffix
from shardstream.storage.filesystem import File
from shardstream.storage.local import Storage
from shardstream.storage.waiting import RETRIES, STALL_TIMEOUT, RequestLimits

if TYPE_CHECKING:
    from concurrent.futures import Executor


def open_manifest(source: Any, **how: Any) -> StoredManifest:
    """The manifest that `ss.open` uses: an existing one, or else a new one in the user's cache."""
    with explaining_limit():
        return _Indexer(source, **how).open()


def index(
    source: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    workers: int | str = "auto",
    executor: "Executor | None" = None,
    rescan: bool = False,
    **how: Any,
) -> StoredManifest:
    """Does the work of `ss.index`. With `rescan`, even files that look unchanged are scanned."""
    count = usable_cores() if worker_count(workers) == "auto" else max(int(workers), 1)
    path = os.fspath(output) if output else None
    with explaining_limit():
        return _Indexer(source, count, executor, rescan, **how).index(path)


def index_copies(
    paths: Sequence[Any], output: Any, partitions: dict[str, list[Any]], **how: Any
) -> StoredManifest:
    """Indexes copies of a corpus's files, which keep the `partitions` that they had there."""
    return _Indexer(paths, usable_cores(), **how).index(os.fspath(output), partitions)


def last_manifest(source: Any, **how: Any) -> tuple[StoredManifest, list[str]]:
    """The manifest of `source` as it was last written, and the data files that it does not name."""
    return _Indexer(source, **how).last()


def _request_limits(retries: Any, stall_timeout: Any) -> RequestLimits:
    is_number = isinstance(stall_timeout, int | float) and not isinstance(stall_timeout, bool)
    if not (is_number and 0 < stall_timeout < math.inf):
        raise UsageError(f"stall_timeout must be seconds above 0, not {stall_timeout!r}.")
    return RequestLimits(whole("retries", retries, 0), stall_timeout)


def _has_gained_format(manifest: StoredManifest) -> bool:
    """Whether files that were taken for text, for want of a format, have an installed one."""
    if manifest.chosen or manifest.format.name != "text":
        return False
    names = (split_suffix(name_of(file.path))[0] for file in manifest.files)
    by_ending = {name.rpartition(".")[2]: name for name in names if "." in name}
    return any(formats.by_name(name) not in (None, *formats.NAMES) for name in by_ending.values())


def _as_indexed(settings: Settings, files: list[File], in_folder: list[StoredManifest]) -> Settings:
    """The settings, with the version of the format that made the folder's manifest of these files.

    So an upgrade neither changes an indexed folder's records nor has every job scan it again.
    """
    for manifest in in_folder if settings.format in formats.NAMES else ():
        earlier = manifest.settings.version < settings.version
        if earlier and manifest.settings[:4] == settings[:4] and set(files) <= set(manifest.files):
            return manifest.settings
    return settings


class _Indexer:
    """One call's search for a source's files, and for manifests that already describe them.

    Call one of `open`, `index` and `last`, once. Methods take the existing manifests as `earlier`,
    and those among them that lie in the source's folders as `in_folder`.
    """

    def __init__(
        self,
        source: Any,
        workers: int | None = None,
        executor: "Executor | None" = None,
        rescan: bool = False,
        /,
        *,
        format: str | Format | None = None,
        split: str | None = None,
        partitions: bool = True,
        allow: Any = (),
        on_bad: str = "error",
        encoding: str = "utf-8",
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        stall_timeout: float = STALL_TIMEOUT,
        **format_options: Any,
    ) -> None:
        """Checks the arguments and lists the files. With no `workers`, a scan uses every core."""
        self._options = ReadOptions.parse(format, encoding, format_options)
        self._skip = one_of("on_bad", on_bad, "error", "skip") == "skip"
        if split is not None and not (isinstance(split, str) and split):
            raise UsageError(f'split= takes one name, such as "train" or "all", not {split!r}.')
        if not isinstance(partitions, bool):
            raise UsageError(f"partitions= must be True or False, not {partitions!r}.")
        self._split, self._partitions = None if split == ALL else split, partitions
        self._allowed = allowed_kinds(allow) | ({"splits"} if split else set())
        self._storage = Storage(storage_options, _request_limits(retries, stall_timeout))
        self._found = find(source, self._storage, self._options.format)
        if self._options == ReadOptions() and is_indexed_as_files(
            self._found, self._storage, self._split
        ):
            self._found = find(self._found.folder, self._storage, "files")
        self._plugin = self._options.plugin or next((m.plugin for m in self._found.manifests), None)
        """The class of a custom format: the one given, or the one that `ss.index` was given."""
        self._options = replace(self._options, plugin=self._plugin)
        self._places = Places(self._found, self._storage, self._options, self._split, partitions)
        self._updater = Updater(
            self._places, self._storage, self._plugin, workers, executor, rescan
        )
        self._left_out: list[str] = []
        """The paths that were left out because they are not of the corpus's format."""

    def open(self) -> StoredManifest:
        """Returns a current manifest from the source's folder or the cache, or caches a new one."""
        found = self._found
        if len(found.names) == 1 and found.manifests:
            self._options.check_against(found.manifests)
            return self._report(*self._narrow(found.manifests[0]))
        in_folder, listed = list(self._places.load(*self._places.in_folders())), found.files
        for manifest in in_folder:
            # If any file has kept its time, the others were not merely copied.
            if manifest.moved and set(manifest.files).isdisjoint(found.files):
                # Copying gives files new times. Their checksums are checked as they are read.
                copied = {file[:2]: file for file in manifest.files}
                found.files = [copied.get(file[:2], file) for file in found.files]
        target = self._places.in_cache(self._split)
        earlier = [*in_folder, *self._places.load(target)]
        settings, corpus = self._settings_and_corpus(earlier, in_folder)
        settings = _as_indexed(settings, corpus.files, in_folder)
        for manifest in earlier:
            # If a folder's own manifest skips bad records, its owner has chosen to allow them.
            if Wanted(settings, corpus, self._skip).is_met_by(manifest, manifest in in_folder):
                return self._report(manifest, corpus)
        # That choice also holds for a split of its files, and for a later version of the format.
        skipping = (m for m in in_folder if m.bad_records and m.settings[:4] == settings[:4])
        if any(self._split or m.settings.version != settings.version for m in skipping):
            self._skip |= {f for m in in_folder for f in m.files}.issuperset(corpus.files)
        if found.files is not listed:  # A copy that has to be scanned needs its true time.
            known = Wanted(settings, corpus, self._skip).scans_in(found.manifests, in_folder)
            now = dict(zip(found.files, listed, strict=True))
            corpus = corpus._replace(files=[f if f in known else now[f] for f in corpus.files])
        return self._report(self._build(target, settings, corpus, earlier), corpus)

    def index(
        self, output: str | None, partitions: dict[str, list[Any]] | None = None
    ) -> StoredManifest:
        """Updates the manifest at `output`: by default in the folder, or else in the cache.

        `partitions` replaces the partition columns that the files' paths would give.
        """
        found = self._found
        if len(found.names) == 1 and found.manifests:
            return self._report(*self._refresh(found.manifests[0], output))
        target = self._places.for_output(output) if output else self._places.default()
        paths = target, *self._places.in_folders(), self._places.in_cache(self._split)
        earlier = list(self._places.load(*paths, whole=True))
        in_folder = [manifest for manifest in earlier if manifest.path in found.folder_manifests]
        settings, corpus = self._settings_and_corpus(earlier, in_folder)
        if partitions is not None:
            corpus = corpus._replace(labels=corpus.labels._replace(partitions=partitions))
        in_place = earlier and earlier[0].path == target and not self._updater.rescan
        if in_place and Wanted(settings, corpus, self._skip).is_met_by(
            earlier[0], as_labelled=True
        ):
            return self._report(earlier[0], corpus)
        return self._report(self._build(target, settings, corpus, earlier), corpus)

    def last(self) -> tuple[StoredManifest, list[str]]:
        """Opens the source's manifest without updating it, and lists the files that it lacks."""
        found = self._found
        if len(found.names) == 1 and found.manifests:
            return found.manifests[0], []
        try:
            paths = self._places.in_folders() if found.folder else []
            # The manifests of other splits do not describe these files.
            own = manifest_name(self._split), MANIFEST_NAME
            paths = [path for path in paths if name_of(path).removeprefix("_") in own]
            path = paths[0] if paths else self._places.in_cache(self._split)
            manifest = StoredManifest(path, self._storage)
        except MissingFileError:
            raise MissingFileError(
                f"{name_some(found.names)} has no manifest to be compared with. `shardstream "
                "index` makes one, and checks every record as it does."
            ) from None
        from shardstream.indexer.detect import choose_files

        _, files, _ = choose_files(found, manifest.format.name, self._storage, self._plugin)
        files = label(found, files, self._split, partitions=False).files
        manifest, _ = self._narrow(manifest)
        listed = {file.path for file in manifest.files}
        return manifest, [file.path for file in files if file.path not in listed]

    def _narrow(self, manifest: StoredManifest) -> tuple[StoredManifest, Labelled | None]:
        """Applies `split=` and `partitions=` to a manifest, by way of another in the cache."""
        if not self._split and (self._partitions or not manifest.partition_values):
            return manifest, None
        corpus = label_stored(manifest, self._split, self._partitions)
        if Wanted(manifest.settings, corpus, self._skip).is_met_by(manifest, trusted=True):
            return manifest, corpus
        self._options, self._skip = ReadOptions.from_manifest(manifest), True
        self._found.manifests, self._found.names = [manifest], [manifest.path, manifest.digest]
        return self._build(
            self._places.in_cache(self._split), manifest.settings, corpus, []
        ), corpus

    def _refresh(
        self, manifest: StoredManifest, output: str | None
    ) -> tuple[StoredManifest, Labelled]:
        """Brings a manifest up to date with the files that it names."""
        if manifest.selection:
            raise UsageError(
                f"{manifest.path} is one part of a split. Index the corpus, and split it again."
            )
        settings = self._options.check_against([manifest])
        corpus = label_stored(manifest, self._split, self._partitions)
        if len(corpus.files) < manifest.file_count and not output:
            raise UsageError(
                f"Give an output for one split, or {manifest.path} would lose the rest."
            )
        self._options = ReadOptions.from_manifest(manifest)
        try:
            found = find([file.path for file in corpus.files], self._storage, self._options.format)
        except MissingFileError as error:
            raise MissingFileError(
                f"{error} To leave it out, index the files that remain, or their folder, with "
                f"{manifest.path} as the output."
            ) from None
        for file in sorted(set(found.files) - set(corpus.files)):
            if self._storage.lacks_query(file.path):
                raise UsageError(
                    f"{file.path} had a query, which a manifest does not keep, and without it the "
                    f"server gives another file. Index the whole URLs into {manifest.path}."
                )
        target = self._places.for_output(output) if output else manifest.path
        self._skip |= bool(manifest.bad_records)
        self._found.manifests, corpus = [], corpus._replace(files=found.files)
        return self._build(target, settings, corpus, [manifest]), corpus

    def _settings_and_corpus(
        self, earlier: list[StoredManifest], in_folder: list[StoredManifest]
    ) -> tuple[Settings, Labelled]:
        """Decides the corpus's settings, and which of the files that were found belong to it."""
        found = self._found
        if found.folder and in_folder and self._options == ReadOptions():
            # A call without options reads a folder the way that its owner indexed it.
            self._options = ReadOptions.from_manifest(in_folder[0])
        if part := next(
            (manifest.path for manifest in found.manifests if manifest.selection), None
        ):
            raise UsageError(
                f"{part} is one part of a split. Open it by itself, and join datasets with "
                "ss.concat."
            )
        if found.manifests:
            self._options = ReadOptions(
                *self._options.check_against(found.manifests)[:4], self._plugin
            )
        name, files = self._format_and_files(earlier)
        check_content_encodings(files, name, self._storage)
        settings = self._options.to_settings(name)
        # The scans in named manifests are kept, whichever version of the format made them.
        oldest = min([settings.version, *(m.settings.version for m in found.manifests)])
        settings = settings._replace(version=oldest)
        return settings, label(found, files, self._split, self._partitions)

    def _format_and_files(self, earlier: list[StoredManifest]) -> tuple[str, list[File]]:
        """The format and its files. It is detected only if no earlier manifest has those files."""
        found, asked = self._found, self._options.format
        for manifest in earlier:
            alike = asked == (manifest.settings.format if manifest.chosen else None)
            if alike and manifest.files == found.files and not _has_gained_format(manifest):
                name, files = manifest.settings.format, found.files
                break
        else:
            from shardstream.indexer.detect import choose_files

            name, files, self._left_out = choose_files(found, asked, self._storage, self._plugin)
        if not asked and name in ("bin", "megatron"):
            name = token_format([found.named, *found.searches], files, self._options.options)
        return name, files

    def _build(
        self, target: str, settings: Settings, corpus: Labelled, earlier: list[StoredManifest]
    ) -> StoredManifest:
        wanted, chosen = Wanted(settings, corpus, self._skip), self._options.format is not None
        return self._updater.update(target, wanted, self._found.manifests, earlier, chosen)

    def _report(self, manifest: StoredManifest, corpus: Labelled | None) -> StoredManifest:
        manifest, chosen = manifest.with_plugin(self._plugin), self._options.format is not None
        report(manifest, self._found, corpus, self._left_out, chosen, self._allowed)
        return manifest
