"""Keeping the dead rows of Delta, Iceberg and Hudi tables out of a corpus.

Such a table is a folder of Parquet files, with a log that says which of them still count. A Delta
table's log is followed. The other tables, and Delta tables whose files do not hold their rows as
they are, are refused.
"""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from shardstream.errors import BadFileError, MissingExtraError, MissingFileError
from shardstream.indexer.search import Search, as_on_disk, folders_above, name_some
from shardstream.manifest.container import MALFORMED
from shardstream.manifest.labels import Doubt, partition_of
from shardstream.manifest.paths import folder_of, name_of
from shardstream.storage.filesystem import is_url

_TABLE_FILES = (".parquet", ".orc", ".avro")
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_ICEBERG_METADATA = re.compile(r".*\.metadata\.json(\.gz)?")
# The features of Delta's protocol that change nothing here, or whose use `_live_files` looks for.
_KNOWN_FEATURES = {
    *("columnMapping", "deletionVectors", "v2Checkpoint"),
    *("timestampNtz", "vacuumProtocolCheck"),
}
_COPY_OUT = {
    "Delta": 'spark.read.format("delta").load(TABLE).write.parquet(FOLDER)',
    "Iceberg": "pyarrow.parquet.write_table(table.scan().to_arrow(), FILE) on a PyIceberg table",
    "Hudi": 'spark.read.format("hudi").load(TABLE).write.parquet(FOLDER)',
}


class _Unreadable(Exception):
    """The live rows of a table cannot be had by choosing files. The message says why."""


def keep_live_files(search: Search) -> None:
    """Passes over all but the live files of each table that the search reaches into, or raises."""
    dead: set[str] = set()
    search.pass_over("a table's log", lambda path: "/_delta_log/" in f"/{search.below(path)}")
    for table, (kind, paths) in _tables(search).items():
        try:
            live = _live_files(search, table, kind)
        except _Unreadable as cause:
            raise BadFileError(
                f"The {kind} table {table[:-1]} cannot be read in place, since {cause}, and its "
                f"files may hold deleted rows. {_copy_out(kind)}."
            ) from None
        root, absent = as_on_disk(search.root), live - set(map(as_on_disk, paths))
        if gone := [
            path for path in sorted(absent) if not search.pattern and path.startswith(root)
        ]:
            raise MissingFileError(
                f"The Delta table {table[:-1]} lacks {name_some(gone)}. Copy the table again."
            )
        dead.update(path for path in paths if as_on_disk(path) not in live)
    search.pass_over("not a live file of its Delta table", dead.__contains__)


def doubt_named_files(search: Search) -> None:
    """Warns of named files that may hold dead rows, as when a shell has expanded a pattern."""
    for table, (kind, paths) in _tables(search).items():
        try:
            live, remedy = _live_files(search, table, kind), "Open the table's folder"
        except _Unreadable:
            live, remedy = set(), _copy_out(kind)
        if dead := [path for path in paths if path not in live]:
            message = (
                f"{name_some(dead)} may hold rows that were deleted from the {kind} table "
                f"{table[:-1]}. {remedy}"
            )
            search.doubts.append(Doubt("dead_rows", message))


def _copy_out(kind: str) -> str:
    return f"Write the live rows to Parquet outside it, as with {_COPY_OUT[kind]}, and open that"


def _tables(search: Search) -> dict[str, tuple[str, list[str]]]:
    """The folder of each table that holds some of the files, with its kind and those files."""
    folders = folders_above(file.path for file in search.files if file.path.endswith(_TABLE_FILES))
    # A table is not looked for in each of a store's partitions, which may be very many.
    asked = [f for f in folders if not (search.pattern and is_url(f) and "=" in name_of(f[:-1]))]
    kinds = {folder: kind for folder in asked if (kind := _kind(search, folder, folders))}
    tables: dict[str, tuple[str, list[str]]] = {}
    for file in search.files if kinds else ():
        if table := max(folders_above([file.path]) & kinds.keys(), key=len, default=None):
            tables.setdefault(table, (kinds[table], []))[1].append(file.path)
    return tables


