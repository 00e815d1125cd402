"""Writing parts as Parquet. A schema is Arrow's own, serialised and in base64."""

import base64
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from shardstream.blocks.columns import Block
from shardstream.errors import MissingExtraError
from shardstream.export.part_files import Append, FileKind
from shardstream.formats.encoders import refusing
from shardstream.manifest.paths import PARQUET_MANIFEST_NAME

try:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile, ParquetWriter

    from shardstream.formats.arrow_encoder import table_of, widened, wider
except ImportError as error:
    raise MissingExtraError('Parquet needs pyarrow: pip install "shardstream[parquet]".') from error

_ROW_GROUP_BYTES = 16 << 20


class ParquetFiles(FileKind):
    """One Parquet file for each part, with its pages compressed."""

    suffixes = (".parquet",)
    manifest_name = PARQUET_MANIFEST_NAME

    @property
    def label(self) -> str:
        return f".parquet, {self.compression}"

    @contextmanager
    def create(self, stem: str) -> Iterator[Append]:
        with closing(_Writer(f"{stem}.parquet", self.compression)) as writer:
            yield writer.append
            writer.flush()

    def wider(self, first: str, second: str) -> str:
        with refusing(self.format):
            return _as_text(wider(_from_text(first), _from_text(second)))

    def widen(self, stem: str, schema: str) -> None:
        with closing(_Writer(f"{stem}.parquet", self.compression)) as writer:
            writer.begin(_from_text(schema))


class _Writer:
    """Writes a file in row groups. If later rows need wider types, it writes the file again."""

    def __init__(self, path: str, compression: str | None) -> None:
        self._path, self._compression = path, compression
        self._schema = pa.schema([])
        self._pending: list[Any] = []
        self._file: Any = None

    def append(self, block: Block) -> str:
        with refusing("parquet"):
            table = table_of(block)
            schema = wider(self._schema, table.schema)
            self._pending = [widened(rows, schema) for rows in (*self._pending, table)]
        self._schema = schema
        if sum(rows.nbytes for rows in self._pending) >= _ROW_GROUP_BYTES:
            self.flush()
        return _as_text(schema)

    def flush(self) -> None:
        """Writes the pending rows as a row group."""
        if self._file is None or self._file.schema != self._schema:
            self.begin(self._schema)
        if self._pending:
            self._file.write_table(pa.concat_tables(self._pending))
        self._pending = []

    def begin(self, schema: Any) -> None:
        """Starts the file with this schema, and with any rows that it has already."""
        self.close()
        earlier = f"{self._path}.earlier"
        if has_rows := os.path.exists(self._path):
            os.rename(self._path, earlier)
        with refusing("parquet"):
            compression = self._compression or "none"
            self._file = ParquetWriter(self._path, schema, compression=compression)
            if has_rows:
                with ParquetFile(earlier) as file:
                    for number in range(file.num_row_groups):
                        self._file.write_table(widened(file.read_row_group(number), schema))
                os.unlink(earlier)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _as_text(schema: Any) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _from_text(schema: str) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema)))
