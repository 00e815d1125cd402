import json
import shutil
from pathlib import Path

import pytest

import shardstream as ss
from shardstream import formats
from shardstream.indexer.build import last_manifest
from tests.support.corpora import scans, write, write_jsonl, write_lines
from tests.support.folders import GOLDEN, expected, ids, put
from tests.support.tfrecord import frame

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")


@pytest.mark.parametrize(
    "layout",
    [
        "{}/part.jsonl",
        "{}.jsonl",
        "my_{}_file.jsonl",
        "shard1{}2.jsonl",
        "{}-set/a/b.jsonl",
        "data/{}-00000-of-00001-0123456789abcdef.jsonl",
        "c4-{}.00000-of-00001.jsonl",
        "training_data/{}.jsonl",
        "{}/test_0.jsonl",
        "{}/data/train-00000-of-00001.jsonl",
    ],
)
def test_splits_are_found_by_folder_or_by_file_name(tmp_path, layout):
    folder = tmp_path / "test" / "dev-set"  # What lies above the source says nothing.
    put(folder, *(layout.format(name) for name in ("train", "valid", "test")))
    for _ in range(2):
        with pytest.warns(ss.ShardstreamWarning, match="'test', 'train', 'valid'.*split=") as seen:
            assert ids(ss.open(folder)) == [2, 0, 1]
        assert [warning.filename for warning in seen] == [__file__]
    assert ids(ss.open(folder, split="all")) == [2, 0, 1]
    for name, number in {"train": 0, "validation": 1, "dev": 1, "val": 1, "Test": 2}.items():
        assert ids(ss.open(folder, split=name)) == [number]
    assert ids(ss.open(folder / "**" / "*.jsonl", split="train")) == [0]


def test_other_words_and_other_series_are_no_splits(tmp_path):
    words = ["contest", "latest", "values", "device", "trainer", "medieval", "train", "env=dev/a"]
    put(tmp_path, *(f"{word}.jsonl" for word in words), "test.py")
    put(tmp_path / "more", "wiki-00000-of-00001.jsonl", "books-00000-of-00001.jsonl")
    assert len(ss.open(tmp_path)) == 10
    assert ids(ss.open(tmp_path, split="train")) == [6]
    with pytest.raises(ss.UsageError, match=r"no split 'test'\. It has 'train'"):
        ss.open(tmp_path, split="test")
    with pytest.raises(ss.UsageError, match="nothing in it is named for a split"):
        ss.open(tmp_path / "more", split="train")


def test_a_synonym_is_taken_only_if_it_is_the_only_one(tmp_path):
    put(tmp_path, "dev.jsonl", "val.jsonl")
    assert [ids(ss.open(tmp_path, split=name)) for name in ("dev", "val")] == [[0], [1]]
    with pytest.raises(ss.UsageError, match="may be 'dev', 'val'"):
        ss.open(tmp_path, split="validation")


def test_tfds_splits_have_any_name(tmp_path):
    for number, name in enumerate(["train", "extra"]):
        write(tmp_path / f"3.0.0/svhn-{name}.tfrecord-00000-of-00001", frame(b"%d" % number))
    for name in ("dataset_info.json", "features.json", "label.labels.txt"):
        write(tmp_path / "3.0.0" / name, b"{}")
    assert list(ss.open(tmp_path, split="extra", raw=True)) == [b"1"]


@pytest.mark.parametrize(("folder", "format"), [("hub", "parquet"), ("saved", "arrow")])
def test_folders_that_datasets_wrote_equal_what_it_reads(folder, format):
    if format not in formats.NAMES:
        pytest.skip(f"there is no format {format}")
    for name, records in expected(folder).items():
        assert list(ss.open(GOLDEN / folder, split=name)) == records
    with pytest.warns(ss.ShardstreamWarning, match="split="):
        ss.open(GOLDEN / folder)


def test_several_configs_warn_and_partitions_do_not(tmp_path):
    put(tmp_path / "glue", *(f"{c}/{s}.jsonl" for c in ("cola", "rte") for s in ("train", "test")))
    with pytest.warns(ss.ShardstreamWarning, match="'cola', 'rte'.*configs"):
        ss.open(tmp_path / "glue", split="train")
    assert ids(ss.open(tmp_path / "glue", split="train", allow="configs")) == [0, 2]
    assert ids(ss.open(tmp_path / "glue" / "rte", split="train")) == [2]
    put(tmp_path / "hive", *(f"k={k}/split={s}/a.jsonl" for k in "ab" for s in "xy"))
    assert ids(ss.open(tmp_path / "hive", split="y")) == [1, 3]


def test_parts_that_the_user_chose_do_not_warn_and_each_must_have_the_split(tmp_path):
    paths = put(tmp_path, "a/train.jsonl", "a/val.jsonl", "b/dev.jsonl")
    assert ids(ss.open(paths)) == [0, 1, 2]
    assert ids(ss.open(paths, split="train")) == [0]
    assert ids(ss.open(tmp_path / "{b,a}", split="validation")) == [2, 1]
    with pytest.raises(ss.UsageError, match="b has no split 'train'"):
        ss.open(tmp_path / "{a,b}", split="train")


