"""Copying a corpus in its own format, for `shardstream convert` and `split --export`.

Each input file gives one output file, with the same header and all or some of its records. Text
that was in another encoding is copied as UTF-8.
"""

import hashlib
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from shardstream._platform import usable_cores
from shardstream.blocks.columns import Indices
from shardstream.blocks.spec import fields_of
from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.export.indexed_subsets import copy_sidecar, indexed_subset
from shardstream.export.output_folder import Folder
from shardstream.export.publish import publish_copy
from shardstream.export.shard_files import SUFFIXES, Frame, check_count, compress, write_frames
from shardstream.formats import subsets
from shardstream.formats.columnar import ColumnarFormat
from shardstream.formats.csv import Csv
from shardstream.formats.indexed import IndexedFormat
from shardstream.formats.interface import RecordFormat
from shardstream.indexer.build import index_copies
from shardstream.manifest.labels import partition_folders
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import MANIFEST_NAME, folder_of, name_of
from shardstream.reading.data_file import DataFile
from shardstream.reading.reader import Reader
from shardstream.storage.atomic import writing
from shardstream.storage.compression import split_suffix
from shardstream.storage.filesystem import stale
from shardstream.storage.raw_reader import as_file

_SEEKABLE = {
    "parquet": "Parquet can already be read from any row group",
    "files": "A corpus of whole files can already be read in any order",
}


def check_convertible(format: str | None) -> None:
    """Refuses the formats that already allow random access, which `convert` cannot improve."""
    if format in _SEEKABLE:
        raise UsageError(
            "convert keeps a corpus's format, and only compresses it as seekable zstd. "
            f"{_SEEKABLE[format]}, and needs no converting. To change a format, use Dataset.write "
            "in Python."
        )


def convert(manifest: StoredManifest, folder: Folder) -> StoredManifest:
    """Copies the whole corpus into `folder` as seekable zstd, keeping every decompressed byte."""
    if manifest.selection:
        raise UsageError(
            f"{manifest.path} is one part of a split, and convert copies whole files. Convert the "
            "corpus and split the copy, or give `shardstream split` the flag --export."
        )
    check_convertible(manifest.format.name)

    def copy(source: DataFile, path: Path) -> None:
        write_frames(path, _compressed(_verified_bytes(manifest, source), "zstd"), "zstd")
        copy_sidecar(manifest, source, path)

    files = dict.fromkeys(range(manifest.file_count), "zstd")
    return _copy(manifest, folder, files, copy, "whole", manifest.records, {})


def export(manifest: StoredManifest, positions: Indices, folder: Folder) -> StoredManifest:
    """Copies the records at ascending `positions`. Compressed files become seekable zstd."""
    positions = np.ascontiguousarray(positions, np.int64)
    if not len(positions) or (np.diff(positions) <= 0).any():
        raise UsageError("Only one or more records, each once and in their order, can be exported.")
    format, reader = manifest.format, Reader(manifest)
    bounds = positions.searchsorted(manifest.file_starts)
    files = {
        number: "zstd" if manifest.file(number)[1] and format.name != "parquet" else None
        for number in np.flatnonzero(np.diff(bounds)).tolist()
    }

    def copy(source: DataFile, path: Path) -> None:
        chosen = positions[bounds[source.number] : bounds[source.number + 1]]
        compression = files[source.number]
        write_frames(path, _compressed(_subset(reader, source, chosen), compression), compression)
        copy_sidecar(manifest, source, path, _by_shard(manifest, chosen))

    stamp = hashlib.sha256(positions.data).hexdigest()
    changed = _options_of_part(manifest, files)
    return _copy(manifest, folder, files, copy, stamp, len(positions), changed)


def _options_of_part(manifest: StoredManifest, files: Iterable[int]) -> dict[str, Any]:
    """The format options that make an exported part read as it did within the whole corpus."""
    if manifest.format.name == "bin":  # Its windows now lie end to end, after no header.
        dtype = manifest.settings.options["dtype"] or next(fields_of(manifest.spec))[1].dtype
        return {"step": None, "offset": None, "dtype": dtype}
    if manifest.format.length_and_step:
        return {"step": None}
    if not isinstance(format := manifest.format, Csv):
        return {}
    # A part may lack the cell that made its column text, or the rows that a guess rested on.
    notes = [manifest.notes(number) for number in files]
    contexts = [one.context for one in notes]
    names = {name for context in contexts for name in context["names"]}
    texts = [path[0] for path, field in fields_of(manifest.spec) if field.dtype is str]
    guessed = format.guessed_options(contexts, format.merge([one.survey for one in notes]))
    return guessed | {"as_text": [name for name in texts if name in names]}


