"""Shuffles of tables go by decoded bytes, except where the first release's order must stay."""

import json
import runpy
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardstream as ss
from shardstream.dataset import stage_of
from shardstream.order import lanes

GOLDEN = Path(__file__).parent / "golden" / "table-orders"
MADE = runpy.run_path(str(GOLDEN / "make.py"))
digest = MADE["digest"]


@pytest.fixture(params=MADE["WINDOWS"])
def expected(request, monkeypatch):
    monkeypatch.setattr(lanes, "WINDOW_BYTES", request.param)
    return json.loads((GOLDEN / "expected.json").read_text())[str(request.param)]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "tables")


@pytest.fixture
def rebuilt(folder):
    ss.index([folder / name for name in MADE["FILES"]], folder / "rebuilt.manifest")
    return ss.open(folder / "rebuilt.manifest")


def test_only_a_rebuilt_manifest_has_another_order(folder, rebuilt, expected):
    assert digest(ss.open(folder / "released.manifest").shuffle()) == expected["whole"]
    rows = list(rebuilt.shuffle())
    assert digest(rows) != expected["whole"]
    assert digest(rebuilt.select("id").shuffle()) == digest(rows)
    assert sorted(row["id"] for row in rows) == list(range(1200))


def test_pinned_shuffles_keep_their_order(rebuilt, expected):
    found = {name: digest(build(rebuilt)) for name, build in MADE["PINNED"].items()}
    assert found == expected["pinned"]


def test_positions_in_a_shuffle_keep_their_order_and_warn(rebuilt, expected):
    with pytest.warns(ss.ShardstreamWarning, match="reshuffle=False"):
        assert digest(rebuilt.shuffle()[range(900)]) == expected["pinned"]["take"]


def test_a_later_fixed_shuffle_keeps_the_elements_before_it(rebuilt, expected):
    once = rebuilt.shuffle().repeat(2).take(1500).unique(lambda row: row["id"] // 2, workers=0)
    pairs = sorted(row["id"] // 2 for row in once.shuffle(reshuffle=False))
    assert pairs == list(range(600))


@pytest.mark.filterwarnings("error")
def test_positions_in_a_small_shuffle_do_not_warn(rebuilt):
    assert rebuilt.shuffle()[[7]][0] == rebuilt.shuffle()[7]


@pytest.mark.parametrize("name", MADE["RESUMED"])
def test_a_released_state_goes_on_in_its_order(rebuilt, expected, name):
    state, rest = expected["resumed"][name]
    for _ in range(2):  # The state that it saves in turn does so too.
        with ss.Loader(MADE["RESUMED"][name](rebuilt), workers=0) as loader:
            loader.load_state_dict(state)
            state = loader.state_dict()
            assert digest(loader) == rest


@pytest.mark.parametrize("name", MADE["RESUMED"])
def test_a_state_from_before_a_rescan_goes_on_or_is_refused(folder, rebuilt, expected, name):
    build = MADE["RESUMED"][name]
    state, rest = MADE["resumed"](build(ss.open(folder / "released.manifest")))
    with ss.Loader(build(rebuilt), workers=0) as loader:
        if MADE["resumed"](build(rebuilt))[1] == rest:
            loader.load_state_dict(state)
            assert digest(loader) == rest
        else:
            with pytest.raises(ss.UsageError, match="order"):
                loader.load_state_dict(state)


@pytest.mark.parametrize("options", [{}, {"row_group_size": 77}, {"store_schema": False}])
def test_the_decoded_size_comes_from_the_values_alone(tmp_path, options):
    columns = {
        "text": pa.array(["é" * 2000, None] * 500, pa.large_string()),
        "label": pa.array(["abc"] * 1000).dictionary_encode(),
        "tokens": pa.array([[1] * 100] * 1000, pa.list_(pa.int16())),
        "meta": [{"score": 0.5}] * 1000,
        "map": pa.array([[("k", 1)]] * 1000, pa.map_(pa.string(), pa.int32())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", **options)
    ds = ss.open(tmp_path / "a.parquet", fields=["label"])
    assert stage_of(ds, "test").layout.nbytes == 500 * 4004 + 1000 * (7 + 204 + 8 + 13)