@pytest.mark.parametrize("update", [ss.open, ss.index])
@pytest.mark.parametrize(
    ("order", "counts"),
    [(["train", "dev", "all"], [2, 1, 0]), (["all", "train", "dev"], [3, 0, 0])],
)
def test_splits_share_scans_and_keep_their_own_manifests(tmp_path, update, order, counts):
    put(tmp_path, "train-0.jsonl", "train-1.jsonl", "val.jsonl")
    with scans() as scanned:
        for name in order * 2:
            update(tmp_path, split=name)
        lengths = [len(ss.open(tmp_path, split=name)) for name in ("train", "dev", "all")]
    assert (scanned, lengths) == (counts, [2, 1, 3])
    manifest, unlisted = last_manifest(tmp_path, split="train")
    assert (manifest.file_count, unlisted) == (2, [])


def test_a_split_has_its_own_fields_and_skips_as_its_owner_did(tmp_path):
    write_lines(tmp_path / "train.jsonl", ['{"x": 1, "label": 0}', "oops"])
    write_jsonl(tmp_path / "test.jsonl", [{"x": 2}])
    assert list(ss.open(tmp_path, split="test")) == [{"x": 2}]
    with pytest.warns(ss.ShardstreamWarning, match="1 bad record"):
        ss.index(tmp_path, split="all", on_bad="skip")
    with pytest.warns(ss.ShardstreamWarning, match="1 bad record"):
        assert list(ss.open(tmp_path, split="train")) == [{"x": 1, "label": 0}]


def test_a_manifest_opened_by_its_path_has_its_splits(tmp_path):
    put(tmp_path / "old" / "set", "test/a.jsonl", "train/a.jsonl", "train/b.jsonl")
    ss.index(tmp_path / "old" / "set", tmp_path / "old" / "set.manifest", split="all")
    path = (tmp_path / "old").rename(tmp_path / "new") / "set.manifest"
    with pytest.warns(ss.ShardstreamWarning, match="split="):
        assert len(ss.open(path)) == 3
    with scans() as scanned, ss.Loader(ss.open(path, split="train"), workers=2) as loader:
        assert (ids(loader), sum(scanned)) == ([1, 2], 0)
    with pytest.raises(ss.UsageError, match="would lose the rest"):
        ss.index(path, split="train")
    assert ids(ss.open(ss.index(path, tmp_path / "test.manifest", split="test").path)) == [0]
    assert len(ss.open(ss.index(path, split="all").path, split="all")) == 3


def test_what_the_released_version_stored_still_fits(tmp_path):
    corpus = Path(shutil.copytree(GOLDEN / "corpus", tmp_path / "corpus"))
    manifest = corpus / "shardstream.manifest"
    assert list(ss.open(manifest)) == [{"id": n} for n in (*range(12), 99)]
    assert list(ss.open(manifest, split="train")) == [{"id": n} for n in (3, 4, 5, 9, 10, 11)]
    ds, released = ss.open(corpus, split="all"), json.loads((GOLDEN / "released.json").read_text())
    assert ds[0] == {"id": 0, "lang": "de"}
    assert ids(ds.split({"a": 0.75, "b": 0.25})["b"]) == released["held_out"]
    with ss.Loader(ds.shuffle(seed=1), workers=0) as loader:
        loader.load_state_dict(released["state"])
        assert ids(loader) == released["rest"]


@pytest.mark.parametrize(
    "options", [{"split": ["train"]}, {"split": ""}, {"allow": "all"}, {"partitions": "hive"}]
)
def test_wrong_options_are_named(tmp_path, options):
    with pytest.raises(ss.UsageError, match=f"{next(iter(options))}="):
        ss.open(tmp_path, **options)


@pytest.mark.parametrize("layout", ["{}set.jsonl", "{}Data/a.jsonl", "set={}/a.jsonl"])
def test_joined_words_and_other_keys_name_splits(tmp_path, layout):
    put(tmp_path, *map(layout.format, ["train", "test"]))
    assert ids(ss.open(tmp_path, split="test")) == [1]
    with pytest.warns(ss.ShardstreamWarning, match="'test', 'train'"):
        ss.open(tmp_path)


def test_a_partition_with_other_values_names_no_splits(tmp_path):
    put(tmp_path, "by=bus/a.jsonl", "by=test/a.jsonl", "by=train/a.jsonl", "test_tubes.jsonl")
    assert len(ss.open(tmp_path)) == 4


@pytest.mark.parametrize("name", ["test.jsonl", "val/0.jsonl", "dev-00.jsonl"])
def test_a_held_out_split_beside_unnamed_files_warns(tmp_path, name):
    put(tmp_path, "data.jsonl", name)
    with pytest.warns(ss.ShardstreamWarning, match=f"{name}.* in no split"):
        ss.open(tmp_path)
    assert ids(ss.open(tmp_path, split="all")) == [0, 1]
