"""Building one manifest: whether a stored one will do, which scans can be reused, and the rest."""

import logging
from dataclasses import dataclass
from itertools import chain, groupby
from typing import TYPE_CHECKING

from shardstream._platform import usable_cores
from shardstream.indexer.doubts import of_paths
from shardstream.indexer.labelling import Labelled
from shardstream.indexer.places import Places
from shardstream.indexer.sidecar_checks import with_changed_sidecars
from shardstream.manifest.entries import Settings
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.writer import write_manifest
from shardstream.plugins import Format
from shardstream.storage.cache import Cache
from shardstream.storage.filesystem import File
from shardstream.storage.local import Storage

if TYPE_CHECKING:
    from concurrent.futures import Executor

log = logging.getLogger("shardstream")


@dataclass(frozen=True)
class Wanted:
    """What a manifest should describe. With `skip`, it may leave bad records out."""

    settings: Settings
    corpus: Labelled
    skip: bool

    def is_met_by(
        self, manifest: StoredManifest, trusted: bool = False, as_labelled: bool = False
    ) -> bool:
        """Whether a manifest has these files and settings, and skips records only if allowed to.

        It must have the same partition columns too, but its types for them stand: an exported part
        keeps those of its corpus. A `trusted` one may skip records in any case. `as_labelled` also
        asks for the same splits and doubts.
        """
        allowed = manifest.checked_all if self.skip else trusted or not manifest.bad_records
        files, labels = self.corpus.files, self.corpus.labels
        if not (allowed and manifest.settings == self.settings and manifest.files == files):
            return False
        if with_changed_sidecars(manifest):
            return False
        if as_labelled and (
            manifest.labels.splits != labels.splits
            or of_paths(manifest.doubts) != of_paths(labels.doubts)
        ):
            return False
        return manifest.partition_values.keys() == labels.partitions.keys()

    def scans_in(
        self, named: list[StoredManifest], others: list[StoredManifest]
    ) -> dict[File, tuple[StoredManifest, int]]:
        """For each file that needs no scan, the manifest that describes it and its number there.

        The first such manifest is used, because a rescan corrects only that one. Those that the
        user has `named` are taken as they are.
        """
        known: dict[File, tuple[StoredManifest, int]] = {}
        for manifest in (*named, *others):
            if self.skip and not manifest.checked_all:
                continue
            if manifest.settings == self.settings or manifest in named:
                tolerant = self.skip or manifest in named or not manifest.bad_records
                changed = with_changed_sidecars(manifest)
                for number, file in enumerate(manifest.files):
                    if number not in changed and (tolerant or not manifest.skipped_in(number)):
                        known.setdefault(file, (manifest, number))
        return known


@dataclass(frozen=True)
class Updater:
    """Writes manifests. With no `workers` a scan uses every core, and `rescan` reuses nothing."""

    places: Places
    storage: Storage
    plugin: type[Format] | None
    workers: int | None
    executor: "Executor | None"
    rescan: bool

    def update(
        self,
        target: str,
        wanted: Wanted,
        named: list[StoredManifest],
        earlier: list[StoredManifest],
        chosen: bool,
    ) -> StoredManifest:
        """Scans the files that no `named` or `earlier` manifest describes, and writes `target`.

        `chosen` says that the user named the format.
        """
        # These are imported late, because opening an indexed corpus needs none of them.
        from shardstream.indexer.journal import journal_for
        from shardstream.indexer.parallel_scan import scan_files
        from shardstream.indexer.scan import Scanner

        settings, corpus, files = wanted.settings, wanted.corpus, wanted.corpus.files
        if cached := target.startswith((cache := Cache.configured()).path("manifests")):
            cache.prepare("manifests")
        with journal_for(target, settings, wanted.skip) as journal:
            known = {}
            if not self.rescan:
                for manifest in self.places.load(target, whole=True, quiet=True):
                    if wanted.is_met_by(manifest, as_labelled=True):
                        return manifest  # Another indexer wrote it.
                # The whole source and its splits have a manifest each, and share their scans.
                paths = self.places.of_other_splits(corpus.split_sizes)
                related = self.places.load(*paths, whole=True, quiet=True)
                known = wanted.scans_in(named, [*earlier, *related])
            new = [f for f in dict.fromkeys(files) if f not in known and f not in journal]
            log.info("Scanning %d of %d files.", len(new), len(files))
            scanner = Scanner(settings, self.storage, wanted.skip, self.plugin)
            if new:
                scan_files(scanner, new, journal, self.workers or usable_cores(), self.executor)
            if known.keys().isdisjoint(files):  # No scan by an earlier version is left.
                settings = settings._replace(version=scanner.format.version)

            found = chain.from_iterable(
                (StoredManifest.indexed(*known[f]) for f in run) if old else journal.entries(run)
                for old, run in groupby(files, known.__contains__)
            )
            if cached:  # The cache may have been removed during the scan.
                cache.prepare("manifests")
            write_manifest(target, self.storage, settings, found, chosen, labels=corpus.labels)
            return StoredManifest(target, self.storage)