def _copy(
    manifest: StoredManifest,
    folder: Folder,
    files: Mapping[int, str | None],
    copy: Callable[[DataFile, Path], None],
    stamp: str,
    records: int,
    changed: dict[str, Any],
) -> StoredManifest:
    """Publishes a folder with a copy of each chosen file, made by `copy`, and indexes it.

    `files` maps each chosen file's number to its copy's compression. `stamp` identifies the choice
    of records, and `records` is how many there must be. `changed` has the format options that
    differ from the source's.
    """
    inputs = [file.path for file in manifest.files]
    whole = manifest.format.name == "files"
    stems = [inputs[number] if whole else _plain_path(inputs[number]) for number in files]
    paths = [stem + SUFFIXES[files[n]] for n, stem in zip(files, stems, strict=True)]
    partitions = manifest.labels.take(list(files)).partitions
    names = _output_names(paths, partitions)

    def fill(temp_folder: Path) -> None:
        for number, name in zip(files, names, strict=True):
            (temp_folder / name).parent.mkdir(parents=True, exist_ok=True)
            copy(DataFile(manifest, number), temp_folder / name)
        with warnings.catch_warnings(action="ignore", category=ShardstreamWarning):
            copied = index_copies(
                [temp_folder / name for name in names],
                temp_folder / MANIFEST_NAME,
                partitions,
                format=manifest.format.name,
                on_bad="skip" if manifest.bad_records else "error",
                **manifest.settings.options | changed,
            )
        check_count(copied, records)

    if partitions:
        stamp += "/" + hashlib.sha256(repr(partitions).encode()).hexdigest()
    return publish_copy(folder, fill, f"{manifest.digest}/{stamp}", manifest, names)


def _plain_path(path: str) -> str:
    """The path without its compression suffix."""
    return folder_of(path) + split_suffix(name_of(path))[0]


def _output_names(paths: list[str], partitions: dict[str, list[Any]]) -> list[str]:
    """Names the copies by their paths below the inputs' common folder.

    If listing the new folder would then skip a file, as hidden, or find them in another order, the
    names are numbered instead. Either way they have a folder for each of their `partitions`.
    """
    common = folder_of(os.path.commonprefix(paths))  # noqa: RUF071
    above = [folder for folder in common.split("/") if folder.partition("=")[0] in partitions]
    names = ["/".join([*above, path.removeprefix(common)]) for path in paths]
    listed = not any(part[:1] in ("", ".") for name in names for part in name.split("/"))
    if listed and all(before < after for before, after in pairwise(names)):
        return names
    if partitions:
        folders = partition_folders(partitions)
        return [f"{n:07}/{folders[n]}{name_of(path)}" for n, path in enumerate(paths)]
    return [f"{number:07}-{name_of(path)}" for number, path in enumerate(paths)]


def _verified_bytes(manifest: StoredManifest, source: DataFile) -> Iterator[memoryview]:
    """Yields a file's decompressed bytes, checked against the manifest shard by shard.

    Bytes that two shards share are yielded once.
    """
    plain, done = source.plain(), 0
    for number in manifest.shards_of(source.number):
        shard = manifest.shard(number, source.plain_size)
        yield source.check(shard, plain.read(shard.start, shard.stop))[done - shard.start :]
        done = max(done, shard.stop)


def _by_shard(manifest: StoredManifest, positions: Indices) -> list[Indices]:
    """Splits ascending positions into a group for each shard."""
    shards = manifest.shard_starts.searchsorted(positions, "right")
    return np.split(positions, np.flatnonzero(np.diff(shards)) + 1)


def _subset(reader: Reader, source: DataFile, positions: Indices) -> Iterable[bytes | memoryview]:
    """Yields the uncompressed bytes of a file like `source` that has only these records."""
    manifest, format = reader.manifest, reader.manifest.format
    groups = _by_shard(manifest, positions)
    if isinstance(format, RecordFormat):
        read = source.plain().read
        start, context = format.read_header(read, name_of(_plain_path(source.path)))
        if format.name == "csv" and context["names"] != source.context["names"]:
            raise UsageError(
                f"{manifest.path} took another row for the header of {source.path} than this "
                "version does. Index the files again with skip_lines=, and then export them."
            )
        return chain(
            [bytes(read(0, start))],
            subsets.records(format, source.context, map(reader.raw, groups)),
        )
    if format.name == "files":
        return _verified_bytes(manifest, source)
    if isinstance(format, IndexedFormat) and not format.length_and_step:
        return indexed_subset(reader, source, groups)
    if not isinstance(format, ColumnarFormat):
        return subsets.arrays(format, source.context, len(positions), map(reader.read, groups))
    return _table_subset(manifest, format, source, positions - manifest.file_starts[source.number])


def _table_subset(
    manifest: StoredManifest, format: ColumnarFormat, source: DataFile, rows: Indices
) -> Iterator[bytes | memoryview]:
    """Like `_subset`, for Parquet and Arrow. It raises if the file is not the one that was indexed.

    A remote file is copied first, since a second download might not give the bytes checked.
    """
    if source.remote:
        with TemporaryFile() as copy:
            with writing(f"A temporary copy of {source.path}", "Set TMPDIR to a folder with room."):
                copy.writelines(_verified_bytes(manifest, source))
                copy.seek(0)
            yield from format.subset(copy, source.context, rows)
        return
    if source.touched:
        deque(_verified_bytes(manifest, source), maxlen=0)  # Reads it all, for the checksums.
    file = as_file(source.plain(), source.plain_size)
    yield from format.subset(file, source.context, rows)
    if source.changed():
        raise stale(source.path, "has changed")


def _compressed(parts: Iterable[bytes | memoryview], compression: str | None) -> Iterator[Frame]:
    """Compresses the parts on threads while the next are read, and yields the frames in order."""
    cores = usable_cores()
    ahead: deque[Future[list[Frame]]] = deque()
    with ThreadPoolExecutor(cores) as threads:
        for part in filter(None, parts):
            ahead.append(threads.submit(compress, part, compression))
            if len(ahead) > cores:
                yield from ahead.popleft().result()
        for frames in ahead:
            yield from frames.result()
