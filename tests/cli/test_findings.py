import pytest

import shardstream as ss
from tests.support.folders import put


def test_index_and_info_show_the_splits_and_what_was_passed_over(shell, tmp_path):
    put(tmp_path / "set", "train/a.jsonl", "train/b.jsonl", "test.jsonl", "x.jsonl", "README.md")
    done = shell("index", "set")
    assert "split= is --split" in done.stderr
    assert ["train", "2", "2"] in map(str.split, done.stdout.splitlines())
    assert "README.md    a description" in done.stdout
    facts = shell.json("info", "set", "--split", "test")
    assert facts["splits"] == {
        "test": {"files": 1, "records": 1},
        "train": {"files": 2, "records": None},
    }
    assert facts["passed_over"][1] == {
        "path": str(tmp_path / "set/x.jsonl"),
        "reason": "in no split",
    }


@pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")
@pytest.mark.parametrize("source", ["set", "set/k={x,1}"])
def test_parts_and_exports_keep_their_partitions(shell, tmp_path, source):
    put(tmp_path / "set", *(f"k={k}/j=a%2Fb/s-{n}-of-2.jsonl" for k in "1x" for n in (0, 1)))
    whole = list(ss.open(source))
    shell("split", source, "a=3", "b=1", "--no-shuffle", "--export", "-o", "out")
    for name, records in {"a": whole[:3], "b": whole[3:]}.items():
        assert list(ss.open(f"out/{name}.manifest")) == list(ss.open(f"out/{name}")) == records
