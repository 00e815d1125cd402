"""Labelling a source's data files with their splits and partitions, and keeping one split."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardstream.errors import UsageError
from shardstream.indexer.doubts import repeat_doubts, shard_doubts
from shardstream.indexer.find import Listing
from shardstream.indexer.search import Search, as_on_disk, folders_above
from shardstream.indexer.split_names import match_split, split_doubts, splits_of
from shardstream.manifest.labels import UNLIKE_FIELDS, Doubt, Labels, partition_of, typed_partitions
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import RECEIPT_NAME, common_folder, folder_of
from shardstream.storage.filesystem import File


class Labelled(NamedTuple):
    """The files of a corpus with their labels, and what choosing a split has left out."""

    files: list[File]
    labels: Labels
    split_sizes: Counter[str]
    """How many files each split of the source has, whether it was chosen or not."""
    in_no_split: list[str]
    """The paths that were left out because they are in none."""


def label(found: Listing, files: list[File], split: str | None, partitions: bool) -> Labelled:
    """Labels `files`, the data among `found`, and keeps those of `split` unless that is None.

    Each folder or pattern has splits of its own, and so have the named files taken together.
    """
    data = {file.path for file in files}
    splits: dict[str, str | None] = {}
    chosen: set[str] = set()
    inherited = (doubt for manifest in found.manifests for doubt in manifest.doubts)
    doubts = [doubt for doubt in inherited if doubt.kind != UNLIKE_FIELDS]
    for search in (found.named, *found.searches):
        paths = [file.path for file in search.files if file.path in data]
        if not paths:
            continue
        below = list(map(search.below, paths))
        names = splits_of(below, _dataset_dicts(search, below))
        splits.update(zip(paths, names, strict=True))
        wanted = split and match_split(split, names, search.name)
        kept = [path for path in paths if not wanted or splits[path] == wanted]
        chosen.update(kept)
        doubts += search.doubts
        if search is not found.named:
            doubts += split_doubts(below, names, asked=bool(split))
            doubts += _shard_doubts(search, kept)
    numbers = [number for number, file in enumerate(files) if file.path in chosen]
    columns = _partitions(found, files) if partitions else {}
    labels = Labels([splits[file.path] for file in files], columns).take(numbers)
    kept_files = [files[number] for number in numbers]
    return Labelled(
        kept_files,
        labels._replace(doubts=_one_of_each(doubts + repeat_doubts(kept_files))),
        Counter(filter(None, splits.values())),
        [path for path, name in splits.items() if not name and path not in chosen],
    )


def label_stored(manifest: StoredManifest, split: str | None, partitions: bool) -> Labelled:
    """As `label`, for the files of a manifest. No file is looked at."""
    if manifest.selection:
        raise UsageError(
            f"{manifest.path} is one part of a split, so split= and partitions= cannot apply. Give "
            "them when the corpus is split."
        )
    files, labels = manifest.files, manifest.labels
    if not partitions:
        labels = labels._replace(partitions={})
    if not split:
        return Labelled(files, labels, Counter(filter(None, labels.splits)), [])
    root = common_folder([file.path for file in files])
    below = [file.path.removeprefix(root) for file in files]
    if not manifest.split_names:  # A manifest of version 1 has no labels.
        labels = labels._replace(splits=splits_of(below, ()))
    wanted = match_split(split, labels.splits, manifest.path)
    numbers = [number for number, name in enumerate(labels.splits) if name == wanted]
    kept = [files[number] for number in numbers]
    # A doubt about shards or copies may have concerned another split.
    again = [*shard_doubts([below[number] for number in numbers], None), *repeat_doubts(kept)]
    kinds = {doubt.kind for doubt in labels.doubts}
    doubts = [doubt for doubt in again if doubt.kind in kinds]
    doubts += [d for d in labels.doubts if d.kind not in ("splits", "missing_shards", "repeats")]
    return Labelled(
        kept,
        labels.take(numbers)._replace(doubts=_one_of_each(doubts)),
        Counter(filter(None, labels.splits)),
        [file.path for file, name in zip(files, labels.splits, strict=True) if not name],
    )


def _shard_doubts(search: Search, paths: list[str]) -> list[Doubt]:
    """The doubts about series of shards, outside the folders that shardstream has written.

    A part of a split that was exported lacks the shards that gave it no record.
    """

    def doubts_of(paths: list[str]) -> list[Doubt]:
        return list(shard_doubts(list(map(search.below, paths)), search.pattern))

    if not (search.numbers_shards and doubts_of(paths)):
        return []
    written = {at for at in folders_above(paths) if search.has_file(at + RECEIPT_NAME)}
    return doubts_of([path for path in paths if written.isdisjoint(folders_above([path]))])


def _one_of_each(doubts: list[Doubt]) -> list[Doubt]:
    """The first doubt of each kind, so that a folder cannot give thousands of warnings."""
    return sorted({doubt.kind: doubt for doubt in reversed(doubts)}.values())


def _dataset_dicts(search: Search, paths: Sequence[str]) -> set[str]:
    """The folders below the root that are each a saved `DatasetDict` of some of these paths."""
    folders = {folder_of(folder_of(path)[:-1]) for path in paths if path.endswith(".arrow")}
    return {at for at in folders if search.has_file(f"{search.root}{at}dataset_dict.json")}


def _partitions(found: Listing, files: Sequence[File]) -> dict[str, list[int | str | None]]:
    """The partition columns, from the folders below the one that holds the whole source.

    The files of a manifest keep the values and the types that they have there.
    """
    searches = [search for search in (found.named, *found.searches) if search.files]
    root = as_on_disk(common_folder([search.root for search in searches]))
    as_text = {name for search in searches for name in search.text_partitions}
    stored: dict[str, dict[str, str | None]] = {}
    for manifest in found.manifests:
        stored |= {file.path: {} for file in manifest.files}
        for name, values in manifest.labels.partitions.items():
            as_text.update(name for value in set(values) if isinstance(value, str))
            for file, value in zip(manifest.files, values, strict=True):
                stored[file.path][name] = None if value is None else str(value)
    paths = [file.path for file in files]
    rows = [
        stored[p] if p in stored else partition_of(as_on_disk(p).removeprefix(root)) for p in paths
    ]
    return typed_partitions(rows, as_text)
