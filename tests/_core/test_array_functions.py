import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstream import _core

ROWS = 40
SPANS = st.lists(st.lists(st.integers(0, ROWS), min_size=2, max_size=2).map(sorted))


def bounds(spans):
    return np.array(spans, np.int64).reshape(-1, 2).T.copy()


def table(width):
    return np.arange(ROWS * width).astype(np.uint8).reshape(ROWS, width)


@given(SPANS, st.integers(0, 9))
def test_gather(spans, width):
    values = table(width)
    expected = np.concatenate([values[:0], *(values[start:stop] for start, stop in spans)])
    out = np.empty_like(expected)
    _core.gather(values, width, *bounds(spans), out)
    assert np.array_equal(out, expected)


@given(SPANS, st.integers(0, 9), st.integers(0, 30), st.booleans())
def test_pad(spans, width, spare, left):
    values, fill = table(width), np.arange(width, dtype=np.uint8) + 200
    length = max((stop - start for start, stop in spans), default=0) + spare
    expected = np.tile(fill, (len(spans), length, 1))
    for row, (start, stop) in zip(expected, spans, strict=True):
        first = length - (stop - start) if left else 0
        row[first : first + stop - start] = values[start:stop]
    out = np.empty_like(expected)
    _core.pad(values, width, *bounds(spans), fill, length, left, out)
    assert np.array_equal(out, expected)


@pytest.mark.parametrize("span", [(-1, 1), (3, 1), (39, 41), (2**62, 2**62 + 2), (-3, -1), (0, 3)])
def test_a_span_must_exist_and_fit(span):
    with pytest.raises(ValueError, match="out of bounds"):
        _core.gather(table(4), 4, *bounds([span]), bytearray(8))
    with pytest.raises(ValueError, match="out of bounds"):
        _core.pad(table(4), 4, *bounds([span]), bytes(4), 2, False, bytearray(8))


def test_the_output_must_be_filled():
    with pytest.raises(ValueError, match="fit the output"):
        _core.gather(table(4), 4, *bounds([(0, 1)]), bytearray(8))
    with pytest.raises(ValueError, match="fit the output"):
        _core.pad(table(4), 4, *bounds([(0, 1)]), bytes(4), 2**62 + 2, False, bytearray(8))
    with pytest.raises(ValueError, match="one row"):
        _core.pad(table(4), 4, *bounds([(0, 1)]), bytes(3), 2, False, bytearray(8))


@pytest.mark.parametrize(
    "offsets",
    [np.zeros(2, np.int32), np.zeros(2), np.zeros(2, ">i8"), np.zeros(17, "u1")[1:].view("i8")],
)
def test_indices_must_be_int64(offsets):
    with pytest.raises(TypeError, match="64-bit"):
        _core.strings(b"", offsets, True)


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([], "int64"),
        ([[], []], "int64"),
        ([[], [2**63 - 1, -(2**63)], [-1]], "int64"),
        ([[0.5], [1.0, -2.0]], "float64"),
        ([[True, False], [True]], "bool"),
    ],
)
def test_flatten(rows, dtype):
    name, values, offsets = _core.flatten(rows)
    assert name == dtype
    assert np.frombuffer(values, name).tolist() == [item for row in rows for item in row]
    assert np.frombuffer(offsets, np.int64).tolist() == np.cumsum([0, *map(len, rows)]).tolist()


@pytest.mark.parametrize(
    "rows", [[[2**63]], [[1, 2.0]], [[1], [True]], [[0.5], []], [(1,)], [["a"]], [[np.float64(1)]]]
)
def test_flatten_declines_what_it_would_change(rows):
    assert _core.flatten(rows) is None


def test_collect():
    buffers, places = (b"abcdef", b"XYZ"), np.array([[1, 0, 0, 1], [1, 0, 6, 0], [3, 4, 6, 1]])
    _core.collect(buffers, *places, out := bytearray(7))
    assert out == b"YZabcdX"
    for size in 6, 8:
        with pytest.raises(ValueError, match="do not fit"):
            _core.collect(buffers, *places, bytearray(size))
    with pytest.raises(ValueError, match="out of bounds"):
        _core.collect(buffers[::-1], *places, out)


def test_are_adjacent():
    a, b, c = np.zeros((3, 2, 2))
    assert _core.are_adjacent((a, b.ravel(), c[:1]))
    assert not any(map(_core.are_adjacent, [(a, c), (b, a), (a, b.T), (a[:1], b), (a, b.copy())]))
