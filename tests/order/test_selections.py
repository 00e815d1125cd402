import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstream.order.selections import Around, Fold, Span, draw, listed, restore

keys = st.integers(0, 2**64 - 1)


def members(selection):
    found = selection(np.arange(selection.count))
    bounds = np.arange(selection.total + 1)
    assert selection.below(bounds).tolist() == np.searchsorted(found, bounds).tolist()
    assert (np.diff(found) > 0).all()
    (again,) = restore(selection.total, [selection.stored()], found)
    assert again(np.arange(selection.count)).tolist() == found.tolist()
    return found.tolist()


@given(st.integers(1, 200), st.integers(1, 200), keys)
def test_a_draw_and_its_rest_cover_everything(count, rest, key):
    drawn, others = map(members, draw(count + rest, count, key))
    assert len(drawn) == count
    assert sorted(drawn + others) == list(range(count + rest))


@given(st.integers(2, 9), st.integers(0, 100), keys)
def test_folds_cover_everything_once(folds, extra, key):
    total, tested = folds + extra, []
    for fold in range(folds):
        count = len(range(fold, total, folds))
        test = members(Fold(total, count, key, folds, fold, rest=False))
        train = members(Fold(total, total - count, key, folds, fold, rest=True))
        assert sorted(train + test) == list(range(total))
        tested += test
    assert sorted(tested) == list(range(total))


def test_ranges_and_lists():
    assert members(Span(10, 3, 2, 3)) == [2, 5, 8]
    assert members(Around(6, 4, 1)) == [0, 3, 4, 5]
    assert members(listed(9, np.array([1, 7]))) == [1, 7]


def test_every_position_is_as_likely_to_be_drawn():
    hits = sum(np.bincount(draw(20, 5, key)[0](np.arange(5)), minlength=20) for key in range(2000))
    assert (abs(hits - 500) < 80).all()


def test_products_past_64_bits():
    drawn, rest = draw(10**12, 3 * 10**11, key=5)
    ends = [drawn(np.arange(drawn.count - 30, drawn.count)), rest(np.arange(-70, 0) + rest.count)]
    assert sorted(np.concatenate(ends)) == list(range(10**12 - 100, 10**12))


@pytest.mark.parametrize(
    "entry",
    [
        {"kind": "later", "total": 10, "count": 1},
        {"kind": "span", "total": 10, "count": 5, "start": 6, "step": 1},
        {"kind": "span", "total": 11, "count": 5, "start": 0, "step": 1},
        {"kind": "draw", "total": 10, "count": 5},
        {"kind": "listed", "total": 10, "count": 2, "checksum": 0},
    ],
)
def test_a_stored_selection_that_does_not_fit_is_refused(entry):
    with pytest.raises(ValueError, match="selection"):
        restore(10, [entry], np.array([1, 2]))
