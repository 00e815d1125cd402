"""Writing the files of one part, in each of the formats that `write` has."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from shardstream.blocks.columns import Block, Dense, Indices, Lists, Objects
from shardstream.blocks.structure import leaves, sequences, structured
from shardstream.export.shard_files import SUFFIXES, FrameWriter, compress
from shardstream.formats import encoders, megatron_index
from shardstream.manifest.paths import MANIFEST_NAME

Append: TypeAlias = Callable[[Block], str | None]
"""Adds a block to a part, and returns the part's schema so far. If it raises `ElementError` or
`UnlikeElements`, it has added nothing.
"""


@dataclass(frozen=True)
class FileKind(ABC):
    """A format with a compression. A file's path is a `stem` and one of the `suffixes`.

    Where the files of one result must agree in their types, a schema is those types as text.
    """

    format: str
    compression: str | None

    manifest_name = MANIFEST_NAME

    @property
    @abstractmethod
    def suffixes(self) -> tuple[str, ...]:
        """The suffix of the data file, and then that of any sidecar."""

    @property
    def label(self) -> str:
        """Text that is unique to this format and compression, which a result's recipe hashes."""
        return self.suffixes[0]

    @abstractmethod
    def create(self, stem: str) -> AbstractContextManager[Append]:
        """Creates a part's files, which are complete when the `with` block has ended."""

    def wider(self, first: str, second: str) -> str:
        """The schema that holds both. Raises `ElementError` if there is none."""
        raise NotImplementedError

    def widen(self, stem: str, schema: str) -> None:
        """Changes a part's files to have a `wider` schema."""
        raise NotImplementedError


class RecordFiles(FileKind):
    """Records end to end, in frames that are compressed one by one."""

    @property
    def suffixes(self) -> tuple[str, ...]:
        return (encoders.extension(self.format) + SUFFIXES[self.compression],)

    @contextmanager
    def create(self, stem: str) -> Iterator[Append]:
        with open(stem + self.suffixes[0], "xb") as file:
            frames = FrameWriter(file, self.compression)
            yield lambda block: frames.extend(
                compress(encoders.encode(block, self.format), self.compression)
            )
            frames.finish()


class MegatronFiles(FileKind):
    """Megatron's pair of files, with one document of one sequence for each element.

    The schema is the tokens' dtype. Python's empty lists have none.
    """

    suffixes = (".bin", ".idx")

    @contextmanager
    def create(self, stem: str) -> Iterator[Append]:
        """Writes the tokens as they come, and the index once all their lengths are known."""
        lengths = [np.empty(0, np.int64)]
        schema: str | None = None

        def append(block: Block) -> str | None:
            nonlocal schema
            with encoders.refusing(self.format):
                rows, tokens = _token_rows(block)
            if tokens.array.size or not tokens.native:
                schema = self.wider(schema or tokens.array.dtype.name, tokens.array.dtype.name)
                file.write(np.ascontiguousarray(tokens.array, _stored(schema)).data)
            lengths.append(rows.lengths)
            return schema

        with open(f"{stem}.bin", "xb") as file:
            yield append
        _write_index(stem, schema or "int32", np.concatenate(lengths))

    def wider(self, first: str, second: str) -> str:
        with encoders.refusing(self.format):
            if first != second:
                raise TypeError(f"some tokens are {first} and some {second}. Cast them with map")
            if first not in _TOKEN_DTYPES:
                raise TypeError(f"its dtype is {first}, and not one of {', '.join(_TOKEN_DTYPES)}")
        return first

    def widen(self, stem: str, schema: str) -> None:
        """Rewrites only the index, since a part whose dtype differs can have no tokens."""
        with open(f"{stem}.idx", "rb") as index:
            layout = megatron_index.Layout.read(index, os.path.getsize(index.name))
        _write_index(stem, schema, np.zeros(layout.sequences, np.int64))


_TOKEN_DTYPES = [d.name for d in map(np.dtype, megatron_index.DTYPES.values()) if d.kind != "f"]


def _stored(dtype: str) -> "np.dtype[np.generic]":
    return np.dtype(dtype).newbyteorder("<")


def _token_rows(block: Block) -> tuple[Lists, Dense]:
    """The one sequence that each element is or has, and all their values end to end."""
    columns = [column for _, column in leaves(structured(block))]
    if len(columns) != 1:
        raise TypeError(f"it has {len(columns)} fields, and not one. Keep the tokens with select")
    # A column that could hold nulls or other values has no form as sequences, but its values may.
    rows = sequences(columns[0]) or sequences(Objects(columns[0].elements()))
    if not (rows and isinstance(rows.items, Dense) and rows.items.array.ndim == 1):
        raise TypeError("it is not a flat sequence of integers")
    if rows.lengths.max() >= 1 << 31:
        raise ValueError("it has 2**31 tokens or more")
    return rows, rows.items


def _write_index(stem: str, dtype: str, lengths: Indices) -> None:
    with open(f"{stem}.idx", "wb") as index:
        bounds = np.arange(len(lengths) + 1)
        index.writelines(megatron_index.encode(_stored(dtype), lengths, bounds))
