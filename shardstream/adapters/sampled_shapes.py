"""Working out which axes of a batch vary from the first batches, where no spec tells."""

from typing import Any

from shardstream.blocks.spec import fields_of
from shardstream.stages.base import Stage, walk

SAMPLED_BATCHES = 32

Shape = tuple[int | None, ...]


def common_shape(one: Shape, other: Shape) -> Shape:
    return tuple(a if a == b else None for a, b in zip(one, other, strict=False))


def has_sequences(root: Stage, batched: bool = True) -> bool:
    """Whether the stages before the last functions give sequences of varying length."""
    for stage in reversed(walk(root)):
        if stage.spec is not None:
            return any(None in field.shape[batched:] for _, field in fields_of(stage.spec))
        if getattr(stage, "to_longest", None):
            return True
    return False


def with_any_length(shapes: list[Shape], arrays: list[Any]) -> list[Shape]:
    """Frees the sequences' length, which can be the same in many batches before it changes.

    Token ids, masks and sequences of vectors give the length. A table of floats is taken to hold
    features, whose number a layer needs in order to build, unless it is as long or stands alone.
    """
    tables = [array for array in arrays if array.ndim > 1 and array.shape[1] > 1]
    sequences = [a for a in tables if a.ndim == 3 or (a.ndim == 2 and a.dtype.kind in "biu")]
    lengths = {array.shape[1] for array in sequences or tables[:1]}
    return [
        (shape[0], None, *shape[2:]) if len(shape) > 1 and shape[1] in lengths else shape
        for shape in shapes
    ]
