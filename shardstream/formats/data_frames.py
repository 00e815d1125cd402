"""Turning a pandas or Polars DataFrame, or an Arrow table, into a block.

It goes through the code that reads Parquet, so its values are what a file of it would give. The
block refers to none of those libraries, which a worker then need not import.
"""

from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Objects, Struct
from shardstream.blocks.concatenate import join
from shardstream.blocks.destination import ANYWHERE
from shardstream.blocks.spec import Spec
from shardstream.errors import BadFileError, MissingExtraError, UsageError

try:
    import pyarrow as pa

    from shardstream.formats import arrow_arrays, arrow_survey
    from shardstream.formats.arrow_gather import Gather, OpenSection
    from shardstream.formats.arrow_leaves import deserialised, leaves_of, serialised
    from shardstream.formats.arrow_numbers import FieldGroups
    from shardstream.formats.arrow_tables import UNNAMED_INDEX, range_index
except ImportError as error:
    raise MissingExtraError(
        'A DataFrame needs pyarrow: pip install "shardstream[parquet]".'
    ) from error


def block_and_spec(frame: Any) -> tuple[Block, Spec]:
    """A copy of the frame's rows, with a field for each column, and their spec."""
    try:
        table = _from_pandas(frame) if hasattr(frame, "iloc") else _from_arrow(frame)
        schema = pa.ipc.read_schema(
            pa.py_buffer(arrow_arrays.hide_extensions(table.schema.serialize().to_pybytes()))
        )
        batches = list(arrow_arrays.joined(_viewed(batch, schema) for batch in table.to_batches()))
        spec = arrow_survey.spec(arrow_survey.survey(schema, batches))
        parts = (part for batch in batches for part in arrow_arrays.split_if_huge(batch))
        blocks = [_block(part, spec) for part in parts if len(part)]
    except (BadFileError, pa.ArrowInvalid) as error:
        raise UsageError(f"from_arrays cannot take this table: {error}") from error
    empty = Struct({name: Objects([]) for name in table.column_names}, 0)
    return join(blocks or [empty]), spec


def _viewed(batch: Any, schema: Any) -> Any:
    """The batch with `schema`, in which extension types are only notes on plain types."""
    # Before version 26, pyarrow cannot view a tensor itself.
    stored = (getattr(column, "storage", column) for column in batch.columns)
    pairs = zip(stored, schema.types, strict=True)
    columns = [column if column.type == kind else column.view(kind) for column, kind in pairs]
    return pa.record_batch(columns, schema=schema)


def _block(batch: Any, spec: Spec) -> Block:
    """A record batch's rows, by way of the unpacked form that a Parquet section has."""
    unpacked = memoryview(b"".join(serialised(leaves_of(batch, spec), spec)))
    fields, rows = FieldGroups.of(spec), np.arange(len(batch))
    section = OpenSection(deserialised(unpacked, fields), fields)
    return Gather([section], np.zeros_like(rows), rows, ANYWHERE).block(spec)


def _from_arrow(frame: Any) -> Any:
    """An Arrow table or a Polars frame as a table, with any named index that pandas noted in it."""
    for name, dtype in zip(frame.columns, getattr(frame, "dtypes", ()), strict=False):
        if str(dtype) == "Object":  # Polars would give their addresses.
            raise UsageError(
                f"Column {name!r} holds Python objects, which Arrow has no type for. Give "
                "from_arrays a dict of lists, as from frame.to_dict(as_series=False)."
            )
    table = pa.table(frame)
    if (index := range_index(table.schema, len(table))) and index[0] != UNNAMED_INDEX:
        name, start, step = index
        return table.add_column(0, name, pa.array(start + step * np.arange(len(table))))
    return table


def _from_pandas(frame: Any) -> Any:
    """The frame's columns, after those levels of its index that are more than row numbers."""
    columns = []
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level).to_series()
        if name is None:
            name = "index" if frame.index.nlevels == 1 else f"level_{level}"
            if values.dtype.kind in "iu" or not len(values):
                continue
        # `set_index(drop=False)` leaves the same values in a column.
        if name not in frame.columns or not values.array.equals(frame[name].array):
            columns.append((name, values))
    columns += frame.items()
    return pa.table([_array(*pair) for pair in columns], [str(name) for name, _ in columns])


def _array(name: Any, series: Any) -> Any:
    """A pandas column in Arrow's form. Among NumPy's floats NaN stays, and elsewhere it is null."""
    kind = series.dtype.categories.dtype if series.dtype == "category" else series.dtype
    if kind.name.startswith("period"):  # Arrow would give only its number since 1970.
        series = series.astype(kind).dt.start_time
    if series.dtype == object:  # A NaN within a list is a number too.
        series = series.where(series.notna(), None)
    has_nan = isinstance(series.dtype, np.dtype) and series.dtype.kind in "fO"
    try:
        return pa.array(series, from_pandas=not has_nan)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise UsageError(
            f"Arrow has no one type for the values of column {name!r}: {error}. Convert it with "
            "astype, or give from_arrays a dict of lists, as from frame.to_dict('list')."
        ) from error
