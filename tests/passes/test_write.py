from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardstream as ss
from shardstream.passes import executor as executor_backend
from shardstream.passes.run import Pass
from tests.support.plain import plain


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"{n}\n" for n in range(2000)))
    return ss.open(tmp_path / "lines.txt")


def tokenised(line):
    return {"ids": np.arange(int(line) % 200, dtype=np.uint16), "weight": np.float32(line)}


@pytest.mark.parametrize("workers", [0, 2])
def test_arrays_round_trip_with_their_dtype(tmp_path, lines, workers):
    ds = lines.filter(lambda line: "3" not in line).map(tokenised)
    written = ds.write(tmp_path / "out", workers=workers)
    assert repr(written.spec) == "{'ids': uint16[?], 'weight': float32}"
    assert plain(list(written)) == plain(list(ds)) == plain(list(ss.open(tmp_path / "out")))


def test_a_result_is_reused_until_its_function_or_key_changes(tmp_path, lines):
    def write(end, **options):
        def fn(line):
            calls.append(line)
            return [*range(100), end]

        calls = []
        return lines.map(fn).write(tmp_path / "out", workers=0, **options)[-1][-1], len(
            calls
        ) == 2000

    assert [write(1), write(1), write(2)] == [(1, True), (1, False), (2, True)]
    assert [write(2, key="b"), write(2, key="b")] == [(2, True), (2, False)]


def test_a_task_on_an_executor_is_bounded_in_bytes(tmp_path, monkeypatch):
    class Counting(ThreadPoolExecutor):
        def submit(self, *call):
            tasks.append(call)
            return super().submit(*call)

    tasks = []
    monkeypatch.setattr(executor_backend, "_EXECUTOR_TASKS", 1)
    (tmp_path / "a.txt").write_text(("x" * 1023 + "\n") * (48 << 10))
    with Counting(1) as executor:
        blocks = Pass(0, executor).blocks(ss.open(tmp_path / "a.txt")._stage)
        assert sum(map(len, blocks)) == 48 << 10
    assert len(tasks) == 3


def test_changed_items_are_written_again(tmp_path):
    items = list(range(2000))
    for items[1001] in 5, 6:
        assert ss.from_items(items).write(tmp_path / "out")[1001] == items[1001]


def test_an_element_that_cannot_be_written_is_named_and_nothing_is_left(tmp_path, lines):
    ds = lines.map(lambda line: {1, 2} if line == "1500" else line)
    with pytest.raises(ValueError, match="cannot be written") as caught:
        ds.write(tmp_path / "out", workers=0)
    assert "record 1500 of" in caught.value.__notes__[0]
    assert [path.name for path in tmp_path.iterdir()] == ["lines.txt"]


def test_a_folder_within_the_source_is_refused(tmp_path, lines):
    with pytest.raises(ValueError, match="twice"):
        ss.open(tmp_path).write(tmp_path / "out", format="text")


def test_batches_that_have_been_read_are_reused_until_their_cut_changes(tmp_path, lines):
    def batches(truncate):
        return lines.map(tokenised).padded_batch(50, max_length=9, truncate=truncate)

    def written_at(ds):
        ds.write(tmp_path / "out", workers=0)
        return (tmp_path / "out").stat().st_ctime_ns

    read = batches("right")
    assert len(list(read)) == 40
    assert written_at(read) == written_at(batches("right")) != written_at(batches("left"))
