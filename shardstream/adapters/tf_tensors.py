"""Turning a batch into the TensorFlow tensors that an `element_spec` describes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from shardstream.blocks.columns import Array, Indices, offsets_of
from shardstream.blocks.ragged import Ragged
from shardstream.blocks.spec import Path, label
from shardstream.errors import ElementError

_REMEDY = "Make the batches alike, or give as_dataset an element_spec= that suits them all."


def map_leaves(change: Callable[[Path, Any], Any], batch: Any, path: Path = ()) -> Any:
    """Rebuilds a batch's dicts and tuples, with each leaf replaced by `change(path, leaf)`."""
    if isinstance(batch, Mapping):
        return {key: map_leaves(change, item, (*path, key)) for key, item in batch.items()}
    if isinstance(batch, tuple):
        items = (map_leaves(change, item, (*path, key)) for key, item in enumerate(batch))
        return getattr(batch, "_make", tuple)(items)
    return change(path, batch)


def flattened(path: Path, leaf: Any) -> tuple[Array, list[Indices]]:
    """A leaf's values as one array, and the offsets of its rows on each ragged axis.

    A list of lists or of arrays is ragged. Strings and bytes come in an array of objects, since
    NumPy's own string types drop trailing zero bytes.
    """
    splits = []
    while isinstance(leaf, list) and leaf and all(map(_is_sequence, leaf)):
        splits.append(offsets_of(np.array(list(map(len, leaf)))))
        if all(isinstance(row, np.ndarray) for row in leaf) and _are_alike(leaf):
            leaf = np.concatenate(leaf)
        else:
            leaf = [item for row in leaf for item in row]
    if isinstance(leaf, Ragged):
        return np.asarray(leaf.values), [*splits, np.asarray(leaf.offsets, np.int64)]
    items = leaf if isinstance(leaf, list) else [leaf]
    is_text = any(isinstance(item, str | bytes) for item in items)
    values = np.asarray(leaf, object if is_text else None if items else bool)  # bool yields to any.
    if values.dtype.kind not in "biufc":
        for item in values.flat:
            if not isinstance(item, str | bytes):
                raise ElementError(
                    f"TensorFlow has no tensor for {label(path)}, which holds "
                    f"{'None' if item is None else type(item).__name__}. Leave it out with select, "
                    "or make it all numbers or all strings with map or open's defaults=."
                )
        values = values.astype(object)
    return values, splits


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | Ragged) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _are_alike(arrays: list[Array]) -> bool:
    return len({array.shape[1:] for array in arrays}) == 1


def tensors_of(batch: Any, signature: Any) -> Any:
    """The batch as tensors that own their memory. It raises if they do not fit the signature."""
    specs: dict[Path, Any] = {}
    map_leaves(specs.__setitem__, signature)

    def tensor(path: Path, leaf: Any) -> Any:
        if path not in specs:
            raise ElementError(f"A batch has {label(path)}, and element_spec has not. {_REMEDY}")
        return _tensor(path, leaf, specs.pop(path))

    tensors = map_leaves(tensor, batch)
    if specs:
        raise ElementError(f"A batch lacks {label(next(iter(specs)))} of element_spec. {_REMEDY}")
    return tensors


def _tensor(path: Path, leaf: Any, spec: Any) -> Any:
    """One leaf as a tensor of the spec's dtype, provided that none of its values changes."""
    values, splits = flattened(path, leaf)
    dtype = np.dtype(spec.dtype.as_numpy_dtype)
    if values.size and (values.dtype.hasobject != dtype.hasobject or _would_change(values, dtype)):
        found = "strings" if values.dtype.hasobject else values.dtype
        raise ElementError(f"A batch has {found} in {label(path)}, not {spec}. {_REMEDY}")
    values, splits = _with_ragged_axes(values, splits, getattr(spec, "ragged_rank", 0))
    tensor = tf.constant(values.astype(dtype), spec.dtype)  # A copy: shared memory is reused.
    if splits:
        tensor = tf.RaggedTensor.from_nested_row_splits(tensor, splits, validate=False)
    if not spec.is_compatible_with(tensor):
        found = f"{'ragged ' if splits else ''}shape {tensor.shape}"
        raise ElementError(f"A batch has the {found} in {label(path)}, not {spec}. {_REMEDY}")
    return tensor


def _with_ragged_axes(
    values: Array, splits: list[Indices], count: int
) -> tuple[Array, list[Indices]]:
    """The same values with `count` ragged axes, as far as rows of one length allow it."""
    while len(splits) < count and values.ndim > 1:
        rows, length, *rest = values.shape
        splits = [*splits, offsets_of([length] * rows)]
        values = values.reshape(rows * length, *rest)
    while len(splits) > count and len(lengths := np.unique(np.diff(splits[-1]))) == 1:
        values = values.reshape(len(splits[-1]) - 1, lengths[0], *values.shape[1:])
        splits = splits[:-1]
    return values, splits


def _would_change(values: Array, dtype: np.dtype[Any]) -> bool:
    if values.dtype == dtype:
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        return not np.array_equal(values.astype(dtype), values, equal_nan=True)
