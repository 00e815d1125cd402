import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstream import _core

pytestmark = pytest.mark.usefixtures("each_kernel")


def permute(positions, sizes, keys):
    positions = np.array(positions, np.int64)
    out = np.empty_like(positions)
    _core.permute(
        positions, np.array(sizes, np.int64, ndmin=1), np.array(keys, np.uint64, ndmin=1), out
    )
    return out


def scale(values, *operands):
    out = np.empty(len(values), np.int64)
    _core.scale(np.array(values, np.int64), *operands, out)
    return out.tolist()


def deviations(counts):
    """How far a chi-squared test finds `counts` from uniform, in standard deviations."""
    freedom = len(counts) - 1
    return (
        abs(((counts - counts.mean()) ** 2).sum() / counts.mean() - freedom) / (2 * freedom) ** 0.5
    )


def test_the_results_never_change():
    assert permute(range(10), 10, 0).tolist() == [0, 2, 5, 3, 7, 6, 4, 9, 1, 8]
    sizes = [1, 2, 64, 65, 4096, 4097, 10**10, 2**62]
    expected = [0, 1, 52, 20, 298, 3387, 8441672344, 3362953612587840478]
    assert permute([size // 2 for size in sizes], sizes, 2**64 - 1).tolist() == expected


@pytest.mark.parametrize("size", [*range(1, 20), 64, 65, 1000, 4096, 4097, 100_000])
def test_it_is_a_bijection(size):
    assert np.array_equal(np.sort(permute(range(size), size, size)), range(size))


@given(st.lists(st.tuples(st.integers(0), st.integers(1, 2**62), st.integers(0, 2**64 - 1))))
def test_a_result_does_not_depend_on_its_neighbours(cases):
    cases = [(position % size, size, key) for position, size, key in cases]
    together = permute(*([case[i] for case in cases] for i in range(3))).tolist()
    assert together == [permute([position], size, key)[0] for position, size, key in cases]
    assert all(0 <= result < size for result, (_, size, _) in zip(together, cases, strict=True))


@pytest.mark.parametrize("size", range(2, 7))
def test_all_small_permutations_are_equally_likely(size):
    keys = np.arange(30_000)
    orders = permute(np.tile(range(size), len(keys)), size, keys.repeat(size)).reshape(-1, size)
    _, counts = np.unique(orders @ size ** np.arange(size), return_counts=True)
    assert len(counts) == math.factorial(size)
    assert deviations(counts) < 4


@pytest.mark.parametrize("size", [65, 1000, 2**13, 10**6, 2**62])
def test_neighbours_land_independently(size):
    keys = np.arange(50_000)
    first, second = (permute(np.full(len(keys), position), size, keys) for position in (0, 1))
    gaps = (first - second) % size - 1
    assert deviations(np.bincount(gaps // -(-(size - 1) // 8))) < 4


@pytest.mark.parametrize(
    ("positions", "sizes", "keys"),
    [([-1], 5, 0), ([5], 5, 0), ([0], 0, 0), ([0], 2**62 + 1, 0), ([0], [5, 5], 0), ([0], 5, [])],
)
def test_permute_checks_its_operands(positions, sizes, keys):
    with pytest.raises(ValueError, match=r"range|length"):
        permute(positions, sizes, keys)


WORD = st.integers(0, 2**63 - 1)


@given(st.lists(WORD), WORD, WORD, WORD.filter(bool))
def test_scale_is_exact(values, multiplier, addend, divisor):
    expected = [(value * multiplier + addend) // divisor for value in values]
    if max(expected, default=0) < 2**63:
        assert scale(values, multiplier, addend, divisor) == expected
    else:
        with pytest.raises(ValueError, match="range"):
            scale(values, multiplier, addend, divisor)


@pytest.mark.parametrize(
    "operands", [([-1], 1, 0, 1), ([1], -1, 0, 1), ([1], 1, -1, 1), ([1], 1, 0, 0)]
)
def test_scale_checks_its_operands(operands):
    with pytest.raises(ValueError, match="range"):
        scale(*operands)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=300).filter(any), st.integers(0, 99))
def test_runs_at_agrees_with_a_search(sizes, seed):
    bounds = np.cumsum([5, *sizes])
    values = np.random.default_rng(seed).integers(5, bounds[-1], seed)
    _core.runs_at(bounds, values, out := np.empty_like(values))
    assert out.tolist() == (np.searchsorted(bounds, values, "right") - 1).tolist()


@pytest.mark.parametrize(("bounds", "value"), [([], 0), ([0], 0), ([1, 3], 0), ([1, 3], 3)])
def test_runs_at_refuses_a_value_outside(bounds, value):
    with pytest.raises(ValueError, match="out of bounds"):
        _core.runs_at(np.array(bounds, np.int64), np.array([value]), np.empty(1, np.int64))
