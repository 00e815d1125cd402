import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardstream as ss
from tests.support.corpora import write, write_jsonl
from tests.support.folders import GOLDEN, expected
from tests.support.servers import s3, web  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")
LAST_COMMIT = f"_delta_log/{2:020}.json"


@pytest.fixture
def table(tmp_path):
    return shutil.copytree(GOLDEN / "delta", tmp_path / "lake" / "table")


def by_id(ds):
    return sorted(ds, key=lambda record: record["id"])


@pytest.mark.parametrize("source", ["table", "", "**/*.parquet", "table/*", "table/code=*/*"])
def test_a_delta_table_gives_the_rows_that_deltalake_reads(table, source):
    assert by_id(ss.open(table.parent / source)) == expected("delta")


def test_a_delta_log_is_read_from_its_checkpoint_or_from_its_start(table):
    shutil.copytree(table, other := table.with_name("other"))
    (table / "_delta_log" / f"{0:020}.json").unlink()
    next(other.glob("_delta_log/*.parquet")).unlink()
    assert by_id(ss.open(table)) == by_id(ss.open(other)) == expected("delta")
    assert by_id(ss.open(table / "code=12")) == [{"id": 2}, {"id": 9}]


@pytest.mark.parametrize("server", ["web", "s3"])
def test_tables_in_a_store(request, server):
    site = request.getfixturevalue(server)
    shutil.copytree(GOLDEN / "delta", site.folder / "delta")
    shutil.copytree(GOLDEN / "hub", site.folder / "hudi")
    write(site.folder / "hudi" / ".hoodie" / "hoodie.properties", b"a=b")
    options = {"storage_options": site.storage_options}
    for source in ("delta", "delta/*/*.parquet"):
        assert by_id(ss.open(f"{site.url}/{source}", **options)) == expected("delta")
    with pytest.raises(ss.BadFileError, match="Hudi"):
        ss.open(f"{site.url}/hudi", **options)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ({"add": {"path": "code=1/a", "deletionVector": {"cardinality": 1}}}, "deletion vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "id"}}}, "column mapping"),
        ({"protocol": {"readerFeatures": ["novelty"]}}, "novelty"),
        ({"add": {"path": "s3://bucket/code=1/a.parquet"}}, "outside its folder"),
        ({"add": {"path": "x7/a.parquet"}}, "without folders"),
        ({"add": 5}, "damaged"),
    ],
)
def test_a_delta_table_that_is_more_than_its_files_is_refused(table, action, words):
    write_jsonl(table / "_delta_log" / f"{3:020}.json", [action])
    with pytest.raises(ss.BadFileError, match=f"Delta table.*{words}"):
        ss.open(table)


def test_a_delta_table_that_is_not_whole_is_refused(table):
    actions = map(json.loads, (table / LAST_COMMIT).read_text().splitlines())
    (table / next(action["add"]["path"] for action in actions if "add" in action)).unlink()
    with pytest.raises(ss.MissingFileError, match=r"Delta table.*lacks"):
        ss.open(table)
    (table / LAST_COMMIT).rename(table / "_delta_log" / f"{3:020}.json")
    with pytest.raises(ss.BadFileError, match="lacks some versions"):
        ss.open(table)
    next(table.glob("_delta_log/*.parquet")).write_bytes(b"PAR1")
    (table / "_delta_log" / f"{3:020}.json").unlink()
    with pytest.raises(ss.BadFileError, match="damaged"):
        ss.open(table)


def test_dead_files_that_a_shell_named_warn(table):
    paths = sorted(table.glob("code=*/*.parquet"))
    with pytest.warns(ss.ShardstreamWarning, match="deleted from the Delta table"):
        ss.open(paths)
    assert len(ss.open(paths, allow="dead_rows")) == 7


@pytest.mark.parametrize("source", ["", "t", "t/data", "t/data/*.parquet", "**/*.parquet"])
@pytest.mark.parametrize(
    ("kind", "marker"),
    [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_other_tables_are_refused_by_name(tmp_path, kind, marker, source):
    pq.write_table(pa.table({"id": [0]}), write(tmp_path / "t/data/a.parquet", b""))
    write(tmp_path / "t/metadata/README.md", b"words")
    assert len(ss.open(tmp_path / source)) == 1
    write(tmp_path / "t" / marker, b"{}")
    with pytest.raises(ss.BadFileError, match=f"{kind} table.*Write the live rows"):
        ss.open(tmp_path / source)


def test_named_files_of_a_refused_table_get_the_remedy_that_works(tmp_path):
    pq.write_table(pa.table({"id": [0]}), path := write(tmp_path / "data/a.parquet", b""))
    write(tmp_path / "metadata/v1.metadata.json", b"{}")
    with pytest.warns(ss.ShardstreamWarning, match="PyIceberg"):
        ss.open(path)


def test_escaped_folders_are_found_on_a_web_server(web, tmp_path):  # noqa: F811
    table = tmp_path / "site" / "t"
    for number, name in enumerate(["live", "dead"]):
        pq.write_table(pa.table({"id": [number]}), write(table / f"k=a%3Ab/{name}.parquet", b""))
    write(table / f"_delta_log/{0:020}.json", b'{"add": {"path": "k=a%253Ab/live.parquet"}}')
    assert list(ss.open(f"{web.url}/t/")) == list(ss.open(table)) == [{"id": 0, "k": "a:b"}]
