"""`select`, `rename` and `pad`: stages that change whole columns, with no loop over elements."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from shardstream.blocks.columns import Allocate, Block, Nullable, Struct
from shardstream.blocks.concatenate import join, scatter
from shardstream.blocks.destination import Destination, PadTarget
from shardstream.blocks.field_options import not_a_sequence, option_for
from shardstream.blocks.padding import Length, Padding, cast_fill, per_axis
from shardstream.blocks.spec import Path, Spec, fields_of, label
from shardstream.blocks.structure import is_numeric, leaves, sequences, structured, unmixed
from shardstream.errors import ElementError, UnknownFieldError, UsageError
from shardstream.stages.base import Answers, Epoch, Request, Stage
from shardstream.stages.chain import OneToOne, Piece
from shardstream.stages.sequence_checks import SequenceChecks

T = TypeVar("T")


class Columnar(OneToOne):
    """A one-to-one stage that works on a block's columns. A subclass writes `call` and `apply`."""

    def apply(self, block: Block, allocate: Allocate) -> Block:
        """Transforms a block of elements of one structure. `allocate` makes any new arrays."""
        raise NotImplementedError

    def process(
        self, pieces: Iterable[Piece], epoch: Epoch, allocate: Allocate = np.empty
    ) -> Iterator[Piece]:
        work = partial(self._by_structure, allocate=allocate)
        for piece in pieces:
            yield from map(Piece._make, self.apply_or_bisect(work, piece, epoch))

    def _by_structure(self, block: Block, allocate: Allocate) -> Block:
        """Calls `apply` once for each structure of element in the block, and keeps their order."""
        blocks, rows = unmixed(block)
        if len(blocks) == 1:
            return self.apply(structured(block), allocate)
        return scatter([self.apply(structured(part), np.empty) for part in blocks], rows)

    def finish(self, request: Request, answers: Answers) -> Block:
        piece, allocate = Piece(answers[0][1], request.positions), request.destination.allocate
        return join([block for block, _ in self.process([piece], request.epoch, allocate)])


class FieldChange(Columnar):
    """A stage that drops or renames top-level fields. Elements that are not dicts have none."""

    def changed(self, fields: Mapping[Any, T]) -> dict[Any, T]:
        """The fields afterwards, whether they are a block's columns or the parts of a spec."""
        raise NotImplementedError

    @cached_property
    def spec(self) -> Spec | None:
        spec = self.input.spec
        if spec is None or getattr(spec, "dtype", None) is object:
            return None
        return self.changed(spec if isinstance(spec, dict) else {})

    def apply(self, block: Block, allocate: Allocate) -> Block:
        fields = block.fields if isinstance(block, Struct) and block.kind is dict else {}
        return Struct(self.changed(fields), len(block))


def _require(names: Iterable[Any], fields: Collection[Any]) -> None:
    for name in names:
        if name not in fields:
            raise UnknownFieldError.among(name, fields)


class Select(FieldChange):
    """`ds.select`, which keeps the named top-level fields, in the order of `names`."""

    names: tuple[Any, ...]

    @property
    def call(self) -> str:
        return f"select({', '.join(map(repr, self.names))})"

    def changed(self, fields: Mapping[Any, T]) -> dict[Any, T]:
        _require(self.names, fields)
        return {name: fields[name] for name in self.names}

    def input_destination(self, destination: Destination) -> Destination:
        return destination

    def with_fields(self, names: Collection[Any]) -> Stage:
        return Select(self.input.with_fields(names), tuple(names))


class Rename(FieldChange):
    """`ds.rename`. `mapping` has the new names of top-level fields, by their old names."""

    mapping: Mapping[Any, Any]

    @property
    def call(self) -> str:
        return f"rename({self.mapping})"

    def changed(self, fields: Mapping[Any, T]) -> dict[Any, T]:
        _require(self.mapping, fields)
        names = [self.mapping.get(name, name) for name in fields]
        if len(set(names)) < len(names):
            twice = max(names, key=names.count)
            raise UsageError(f"{self.call} would give two fields the name {twice!r}.")
        return dict(zip(names, fields.values(), strict=True))


