"""Which part of an image `decode_image` keeps, and the checks on the options that decide it."""

import math
from random import Random
from typing import Any, NamedTuple

from shardstream.arguments import whole
from shardstream.errors import UsageError

Size = tuple[int, int]
"""A height and a width."""
Bounds = tuple[float, float]

SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_TRIES = 10


class Box(NamedTuple):
    """A rectangle in an image, in pixels."""

    top: float
    left: float
    height: float
    width: float


def center_box(height: int, width: int, ratio: Bounds) -> Box:
    """The largest box in the middle of an image whose width over its height is within `ratio`."""
    rows = max(1, min(height, round(width / ratio[0])))
    columns = max(1, min(width, round(height * ratio[1])))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def random_box(height: int, width: int, scale: Bounds, ratio: Bounds, draws: Random) -> Box:
    """A box with the distribution of torchvision's `RandomResizedCrop`.

    Its share of the area is uniform within `scale`, and the logarithm of its shape within `ratio`.
    It uses only `Random.random`, whose numbers are the same in every version of Python.
    """
    for _ in range(_TRIES):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws.random())
        shape = ratio[0] * (ratio[1] / ratio[0]) ** draws.random()
        rows, columns = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < rows <= height and 0 < columns <= width:
            top = int(draws.random() * (height - rows + 1))
            return Box(top, int(draws.random() * (width - columns + 1)), rows, columns)
    return center_box(height, width, ratio)


def checked_size(size: Any) -> Size:
    """The `size=` argument as a height and a width. One number stands for both."""
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise UsageError(f"size must be (height, width) or one number, not {size!r}.")
    return whole("size", sides[0]), whole("size", sides[1])


def checked_bounds(name: str, bounds: Any) -> Bounds:
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 < low <= high < math.inf:
        raise UsageError(f"{name} must be (least, most), both above 0, not {bounds!r}.")
    return low, high
