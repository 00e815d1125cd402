"""A model of every stage on plain lists.

Elements are `{"id": int, "seq": [int]}` throughout. Where a stage may choose its own order, the
model checks what was promised of it and then adopts it.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import shardstream as ss
from shardstream.engine.runner import Runner
from shardstream.engine.streams import stream_of
from shardstream.engine.streams.resharding import Context
from shardstream.stages.base import Epoch, StageFlag
from tests.support.plain import plain


@dataclass(frozen=True)
class Case:
    ds: ss.Dataset
    model: Callable
    """From the epochs of shuffles and of random draws, to the elements."""
    known: bool = True
    shared_out: bool = True
    """Whether ranks that run it with no length get the very elements of a single process."""
    mixed: bool = False
    replaces: bool = False

    def then(self, ds, change, **facts):
        return replace(self, ds=ds, model=cache(lambda *e: change(self.model(*e))), **facts)

    def adopt(self, ds, check, **facts):
        @cache
        def model(*epoch):
            with closing(Runner(ds._stage)) as runner:
                flow = stream_of(ds._stage).run(Context(runner, Epoch(*epoch)))
                got = [plain(element) for _, block in flow for element in block.elements()]
            check(self.model(*epoch), got)
            return got

        return replace(self, ds=ds, model=model, **facts)

    @property
    def pinned(self):
        return replace(self, model=lambda order, draw: self.model(0, draw))


def bag(elements):
    return Counter((element["id"], *element["seq"]) for element in elements)


def cut(values, size, step=None):
    return [values[start : start + size] for start in range(0, len(values), step or size)]


def padded(values, length):
    return [*values, *[0] * length][:length]


def collated(elements, length):
    ids = [element["id"] for element in elements]
    return {"id": ids, "seq": [padded(element["seq"], length) for element in elements]}


def _map(case, n):
    def fn(e):
        return {"id": int(e["id"]) + n, "seq": [*plain(e["seq"]), n]}

    return case.then(case.ds.map(fn), lambda xs: list(map(fn, xs)))


def _map_batches(case, n):
    def fn(batch):
        return {"id": batch["id"] * 2, "seq": batch["seq"]}

    return case.then(case.ds.map_batches(fn, n), lambda xs: list(map(fn, xs)))


def _random_map(case, n):
    def check(before, after):
        assert [e["seq"] for e in after] == [e["seq"] for e in before]

    ds = case.ds.random_map(lambda e, rng: {**e, "id": int(rng.integers(1000))}, seed=n)
    return case.adopt(ds, check, shared_out=case.shared_out and case.known)


def _failing(n):
    """A function for `map` that fails on some ids, and the same for `map_batches`."""

    def fn(e):
        if np.any(e["id"] % (n + 3) == 1):
            raise ValueError(e["id"])
        return {"id": e["id"] + 1, "seq": e["seq"]}

    return fn, lambda e: e["id"] % (n + 3) != 1


def _tolerant_map(case, fn, n, on_error):
    options = {"on_error": on_error, "max_error_rate": 1}
    return case.ds.map(fn, **options) if n % 2 else case.ds.map_batches(fn, 2 * n, **options)


def _skip_errors(case, n):
    fn, good = _failing(n)
    ds = _tolerant_map(case, fn, n, "skip")
    return case.then(ds, lambda xs: [fn(e) for e in xs if good(e)], known=False)


def _replace_errors(case, n):
    def check(before, after):
        results = [fn(e) for e in before if good(e)]
        assert [new for old, new in zip(before, after, strict=True) if good(old)] == results
        assert set(bag(after)) == set(bag(results))

    fn, good = _failing(n)
    assume(case.known and sum(map(good, case.model(0, 0))) > 4)
    return case.adopt(_tolerant_map(case, fn, n, "replace"), check, replaces=True)


def _decode_image(case, n):
    """Stores each element's sequence as a row of grey pixels, and reads it back, maybe flipped."""

    def stored(e):
        row = bytes([255, *(value % 255 for value in plain(e["seq"]))])
        return {"id": e["id"], "image": b"P5 %d 1 255 " % len(row) + row}

    def read(e):
        row = e["image"][0, :, 0].tolist()
        return {"id": e["id"], "seq": row[1:] if row[0] == 255 else row[:-1]}

    def check(before, after):
        for old, new in zip(before, after, strict=True):
            seq = [value % 255 for value in old["seq"]]
            assert new in ({**old, "seq": seq}, {**old, "seq": seq[::-1]})

    ds = case.ds.map(stored).decode_image("image", flip=True, seed=n).map(read)
    return case.adopt(ds, check, shared_out=case.shared_out and case.known)


