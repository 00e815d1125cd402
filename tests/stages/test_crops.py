"""Random boxes against those that torchvision drew, and the checks on `decode_image`'s options."""

from pathlib import Path
from random import Random

import numpy as np
import pytest

import shardstream as ss
from shardstream.stages.crops import random_box

TORCHVISION = dict(np.load(Path(__file__).parent / "media" / "torchvision.npz"))


@pytest.mark.parametrize("case", range(len(TORCHVISION["cases"])))
def test_boxes_have_torchvisions_distribution(case):
    height, width, *bounds = TORCHVISION["cases"][case].tolist()
    boxes = [random_box(height, width, bounds[:2], bounds[2:], Random(n)) for n in range(10_000)]
    top, left, rows, columns = np.array(boxes).T
    ours = np.sort([top, left, rows, columns, rows * columns, columns / rows])
    for got, theirs in zip(ours, TORCHVISION["boxes"][case], strict=True):
        shares = [values.searchsorted(got, "right") / len(values) for values in (got, theirs)]
        assert np.abs(shares[0] - shares[1]).max() < 0.025  # Kolmogorov-Smirnov, at p = 0.001.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": "random"}, "needs size"),
        ({"crop": "centre", "size": 8}, "crop must be one of"),
        ({"size": (8, 8, 3)}, "height, width"),
        ({"size": (8, 0)}, "at least 1"),
        ({"flip": 0.5}, "flip must be one of"),
        ({"size": 8, "crop": "center", "scale": (0.5, 1)}, "only to crop='random'"),
        ({"size": 8, "crop": "random", "scale": 0.5}, "scale must be"),
        ({"size": 8, "crop": "random", "ratio": (2, 1)}, "ratio must be"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises(ss.UsageError, match=message):
        ss.from_items([]).decode_image("image", **options)
