import json

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import shardstream as ss
from tests.support.corpora import scans, write, write_lines
from tests.support.folders import put
from tests.support.servers import web  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*null or absent")
NULL = "__HIVE_DEFAULT_PARTITION__"


def tables(root, folders, **stored):
    for number, folder in enumerate(folders):
        path = write(root / folder / "a=1.parquet", b"")
        pq.write_table(pa.table({**stored, "id": [number]}), path)


def oracle(root):
    return pyarrow.dataset.dataset(root, partitioning="hive").to_table()


@pytest.mark.parametrize(
    "folders",
    [
        *(
            [f"k={value}", "k=3"]
            for value in ["007", "-5", "+5", "0x1F", "0xFFFFFFFF", "0x1FFFFFFFF", "1.5"]
        ),
        *([f"k={value}"] for value in (2**31, -(2**31), "true", "2020-01-01", "", "\u0661", "1_0")),
        ["k=a+b%20c%2F", "k=a=b", "k=%zz", "k=%C3%A9"],
        [f"k={NULL}", "k=1", "x"],
        [f"k={NULL}", "k=a"],
        ["k=1/k=2"],
        ["b=1/x/a%20b=2", "c=1/a%20b=3"],
    ],
)
def test_values_and_types_are_those_of_pyarrow(tmp_path, folders):
    tables(root := tmp_path / "above=1", folders)
    ds, table = ss.open(root), oracle(root)
    assert repr(list(ds)) == repr(table.to_pylist())
    assert [f.dtype == "int32" for f in ds.spec.values()] == [
        t == "int32" for t in table.schema.types
    ]


@pytest.mark.parametrize("stored", [pa.array([5], pa.int32()), pa.array(["b"])])
def test_a_folder_outweighs_a_stored_column_as_in_pyarrow(tmp_path, stored):
    tables(tmp_path, ["k=1" if stored.type == "int32" else "k=a"], k=stored)
    assert repr(list(ss.open(tmp_path))) == repr(oracle(tmp_path).to_pylist())
    assert ss.open(tmp_path, partitions=False)[0]["k"] == stored[0].as_py()


@pytest.mark.parametrize(("folder", "value"), [("k=007", "007"), ("k=1.5", 1.5), ("k=7", 7)])
def test_a_stored_column_keeps_its_type_where_pyarrow_refuses(tmp_path, folder, value):
    tables(tmp_path, [folder], k=[value])
    assert repr(list(ss.open(tmp_path))) == repr([{"k": value, "id": 0}])


def test_partitions_are_fields_like_any_other(tmp_path):
    table = pa.table({"id": range(60), "lang": ["de", "pt/BR", "é"] * 20, "year": [1, None] * 30})
    pq.write_to_dataset(table, tmp_path, partition_cols=["lang", "year"])
    ds, rows = ss.open(tmp_path), oracle(tmp_path).to_pylist()
    assert list(ds) == rows
    assert list(ds.select("lang")) == [{"lang": row["lang"]} for row in rows]
    years = ss.open(tmp_path, fields={"year": "f4"}, defaults={"year": 0}).batch(60)[0]["year"]
    assert (years.dtype, years.tolist()) == ("f4", [row["year"] or 0 for row in rows])
    for part in ds.split({"a": 0.67, "b": 0.33}, group="lang").values():
        assert len(part) == 20 * len({row["lang"] for row in part})
    with ss.Loader(ds.shuffle(seed=0), workers=2) as loader:
        assert sorted(loader, key=lambda row: row["id"]) == table.to_pylist()


def test_any_records_that_are_dicts_have_them(tmp_path):
    write_lines(tmp_path / "k=1" / "a.csv", ["x", "2"])
    write_lines(tmp_path / "k=1" / "a.jsonl.gz", ['{"x": 2}'])
    for format in ("csv", "jsonl"):
        assert list(ss.open(tmp_path, format=format)) == [{"x": 2, "k": 1}]
        assert list(ss.open(tmp_path, format=format, fields="k")) == [{"k": 1}]
    assert list(ss.open(tmp_path / "*" / "*.csv", format="text")) == ["x", "2"]


def test_splits_and_manifests_keep_the_types_of_the_whole(tmp_path):
    put(tmp_path / "set", "train/k=1/a.jsonl", "test/k=x/a.jsonl")
    path = ss.index(tmp_path / "set", split="all").path
    train = ss.index(tmp_path / "set", split="train").path
    for source in (tmp_path / "set", path, train):
        assert list(ss.open(source, split="train")) == [{"id": 0, "k": "1"}]
    assert [row["k"] for row in ss.open([train, train], allow="repeats")] == ["1", "1"]
    with scans() as scanned:
        assert list(ss.open(train, partitions=False)) == [{"id": 0}]
    assert not any(scanned)


def test_a_written_result_is_made_again_when_a_folder_is_renamed(tmp_path):
    put(tmp_path / "set", "k=a/0.jsonl", *(f"k=b/{n}.jsonl" for n in range(300)), "k=c/0.jsonl")
    ss.open(tmp_path / "set").write(tmp_path / "out")
    (tmp_path / "set" / "k=c").rename(tmp_path / "set" / "k=d")
    ss.open(tmp_path / "set").write(tmp_path / "out")
    assert ss.open(tmp_path / "out")[-1]["k"] == "d"


class Whole(ss.Format):
    name = "whole"

    def starts(self, data):
        return [0]

    def decode(self, record):
        return json.loads(record)


def test_a_custom_formats_dicts_have_them(tmp_path):
    put(tmp_path, "k=1/a", "k=2/a")
    write_lines(tmp_path / "k=3" / "a", ['{"id": 2, "k": 30}'])
    rows = [{"id": 0, "k": 1}, {"id": 1, "k": 2}, {"id": 2, "k": 30}]
    with ss.Loader(ss.open(tmp_path, format=Whole()), workers=1) as loader:
        assert list(loader) == rows
    chosen = ss.open(tmp_path, format=Whole(), fields={"k": "f4"}, defaults={"k": 0})
    assert chosen.batch(3)[0]["k"].tolist() == [1, 2, 30]
    assert ss.open(tmp_path, format=Whole(), fields=["id"])[0] == {"id": 0}
    assert ss.open(tmp_path, format=Whole(), partitions=False)[0] == {"id": 0}


def test_dicts_among_other_values_have_them(tmp_path):
    write_lines(tmp_path / "k=a" / "0.jsonl", ['{"x": 1}', "null"])
    assert list(ss.open(tmp_path)) == [{"x": 1, "k": "a"}, None]
    assert ss.open(tmp_path, fields=["k"])[0] == {"k": "a"}


def test_escaped_values_are_the_same_on_a_web_server(web, tmp_path):  # noqa: F811
    folder = tmp_path / "site" / "set"
    table = pa.table({"id": [0, 1], "k": ["a b", "pt/BR"]})
    pq.write_to_dataset(table, folder, partition_cols=["k"])
    assert list(ss.open(f"{web.url}/set/")) == table.to_pylist()
    ss.index(folder)
    assert list(ss.open(f"{web.url}/set/shardstream.manifest")) == table.to_pylist()
