"""`on_error`: which elements come out, what is logged and counted, and where the limit lies."""

import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pytest

import shardstream as ss
from tests.support.plain import plain

BAD = {3, 40, 41, 42, 199}
GOOD = [n for n in range(200) if n not in BAD]
METHODS = "map", "seeded map", "random_map", "map_batches"


@pytest.fixture
def corpus(tmp_path):
    for file in range(2):
        rows = (json.dumps({"n": n}) + "\n" for n in range(100 * file, 100 * file + 100))
        (tmp_path / f"{file}.jsonl").write_text("".join(rows))
    return ss.open(tmp_path / "*.jsonl")


def failing(ds, on_error, bad=BAD, method="map", **options):
    """The numbers of a dataset, by a function that spoils its input and then fails on `bad`."""

    def parse(element, rng=None):
        numbers = element.pop("n") if isinstance(element, dict) else element
        if found := [n for n in np.ravel(numbers).tolist() if n in bad]:
            raise KeyError(found[0])
        return numbers

    if method == "seeded map":
        method, options["seed"] = "map", 1
    return getattr(ds, method)(parse, on_error=on_error, **options)


def numbers(count):
    return ss.from_items(range(count))


def logged(caplog):
    return [record.getMessage() for record in caplog.records if " raised " in record.getMessage()]


@pytest.mark.parametrize("method", METHODS)
def test_skip_leaves_out_only_what_fails(corpus, method):
    assert list(failing(corpus, "skip", method=method)) == GOOD


@pytest.mark.parametrize("method", METHODS)
def test_replace_changes_only_what_fails(corpus, method):
    ds = failing(corpus, "replace", method=method)
    got = list(ds)
    assert len(ds) == len(got) == 200
    assert [got[n] for n in GOOD] == GOOD
    assert not BAD & set(got)
    assert [ds[n] for n in BAD] == [got[n] for n in BAD] == list(ds[list(BAD)])


def test_a_batch_function_may_change_its_arrays_before_it_fails():
    def double(batch):
        batch *= 2
        assert 14 not in batch
        return batch

    ds = ss.from_arrays(np.arange(20, dtype=np.int16)).map_batches(double, on_error="skip")
    (batch,) = ds.batch(20)
    assert batch.tolist() == [2 * n for n in range(20) if n != 7]
    assert batch.dtype == np.int16


def test_a_batch_function_that_returns_too_few_is_not_excused():
    with pytest.raises(ss.ElementError, match="returned 1"):
        list(numbers(500).map_batches(lambda batch: batch[:1], on_error="skip"))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("method", ["map", "map_batches"])
def test_workers_and_a_resume_change_nothing(corpus, tmp_path, caplog, on_error, method):
    ds = failing(corpus.shuffle(), on_error, method=method).batch(8)
    expected = plain(list(ds))
    caplog.clear()
    with ss.Loader(ds, workers=2) as loader:
        assert plain(list(loader)) == expected
        assert sorted(logged(caplog)) == sorted(
            f"{'Skipped' if on_error == 'skip' else 'Replaced'} record {n % 100} of "
            f"{tmp_path}/{n // 100}.jsonl, on which {method}(parse) raised KeyError: {n}"
            for n in BAD
        )
        assert loader.stats().errors == 5
        assert re.search(r"failed elements +5", str(loader.stats()))
        loader.set_epoch(0)
        list(islice(loader, 11))
        state = loader.state_dict()
    resumed = ss.Loader(ds, workers=0)
    resumed.load_state_dict(state)
    assert plain(list(resumed)) == expected[11:]


def test_a_run_that_crashed_resumes_with_replace(corpus):
    crashed, got = ss.Loader(failing(corpus, "raise", {57}).batch(10), workers=0), []
    with pytest.raises(KeyError):
        got.extend(crashed)
    resumed = ss.Loader(failing(corpus, "replace", {57}).batch(10), workers=0)
    resumed.load_state_dict(crashed.state_dict())
    got = np.concatenate([*got, *resumed])
    assert np.flatnonzero(got != np.arange(200)).tolist() == [57]


@pytest.mark.parametrize("rank", range(3))
def test_a_whole_batch_is_replaced_alike_after_a_resume(rank):
    ds = failing(numbers(203).batch(5), "replace", {150, 151, 152}).map(lambda n: {"n": n})
    options = {"workers": 0, "rank": rank, "world_size": 3, "remainder": "pad"}
    expected = plain(list(ss.Loader(ds, **options)))
    assert {len(batch["n"]) for batch in expected} == {5}
    assert not {150, 151, 152} & {n for batch in expected for n in batch["n"]}
    resumed = ss.Loader(ds, **options)
    resumed.seek(10)
    assert plain(list(resumed)) == expected[10:]