def _unique(case, n):
    def value(e):
        return (e["id"] % (3 * n), tuple(e["seq"]), (e["id"], *e["seq"]))[n % 3]

    assume(case.known)
    keys = list(map(value, case.model(0, 0)))
    firsts = [k for k, key in enumerate(keys) if keys.index(key) == k]
    ds = case.ds.unique((value, "seq", ["id", "seq"])[n % 3], workers=0)
    return case.pinned.then(ds, lambda xs: [xs[k] for k in firsts])


def filtered(case, n):
    def fn(e):
        return e["id"] % (n + 1)

    return case.then(case.ds.filter(fn), lambda xs: list(filter(fn, xs)), known=False)


def _flat_map(case, n):
    def fn(e):
        return [{**e, "id": e["id"] + k} for k in range(e["id"] % (n + 1))]

    return case.then(case.ds.flat_map(fn), lambda xs: [y for x in xs for y in fn(x)], known=False)


def _sized_flat_map(case, n):
    def fn(e):
        return [{**e, "id": e["id"] + k} for k in range(n % 3 + 1)]

    ds = case.ds.flat_map(fn, size=n % 3 + 1)
    return case.then(ds, lambda xs: [y for x in xs for y in fn(x)])


def _batch_and_unbatch(case, n):
    ds = case.ds.batch(n, ragged=True).map(dict).unbatch()
    return case.then(ds, list, known=False)


def _window(case, n):
    def windows(e):
        return [{**e, "seq": seq} for seq in cut(e["seq"], 2, n) if len(seq) == 2]

    ds = case.ds.map(dict).window(2, n)
    return case.then(ds, lambda xs: [y for x in xs for y in windows(x)], known=False)


def _pad(case, n):
    ds = case.ds.pad(n, truncate="right")
    return case.then(ds, lambda xs: [{**e, "seq": padded(e["seq"], n)} for e in xs])


def _fields(case, n):
    ds = case.ds.select("seq", "id").rename({"id": "key"}).apply(lambda d: d.rename({"key": "id"}))
    return case.then(ds, list)


def _pack(case, n):
    def rows(xs):
        tokens = [token for e in xs for token in [*e["seq"], 9]]
        return [{"id": sum(row), "seq": padded(row, n + 2)} for row in cut(tokens, n + 2)]

    ds = case.ds.pack(n + 2, eos=9, chunk=10**6).map(_from_row)
    assume(ds._stage.chain.size == 10**6)  # An earlier pack or bucket_batch sets the chunk.
    return case.then(ds, rows, known=False, shared_out=False)  # Each rank packs its own share.


def _from_row(row):
    return {"id": int(row["seq"].sum()), "seq": row["seq"]}


def _pack_to_fit(case, n):
    def documents(row):
        numbers = range(1, row["segment_ids"].max() + 1)
        return [{"id": 1, "seq": row["seq"][row["segment_ids"] == k][:-1]} for k in numbers]

    def check(before, after):
        assert bag(after) == bag({"id": 1, "seq": e["seq"][:4]} for e in before)

    short = case.ds.map(lambda e: {"seq": plain(e["seq"])[:4]})
    ds = short.pack(5 + n, strategy="fit", eos=9, chunk=n + 2).flat_map(documents)
    return case.adopt(ds, check, known=False)


def _bucket_batch(case, n):
    def trimmed(e):
        return {"id": e["id"], "seq": e["seq"][e["seq_mask"]]}

    ds = case.ds.bucket_batch("seq", size=n, mask=True, chunk=7).unbatch().map(trimmed)
    return case.adopt(ds, _same_bag, known=False)


