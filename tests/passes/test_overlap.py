"""A split of overlapping windows warns where the parts share many values, and only there."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

import shardstream as ss


@pytest.fixture
def folder(tmp_path):
    """Every token is different, so a token in two parts has leaked."""
    (tmp_path / "tokens").mkdir()
    for number, tokens in enumerate(np.arange(20000, dtype=np.uint16).reshape(5, -1)):
        tokens.tofile(tmp_path / "tokens" / f"{number}.bin")
    return tmp_path / "tokens"


def first(window):
    return int(window[0])


def halves(ds, **options):
    return ds.train_test_split(0.2, workers=0, **options)


SPLITS = {
    "random": halves,
    "three parts": lambda ds: list(ds.split({"a": 0.6, "b": 0.2, "c": 0.2}).values())[:2],
    "folds": lambda ds: ds.folds(5)[1],
    "ranges": lambda ds: halves(ds, shuffle=False),
    "folds of ranges": lambda ds: ds.folds(5, shuffle=False)[1],
    "ranges of a shuffle": lambda ds: halves(ds.shuffle(reshuffle=False), shuffle=False),
    "by content": lambda ds: halves(ds, by=first),
    "folds by content": lambda ds: ds.folds(5, by=first, workers=0)[1],
    "stratified": lambda ds: halves(ds, stratify=lambda window: first(window) // 4000),
    "by file": lambda ds: halves(ds, group=lambda window: first(window) // 4000),
    "after a function": lambda ds: halves(ds.map(np.copy)),
    "thinned": lambda ds: halves(ds[::8]),
    "picked": lambda ds: halves(ds[np.arange(0, len(ds), 8)]),
}


@pytest.mark.parametrize("step", [8, 32, 63, 64])
@pytest.mark.parametrize("name", SPLITS)
def test_a_split_warns_if_it_leaks(folder, name, step):
    ds = ss.open(folder, dtype="uint16", length=64, step=step)
    with warnings.catch_warnings(record=True, action="always") as caught:
        parts = SPLITS[name](ds)
    train, test = (np.unique(list(part)) for part in parts)
    leaks = np.isin(test, train).mean() > 0.1
    assert ["overlap" in str(warning.message) for warning in caught] == [True] * int(leaks)


def test_ranges_of_shuffled_windows_warn():
    windows = ss.from_arrays(np.arange(400).reshape(2, -1)).window(16, 1)
    with warnings.catch_warnings(action="error"):
        halves(windows, shuffle=False)
    with pytest.warns(ss.ShardstreamWarning, match="overlap"):
        halves(windows.shuffle(reshuffle=False), shuffle=False)


@pytest.mark.parametrize("flags", [[], ["--no-shuffle"]])
def test_the_command_warns(folder, tmp_path, flags):
    options = [f"--option={option}" for option in ("dtype=uint16", "length=64", "step=1")]
    command = ["split", folder, "train=0.9", "test=0.1", "-o", tmp_path / "out", *options, *flags]
    done = subprocess.run(
        [sys.executable, "-m", "shardstream", *command], capture_output=True, text=True, check=True
    )
    assert ("overlap" in done.stderr and "--no-shuffle" in done.stderr) == (not flags)
