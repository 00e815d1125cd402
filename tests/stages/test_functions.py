import numpy as np
import pytest

import shardstream as ss
from tests.support.plain import epoch, plain


def fail_at_700(value):
    if value == "700":
        raise ZeroDivisionError("no 700")
    return value


PIPELINES = {
    "map": lambda ds: ds.map(fail_at_700),
    "random_map": lambda ds: ds.random_map(lambda e, rng: fail_at_700(e)),
    "filter": lambda ds: ds.filter(fail_at_700),
    "flat_map": lambda ds: ds.flat_map(lambda e: [fail_at_700(e)]),
    "map after filter": lambda ds: ds.filter(bool).map(fail_at_700),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_an_exception_arrives_in_order_with_its_record(tmp_path, name, workers):
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(500)))
    (tmp_path / "b.txt").write_text("".join(f"{n}\n" for n in range(500, 5000)))
    seen = []
    with ss.Loader(PIPELINES[name](ss.open(tmp_path)).batch(7), workers=workers) as loader:
        with pytest.raises(ZeroDivisionError, match="no 700") as caught:
            seen.extend(line for batch in loader for line in batch)
        assert loader.step == 100
    assert seen == list(map(str, range(700)))
    (note,) = caught.value.__notes__
    assert note.startswith(f"In {name.split()[0]}(")
    assert note.endswith(f"record 200 of {tmp_path / 'b.txt'}.")


def test_stop_iteration_in_a_function_does_not_end_the_epoch():
    with pytest.raises(RuntimeError, match=r"StopIteration. In map.*element 5 "):
        list(ss.from_items(range(9)).map(lambda n: next(iter(range(5 - n)))))


def test_random_map_depends_on_seed_stage_epoch_and_element():
    def draw(element, rng):
        return [*element, int(rng.integers(2**62))]

    def drawn(number=0, seed=0, workers=0):
        ds = ss.from_items([[]] * 20).flat_map(lambda e: [e, e])
        return epoch(ds.random_map(draw, seed).random_map(draw, seed), number, workers)

    assert drawn() == drawn(workers=2)
    assert len(np.unique([drawn(), drawn(number=1), drawn(seed=1)])) == 3 * 40 * 2


def test_random_map_after_batch_differs_between_ranks():
    ds = ss.from_items(range(8)).batch(2).random_map(lambda _, rng: rng.random())
    assert len({x for rank in (0, 1) for x in epoch(ds, rank=rank, world_size=2)}) == 4


def test_take_pins_a_shuffle_and_not_random_draws():
    ds = ss.from_items(range(50)).shuffle().random_map(lambda n, rng: (n, rng.random())).take(9)
    with pytest.warns(ss.ShardstreamWarning, match="same order"):
        first, second = (np.array(epoch(ds, number)).T for number in (0, 1))
    assert (first[0] == second[0]).all()
    assert (first[1] != second[1]).all()


def test_workers_do_not_share_their_global_random_state():
    ds = ss.from_items(range(64)).map(lambda _: np.random.random())
    assert len({*epoch(ds, 0, workers=2), *epoch(ds, 1, workers=2)}) == 128


def test_map_batches_gets_ragged_unless_the_shape_is_known():
    def kinds(batch):
        assert len(batch["n"]) <= 3
        return {name: [type(column).__name__] * len(column) for name, column in batch.items()}

    ds = ss.from_items([{"n": 1, "a": [1], "b": [1], "s": "x"}] * 50).pad({"b": 2})
    expected = {"n": "ndarray", "a": "Ragged", "b": "ndarray", "s": "list"}
    assert plain(list(ds.map_batches(kinds, size=3))) == [expected] * 50


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda ds: ds.map_batches(lambda batch: batch[1:]), "returned 0"),
        (lambda ds: ds.map_batches(lambda batch: 3), "but got int"),
        (lambda ds: ds.flat_map(lambda n: {"a": [n]}), "returned dict.*unbatch"),
        (lambda ds: ds.flat_map(str), "returned str"),
        (lambda ds: ds.flat_map(lambda n: None), "returned NoneType"),
        (lambda ds: ds.flat_map(lambda n: [n], size=2), "gave 1"),
        (lambda ds: ds.flat_map(lambda n: iter(int, 1), size=2), "gave more"),
    ],
)
def test_a_wrong_result_is_refused(stage, message):
    with pytest.raises(ValueError, match=message):
        list(stage(ss.from_items([1])))
