"""The first trials of the fuzz drivers, which compare the parsers with their references."""

from importlib import import_module
from random import Random

import pytest


@pytest.mark.parametrize(
    "driver",
    [
        *("json", "example", "framing", "lines", "csv", "msgpack", "tar", "arrow", "megatron"),
        *("mds", "parquet", "seek_points"),
    ],
)
@pytest.mark.filterwarnings("ignore::shardstream.ShardstreamWarning")
def test_first_trials(driver):
    trial = import_module(f"tools.fuzzers.{driver}").trial
    for seed in range(500):
        trial(Random(seed))
