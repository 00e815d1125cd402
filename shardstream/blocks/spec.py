"""Specs: the field names, dtypes and shapes that every element of a dataset has."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np


@dataclass(frozen=True)
class Lengths:
    """The spread of a sequence's lengths.

    `histogram[k]` counts the lengths of `k` bits: 0, 1, 2-3, 4-7 and so on.
    """

    shortest: int
    longest: int
    total: int
    histogram: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Field:
    """One leaf of an element.

    `dtype` is a NumPy dtype, or `str`, `bytes` or `object`. `None` in `shape` is an axis whose
    length varies. A `nullable` field is null or absent in some element.

    >>> field = ss.from_arrays({"x": np.zeros((5, 3), np.float32)}).spec["x"]
    >>> field.dtype, field.shape, field.nullable
    (dtype('float32'), (3,), False)
    """

    dtype: "np.dtype[Any] | type"
    shape: tuple[int | None, ...] = ()
    nullable: bool = False
    lengths: Lengths | None = field(default=None, compare=False)

    @property
    def numeric(self) -> bool:
        """Whether its values are numbers or booleans.

        >>> ss.from_arrays([0.5]).spec.numeric
        True
        """
        return isinstance(self.dtype, np.dtype) and self.dtype.kind in "biufc"

    def __repr__(self) -> str:
        text = self.dtype.__name__ if isinstance(self.dtype, type) else str(self.dtype)
        if self.shape:
            text += f"[{', '.join('?' if size is None else str(size) for size in self.shape)}]"
        return f"{text} | None" if self.nullable else text


Spec: TypeAlias = Field | dict[Any, "Spec"] | tuple["Spec", ...]
Path: TypeAlias = tuple[Any, ...]
"""The keys that lead from an element to one of its leaves."""


def fields_of(spec: Spec, path: Path = ()) -> Iterator[tuple[Path, Field]]:
    """Yields every leaf of a spec, with its path."""
    if isinstance(spec, Field):
        yield path, spec
        return
    for key, child in spec.items() if isinstance(spec, dict) else enumerate(spec):
        yield from fields_of(child, (*path, key))


def map_fields(change: Callable[[Path, Field], Spec], spec: Spec, path: Path = ()) -> Spec:
    """Rebuilds a spec with each leaf replaced by `change(path, leaf)`."""
    if isinstance(spec, Field):
        return change(path, spec)
    if isinstance(spec, dict):
        return {key: map_fields(change, child, (*path, key)) for key, child in spec.items()}
    return tuple(map_fields(change, child, (*path, key)) for key, child in enumerate(spec))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def label(path: Path) -> str:
    """Names a field for an error message: "field 'a.b'", or "the element" for an empty path."""
    return f"field {dotted(path)!r}" if path else "the element"
