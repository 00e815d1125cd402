"""Copies of a corpus, whole or in part: a file for each file, with its header and its records.

Text that was in another encoding is copied as UTF-8.
"""

import hashlib
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.blocks.spec import fields_of
from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.formats import subsets
from shardstream.formats.base import HEAD_BYTES, RecordFormat
from shardstream.indexer.indexing import index
from shardstream.indexer.placing import Folder
from shardstream.indexer.publishing import publish
from shardstream.indexer.writing import SUFFIXES, Frame, check_count, compress, save
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.paths import MANIFEST_NAME, folder_of, name_of
from shardstream.manifest.reader import Reader
from shardstream.manifest.shards import Source
from shardstream.storage.compression import split_suffix
from shardstream.storage.plain import Forward
from shardstream.storage.stored import as_file
from shardstream.workers.cores import usable_cores

_SEEKABLE = {
    "parquet": "Parquet can already be read from any row group",
    "files": "A corpus of whole files can already be read in any order",
}


def check_convertible(format: str | None) -> None:
    if format in _SEEKABLE:
        raise UsageError(
            "convert keeps a corpus's format, and only compresses it as seekable zstd. "
            f"{_SEEKABLE[format]}, and needs no converting. To change a format, use Dataset.write "
            "in Python."
        )


def convert(manifest: Manifest, folder: Folder) -> Manifest:
    """Every plain byte of the corpus, as seekable zstd."""
    if manifest.selection:
        raise UsageError(
            f"{manifest.path} is one part of a split, and convert copies whole files. Convert the "
            "corpus and split the copy, or give `shardstream split` the flag --export."
        )
    check_convertible(manifest.format.name)

    def copy(source: Source, path: Path) -> None:
        save(path, _compressed(_checked(manifest, source), "zstd"), "zstd")

    files = dict.fromkeys(range(manifest.file_count), "zstd")
    return _copy(manifest, folder, files, copy, "whole", manifest.records, {})


def export(manifest: Manifest, positions: Indices, folder: Folder) -> Manifest:
    """The records at these ascending positions. Compressed files become seekable zstd."""
    positions = np.ascontiguousarray(positions, np.int64)
    if not len(positions) or (np.diff(positions) <= 0).any():
        raise UsageError("Only one or more records, each once and in their order, can be exported.")
    format, reader = manifest.format, Reader(manifest)
    bounds = positions.searchsorted(manifest.file_starts)
    files = {
        number: "zstd" if manifest.file(number)[1] and format.name != "parquet" else None
        for number in np.flatnonzero(np.diff(bounds)).tolist()
    }

    def copy(source: Source, path: Path) -> None:
        chosen = positions[bounds[source.number] : bounds[source.number + 1]]
        compression = files[source.number]
        save(path, _compressed(_subset(reader, source, chosen), compression), compression)

    stamp = hashlib.sha256(positions.data).hexdigest()
    changed = _options_of_part(manifest, files)
    return _copy(manifest, folder, files, copy, stamp, len(positions), changed)


def _options_of_part(manifest: Manifest, files: Iterable[int]) -> dict[str, Any]:
    """What must change for some records of these files to be read as they are in the whole."""
    if manifest.format.name == "bin":
        return {"step": None}  # Its windows now lie end to end.
    if manifest.format.name != "csv":
        return {}
    # A part may lack the cell that made its column text, or that showed quote marks to be text.
    contexts = [manifest.notes(number).context for number in files]
    names = {name for context in contexts for name in context["names"]}
    texts = [path[0] for path, field in fields_of(manifest.spec) if field.dtype is str]
    quoted = {context["quoted"] for context in contexts}
    return {
        "as_text": [name for name in texts if name in names],
        "quoting": quoted.pop() if len(quoted) == 1 else None,
    }


def _copy(
    manifest: Manifest,
    folder: Folder,
    files: Mapping[int, str | None],
    copy: Callable[[Source, Path], None],
    stamp: str,
    records: int,
    changed: dict[str, Any],
) -> Manifest:
    """`files` gives the compression of each copy, and `changed` the options that differ."""
    inputs = [file.path for file in manifest.files]
    whole = manifest.format.name == "files"
    stems = [inputs[number] if whole else _plain_path(inputs[number]) for number in files]
    names = _names([stem + SUFFIXES[files[n]] for n, stem in zip(files, stems, strict=True)])

    def fill(draft: Path) -> None:
        for number, name in zip(files, names, strict=True):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            copy(Source(manifest, number), draft / name)
        with warnings.catch_warnings(action="ignore", category=ShardstreamWarning):
            copied = index(
                [draft / name for name in names],
                draft / MANIFEST_NAME,
                format=manifest.format.name,
                on_bad="skip" if manifest.bad_records else "error",
                **manifest.settings.options | changed,
            )
        check_count(copied, records)

    stamp = f"{manifest.digest}/{stamp}"
    return publish(folder, fill, stamp=stamp, sources=[manifest], names=names, replace=False)


def _plain_path(path: str) -> str:
    return folder_of(path) + split_suffix(name_of(path))[0]


def _names(paths: list[str]) -> list[str]:
    """The paths below their common folder, or numbered names if those would be listed otherwise."""
    common = folder_of(os.path.commonprefix(paths))  # noqa: RUF071
    names = [path.removeprefix(common) for path in paths]
    listed = not any(part[:1] in ("", ".") for name in names for part in name.split("/"))
    if listed and all(before < after for before, after in pairwise(names)):
        return names
    return [f"{number:07}-{name_of(path)}" for number, path in enumerate(paths)]


def _plain(source: Source) -> Any:
    return Forward(source.stored(), source.layers) if source.layers else source.stored()


def _checked(manifest: Manifest, source: Source) -> Iterator[memoryview]:
    """A file's plain bytes, each once."""
    plain, done = _plain(source), 0
    for number in manifest.shards_of(source.number):
        shard = manifest.shard(number, source.plain_size)
        yield source.check(shard, plain.read(shard.start, shard.stop))[done - shard.start :]
        done = max(done, shard.stop)


def _subset(reader: Reader, source: Source, positions: Indices) -> Iterable[bytes | memoryview]:
    """The plain bytes of a file that has only these records."""
    manifest, format = reader.manifest, reader.manifest.format
    shards = manifest.shard_starts.searchsorted(positions, "right")
    runs = np.split(positions, np.flatnonzero(np.diff(shards)) + 1)
    if isinstance(format, RecordFormat):
        head = bytes(_plain(source).read(0, HEAD_BYTES))
        start, _ = format.header(head, name_of(_plain_path(source.path)))
        return chain([head[:start]], subsets.records(format, source.context, map(reader.raw, runs)))
    if format.name == "files":
        return _checked(manifest, source)
    if format.name != "parquet":
        return subsets.arrays(format, len(positions), map(reader.read, runs))
    from shardstream.formats import parquet

    if source.touched or source.remote:
        deque(_checked(manifest, source), maxlen=0)
    rows = positions - manifest.file_starts[source.number]
    return parquet.subset(as_file(_plain(source), source.plain_size), rows)


def _compressed(parts: Iterable[bytes | memoryview], compression: str | None) -> Iterator[Frame]:
    """The next parts are compressed while one is read."""
    cores = usable_cores()
    ahead: deque[Future[list[Frame]]] = deque()
    with ThreadPoolExecutor(cores) as threads:
        for part in filter(None, parts):
            ahead.append(threads.submit(compress, part, compression))
            if len(ahead) > cores:
                yield from ahead.popleft().result()
        for frames in ahead:
            yield from frames.result()
