"""The stages that reduce each element to its keys, for a pass such as a split's or `column`'s."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from shardstream.blocks.columns import Block, Dense, Objects, Struct
from shardstream.blocks.equal_keys import key_digest
from shardstream.blocks.field_options import check_names
from shardstream.blocks.hashing import key_hash
from shardstream.blocks.ownership import copy_value
from shardstream.blocks.spec import fields_of
from shardstream.errors import UnknownFieldError, UsageError
from shardstream.stages.base import Epoch, Stage, StageFlag, walk
from shardstream.stages.chain import OneToOne, Piece
from shardstream.stages.ordering import Shuffle


class Keys(OneToOne):
    """Replaces each element by its values for `keys`, in the form that a subclass gives them."""

    keys: Sequence[Any]
    """Each key is a function, a field's name, or a list of names."""

    @classmethod
    def over(cls, stage: Stage, keys: Sequence[Any]) -> Self:
        """The keys of `stage`. Where it can, it decodes only the fields that they name."""
        names = [n for key in keys for n in (key if isinstance(key, list | tuple) else [key])]
        if isinstance(stage.spec, dict) and not any(map(callable, names)):
            tops = dict.fromkeys(n if n in stage.spec else str(n).partition(".")[0] for n in names)
            check_names((path for path, _ in fields_of(stage.spec)), list(tops))
            if not _shuffles_stream(stage):
                stage = stage.with_fields(list(tops))
        return cls(stage, keys)

    def row(self, values: list[Any]) -> Any:
        """What is kept of one element's values."""
        raise NotImplementedError

    def block(self, rows: list[Any]) -> Block:
        """The block that holds what `row` gave for each element."""
        raise NotImplementedError

    @property
    def own_flags(self) -> StageFlag:
        return StageFlag.USER if any(map(callable, self.keys)) else StageFlag(0)

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for block, positions in pieces:
            rows: list[Any] = []
            try:
                for element in block:
                    rows.append(self.row([_value(element, key) for key in self.keys]))
            except Exception as error:
                self.annotate_error(error, positions[len(rows)], epoch)
                raise
            yield Piece(self.block(rows), positions)


class SplitKeys(Keys):
    """Gives a 64-bit hash for each of the keys that a split goes by."""

    call = "the key of a split"

    def row(self, values: list[Any]) -> list[int]:
        return list(map(key_hash, values))

    def block(self, rows: list[list[int]]) -> Block:
        return Dense(np.array(rows, np.uint64))


class UniqueKeys(Keys):
    """Gives one 128-bit hash, as two words."""

    call = "the key of unique or sliding"

    def row(self, values: list[Any]) -> bytes:
        return key_digest(values[0])

    def block(self, rows: list[bytes]) -> Block:
        return Dense(np.frombuffer(b"".join(rows), np.uint64).reshape(-1, 2))


class Column(Keys):
    """Gives the value of its one key as it is."""

    call = "column"

    def row(self, values: list[Any]) -> Any:
        return copy_value(values[0])

    def block(self, rows: list[Any]) -> Block:
        return Objects(rows)

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        (key,) = self.keys
        for piece in pieces:
            if isinstance(piece.block, Struct) and not callable(key) and key in piece.block.fields:
                yield piece._replace(block=piece.block.fields[key])
            else:
                yield from super().process([piece], epoch)


def check_key(caller: str, key: Any) -> None:
    """Raises, naming the method or option `caller`, unless `Keys` can take `key`."""
    names = key if isinstance(key, list | tuple) else [key]
    if not (callable(key) or (names and all(isinstance(name, str | int) for name in names))):
        raise UsageError(f"{caller} takes a field, a list of fields or a function, not {key!r}.")


def _shuffles_stream(stage: Stage) -> bool:
    """Whether the pipeline shuffles a stream, whose order would change if fields were left out.

    The windows of such a shuffle end at a number of bytes, so smaller elements give other windows.
    """
    return any(isinstance(inner, Shuffle) and inner.length is None for inner in walk(stage))


def _value(element: Any, key: Any) -> Any:
    """An element's value for one key. A dotted name reaches into nested fields."""
    if callable(key):
        return key(element)
    if isinstance(key, list | tuple):
        return [_value(element, name) for name in key]
    fields = dict(enumerate(element)) if isinstance(element, tuple) else element
    if isinstance(fields, Mapping):
        if key in fields:
            return fields[key]
        outer, _, inner = str(key).partition(".")
        if inner and outer in fields:
            return _value(fields[outer], inner)
    raise UnknownFieldError.among(key, fields if isinstance(fields, Mapping) else ())
