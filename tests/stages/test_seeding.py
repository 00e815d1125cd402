import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardstream as ss
from tests.support.scripts import output


def draws(_):
    return random.random(), np.random.random(), random.gauss(0, 1), np.random.normal()


def epoch(ds, number=0, workers=0):
    with ss.Loader(ds, workers=workers) as loader:
        loader.set_epoch(number)
        return list(loader)


def all_distinct(rows):
    values = [value for row in rows for value in row]
    return len(set(values)) == len(values) > 0


def test_draws_are_the_same_on_any_workers_by_index_and_after_a_resume():
    ds = ss.from_items(range(300)).map(draws, seed=3)
    expected = list(ds)
    assert epoch(ds, workers=2) == expected == [ds[n] for n in range(300)]
    with ss.Loader(ds, workers=0) as first, ss.Loader(ds, workers=0) as second:
        head = [element for _, element in zip(range(70), first, strict=False)]
        second.load_state_dict(first.state_dict())
        assert head + list(second) == expected


def test_draws_differ_by_seed_epoch_pass_stage_and_sibling():
    items = ss.from_items(range(40))
    ds = items.map(draws, seed=0)
    assert all_distinct([*ds, *epoch(ds, 1), *items.map(draws, seed=1), *ds.map(draws, seed=0)])
    assert all_distinct(ds.repeat(3))
    assert all_distinct(items.take(2).flat_map(lambda n: [n] * 5000).map(draws, seed=0))
    assert all_distinct(items.flat_map(lambda n: [n] * 3, size=3).map(draws, seed=0))


def test_the_trainers_generators_are_left_alone():
    def trainer(ds):
        random.seed(1), np.random.seed(1)
        seen = [draws(None) for _ in ds]
        with pytest.raises(ZeroDivisionError):
            ss.from_items([0]).map(lambda n: 1 / n, seed=0)[0]
        return [*seen, draws(None)]

    found = trainer(ss.from_items(range(5000)).map(draws, seed=0))
    random.seed(1), np.random.seed(1)
    assert found == [draws(None) for _ in range(5001)]


def test_a_count_that_would_change_and_a_state_of_another_seed_are_refused():
    items = ss.from_items(range(9))
    with pytest.raises(ss.UsageError, match="change with the epoch"):
        items.map(draws, seed=0).filter(lambda row: row[0] < 0.5).counted()
    state = ss.Loader(items.map(draws, seed=0), workers=0).state_dict()
    with pytest.raises(ss.UsageError):
        ss.Loader(items.map(draws, seed=1), workers=0).load_state_dict(state)


def test_threads_do_not_disturb_each_others_draws():
    ds = ss.from_items(range(400)).map(draws, seed=0)
    expected, interval = list(ds), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(ds.__getitem__, range(400))) == expected
    finally:
        sys.setswitchinterval(interval)


def test_torch_is_seeded_even_if_the_function_imports_it(tmp_path):
    from importlib.util import find_spec

    if not find_spec("torch"):
        pytest.skip("torch is not installed")
    script = """
    import random
    def noisy(_):
        before = random.random()
        import torch
        return before, torch.rand(1, dtype=torch.float64).item(), random.random()
    ds = ss.from_items(range(5)).map(noisy, seed=0)
    first = list(ds)
    import torch
    state = torch.get_rng_state()
    print(first == list(ds), len({row[1] for row in first}), state.equal(torch.get_rng_state()))
    """
    assert output(tmp_path, script) == ["True 5 True"]