def _planned_buckets(case, n):
    def trimmed(e):
        return {"id": e["id"], "seq": e["seq"][e["seq_mask"]]}

    # The lengths must be the same in every epoch. A random id can decide what is replaced.
    changing = StageFlag.RESHUFFLED | (StageFlag.RANDOM if case.replaces else StageFlag(0))
    assume(case.known and not case.ds._stage.flags & changing)
    lengths = [len(e["seq"]) for e in case.model(0, 0)]
    limit = n * max([1, *lengths])
    ds = case.ds.bucket_batch("seq", max_tokens=limit, lengths=lengths, seed=n, mask=True)
    return case.adopt(ds.unbatch().map(trimmed), _same_bag, known=False)


def _collate(case, n):
    ds = case.ds.batch(n, collate=lambda elements: {"all": elements})
    return case.then(ds.flat_map(lambda batch: batch["all"]), list, known=False)


def _pad_along_axes(case, n):
    axis, length = ((0, 1), (2, n)) if n % 2 else (-1, n)
    twice = case.ds.map(lambda e: {**e, "seq": [plain(e["seq"])] * 2})
    ds = twice.pad(length, axis=axis, truncate="right").map(lambda e: {**e, "seq": e["seq"][1]})
    return case.then(ds, lambda xs: [{**e, "seq": padded(e["seq"], n)} for e in xs])


def _same_bag(before, after):
    assert bag(after) == bag(before)


def _shuffle(case, n):
    shuffled = case.ds.shuffle(seed=n, reshuffle=n != 1, locality=300 if n == 5 else "auto")
    return case.adopt(shuffled, _same_bag)


def _repeat(case, n):
    def model(order, draw):
        return case.model(2 * order, 2 * draw) + case.model(2 * order + 1, 2 * draw + 1)

    return replace(case, ds=case.ds.repeat(2), model=model)


def _take(case, n):
    return case.pinned.then(case.ds.take(7 * n), lambda xs: xs[: 7 * n])


def _skip(case, n):
    return case.pinned.then(case.ds.skip(n), lambda xs: xs[n:])


def _slice(case, n):
    index = slice(-2, None, -n) if case.known and n % 2 else slice(1, 40, n)
    return case.pinned.then(case.ds[index], lambda xs: xs[index])