class Pad(Columnar):
    """`ds.pad`, which pads or cuts sequences to the length `to`, or to a length for each field."""

    to: Length | Mapping[Any, Length]
    padding: Padding
    truncate: str | bool | None

    @property
    def call(self) -> str:
        return f"pad({self.to})"

    @cached_property
    def spec(self) -> Spec | None:
        def length(path: Path, number: int, _: int | None) -> int:
            return per_axis(option_for(self.to, path), number + 1)[number]

        spec = self.input.spec
        return spec and self.padding.spec(spec, self.to, length)

    def input_destination(self, destination: Destination) -> Destination:
        return Destination(destination.allocate, self._pad_targets)

    @cached_property
    def _pad_targets(self) -> dict[Path, PadTarget]:
        """How the decoder can pad the fields that are sure to be flat lists of numbers."""
        targets, left = {}, self.padding.side == "left"
        fields = dict(fields_of(self.input.spec or {}))
        for path in self.padding.mask_paths(fields):
            fields.pop(path, None)  # A stored mask is padded as its sequence is.
        for path, field in fields.items():
            length, value = option_for(self.to, path), option_for(self.padding.value, path, 0)
            flat = field.shape == (None,) and self.padding.axes(path) in ((0,), (-1,))
            if length and field.numeric and flat and not field.nullable:
                with suppress(ElementError):  # It is raised again, with the record's name.
                    fill = cast_fill(value, np.dtype(field.dtype), path)
                    targets[path] = PadTarget(length, fill, left, self.truncate == "left")
        return targets

    def apply(self, block: Block, allocate: Allocate) -> Block:
        """Chooses the sequences to pad, warns of likely mistakes, and pads them."""
        names = self.to if isinstance(self.to, Mapping) else None
        chosen = self.padding.chosen(block, names, *self.padding.options)
        if not chosen:
            for path, leaf in leaves(block):
                if isinstance(leaf, Nullable) and is_numeric(sequences(leaf.values)):
                    raise not_a_sequence(path, leaf, "sequence of numbers")
            raise ElementError("pad found no sequence of numbers. Text must be tokenised first.")
        targets = {path: (rows, option_for(self.to, path)) for path, rows in chosen.items()}
        if not self.truncate:
            for path, (rows, length) in targets.items():
                self._checks.check_truncation(path, self.padding.sizes(rows), length, self.truncate)
        if names is None and not self._warn_if_partly_padded(block, chosen):
            self._checks.check_irregular(block, chosen, "pad", self.padding.mask_paths(chosen))
        remedy = "Name the fields to pad, as in pad({{name: length}}), with or without {}."
        self._checks.check_padding(targets, self.padding, self.to, remedy)
        return self.padding.pad(block, targets, self.truncate == "left", allocate)

    @cached_property
    def _checks(self) -> SequenceChecks:
        return SequenceChecks(self.call, self.input.spec)

    def _warn_if_partly_padded(self, block: Block, chosen: Collection[Path]) -> bool:
        """Warns of a field that is padded in only some elements. Returns whether any has been.

        This happens because an empty list counts as a list of numbers, until another element shows
        that the field holds something else.
        """
        for path, _ in leaves(block):
            if self._padded.setdefault(path, path in chosen) != (path in chosen):
                self._padded[path] = None
                self._checks.warn(
                    f"pads {label(path)} only in the elements where it is empty or "
                    f"holds numbers. To leave it alone, name the others: pad({{name: {self.to}}})."
                )
        return None in self._padded.values()

    @cached_property
    def _padded(self) -> dict[Path, bool | None]:
        """For each field, whether it is padded, or None once it has been so in only some blocks."""
        return {}