def _kind(search: Search, folder: str, with_data: set[str]) -> str | None:
    """The kind of table that `folder` is, if it is one."""
    if search.has_folder(folder + ".hoodie"):
        return "Hudi"
    if search.has_folder(folder + "_delta_log"):
        return "Delta"
    if folder + "data/" in with_data and search.has_folder(metadata := folder + "metadata"):
        names = (name_of(file.path) for file in search.storage[folder].walk(metadata))
        return "Iceberg" if any(map(_ICEBERG_METADATA.fullmatch, names)) else None
    return None


def _live_files(search: Search, table: str, kind: str) -> set[str]:
    """The paths of the files in a table's latest version. Raises `_Unreadable` if they won't do."""
    if kind != "Delta":
        raise _Unreadable("shardstream does not read its log")
    live: dict[str, Any] = {}
    latest: dict[str, Any] = {"protocol": {}, "metaData": {}}
    try:
        for actions in _delta_log(search, table + "_delta_log"):
            # One commit may remove a file and add it again, in either order.
            for removed in filter(None, (action.get("remove") for action in actions)):
                live.pop(unquote(removed["path"]), None)
            for action in actions:
                latest |= {key: value for key, value in action.items() if value}
                if added := action.get("add"):
                    live[unquote(added["path"])] = added
        _check_plain(live, latest)
        schema = json.loads(latest["metaData"].get("schemaString", '{"fields": []}'))
        search.text_partitions |= {f["name"] for f in schema["fields"] if f["type"] == "string"}
    except MALFORMED as error:
        raise _Unreadable(f"its log is damaged ({type(error).__name__}: {error})") from None
    return {as_on_disk(table) + path for path in live}


def _check_plain(live: dict[str, Any], latest: dict[str, Any]) -> None:
    """Raises unless a Delta table's rows are just those of its `live` files and their folders.

    `latest` has the last action of each kind in the log.
    """
    settings = dict(latest["metaData"].get("configuration") or {})
    columns = set(latest["metaData"].get("partitionColumns") or ())
    used = set(latest["protocol"].get("readerFeatures") or ()) - _KNOWN_FEATURES
    signs = {
        "deletion vectors": any(added.get("deletionVector") for added in live.values()),
        "column mapping": settings.get("delta.columnMapping.mode", "none") != "none",
        "sidecar checkpoints": "sidecar" in latest,
        "files outside its folder": any(re.match(r"/|\w+:/", path) for path in live),
        "partitions without folders": any(columns - partition_of(path).keys() for path in live),
    }
    if used := used | {feature for feature, seen in signs.items() if seen}:
        raise _Unreadable(f"it uses {', '.join(sorted(used))}")


def _delta_log(search: Search, log: str) -> Iterator[list[dict[str, Any]]]:
    """Yields the actions of the last whole checkpoint, and then those of each later commit."""
    commits: dict[int, str] = {}
    checkpoints: dict[tuple[int, int], list[str]] = defaultdict(list)
    for path in (f.path for f in search.storage[log].walk(log) if folder_of(f.path) == f"{log}/"):
        if match := _COMMIT.fullmatch(name_of(path)):
            commits[int(match[1])] = path
        elif match := _CHECKPOINT.fullmatch(name_of(path)):
            checkpoints[int(match[1]), int(match[2] or 1)].append(path)
    whole = [key for key, parts in checkpoints.items() if len(parts) == key[1]]
    version, count = max(whole, default=(-1, 0))
    later = sorted(number for number in commits if number > version)
    if not (whole or later) or later != list(range(version + 1, version + 1 + len(later))):
        raise _Unreadable("its log lacks some versions")
    yield [row for path in checkpoints[version, count] for row in _checkpoint(search.read(path))]
    for number in later:
        lines = search.read(commits[number]).splitlines()
        yield [json.loads(line) for line in lines if line.strip()]


def _checkpoint(data: bytes) -> list[dict[str, Any]]:
    """The actions in a checkpoint, without the statistics of its files, which are large."""
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise MissingExtraError(
            'A Delta table needs pyarrow: pip install "shardstream[parquet]".'
        ) from None
    columns = ["add.path", "add.deletionVector", "metaData", "protocol", "sidecar"]
    try:
        actions: list[dict[str, Any]] = ParquetFile(io.BytesIO(data)).read(columns).to_pylist()
    except OSError as error:  # pyarrow's error for damaged pages.
        raise ValueError(error) from None
    return actions
