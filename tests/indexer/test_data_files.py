import json
import shutil

import pytest

import shardstream as ss
from shardstream.indexer.data_files import token_format
from shardstream.indexer.find import find
from shardstream.storage.local import Storage
from tests.support.corpora import write, write_lines
from tests.support.folders import GOLDEN, ids, put

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")


def data_in(source):
    return [file.path.rpartition("/")[2] for file in find(source, Storage()).files]


def test_leftovers_are_passed_over_and_other_underscores_are_data(tmp_path):
    folder = tmp_path / "_temporary"
    leftovers = ["_temporary/0/a.jsonl", "a.jsonl._COPYING_", "a.jsonl.tmp", "a.jsonl~"]
    put(folder, "_noise_/a.jsonl", "_x9.jsonl", "a.jsonl", *leftovers)
    for source in (folder, folder / "*"):
        assert ids(ss.open(source)) == [0, 1, 2]
    assert ss.index(folder).passed_over == [str(folder / name) for name in leftovers]


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("name", ["stats.json", "tokenizer_config.json", "Meta.json", "state.json"])
def test_a_description_is_not_a_record(tmp_path, name, indent):
    put(tmp_path, "a.jsonl")
    write_lines(tmp_path / name, [json.dumps({"id": 7, "parts": [{}, {"a": []}]}, indent=indent)])
    assert list(ss.open(tmp_path)) == [{"id": 0}]


@pytest.mark.parametrize("text", ['{"id": 1}\r\n{"id": 2}', '[{"id": 1}, {"id": 2}]'])
def test_records_under_a_descriptions_name_are_data(tmp_path, text):
    write_lines(tmp_path / "state.json", [text])
    write_lines(tmp_path / "get.py", ["pass"])
    assert ids(ss.open(tmp_path)) == [1, 2]
    put(tmp_path, "city.json")
    assert ids(ss.open(tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize("names", [("city.json", "state.json"), ("a.txt", "notice.txt")])
def test_what_may_be_either_is_passed_over_with_a_warning(tmp_path, names):
    paths = put(tmp_path, *names)
    for _ in range(2):
        with pytest.warns(ss.ShardstreamWarning, match=f"Passed over {names[1]}"):
            assert len(ss.open(tmp_path)) == 1
    assert len(ss.open(tmp_path, allow="descriptions")) == 1
    assert len(ss.open([tmp_path, paths[1]])) == 2


def test_a_saved_dataset_has_the_files_of_its_state_in_their_order(tmp_path):
    folder = shutil.copytree(GOLDEN / "saved" / "train", tmp_path / "saved")
    state = json.loads((folder / "state.json").read_text())
    state["_data_files"].reverse()
    names = [file["filename"] for file in state["_data_files"]]
    (folder / "state.json").write_text(json.dumps(state))
    shutil.copy(folder / names[0], folder / "a-mapped-copy.arrow")
    assert data_in(folder) == data_in(folder / "*.arrow") == names
    (folder / names[0]).unlink()
    assert [doubt.kind for doubt in find(folder, Storage()).searches[0].doubts] == [
        "missing_shards"
    ]
    (folder / "state.json").write_text("{")
    with pytest.raises(ss.BadFileError, match=r"state\.json should list"):
        ss.open(folder)


def test_a_mosaic_folder_has_each_shard_once(tmp_path):
    shards = [
        {"raw_data": {"basename": f"s.{n}.mds"}, "zip_data": {"basename": f"s.{n}.mds.zstd"}}
        for n in (9, 10)
    ]
    write_lines(tmp_path / "index.json", [json.dumps({"version": 2, "shards": shards})])
    for name in ("s.9.mds", "s.9.mds.zstd", "s.10.mds.zstd", "s.11.mds"):
        write(tmp_path / name, b"\0")
    assert data_in(tmp_path) == ["s.9.mds", "s.10.mds.zstd"]


def test_an_idx_makes_its_bin_megatron_unless_a_dtype_is_given(tmp_path):
    paths = [write(tmp_path / name, b"\1\0") for name in ("a.bin", "a.idx")]
    for source in (tmp_path, tmp_path / "*.bin", paths[0], paths):
        found = find(source, Storage())
        assert data_in(source) == ["a.bin"]
        assert token_format([found.named, *found.searches], found.files, {}) == "megatron"
        assert ss.open(source, dtype="<u2", length=1)[0].tolist() == [1]


@pytest.mark.parametrize("name", ["a.bin.xz", "a.bin.bz2", "a.bin.zstd"])
def test_a_compressed_bin_has_its_idx_and_megatrons_caches_are_no_data(tmp_path, name):
    caches = [
        "a_train_indexmap_10ns_2048sl_1234s_doc_idx.npy",
        "a/cache/GPTDataset_indices/00f3-GPTDataset-train-description.txt",
    ]
    paths = [write(tmp_path / one, b"\1\0") for one in (name, "a.idx", *caches)]
    assert data_in(tmp_path) == data_in(paths[:2]) == [name]


def test_a_saved_selection_is_not_read_as_all_its_rows(tmp_path):
    folder = shutil.copytree(GOLDEN / "saved" / "train", tmp_path / "saved")
    state = json.loads((folder / "state.json").read_text())
    state["_indices_data_files"] = [{"filename": "indices.arrow"}]
    (folder / "state.json").write_text(json.dumps(state))
    with pytest.raises(ss.BadFileError, match=r"state\.json: .*flatten_indices"):
        ss.open(folder)
    assert ids(ss.open(sorted(folder.glob("*.arrow")))) == [0, 1, 2, 3]
