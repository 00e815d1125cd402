import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss
from tests.support.corpora import write, write_jsonl

HALVES = {"a": 0.5, "b": 0.5}
GOLDEN = Path(__file__).parent / "golden"


def ids(ds):
    return [element["id"] for element in ds]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "sizes", "options"),
    [
        ("a=0.8 b=10% c=rest --seed 3", {"a": 0.8, "b": 0.1, "c": None}, {"seed": 3}),
        ("a=rest b=50 --no-shuffle", {"a": None, "b": 50}, {"shuffle": False}),
        ("a=.5 b=.5 --by user --workers 2", HALVES, {"by": "user"}),
        ("a=.5 b=.5 --by user --by label", HALVES, {"by": ["user", "label"]}),
        ("a=.5 b=.5 --group user --stratify label", HALVES, {"group": "user", "stratify": "label"}),
    ],
)
def test_the_members_are_those_of_the_library(shell, records, arguments, sizes, options):
    facts = shell.json("split", "corpus", *arguments.split(), "-o", "parts")["parts"]
    for name, ds in ss.open("corpus").split(sizes, workers=0, **options).items():
        assert ids(ss.open(facts[name]["manifest"])) == ids(ds)
        assert facts[name]["records"] == len(ds)
    assert sorted(path.name for path in Path("parts").iterdir()) == [f"{n}.manifest" for n in sizes]


def test_a_part_splits_again_as_in_the_library(shell, records):
    ds, source = ss.open("corpus"), "corpus"
    for depth, options in enumerate(
        [{}, {"by": "id"}, {}, {"stratify": "label"}, {"by": "id"}, {}]
    ):
        flags = [f"--{key}={value}" for key, value in options.items()]
        shell("split", source, "a=0.7", "b=0.3", *flags, "--workers=0", "-o", str(depth))
        ds = ds.split({"a": 0.7, "b": 0.3}, workers=0, **options)["a"]
        source = f"{depth}/a.manifest"
        assert ids(ss.open(source)) == ids(ds)
    facts = shell.json("info", source)
    assert (facts["records"], facts["corpus_records"]) == (len(ds), 300)


def test_the_default_mode_lists_no_members(shell):
    np.save("rows.npy", np.zeros(10**7, np.uint8))
    shell("split", "rows.npy", "a=0.5", "b=0.5", "-o", "parts")
    assert len(ss.open("parts/a.manifest")) == 5 * 10**6
    assert Path("parts/a.manifest").stat().st_size < 4096


def test_stored_splits_keep_their_members(shell):
    members = {
        "drawn-train": [0, 2, 3, 5, 6, 7, 9, 11, 12, 13, 14, 16, 18, 19, 21, 23],
        "drawn-val": [4, 8, 17, 20],
        "drawn-test": [1, 10, 15, 22],
        "keyed-train": [1, 3, 5, 6, 7, 9, 11, 13, 14, 15, 17, 19, 21, 22, 23],
        "keyed-test": [0, 2, 4, 8, 10, 12, 16, 18, 20],
    }
    shutil.copytree(GOLDEN, "moved")
    split = "split", "moved/corpus.jsonl", "--seed=7", "-o", "new"
    shell(*split, "drawn-train=rest", "drawn-val=4", "drawn-test=4")
    shell(*split, "keyed-train=0.7", "keyed-test=0.3", "--by=user")
    for name, expected in members.items():
        assert ids(ss.open(f"moved/{name}-v1.manifest")) == expected
        assert ids(ss.open(f"new/{name}.manifest")) == expected


def test_export_writes_the_records_unchanged(shell):
    lines = [b'{ "id" :%d, "x": 1.50 }\r\n' % number for number in range(20)]
    write(Path("a.jsonl"), b"".join(lines))
    for _ in range(2):
        shell("split", "a.jsonl", "a=0.5", "b=0.5", "-o", "parts", "--export")
    for name in HALVES:
        expected = b"".join(lines[number] for number in ids(ss.open(f"parts/{name}.manifest")))
        assert Path(f"parts/{name}/a.jsonl").read_bytes() == expected


def test_a_source_may_look_like_a_part(shell):
    for year in 1, 2:
        write_jsonl(Path(f"year={year}/a.jsonl"), range(5))
    assert shell.json("split", "year=1", "year=2", "a=5", "b=5", "-o", "parts")["records"] == 10


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a=1", "two or more parts"),
        ("a=0.5 A=0.5", "Two parts are named"),
        ("../a=0.5 b=0.5", "cannot name a part"),
        ("shardstream=0.5 b=0.5", "cannot name a part"),
        ("a=0,5 b=0,5", "'0,5' is not a size"),
        ("a=0.5 b=0.6", "sum to 1"),
        ("a=nan b=rest", "sum to 1"),
        ("a=0 b=rest", "would be empty"),
        ("a=0.5 b=0.5 --by nobody", "no field 'nobody'"),
        ("a=0.5 b=0.5 --export -o corpus/parts", "twice"),
        ("a=0.5 b=0.5 -o corpus/a.jsonl", "is a file"),
    ],
)
def test_a_wrong_call_writes_nothing(shell, records, arguments, cause):
    before = contents(".")
    assert cause in shell("split", "corpus", "-o", "parts", *arguments.split(), status=2).stderr
    assert contents(".") == before


def test_only_earlier_parts_are_replaced(shell, records):
    shell("split", "corpus", "a=100", "b=100", "c=100", "-o", "parts")
    ss.index("corpus", "parts/whole.manifest")
    before, output = contents("parts"), ("-o", "parts")
    assert "source" in shell("split", "parts/a.manifest", "a=9", "d=rest", *output, status=2).stderr
    assert "overwr" in shell("split", "corpus", "a=9", "whole=rest", *output, status=2).stderr
    assert contents("parts") == before

    assert "also holds c.manifest," in shell("split", "corpus", "a=9", "b=rest", *output).stderr
    assert len(ss.open("parts/a.manifest")) == 9


def test_a_full_disk_leaves_the_earlier_split(shell, records):
    def small_files():  # The first part fits, and the second, with its members, does not.
        size = Path("parts/b.manifest").stat().st_size + 1000
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    split = "split", "corpus/a.jsonl", "a=0.1", "b=0.9", "-o", "parts", "--workers=0"
    shell(*split)
    before = contents("parts")
    done = shell(*split, "--stratify=label", status=1, preexec_fn=small_files)
    assert ".b." in done.stderr
    assert contents("parts") == before


def test_a_failed_export_leaves_no_part(shell, records):
    notes = write(Path("parts/b/notes.txt"), b"mine")
    shell("split", "corpus", "a=0.5", "b=0.5", "-o", "parts", "--export", status=2)
    assert contents("parts") == {notes: b"mine"}


def test_two_at_once_leave_one_whole_split(shell, records):
    split = "split", "corpus", "a=0.5", "b=0.5", "-o", "parts"
    for process in [shell.start(*split, f"--seed={seed}") for seed in (0, 1)]:
        process.communicate()
        assert process.returncode == 0
    parts = [ids(ss.open(path)) for path in Path("parts").iterdir()]
    assert sorted(parts[0] + parts[1]) == list(range(300))
