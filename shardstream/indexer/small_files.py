"""Scanning many small files, where the work around each file costs more than its bytes do.

They are read together, and each is scanned in one step. Any that is not plain and faultless is left
to `Scanner.scan_file`. The manifest is the same whichever of the two scans a file.
"""

from collections.abc import Sequence
from itertools import groupby, repeat
from typing import TypeAlias

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Indices
from shardstream.errors import BadFileError
from shardstream.formats.interface import Context, RecordFormat, Survey
from shardstream.indexer.compression_check import is_surely_plain
from shardstream.indexer.scan import LargeFile, Scanner, is_small
from shardstream.manifest.container import packer
from shardstream.manifest.entries import FileIndex, SmallFiles
from shardstream.manifest.paths import name_of
from shardstream.storage.filesystem import File, is_url

_Scanned: TypeAlias = tuple[File, int, Context, Survey, Indices]
"""A file, its checksum, its context and survey, and its records' offsets."""


def scan_group(scanner: Scanner, files: Sequence[File]) -> list[SmallFiles | FileIndex | LargeFile]:
    """Scans the files in order. Those that `SmallFiles` cannot hold get a `scanner.scan_file`."""
    format = scanner.format
    if not isinstance(format, RecordFormat) or scanner.settings.layers(None):
        return list(map(scanner.scan_file, files))
    small = [file for file in files if is_small(file) and not is_url(file.path)]
    contents = zip(small, _core.read_files(small), strict=True)
    done = {file: one for file, data in contents if data and (one := _scan(format, file, data))}
    scanner.report(sum(file.size for file in done))
    scans: list[SmallFiles | FileIndex | LargeFile] = []
    for is_done, run in groupby(files, done.__contains__):
        if is_done:
            scans.append(_by_column(format, [done[file] for file in run]))
        else:
            scans += map(scanner.scan_file, run)
    return scans


def _scan(format: RecordFormat, file: File, data: bytes) -> _Scanned | None:
    """Scans a file that holds `data`, or returns None if it needs more care."""
    name, view = name_of(file.path), memoryview(data)
    if not is_surely_plain(name, data):
        return None
    try:
        first, context = format.read_header(lambda start, stop: view[start:stop], name)
        scan = format.scan(view[first:], context, True)
        if scan.bad:
            return None
        survey = format.conclude(scan.survey, context)
    except BadFileError:
        return None
    return file, _core.crc32c(data), context, survey, scan.starts + first if first else scan.starts


def _by_column(format: RecordFormat, scanned: list[_Scanned]) -> SmallFiles:
    files, checksums, contexts, surveys, starts = map(list, zip(*scanned, strict=True))
    notes = list(map(packer(), zip(contexts, surveys, repeat([]))))  # Each is a `Notes`.
    records, offsets = list(map(len, starts)), np.concatenate(starts).astype("<u4")
    survey = format.merge(surveys) if len(surveys) > 1 else surveys[0]
    return SmallFiles(files, records, checksums, notes, survey, offsets)
