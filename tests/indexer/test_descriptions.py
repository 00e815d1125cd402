import json

import pytest

import shardstream as ss
from shardstream.indexer.build import last_manifest
from tests.support.corpora import write, write_jsonl, write_lines
from tests.support.folders import ids, put

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")
ABOUT = {"id": 7, "rows": 2}


def dump(path, value, indent=2):
    return write_lines(path, [json.dumps(value, indent=indent)])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("name", "value"),
    [("train_stats.json", ABOUT), ("a.meta.json", ABOUT), ("labels.json", ["no", "yes"])],
)
def test_a_name_that_ends_as_a_descriptions_is_no_record(tmp_path, name, value, indent):
    put(tmp_path, "train.jsonl")
    dump(tmp_path / name, value, indent)
    assert list(ss.open(tmp_path)) == [{"id": 0}]


@pytest.mark.parametrize("data", ["a.jsonl", "a.json", "a.jsonl.gz"])
def test_an_indented_object_of_any_name_is_passed_over_with_a_warning(tmp_path, data):
    write_jsonl(tmp_path / data, [{"id": 0}, {"id": 1}])
    about = dump(tmp_path / "about.json", {"id": 7})
    with pytest.warns(ss.ShardstreamWarning, match=r"Passed over about\.json"):
        assert ids(ss.open(tmp_path)) == [0, 1]
    assert ids(ss.open(tmp_path, allow="descriptions")) == [0, 1]
    assert ids(ss.open([tmp_path, about])) == [0, 1, 7]


def test_documents_and_short_last_shards_are_data(tmp_path):
    for number, name in enumerate(["apple", "business_card", "cherry"]):
        dump(tmp_path / "documents" / f"{name}.json", {"id": number})
    assert ids(ss.open(tmp_path / "documents")) == [0, 1, 2]
    write_jsonl(tmp_path / "shards" / "part-0.json", [{"id": 0}, {"id": 1}])
    dump(tmp_path / "shards" / "part-1.json", {"id": 2})
    assert ids(ss.open(tmp_path / "shards")) == [0, 1, 2]


def test_wrapped_records_are_data(tmp_path):
    dump(tmp_path / "one" / "a.json", {"data": [{"id": 0}]})
    dump(tmp_path / "one" / "b.json.gz", {"data": [{"id": 1}]})
    assert ids(ss.open(tmp_path / "one", record_path="data")) == [0, 1]
    write_jsonl(tmp_path / "pages" / "train.json", [{"data": [{"id": 0}]}] * 2)
    dump(tmp_path / "pages" / "test.json", {"data": [{"id": 1}]})
    assert ids(ss.open(tmp_path / "pages", record_path="data", split="test")) == [1]


@pytest.mark.parametrize("name", ["sizes.json", "_info.json", "0_stats.json", "requirements.txt"])
def test_a_note_does_not_make_a_second_format_unless_it_outweighs_the_data(tmp_path, name):
    write_lines(tmp_path / "a.csv", ["id", *"0123456789"])
    write_lines(tmp_path / name, ['{"a": 1}'])
    assert ids(ss.open(tmp_path)) == list(range(10))
    dump(tmp_path / name, {"text": "word " * 9})
    with pytest.raises(ss.UsageError, match="several kinds"):
        ss.open(tmp_path)


def test_an_image_folder_has_just_its_images(tmp_path):
    names = ["cat/0.jpg", "cat/page_1_of_3.jpg"]
    for name in (*names, "metadata.csv"):
        write(tmp_path / name, b"\xff\xd8")
    paths = [row["path"] for row in ss.open(tmp_path, format="files")]
    assert paths == [str(tmp_path / name) for name in names]
    write(tmp_path / "other.csv", b"a")
    assert len(ss.open(tmp_path, format="files")) == 4


def test_a_folder_indexed_as_files_has_the_same_ones_with_no_options(tmp_path):
    for name in ("a.txt", "metadata.csv", "stats.json"):
        write(tmp_path / name, b"{}")
    ss.index(tmp_path, format="files")
    paths = [row["path"] for row in ss.open(tmp_path)]
    assert paths == [str(tmp_path / "a.txt"), str(tmp_path / "stats.json")]
    assert last_manifest(tmp_path)[1] == []