def _shard(case, n):
    return case.then(case.ds.shard(index=n // 2, count=n), lambda xs: xs[n // 2 :: n])


def _indices(case, n):
    assume(case.known and len(case.ds))
    indices = np.random.default_rng(n).integers(-len(case.ds), len(case.ds), 5 * n)
    return case.pinned.then(case.ds[indices], lambda xs: [xs[i] for i in indices])


def _sample(case, n):
    """Which positions are drawn is adopted from a range. They index the pinned elements."""

    @cache
    def model(order, draw):
        elements = case.model(0, draw)
        return [elements[e["id"]] for e in drawn.model(order, draw)]

    def check(_, after):
        assert len(after) == 6 * n
        assert all(weights[e["id"]] for e in after)

    assume(case.known and len(case.ds))
    weights = (np.arange(len(case.ds)) + 1) % (n + 1)
    positions = ss.from_arrays({"id": np.arange(len(weights))})
    drawn = case.adopt(positions.sample(weights, length=6 * n, seed=n), check)
    return replace(case, ds=case.ds.sample(weights, length=6 * n, seed=n), model=model)


def _sliding(case, n):
    """Windows over all the elements or, for an even `n`, within every seven of them."""

    def from_window(window):
        return {"id": int(window["id"][0]), "seq": [int(k) % 7 for k in window["id"]]}

    def windows(xs):
        all_series = [xs] if n % 2 else cut(xs, 7)
        found = (w for series in all_series for w in cut(series, size, step) if len(w) == size)
        return [from_window({"id": [e["id"] for e in window]}) for window in found]

    assume(case.known and not case.replaces)
    size, step = n % 3 + 2, n // 2 + 1
    ds = case.ds.select("id")
    if n % 2:
        return case.then(ds.sliding(size, step).map(from_window), windows)
    keyed = ss.zip((ds, ss.from_arrays(np.arange(len(ds)) // 7)))
    ds = keyed.sliding(size, step, by=1, workers=0).map(lambda pair: from_window(pair[0]))
    return case.pinned.then(ds, windows)


def _split(case, n):
    assume(case.known)
    try:
        train, test = case.ds.train_test_split(0.3, seed=n, shuffle=n != 1)
    except ss.UsageError:
        return case
    return case.adopt(ss.concat([test, train]), _same_bag)


def _concat(case, n):
    extra = [{"id": k, "seq": [k]} for k in range(n)]
    return case.then(ss.concat([case.ds, ss.from_items(extra), case.ds]), lambda x: x + extra + x)


def _zip(case, n):
    assume(not case.replaces)
    pairs = ss.zip((case.ds, case.ds.map(lambda e: e["id"])))
    ds = pairs.map(lambda pair: {**pair[0], "id": pair[0]["id"] + pair[1]})
    return case.then(ds, lambda xs: [{**e, "id": 2 * e["id"]} for e in xs])


def _mix(case, n):
    length = 10 * n

    @cache
    def model(order, draw):
        passes = (case.model(order * length + k, draw * length + k) for k in range(length))
        source = (element for elements in passes for element in elements or assume(False))
        return [marker if is_marker else next(source) for is_marker in pattern]

    marker = {"id": -1, "seq": [1]}
    pattern = list(ss.mix([ss.from_items([False]), ss.from_items([True])], [n, 1], length=length))
    model(0, 0)
    ds = ss.mix([case.ds, ss.from_items([marker])], [n, 1], length=length)
    assume(ds._stage.interleave.lanes == 1)
    return replace(case, ds=ds, model=model, shared_out=case.shared_out and case.known, mixed=True)


def _phased_mix(case, n):
    """A source that pauses for a phase goes on where it was, and each phase has its proportions."""
    length, marker = 12 * n, {"id": -1, "seq": [1]}

    @cache
    def source(order, draw):
        passes = (case.model(order * length + k, draw * length + k) for k in range(length))
        return list(islice((e for elements in passes for e in elements or assume(False)), 8 * n))

    def check(before, after):
        assert after[: 4 * n] == before[: 4 * n]
        assert after[4 * n : 6 * n] == [marker] * (2 * n)
        rest, last = before[4 * n :], after[6 * n :]
        assert [e for e in last if e != marker] == [e for e in rest if e != marker]
        assert bag(last) == bag(rest + [marker] * (2 * n))

    source(0, 0)
    sources = {"marker": ss.from_items([marker]), "case": case.ds}
    phases = {4 * n: {"marker": 1}, 6 * n: {"case": 2, "marker": 1}}
    ds = ss.mix(sources, {"case": 1}, phases=phases, length=length)
    assume(ds._stage.phases[-1].interleave.lanes == 1)
    shared_out = case.shared_out and case.known
    return replace(case, model=source).adopt(ds, check, shared_out=shared_out, mixed=True)


def counted(case, n):
    try:
        return replace(case, ds=case.ds.counted(workers=0), known=True, shared_out=True)
    except ss.UsageError as error:
        if "counted → shuffle" not in str(error):
            raise
        return case


STAGES = [
    *(_map, _map_batches, _random_map, _pad, _fields, _skip_errors, _replace_errors, _unique),
    *(filtered, _flat_map, _sized_flat_map, _batch_and_unbatch, _window),
    *(_pack, _pack_to_fit, _bucket_batch, counted, counted, counted),
    *(_shuffle, _shuffle, _repeat, _take, _skip, _slice, _shard, _indices, _split),
    *(_planned_buckets, _collate, _pad_along_axes),
    *(_concat, _zip, _mix, _phased_mix, _decode_image, _sample, _sliding),
]
chains = st.lists(st.tuples(st.sampled_from(STAGES), st.integers(1, 5)), max_size=6)
