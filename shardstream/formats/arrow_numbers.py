"""A table's number columns: those at its top level that have one number in every row.

Wide tables consist of them, so they are handled together, by the kernels of `number_columns.h`.
An unpacked section has them interleaved, row by row. An Arrow file has them column by column.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardstream import _core
from shardstream.blocks.columns import Indices, offsets_of
from shardstream.blocks.spec import Field, Spec

_PART_BYTES = 512 << 10
"""How much is interleaved at a time: little enough to stay in the CPU cache until it is stored."""


class FieldGroups(NamedTuple):
    """A spec's fields in two groups: each number column's dtype, and every other field's spec."""

    numbers: dict[str, "np.dtype[Any]"]
    others: dict[str, Spec]

    @classmethod
    def of(cls, spec: Spec) -> "FieldGroups":
        assert isinstance(spec, dict)
        numbers, others = {}, {}
        for name, field in spec.items():
            if (
                isinstance(field, Field)
                and not (field.shape or field.nullable)
                and isinstance(field.dtype, np.dtype)
                and field.dtype.kind != "b"  # Arrow stores booleans as bits.
            ):
                numbers[name] = field.dtype
            else:
                others[name] = field
        return cls(numbers, others)

    @property
    def row_size(self) -> int:
        return sum(dtype.itemsize for dtype in self.numbers.values())

    def interleaved(self, arrays: list[Any], rows: int) -> Iterator[memoryview]:
        """The rows' bytes, given the number columns' Arrow arrays, in parts of a small size."""
        columns = [
            np.frombuffer(array.buffers()[1], dtype, rows, array.offset * dtype.itemsize)
            for array, dtype in zip(arrays, self.numbers.values(), strict=True)
        ]
        size = self.row_size
        step = _PART_BYTES // (size or 1) + 1
        for start in range(0, rows if columns else 0, step):
            count = min(step, rows - start)
            out = pa.allocate_buffer(count * size)
            _core.interleave_numbers(tuple(c[start : start + count] for c in columns), count, out)
            yield memoryview(out).cast("B")

    def addresses_in_rows(self, interleaved: Any, rows: int) -> Indices:
        """The kernels' `BatchNumbers` for an Arrow buffer of what `interleaved` made."""
        if not self.numbers:
            return np.zeros(1, np.int64)
        if interleaved.size < rows * self.row_size:
            raise pa.ArrowInvalid("its numbers are not the ones that were indexed.")
        widths = [dtype.itemsize for dtype in self.numbers.values()]
        return np.append(self.row_size, interleaved.address + offsets_of(widths[:-1]))

    def indices_in(self, schema: Any) -> Indices:
        """Where a schema has the number columns, after checking their types."""
        indices = list(map(schema.get_field_index, self.numbers))
        for index, dtype in zip(indices, self.numbers.values(), strict=True):
            if index < 0 or schema.field(index).type != pa.from_numpy_dtype(dtype):
                raise pa.ArrowInvalid("its numbers are not the ones that were indexed.")
        return np.array(indices, np.int64)


def addresses_in_columns(batch: Any, indices: Indices) -> Indices:
    """The kernels' `BatchNumbers` for these columns of a valid record batch, as it was read."""
    addresses = np.zeros(1 + len(indices), np.int64)
    if len(indices):
        _core.arrow_addresses(batch.__arrow_c_array__()[1], indices, addresses[1:])
    return addresses
