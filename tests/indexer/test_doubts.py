import pytest

import shardstream as ss
from tests.support.corpora import write_jsonl
from tests.support.folders import ids, put

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")


def check_warns(source, kind, words, manifest):
    """Every way of opening warns, and `allow=` settles that and changes no record."""
    ss.index(source, manifest, allow=kind)
    for opened in (source, source, manifest):
        with pytest.warns(ss.ShardstreamWarning, match=f'{words}.*allow="{kind}"') as seen:
            records = list(ss.open(opened))
        assert len(seen) == 1
        assert list(ss.open(opened, allow=[kind])) == records


@pytest.mark.parametrize(
    ("names", "kind", "words"),
    [
        ("a-00-of-04 a-01-of-04 a-03-of-04", "missing_shards", "1 of its 4 shards: 02"),
        ("a_1_of_3 a_3_of_3", "missing_shards", "shards: 2"),
        ("x/a-0-of-2 x/a-1-of-2 y/a-0-of-2", "missing_shards", "y/a-0-of-2"),
        ("a-0-of-999999999", "missing_shards", "999,999,998 of"),
        ("a-0-of-1 a-0-of-2 a-1-of-2", "repeats", "a-0-of-1.jsonl and a-0-of-2.jsonl"),
        (f"a-0-of-1-{'a' * 16} a-0-of-1-{'b' * 16}", "repeats", "two exports"),
    ],
)
def test_a_faulty_series_warns(tmp_path, names, kind, words):
    put(tmp_path / "set", *(f"{name}.jsonl" for name in names.split()))
    check_warns(tmp_path / "set", kind, words, tmp_path / "a.manifest")
    check_warns(tmp_path / "set/**/*.jsonl", kind, words, tmp_path / "b.manifest")


@pytest.mark.parametrize(
    "names",
    [
        "a-1-of-2 a-2-of-2",
        "a-0-of-1 b-0-of-2 b-1-of-2",
        "x/a-0-of-1 y/a-0-of-2 y/a-1-of-2",
        "x/a-0-of-2 y/a-1-of-2",
        "p/x/a-0-of-2 p/y/a-1-of-2 q/x/a-0-of-2 q/y/a-1-of-2",
        "a-0-of-1.de a-0-of-1.en",
        f"a-0-of-2-{'a' * 16} a-1-of-2-{'b' * 16}",
    ],
)
def test_whole_series_do_not_warn(tmp_path, names):
    paths = put(tmp_path, *(f"{name}.jsonl" for name in names.split()))
    assert len(ss.open(tmp_path)) == len(paths)


def test_shards_that_were_not_asked_for_are_not_missed(tmp_path):
    paths = put(tmp_path, *(f"train-{n:02}-of-12.jsonl" for n in range(12)), "test-0-of-2.jsonl")
    assert len(ss.open(tmp_path / "train-0*")) == 10
    assert len(ss.open(paths[:12:2])) == 6
    manifest = ss.index(tmp_path, split="all", allow="missing_shards").path
    assert len(ss.open(tmp_path, split="train")) == len(ss.open(manifest, split="train")) == 12
    with pytest.warns(ss.ShardstreamWarning, match="test-0-of-2"):
        ss.open(manifest, split="test")


@pytest.mark.parametrize("way", ["link", "hard link", "folder link", "compressed", "list", "both"])
def test_a_file_that_is_found_twice_warns(tmp_path, way):
    source = folder = tmp_path / "set"
    path, _ = put(folder, "v3/a.jsonl", "z.jsonl")
    if way == "link":
        (folder / "latest.jsonl").symlink_to(path)
    elif way == "hard link":
        (folder / "latest.jsonl").hardlink_to(path)
    elif way == "folder link":
        (folder / "latest").symlink_to("v3")
    elif way == "compressed":
        put(folder, "v3/a.jsonl.gz")
    else:
        source = [path, path if way == "list" else folder]
    check_warns(source, "repeats", r"a\.jsonl", tmp_path / "a.manifest")
    assert ids(ss.open(source, allow="repeats"))[:2] == [0, 0]


def test_files_that_share_no_field_warn_unless_others_link_them(tmp_path):
    write_jsonl(tmp_path / "set" / "0.jsonl", [{"text": "a"}])
    write_jsonl(tmp_path / "set" / "1.jsonl", [])
    write_jsonl(tmp_path / "set" / "2.jsonl", [{"content": "b"}])
    words = r"0.jsonl \('text'\) and 2.jsonl \('content'\)"
    check_warns(tmp_path / "set", "unlike_fields", words, tmp_path / "a.manifest")
    write_jsonl(tmp_path / "set" / "3.jsonl", [{"text": "c"}, {"content": "d"}])
    assert len(ss.open(tmp_path / "set")) == 4


def test_only_an_exported_part_may_have_gaps(tmp_path):
    put(tmp_path, "part/k=1/a-0-of-2.jsonl", "part/.shardstream-receipt.json")
    for source in ("", "part/k=1", "**/*.jsonl"):
        assert len(ss.open(tmp_path / source)) == 1
    put(tmp_path, "raw/k=1/b-0-of-2.jsonl")
    with pytest.warns(ss.ShardstreamWarning, match="b-0-of-2"):
        ss.open(tmp_path)
