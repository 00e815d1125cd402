"""Sources whose elements the user holds. They return copies, which a function may change."""

from collections.abc import Collection, Hashable, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any

from shardstream.blocks.columns import Block, Dense, Objects, Struct
from shardstream.blocks.concatenate import join
from shardstream.blocks.hashing import content_key
from shardstream.blocks.infer_spec import spec_of_block
from shardstream.blocks.lazy_arrays import LazyArray, lazy_array, sample_positions
from shardstream.blocks.ownership import copy_objects, owning_caller
from shardstream.blocks.spec import Field, Spec
from shardstream.blocks.structure import from_batch, leaves, map_leaves
from shardstream.blocks.values import numbers
from shardstream.stages.base import Answers, Request, Stage, StageFlag

_SMALL_PART_BYTES = 1 << 18
_SMALL_PART_ITEMS = 1 << 12


class Items(Stage):
    """`ss.from_items`: the items of anything that has `__len__` and `__getitem__`."""

    items: Sequence[Any]

    @property
    def is_builtin(self) -> bool:
        """Whether the sequence is a built-in one, so that indexing it runs no user's code."""
        return type(self.items) in (list, tuple, range)

    @property
    def call(self) -> str:
        return f"from_items({type(self.items).__name__})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        positions = sample_positions(len(self.items)).tolist() if self.is_builtin else []
        return "items", len(self.items), content_key([self.items[p] for p in positions])

    @property
    def own_flags(self) -> StageFlag:
        return StageFlag(0) if self.is_builtin else StageFlag.USER

    @cached_property
    def length(self) -> int | None:
        return len(self.items)

    def finish(self, request: Request, answers: Answers) -> Block:
        items = self.items
        if isinstance(items, range) and max(abs(items.start), abs(items.stop)) < 1 << 62:
            return Dense(request.positions * items.step + items.start, native=True)
        values, call = [], owning_caller(set())
        for position in request.positions.tolist():
            try:
                values.append(call(items.__getitem__, position))
            except Exception as error:
                error.add_note(f"In {self.call}, on item {position}.")
                raise
        return Objects(values)


class _BlockRows(Stage):
    """The base of the sources whose elements are the rows of one block."""

    block: Block

    @cached_property
    def length(self) -> int | None:
        return len(self.block)

    @cached_property
    def element_bytes(self) -> float | None:
        return self.block.nbytes / max(len(self.block), 1)

    def finish(self, request: Request, answers: Answers) -> Block:
        return copy_objects(self.block.take(request.positions))


class Arrays(_BlockRows):
    """`ss.from_arrays` and `ss.partition`, for arrays and lists that are in memory."""

    name: str = "from_arrays"

    @property
    def call(self) -> str:
        return f"{self.name}()"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return _order_key(self.block)

    @cached_property
    def spec(self) -> Spec | None:
        return spec_of_block(self.block)


class Table(_BlockRows):
    """`ss.from_arrays` of a DataFrame or of lazy arrays. It takes only the fields that are needed.

    `key` is the order key of all the fields, which stays when some are left out.
    """

    spec: Spec | None
    key: tuple[Any, ...]

    call = "from_arrays()"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return self.key

    def with_fields(self, names: Collection[Any]) -> Stage:
        if not (isinstance(self.spec, dict) and isinstance(self.block, Struct)):
            return self
        kept = {name: column for name, column in self.block.fields.items() if name in names}
        spec = {name: self.spec[name] for name in kept}
        return self.replace(block=Struct(kept, len(self.block)), spec=spec)


def arrays_source(structure: Any) -> Stage:
    """The stage for `ss.from_arrays`."""
    if _is_frame(structure):
        from shardstream.formats.data_frames import block_and_spec

        block, spec = block_and_spec(structure)
        return Table(block, spec, _order_key(block))
    block = columns_of(structure, lazily=True)
    if any(isinstance(leaf, LazyArray) for _, leaf in leaves(block)):
        return Table(block, _lazy_spec(block), _order_key(block))
    return Arrays(block)


def columns_of(structure: Any, lazily: bool = False) -> Block:
    """The structure as a block. Evenly nested lists of numbers become arrays, to get a shape.

    With `lazily`, the rows of h5py and Zarr arrays are left unread.
    """

    def special(value: Any) -> Block | None:
        if _is_frame(value):
            from shardstream.formats.data_frames import block_and_spec

            return block_and_spec(value)[0]
        return lazy_array(value) if lazily else None

    def column(_: Any, leaf: Block) -> Block:
        array = numbers(leaf.values) if isinstance(leaf, Objects) and not leaf.opaque else None
        return leaf if array is None else Dense(array)

    block = from_batch(structure, special)
    return map_leaves(column, block, len(block))


def _is_frame(value: Any) -> bool:
    """Whether it is a DataFrame or an Arrow table."""
    cls = type(value)
    return hasattr(cls, "columns") and (hasattr(cls, "__arrow_c_stream__") or hasattr(cls, "iloc"))


def _order_key(block: Block) -> tuple[Any, ...]:
    return "arrays", len(block), content_key(block.take(sample_positions(len(block))).elements())


def _lazy_spec(block: Block) -> Spec:
    """As `spec_of_block`, but it reads only a few rows of a lazy array."""
    if isinstance(block, Struct):
        fields = {name: _lazy_spec(column) for name, column in block.fields.items()}
        return fields if block.kind is dict else tuple(fields.values())
    if not isinstance(block, LazyArray):
        return spec_of_block(block)
    spec = spec_of_block(block.take(sample_positions(len(block))))
    if isinstance(spec, Field) and spec.numeric and block.array.dtype.hasobject:
        return Field(spec.dtype, (*spec.shape[:-1], None))  # HDF5's sequences of varying length.
    return spec


def coalesced(parts: Sequence[Stage]) -> list[Stage]:
    """The parts of a concat, with neighbouring small in-memory sources merged into one.

    A request then does not pay a fixed cost for each of thousands of tiny parts.
    """

    def merge_key(part: Any) -> Hashable:
        if isinstance(part, Items) and part.is_builtin and len(part.items) <= _SMALL_PART_ITEMS:
            return Items
        if isinstance(part, Arrays) and part.block.nbytes <= _SMALL_PART_BYTES:
            return repr(part.spec)
        return None

    merged: list[Stage] = []
    for key, neighbours in groupby(parts, merge_key):
        members: list[Any] = list(neighbours)
        if key is None or len(members) == 1:
            merged += members
        elif key is Items:
            merged.append(Items(list(chain.from_iterable(part.items for part in members))))
        else:
            merged.append(Arrays(join([part.block for part in members])))
    return merged
