import random
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import shardstream as ss

SEEDED, UNSEEDED = np.random.default_rng(0), np.random.default_rng()


def from_a_global(_):
    return SEEDED.random()


def from_an_unseeded_global(_):
    return UNSEEDED.random()


@dataclass(slots=True)
class Noise:
    rng: object
    seed: int = 0

    def __call__(self, n):
        return self.add(n + self.seed)

    def add(self, n):
        return n + self.rng.random()


class Reseeding(Noise):
    def add(self, n):
        self.rng.seed(n)
        return self.rng.random()


def warned(fn, tmp_path=None, **how):
    ds = ss.from_items(range(8)).map(fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if tmp_path:
            with ThreadPoolExecutor(1) as executor:
                ds.write(tmp_path / "out", executor=executor)
        else:
            with ss.Loader(ds, **how) as loader:
                list(loader)
    return sum("random_map" in str(warning.message) for warning in caught)


HOLDERS = {
    "closure": lambda rng: lambda _: rng.random(),
    "default": lambda rng: lambda _, r=rng: r.random(),
    "keyword": lambda rng: lambda _, *, r=rng: r.random(),
    "partial": lambda rng: partial(lambda _, r: r.random(), r=rng),
    "callable": Noise,
    "method": lambda rng: Noise(rng).add,
    "its method": lambda rng: partial(rng.uniform, 0),
    "nested": lambda rng: partial(lambda steps, n: steps["a"][0].add(n), {"a": [Noise(rng)]}),
}


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_generator_that_is_drawn_from_warns_once(tmp_path, holder, make):
    assert warned(HOLDERS[holder](make(0)), tmp_path) == 1


def test_torchs_generator_warns(tmp_path):
    torch = pytest.importorskip("torch")
    rng = torch.Generator()
    assert warned(lambda _: torch.rand(1, generator=rng).item(), tmp_path / "a") == 1
    assert not warned(lambda n: torch.rand(1, generator=rng.manual_seed(n)).item(), tmp_path / "b")


def test_workers_warn_of_a_modules_generator_if_they_all_seed_it_alike():
    assert warned(from_a_global, workers=2) == 1
    assert not warned(from_a_global, workers=0)
    assert not warned(from_an_unseeded_global, workers=1)


HARMLESS = {
    "idle": lambda rng: lambda n: n if rng else 0,
    "reseeded": lambda rng: lambda n: (rng.seed(n), rng.random())[1],
    "reseeded by a method": Reseeding,
    "its own": lambda _: lambda n: random.Random(n).random(),
    "global": lambda _: partial(random.uniform, 0),
    "numpy's global": lambda _: partial(np.random.uniform, 0),
    "a library's": lambda _: lambda _: len(tempfile.mktemp()),
}


@pytest.mark.parametrize("use", HARMLESS)
def test_correct_use_does_not_warn(tmp_path, use):
    assert not warned(HARMLESS[use](random.Random(0)), tmp_path)
