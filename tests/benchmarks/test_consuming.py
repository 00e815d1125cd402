"""The checksum is all that stops a contestant from winning with the wrong data."""

import numpy as np
import pytest

from benchmarks.consuming import summary

ROWS = {
    "id": np.arange(6),
    "score": np.arange(6, dtype=np.float32) / 2,
    "tokens": np.arange(24).reshape(6, 4),
    "text": list("abcdef"),
}


def picked(*numbers):
    return {
        name: [column[n] for n in numbers] if name == "text" else column[list(numbers)]
        for name, column in ROWS.items()
    }


def test_order_grouping_and_width_do_not_matter():
    assert summary([picked(5, 0), picked(3, 1, 4, 2)]) == summary([ROWS])
    narrow = {name: ROWS[name].astype(np.int32) for name in ("id", "tokens")}
    assert summary([ROWS | narrow]) == summary([ROWS])


def test_a_row_in_place_of_another_shows():
    assert summary([picked(0, 1, 2, 3, 4, 4)]) != summary([ROWS])


@pytest.mark.parametrize("name", ROWS)
def test_a_column_out_of_step_with_the_others_shows(name):
    assert summary([ROWS | {name: picked(1, 0, 2, 3, 4, 5)[name]}]) != summary([ROWS])


def test_images_count_by_their_shape_unless_blank():
    def images(value, side=8):
        return summary([{"jpg": np.full((2, side, side, 3), value, np.uint8)}])

    assert images(1) == images(2)
    assert images(1) not in (images(0), images(1, side=9))
