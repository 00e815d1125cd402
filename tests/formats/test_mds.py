import gzip
import shutil

import numpy as np
import pytest

import shardstream as ss
from shardstream.export import copies
from shardstream.formats import interface
from shardstream.indexer.build import open_manifest
from shardstream.indexer.verify import verify
from tests.support import servers
from tests.support.corpora import rewrite
from tests.support.token_files import GOLDEN, expected, mds_file, plain

s3, web = servers.s3, servers.web
COLUMNS = {"n": ("uint16", 2), "text": ("str", None)}


def samples(count):
    """The bytes of a shard, and its samples."""
    rows = [{"n": n, "text": "é" * (n % 7)} for n in range(count)]
    encoded = [[row["n"].to_bytes(2, "little"), row["text"].encode()] for row in rows]
    return mds_file(COLUMNS, encoded), rows


@pytest.fixture
def nested(tmp_path):
    return shutil.copytree(GOLDEN / "mds" / "nested", tmp_path / "nested")


@pytest.mark.parametrize("name", ["encodings", "nested", "zstd", "gz", "bz2"])
def test_equals_mosaics_reader(name):
    ds = ss.open(GOLDEN / "mds" / name)
    assert plain(list(ds)) == expected(f"mds/{name}")
    assert plain([ds[2], ds[0]]) == expected(f"mds/{name}")[2::-2]


@pytest.mark.parametrize("name", ["br", "snappy"])
def test_other_compressions_are_refused_by_name(name):
    with pytest.raises(ss.BadFileError, match=f"it is a {name} file"):
        ss.open(GOLDEN / "mds" / name)


def test_arrays_are_typed_where_they_are_alike():
    ds = ss.open(GOLDEN / "mds" / "encodings")
    assert {name: repr(field) for name, field in ds.spec.items() if "ndarray" in name} == {
        "ndarray": "object",
        "ndarray:float32:2,3": "float32[2, 3]",
        "ndarray:int16": "int16[3]",
        "ndarray:int32": "int32[?]",
        "ndarray:uint8": "uint8[?, 2]",
    }
    assert ds.spec["ndarray:int32"].lengths.total == 1 + 131 + 261
    batch = ds.batch(3, ragged=True)[0]
    assert batch["int"].tolist() == [0, -1, -2]
    assert batch["json"] == [None, {"a": [1, 0.5]}, "text"]
    chosen = ss.open(GOLDEN / "mds" / "encodings", fields=["str", "int"])
    assert chosen[1] == {"str": "größe ", "int": -1}


def test_files_may_differ_in_their_columns(tmp_path):
    (tmp_path / "0.mds").write_bytes(samples(2)[0])
    other = mds_file({"more": ("bytes", None), "n": ("int", 8)}, [[b"x", bytes(8)]])
    (tmp_path / "1.mds").write_bytes(other)
    assert list(ss.open(tmp_path)[[1, 2, 0]]) == [
        {"n": 1, "text": "é"},
        {"n": 0, "more": b"x"},
        {"n": 0, "text": ""},
    ]
    filled = ss.open(tmp_path, fields=["text"], defaults={"text": "-"})
    assert [row["text"] for row in filled] == ["", "é", "-"]


def test_indexes_without_a_merged_one_go_by_name(nested):
    (nested / "index.json").unlink()
    assert [row["str_int"] for row in ss.open(nested)] == [*range(1, 12, 2), *range(0, 12, 2)]


def test_only_listed_shards_are_read_and_each_once(tmp_path):
    folder = shutil.copytree(GOLDEN / "mds" / "gz", tmp_path / "gz")
    (folder / "shard.00099.mds").write_bytes(samples(1)[0])
    packed = (folder / "shard.00000.mds.gz").read_bytes()
    (folder / "shard.00000.mds").write_bytes(gzip.decompress(packed))
    assert plain(list(ss.open(folder))) == expected("mds/gz")


@pytest.mark.parametrize("merged", [True, False])
@pytest.mark.parametrize("lost", ["shard.00001.mds", "*.mds"])
def test_missing_shards_are_named(nested, merged, lost):
    for shard in (nested / "10").glob(lost):
        shard.unlink()
    if not merged:
        (nested / "index.json").unlink()
    with pytest.warns(ss.ShardstreamWarning, match=r"lists 10/shard\.0000.\.mds, which is missing"):
        assert 6 <= len(ss.open(nested)) < 12


@pytest.mark.parametrize("text", ["{", "[]", '{"shards": [{}]}'])
def test_a_damaged_index_is_named(nested, text):
    (nested / "index.json").write_text(text)
    with pytest.raises(ss.BadFileError, match=r"index\.json .* damaged"):
        ss.open(nested)


@pytest.mark.parametrize("store", ["web", "s3"])
def test_stores_and_workers(request, store):
    site = request.getfixturevalue(store)
    shutil.copytree(GOLDEN / "mds" / "zstd", site.folder / "set")
    ds = ss.open(f"{site.url}/set/", storage_options=site.storage_options)
    with ss.Loader(ds.shuffle(seed=0), workers=2) as loader:
        assert sorted(loader, key=lambda row: row["str_int"]) == expected("mds/zstd")


def test_copies_and_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(interface, "SHARD_BYTES", 256)
    (data, rows), path = samples(200), tmp_path / "a.mds"
    path.write_bytes(data)
    manifest = open_manifest(path)
    whole = copies.convert(manifest, tmp_path / "whole")
    assert list(ss.open(tmp_path / "whole")[::-1]) == rows[::-1]
    copies.export(whole, np.arange(1, 200, 3), tmp_path / "part")
    assert list(ss.open(tmp_path / "part")) == rows[1::3]
    rewrite(path, data[:8] + bytes([data[8] ^ 1]) + data[9:])
    with pytest.raises(ss.StaleManifestError, match=r"a\.mds has changed"):
        ss.open(manifest.path)[0]
    assert verify(path).differences


def one_column(encoding, *values):
    return mds_file({"x": (encoding, None)}, [[value] for value in values])


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "cut short"),
        (b"\xff" * 99, "not an MDS shard"),
        (samples(3)[0][:-1], "cut short: its header calls for"),
        (samples(3)[0] + b"x", "too long"),
        (samples(3)[0][:8] + b"\xff" * 4 + samples(3)[0][12:], "table of offsets"),
        (samples(3)[0].replace(b'"version": 2', b'"version": 3'), "version 3"),
        (samples(3)[0].replace(b"uint16", b"uint32"), "sizes disagree"),
        (one_column("tiff", b""), "encoding 'tiff'"),
        (one_column("bytes", b"ab")[:-6] + b"\xff\xff\xff\xffab", "sample 0 .* do not add up"),
        (one_column("str", b"a", b"b", b"\xc3", b"\xa9"), "sample 2 .* column 'x'"),
        (one_column("json", b"1", b"[" * 100_000), "sample 1"),
        (one_column("str_decimal", b"one"), "sample 0"),
        (one_column("ndarray:int8", b"\x07" + b"\xff" * 8), "sample 0"),
        (one_column("ndarray", b"\x63\x04\x01\x00"), "sample 0"),
        (one_column("jpeg_array", b"\xff" * 8), "sample 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, data, problem):
    (tmp_path / "a.mds").write_bytes(data)
    with pytest.raises(ss.BadFileError, match=rf"a\.mds: .*{problem}"):
        ss.open(tmp_path / "a.mds")