def test_a_replacement_is_found_beyond_a_long_run_of_failures():
    ds = failing(numbers(5000), "replace", range(2000), max_error_rate=0.5)
    assert min(ds[:20]) >= 2000
    assert next(iter(failing(numbers(5).repeat(), "replace", {0}, max_error_rate=1))) != 0


def test_replace_raises_if_nothing_else_works():
    with pytest.raises(KeyError, match="could not be replaced"):
        failing(numbers(3), "replace", range(3), max_error_rate=1)[0]


def test_failures_are_counted_for_each_element_pass_and_epoch():
    twice = numbers(100).flat_map(lambda n: [n, n])
    for ds, count in (
        (failing(twice, "skip", {7}), 2),
        (failing(numbers(100), "replace", {7}).repeat(3), 3),
        (failing(numbers(100), "skip", {7}).repeat(3), 3),
        (failing(numbers(300), "skip", {7}).counted(workers=0).shuffle(), 1),
        (failing(failing(numbers(100), "replace", {7}).take(9), "skip", {2}, max_error_rate=1), 2),
    ):
        loader = ss.Loader(ds, workers=0)
        list(loader)
        first = loader.stats().errors
        list(loader)
        assert (first, loader.stats().errors) == (count, 2 * count)


def test_a_chunk_that_is_made_twice_is_logged_once(caplog):
    ds = failing(numbers(30), "replace", {7}).flat_map(lambda n: [n] * 3, size=3)
    with ThreadPoolExecutor(2) as executor:
        ds.unique(int, executor=executor)
    assert len(logged(caplog)) == 1


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize(
    ("count", "bad", "raised"),
    [
        (100, range(10), None),
        (100, range(11), "10.*11 of 100"),
        (3000, range(100), None),
        (3000, range(101), "100.*101 of 1,000"),
        (3000, range(1800, 2000), None),
        (3000, range(1800, 2300), "2000.*201 of 2,001"),
    ],
)
def test_the_limit_is_exact(on_error, count, bad, raised):
    ds = failing(numbers(count), on_error, bad)
    for reader in ds, ss.Loader(ds.batch(7), workers=0):
        if raised:
            with pytest.raises(KeyError, match=f"(?s)^{raised} elements.*max_error_rate=0.1"):
                list(reader)
        else:
            list(reader)


def test_the_limit_is_passed_at_the_same_element_on_workers():
    class Odd(Exception):
        def __init__(self, one, two):
            super().__init__(one + two)

    def parse(n):
        if 1800 <= n < 2300:
            raise Odd(n, 0)

    with (
        ss.Loader(numbers(3000).map(parse, on_error="skip"), workers=2) as loader,
        pytest.raises(Odd, match=r"(?s)^2000.*201 of 2,001") as caught,
    ):
        list(loader)
    assert "raise Odd(n, 0)" in str(caught.value.__cause__)


def test_the_limit_is_judged_before_the_last_batch():
    loader = ss.Loader(failing(numbers(20), "replace", range(5)).batch(5), workers=0)
    with pytest.raises(KeyError):
        list(islice(loader, len(loader)))


@pytest.mark.parametrize("count", [20, 5000])
def test_a_function_that_always_fails_cannot_hide(count):
    ds = failing(numbers(count), "skip", range(count))
    for reader in ds, ss.Loader(ds, workers=0):
        with pytest.raises(KeyError, match="max_error_rate"):
            list(reader)
    with pytest.raises(KeyError if count > 1000 else ss.UsageError):
        list(ss.Loader(ds.repeat(), workers=0, steps=3))


def test_short_epochs_of_an_endless_dataset_are_judged_together():
    def epochs(bad):
        ds = failing(numbers(50).repeat(), "replace", bad).batch(2)
        loader = ss.Loader(ds, workers=0, steps=5)
        return [list(loader) for _ in range(120)]

    epochs(range(4))
    with pytest.raises(KeyError, match="max_error_rate"):
        epochs(range(6))


def test_a_few_failures_do_not_stop_one_rank_or_a_resumed_end():
    ds = failing(numbers(80), "replace", {7, 71, 79})
    assert len(list(ss.Loader(ds, workers=0, rank=7, world_size=8))) == 10
    for tail in ds, failing(numbers(80).filter(lambda n: True).batch(1), "skip", {78}):
        first, second = ss.Loader(tail, workers=0), ss.Loader(tail, workers=0)
        list(islice(first, 77))
        second.load_state_dict(first.state_dict())
        assert list(second)
        assert second.stats().errors == 1


