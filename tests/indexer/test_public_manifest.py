import pickle

import pytest

import shardstream as ss


def test_what_indexing_gives_has_only_the_documented_members(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\noops\n3\n")
    (tmp_path / "README.md").write_text("About")
    with pytest.warns(ss.ShardstreamWarning, match="1 bad record") as caught:
        manifest = ss.index(tmp_path, on_bad="skip")
    assert caught[0].filename == __file__
    with pytest.warns(ss.ShardstreamWarning, match="1 bad record"):
        assert list(ss.open(manifest)) == [1, 3]
    for one in (manifest, pickle.loads(pickle.dumps(manifest))):
        members = {name: getattr(one, name) for name in dir(one) if not name.startswith("_")}
        assert [error.record for error in members.pop("problems")()] == [1]
        assert members == {
            "path": str(tmp_path / "shardstream.manifest"),
            "file_count": 1,
            "bad_records": 1,
            "passed_over": [str(tmp_path / "README.md")],
        }


def test_a_list_may_hold_manifests(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"{name}\n")
    assert list(ss.open([ss.index(tmp_path / "b.txt"), tmp_path / "a.txt"])) == ["b", "a"]
