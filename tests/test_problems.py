"""The five problems that shardstream exists for."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import shardstream as ss
from shardstream.stages.base import FIRST, Request, sources_of
from shardstream.storage.counters import counters
from tests.support.plain import epoch
from tests.support.tfrecord import write_tfrecord

pytestmark = pytest.mark.parametrize("workers", [0, 2])


@pytest.mark.parametrize("format", ["text", "tfrecord"])
def test_size_in_advance(tmp_path, format, workers):
    for number, span in enumerate([range(137), range(137, 900), range(900, 1000)]):
        if format == "text":
            (tmp_path / f"{number}.txt").write_text("".join(f"{n}\n" for n in span))
        else:
            write_tfrecord(tmp_path / f"train-0000{number}-of-00003", [{"n": n} for n in span])
    ds = ss.open(tmp_path).map(int if format == "text" else lambda e: int(e["n"]))

    read = counters.read
    train, test = ds.train_test_split(0.2)
    assert (len(ds), len(ds.batch(50)), len(train), len(test)) == (1000, 20, 800, 200)
    assert len(ss.Loader(ds.batch(50), workers=workers)) == 20
    assert counters.read == read

    assert sorted(epoch(train, 0, workers) + epoch(test, 0, workers)) == list(range(1000))
    shuffled = ds.shuffle(seed=1)
    with (
        ss.Loader(shuffled.take(800).shuffle(), workers=workers) as head,
        ss.Loader(shuffled.skip(800).shuffle(), workers=workers) as tail,
    ):
        epochs = [(list(head), list(tail)) for _ in range(3)]
    for first, rest in epochs:
        assert sorted(first + rest) == list(range(1000))
        assert set(rest) == set(epochs[0][1]) != set(range(800, 1000))


def test_elements_of_different_sizes(workers):
    ds = ss.partition(np.arange(9), [1, 0, 2, 0, 0, 0, 2, 2, 1])
    assert epoch(ds, 0, workers) == [[1, 3, 4, 5], [0, 8], [2, 6, 7]]


@pytest.mark.parametrize("make", [ss.from_items, ss.from_arrays])
def test_thousands_of_concats(make, workers):
    ds = make([0, 1])
    for n in range(2, 10_000, 2):
        ds = ss.concat([ds, make([n, n + 1])])
    assert len(ds) == 10_000
    assert epoch(ds, 0, workers) == list(range(10_000))
    # However they are scattered, the elements come of one read.
    assert len(list(sources_of(Request(ds.shuffle()._stage, np.arange(500), FIRST)))) == 1


def test_pad_or_truncate(tmp_path, workers):
    rows = [{"a": [n] * (n + 2), "b": [0.5 * n] * n} for n in (1, 2, 3)]
    ds = ss.open(write_tfrecord(tmp_path / "rows.tfrecord", rows))
    (batch,) = epoch(ds.pad(4, value=-1, truncate="right").batch(3), 0, workers)
    assert batch["a"] == [[1, 1, 1, -1], [2, 2, 2, 2], [3, 3, 3, 3]]
    assert batch["b"] == [[0.5, -1, -1, -1], [1, 1, -1, -1], [1.5, 1.5, 1.5, -1]]
    (batch,) = epoch(ds.pad({"a": 4, "b": 2}, truncate="right").batch(3), 0, workers)
    assert batch["b"] == [[0.5, 0], [1, 1], [1.5, 1.5]]


def test_named_results_many_from_one(tmp_path, workers):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("".join(f"{name}{n}\n" for n in range(25)))
    lines = ss.open(tmp_path)

    def samples(chunk):
        for line in lines[chunk["start"] : chunk["stop"]]:
            yield {"word": line, "chunk": chunk["index"]}

    def columns(chunk):
        rows = list(samples(chunk))
        return {name: [row[name] for row in rows] for name in rows[0]}

    chunks = ss.chunks(tmp_path, 10)
    assert [(c["path"][-5:], c["index"]) for c in chunks][2:4] == [("a.txt", 2), ("b.txt", 0)]
    for ds in chunks.flat_map(samples), chunks.map(columns).unbatch():
        batches = epoch(ds.map(dict).batch(20), 0, workers)
        assert [word for batch in batches for word in batch["word"]] == list(lines)
        assert batches[1]["chunk"] == [2] * 5 + [0] * 10 + [1] * 5


def test_a_few_huge_inputs_keep_all_workers_busy_in_bounded_memory(tmp_path, workers):
    """Each input gives 600 MB. With workers, the first cannot end until the second has."""
    script = f"""
        import os, time
        import numpy as np, psutil, shardstream as ss

        def samples(number):
            open(f"began-{{number}}", "w").close()
            while {workers} and not os.path.exists("began-1"):  # One worker may start late.
                time.sleep(0.01)
            for n in range(6000):
                yield {{"image": np.full(100_000, n % 251, np.uint8), "by": str(os.getpid())}}
            open(f"done-{{number}}", "w").close()
            while {workers} and not os.path.exists("done-1"):
                time.sleep(0.01)

        def held():
            family = [psutil.Process(), *psutil.Process().children()]
            return sum(process.memory_full_info().pss for process in family)

        makers, count, peak = set(), 0, 0
        ds = ss.from_items([0, 1]).flat_map(samples).batch(50)
        with ss.Loader(ds, workers={workers}) as loader:
            for step, batch in enumerate(loader):
                assert (batch["image"][:, -1] == np.arange(count, count + 50) % 6000 % 251).all()
                makers.update(batch["by"])
                count += 50
                peak = peak if step % 20 else max(peak, held())
        assert (count, len(makers)) == (12000, max({workers}, 1))
        assert peak < 400e6, peak
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, check=True)


def test_signal_windows(workers):
    rng = np.random.default_rng(0)
    signals = {name: rng.random((1000, 24576), np.float32) for name in ("mix", "pure")}
    ds = ss.from_arrays(signals)
    by_map = ds.map(lambda row: {name: x.reshape(-1, 32) for name, x in row.items()}).unbatch()
    by_window = ds.window(32)
    assert len(by_window) == 768_000
    assert by_window.spec["mix"] == ss.Field(np.dtype(np.float32), (32,))
    for windows in by_map, by_window:
        with ss.Loader(windows.batch(5000), workers=workers) as loader:
            batches = list(loader)
        for name, signal in signals.items():
            assert np.array_equal(
                np.concatenate([b[name] for b in batches]), signal.reshape(-1, 32)
            )
