"""Stages that change fields column by column."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from shardstream.blocks.choosing import check_names, chosen_sequences, not_a_sequence, setting
from shardstream.blocks.columns import Allocate, Block, Nullable, Struct
from shardstream.blocks.destination import Destination, Room
from shardstream.blocks.joining import join, scatter
from shardstream.blocks.padding import Padding, filler
from shardstream.blocks.spec import Path, Spec, fields_of, label
from shardstream.blocks.structure import is_numeric, leaves, sequences, structured, unmixed
from shardstream.errors import ElementError, UnknownFieldError, UsageError
from shardstream.stages.base import Answers, Epoch, Request, Stage
from shardstream.stages.local import Piece, Transform

T = TypeVar("T")


class Columnar(Transform):
    def apply(self, block: Block, allocate: Allocate) -> Block:
        raise NotImplementedError

    def flow(
        self, pieces: Iterable[Piece], epoch: Epoch, allocate: Allocate = np.empty
    ) -> Iterator[Piece]:
        for piece in pieces:
            parts = self.by_halves(lambda block: self._by_forms(block, allocate), piece, epoch)
            yield from map(Piece._make, parts)

    def _by_forms(self, block: Block, allocate: Allocate) -> Block:
        blocks, places = unmixed(block)
        if len(blocks) == 1:
            return self.apply(structured(block), allocate)
        return scatter([self.apply(structured(part), np.empty) for part in blocks], places)

    def finish(self, request: Request, answers: Answers) -> Block:
        piece, allocate = Piece(answers[0][1], request.positions), request.destination.allocate
        return join([block for block, _ in self.flow([piece], request.epoch, allocate)])


class Naming(Columnar):
    """Changes which top-level fields there are, in blocks and in the spec alike."""

    def named(self, fields: Mapping[Any, T]) -> dict[Any, T]:
        raise NotImplementedError

    def apply(self, block: Block, allocate: Allocate) -> Block:
        fields = block.fields if isinstance(block, Struct) and block.kind is dict else {}
        return Struct(self.named(fields), len(block))

    @cached_property
    def spec(self) -> Spec | None:
        spec = self.input.spec
        if spec is None or getattr(spec, "dtype", None) is object:
            return None
        return self.named(spec if isinstance(spec, dict) else {})


def _require(names: Iterable[Any], fields: Collection[Any]) -> None:
    for name in names:
        if name not in fields:
            raise UnknownFieldError.among(name, fields)


class Select(Naming):
    names: tuple[Any, ...]

    @property
    def call(self) -> str:
        return f"select({', '.join(map(repr, self.names))})"

    def named(self, fields: Mapping[Any, T]) -> dict[Any, T]:
        _require(self.names, fields)
        return {name: fields[name] for name in self.names}

    def inward(self, destination: Destination) -> Destination:
        return destination

    def narrowed(self, names: Collection[Any]) -> Stage:
        return Select(self.input.narrowed(names), tuple(names))


class Rename(Naming):
    mapping: Mapping[Any, Any]

    @property
    def call(self) -> str:
        return f"rename({self.mapping})"

    def named(self, fields: Mapping[Any, T]) -> dict[Any, T]:
        _require(self.mapping, fields)
        names = [self.mapping.get(name, name) for name in fields]
        if len(set(names)) < len(names):
            twice = max(names, key=names.count)
            raise UsageError(f"{self.call} would give two fields the name {twice!r}.")
        return dict(zip(names, fields.values(), strict=True))


class Pad(Columnar):
    to: int | Mapping[Any, int]
    padding: Padding
    truncate: str | bool | None

    @property
    def call(self) -> str:
        return f"pad({self.to})"

    @cached_property
    def spec(self) -> Spec | None:
        spec = self.input.spec
        return spec and self.padding.spec(spec, self.to, lambda path, _: setting(self.to, path))

    def inward(self, destination: Destination) -> Destination:
        return Destination(destination.allocate, self._rooms)

    @cached_property
    def _rooms(self) -> dict[Path, Room]:
        """For the fields that are sure to be flat lists of numbers."""
        rooms, left = {}, self.padding.side == "left"
        for path, field in fields_of(self.input.spec or {}):
            length, value = setting(self.to, path), setting(self.padding.value, path, 0)
            if length and field.numeric and field.shape == (None,) and not field.nullable:
                with suppress(ElementError):  # It is raised again, with a record to blame.
                    fill = filler(value, np.dtype(field.dtype), path)
                    rooms[path] = Room(length, fill, left, self.truncate == "left")
        return rooms

    def apply(self, block: Block, allocate: Allocate) -> Block:
        check_names((path for path, _ in leaves(block)), self.to, *self.padding.options)
        chosen = chosen_sequences(block, self.to if isinstance(self.to, Mapping) else None)
        if not chosen:
            for path, leaf in leaves(block):
                if isinstance(leaf, Nullable) and is_numeric(sequences(leaf.values)):
                    raise not_a_sequence(path, leaf, "sequence of numbers")
            raise ElementError("pad found no sequence of numbers. Text must be tokenised first.")
        self._watch(block, chosen)
        targets = {path: (rows, setting(self.to, path)) for path, rows in chosen.items()}
        for path, (rows, length) in targets.items():
            if self.truncate or (longest := rows.lengths.max()) <= length:
                continue
            if self.truncate is False:
                raise ElementError(
                    f"With truncate=False, {label(path)} of length {longest} does not fit in "
                    f"{length}. Pad to more, filter it out, or pass truncate='right' or 'left'."
                )
            self.warn_once(
                f"{self.call} is cutting longer sequences on the right. Say so with "
                "truncate='right', or choose 'left' or False."
            )
        return self.padding.pad(block, targets, self.truncate == "left", allocate)

    def _watch(self, block: Block, chosen: Collection[Path]) -> None:
        """An empty list counts as numbers, which only another element can show to be wrong."""
        for path, _ in leaves(block):
            if self._padded.setdefault(path, path in chosen) != (path in chosen):
                self.warn_once(
                    f"{self.call} pads {label(path)} only in the elements where it is empty or "
                    f"holds numbers. To leave it alone, name the others: pad({{name: {self.to}}})."
                )

    @cached_property
    def _padded(self) -> dict[Path, bool]:
        return {}
