"""A function may change its element, or use one buffer again: no other element changes with it."""

import copy

import numpy as np
import pytest

import shardstream as ss
from tests.support.corpora import write_jsonl
from tests.support.plain import epoch, plain


def rows():
    return [{"ids": [n, n], "x": np.full(2, n), "in": {"tags": ["a"]}} for n in range(6)]


def spoil(row):
    row["ids"][0] += 100
    row["x"] += 100
    row["in"]["tags"].append("b")
    return row


def spoil_a_copy(row):
    return spoil(copy.deepcopy(row))


def made(items):
    return ss.from_items(items).map(lambda row: row)


SOURCES = {
    "items": ss.from_items,
    "arrays": lambda items: ss.from_arrays({"row": items}).map(lambda both: both["row"]),
    "generator": lambda items: ss.from_generator(lambda: iter(items)),
    "sized generator": lambda items: ss.from_generator(lambda: iter(items), 6)[[0, 0, 1]],
    "counted": lambda items: made(items).filter(bool).counted()[[1, 1, 0, 1]],
    "one element twice": lambda items: made(items).flat_map(lambda row: [row, row]),
    "windows": lambda items: made(items).window(1, fields="x"),
    "zipped with itself": lambda items: ss.zip([made(items).filter(bool).counted()] * 2).flat_map(
        list
    ),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", SOURCES)
def test_a_function_may_change_its_element(source, workers):
    items = rows()
    expected = epoch(SOURCES[source](rows()).map(spoil_a_copy))
    with ss.Loader(SOURCES[source](items).map(spoil), workers=workers) as loader:
        assert plain([list(loader), list(loader)]) == [expected, expected]
    assert plain(items) == plain(rows())


def test_an_element_of_a_held_chunk_is_the_same_each_time():
    ds = made(rows() * 100).filter(bool).counted(workers=0).map(spoil)
    assert [ds[1]["ids"] for _ in range(3)] == [[101, 1]] * 3


def test_each_element_has_its_own_default(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": 1}, {"a": "x"}, {}, {}])
    *_, first, second = ss.open(path, defaults={"a": []})
    first["a"].append(1)
    assert second == {"a": []}


def refilling(buffer, view):
    def fill(n):
        buffer[:] = [n] * len(buffer)
        return view(buffer, n)

    return fill


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("buffer", "view"),
    [
        (np.zeros(3, int), lambda buffer, n: buffer),
        (np.zeros(3, int), lambda buffer, n: {"a": (buffer[: 1 + n % 3], n)}),
        (np.zeros(3, int), lambda buffer, n: buffer[n % 3 :]),
        (np.zeros(3, int), lambda buffer, n: buffer if n % 10 > 1 else np.full(3, n)),
        (bytearray(3), lambda buffer, n: np.frombuffer(buffer, np.uint8)[1:]),
        ([0, 0], lambda buffer, n: {"a": buffer}),
    ],
)
def test_a_function_may_fill_one_buffer(buffer, view, workers):
    fill, numbers = refilling(buffer, view), ss.from_items(range(50))
    expected = [plain(fill(n)) for n in range(50)]
    for ds in (
        numbers.map(fill),
        numbers.random_map(lambda n, rng: fill(n)),
        numbers.flat_map(lambda n: [fill(n)]),
        numbers.map_batches(lambda ns: [fill(int(ns[0]))], size=1),
        ss.from_generator(lambda: map(fill, range(50))),
    ):
        assert epoch(ds, workers=workers) == expected


def test_one_branch_does_not_see_the_changes_of_another():
    kept = made(rows()).filter(bool).counted()
    assert [same for _, same in epoch(ss.zip((kept.map(spoil), kept)))] == plain(rows())


def test_what_a_function_looks_up_is_not_changed():
    table, numbers = np.zeros((400, 2)), ss.from_arrays(np.arange(400))
    for ds in (
        numbers.map(table.__getitem__).map(lambda row: np.add(row, 1, out=row)),
        numbers.map_batches(lambda ns: table[ns[0] : ns[-1] + 1], size=16),
    ):
        for batch in ds.batch(4):
            batch += 1
    assert not table.any()


def test_a_new_result_is_not_copied():
    def make(n):
        image = np.zeros((2, 2)).ravel()
        return {"image": image, "at": image.ctypes.data}

    assert all(row["image"].ctypes.data == row["at"] for row in ss.from_items(range(9)).map(make))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:], lambda x: x.reshape(2, -1)])
def test_two_fields_of_a_batch_never_share_memory(view):
    ds = ss.from_arrays(np.zeros((300, 8))).map(lambda x: (view(x), view(x))).unbatch().batch(4)
    assert not any(np.shares_memory(*batch) for batch in ds)
