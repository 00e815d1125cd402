"""Checks the arguments that `pad`, `padded_batch` and `bucket_batch` share."""

from collections.abc import Mapping
from typing import Any

from shardstream.arguments import one_of, whole
from shardstream.blocks.axes import Axes, AxisPadding
from shardstream.blocks.padding import Length, Padding
from shardstream.errors import UsageError
from shardstream.stages.batching import ToLongest
from shardstream.stages.sequence_checks import SequenceChecks


def padding_of(value: Any, side: str, mask: Any, axis: Any) -> Padding:
    """Checks how the user wants sequences padded, and returns those options as one object."""
    if isinstance(mask, str):
        raise UsageError(f"To name a mask, say whose it is, as in mask={{'input_ids': {mask!r}}}.")
    one_of("side", side, "right", "left")
    if isinstance(axis, Mapping):
        return AxisPadding(value, side, mask, {name: _axes(own) for name, own in axis.items()})
    axes = _axes(axis)
    return Padding(value, side, mask) if axes == (0,) else AxisPadding(value, side, mask, axes)


def _axes(axis: Any) -> Axes:
    several = axis if isinstance(axis, tuple | list) and axis else [axis]
    axes = tuple(whole("axis", one, None) for one in several)
    if len(set(axes)) < len(axes):
        raise UsageError(f"axis={axis} has one axis twice.")
    return axes


def pad_lengths_of(name: str, value: Any, padding: Padding) -> Length | dict[Any, Length]:
    """The argument `name`: a length, a length for each padded axis, or a dict of those by field."""

    def checked(name: str, length: Any, axes: Axes) -> Length:
        if not isinstance(length, tuple | list):
            return whole(name, length)
        if len(axes) == 1 or len(length) != len(axes):
            raise UsageError(
                f"{name} must be a whole number, or one for each of its field's axes in axis=, "
                f"not {length!r}."
            )
        return tuple(whole(name, one) for one in length)

    if not isinstance(value, Mapping):
        return checked(name, value, padding.axes(()))
    return {
        field: checked(f"{name}[{field!r}]", length, padding.axes(_path(field)))
        for field, length in value.items()
    }


def _path(field: Any) -> tuple[Any, ...]:
    return tuple(field.split(".")) if isinstance(field, str) else (field,)


def to_longest_of(
    padding: Padding, multiple_of: int, max_length: Any, truncate: Any, checks: SequenceChecks
) -> ToLongest:
    """Checks the options for padding each batch to its longest sequence."""
    one_of("truncate", truncate, "right", "left", False, None)
    limit = None if max_length is None else pad_lengths_of("max_length", max_length, padding)
    return ToLongest(padding, whole("multiple_of", multiple_of), limit, truncate, checks=checks)
