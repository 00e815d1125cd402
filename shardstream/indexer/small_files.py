"""Scanning many small files, where the work around each file costs more than its bytes do.

They are read together, and each is scanned in one step. Any that is not plain and faultless is left
to `Scanner.scan_file`, which gives the same index for the others.
"""

from collections.abc import Sequence

from shardstream import _core
from shardstream.errors import BadFileError
from shardstream.formats.interface import RecordFormat
from shardstream.indexer.compression_check import is_surely_plain
from shardstream.indexer.scan import LargeFile, Scanner, is_small
from shardstream.manifest.container import pack
from shardstream.manifest.entries import FileIndex, Notes, Shard
from shardstream.manifest.paths import name_of
from shardstream.storage.filesystem import File, is_url


def scan_group(scanner: Scanner, files: Sequence[File]) -> list[FileIndex | LargeFile]:
    """What `scanner.scan_file` gives for each of the files."""
    format = scanner.format
    if not isinstance(format, RecordFormat) or scanner.settings.layers(None):
        return list(map(scanner.scan_file, files))
    small = [file for file in files if is_small(file) and not is_url(file.path)]
    contents = zip(small, _core.read_files(small), strict=True)
    done = {file: index for file, data in contents if data and (index := _scan(format, file, data))}
    scanner.report(sum(file.size for file in done))
    return [done.get(file) or scanner.scan_file(file) for file in files]


def _scan(format: RecordFormat, file: File, data: bytes) -> FileIndex | None:
    """The index of a file that holds `data`, as one shard, or None if it needs more care."""
    name, view, size = name_of(file.path), memoryview(data), len(data)
    if not is_surely_plain(name, data):
        return None
    try:
        header = format.read_header(lambda start, stop: view[start:stop], name)
        scan = format.scan(view[header.start :], header.context, True)
        if scan.bad:
            return None
        survey = format.conclude(scan.survey, header.context)
    except BadFileError:
        return None
    offsets = (scan.starts + header.start if header.start else scan.starts).astype("<u4")
    shard = Shard(0, size, len(offsets), _core.crc32c(data), 0, 0, size)
    return FileIndex(
        file, None, size, [shard], offsets, [], pack(Notes(header.context, survey, []))
    )