def test_what_counting_accepted_holds_in_any_order():
    ds = failing(numbers(3000), "skip", range(2750, 3000)).counted(workers=0)
    assert len(list(ds[::-1])) == 2750


PASSES = {
    "counted": lambda ds, **how: ds.filter(lambda n: True).counted(**how),
    "write": lambda ds, **how: ds.write("written", **how),
    "unique": lambda ds, **how: ds.unique(int, **how),
}


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(("on_error", "threads"), [("skip", 0), ("replace", 0), ("replace", 2)])
def test_the_limit_holds_in_whole_passes(name, on_error, threads, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(2) as executor:
        how = {"executor": executor} if threads else {"workers": 0}
        for _ in range(2):  # The second call does not build on what the first left.
            with pytest.raises(KeyError, match="4 of 30"):
                PASSES[name](failing(numbers(30), on_error, range(4)), **how)
        assert not (tmp_path / "written").exists()
        caplog.clear()
        PASSES[name](failing(numbers(30), on_error, range(3)), **how)
    assert len(logged(caplog)) == 3


def test_a_split_reads_the_keys_of_what_was_not_skipped(corpus):
    parts = failing(corpus, "skip").counted(workers=0).train_test_split(0.5, by=int, workers=0)
    assert sorted(ss.concat(parts)) == GOOD


def test_failures_come_back_from_an_executors_processes(caplog):
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor,
        pytest.raises(KeyError, match="4 of 30"),
    ):
        failing(numbers(30), "skip", range(4)).counted(executor=executor)
    assert len(logged(caplog)) == 4


def test_a_stored_result_is_reused_until_the_function_changes(tmp_path, caplog):
    def written(bad):
        ds = failing(numbers(2000), "skip", bad).write(tmp_path / "out", workers=0)
        return len(ds), {file.stat().st_mtime_ns for file in (tmp_path / "out").glob("part*")}

    assert written({1900}) == written({1900})
    assert written({1900, 1901})[0] == 1998


def test_replacements_are_those_of_the_grown_corpus(corpus, tmp_path, tmp_path_factory):
    output = tmp_path_factory.mktemp("output")
    failing(corpus, "replace").write(output / "grown", workers=0)
    (tmp_path / "2.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(200, 900)))
    grown = failing(ss.open(tmp_path / "*.jsonl"), "replace")
    assert list(grown.write(output / "grown", workers=0)) == list(grown)


def test_counting_leaves_a_functions_memory_alone():
    seen = []
    ds = numbers(30).map(lambda n: seen.append(n) or 1 / n, on_error="skip")
    assert len(ds.counted(workers=0)) == 29
    assert not seen


def test_a_captured_generator_is_still_noticed():
    rng = np.random.default_rng(0)
    ds = numbers(4).map(lambda n: rng.random(), on_error="replace")
    with (
        pytest.warns(ss.ShardstreamWarning, match="draws from"),
        ss.Loader(ds, workers=1) as loader,
    ):
        list(loader)


@pytest.mark.parametrize("method", ["map", "map_batches"])
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt, MemoryError, ss.BadFileError, ss.StorageError, ss.UsageError]
)
def test_what_is_not_the_elements_fault_is_raised(method, error):
    def fail(_):
        raise error

    with pytest.raises(error):
        list(getattr(numbers(5), method)(fail, on_error="skip", max_error_rate=1))


def test_the_errors_of_files_and_of_other_stages_are_raised(corpus, tmp_path):
    with pytest.raises(ZeroDivisionError):
        list(numbers(50).map(lambda n: 1 / n).map(str, on_error="skip"))
    (tmp_path / "1.jsonl").write_text("{}\n")
    with pytest.raises(ss.StaleManifestError):
        list(failing(corpus, "skip", max_error_rate=1))


def test_what_cannot_work_is_refused():
    ds = numbers(20).map(partial(int), on_error="replace").map(str)
    for call, message in (
        (lambda: ss.zip((numbers(20), ds)), r"Zip first, and call map\(int\)"),
        (lambda: ds.train_test_split(0.5), "Split first"),
        (lambda: ds.folds(2), "Split first"),
        (lambda: ds.map(str, on_error="ignore"), "on_error must be one of"),
        (lambda: ds.map(str, max_error_rate=10), "from 0 to 1"),
    ):
        with pytest.raises(ss.UsageError, match=message):
            call()
    with pytest.raises(ss.UnknownLengthError, match="counted"):
        ds.filter(bool).map(str, on_error="replace")
