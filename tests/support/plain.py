"""Results as plain Python values, which compare with `==`."""

import numpy as np

import shardstream as ss


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, np.ndarray | np.generic | ss.Ragged):
        return value.tolist()
    return list(map(plain, value)) if isinstance(value, list) else value


def epoch(ds, number=0, workers=0, **options):
    with ss.Loader(ds, workers=workers, **options) as loader:
        loader.set_epoch(number)
        return [plain(element) for element in loader]
