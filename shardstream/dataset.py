"""The Dataset: each method checks its arguments and puts one stage on top."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np

from shardstream.arguments import (
    field_names,
    function,
    one_of,
    whole,
    whole_by_field,
    whole_or_none,
    worker_count,
)
from shardstream.blocks.describing import spec_of
from shardstream.blocks.padding import Padding
from shardstream.blocks.spec import Spec
from shardstream.engine.counting import counted
from shardstream.engine.passes import Pass
from shardstream.engine.runner import Runner
from shardstream.engine.splitting import Splitter
from shardstream.engine.tasks import Read
from shardstream.errors import UsageError
from shardstream.manifest.reader import Reader
from shardstream.stages import indexing
from shardstream.stages.base import FIRST, Stage, Trait
from shardstream.stages.batching import Batch, BucketBatch, ToLongest
from shardstream.stages.chunked import sized
from shardstream.stages.cutting import Unbatch, Window
from shardstream.stages.fields import Pad, Rename, Select
from shardstream.stages.files import opened
from shardstream.stages.functions import Filter, FlatMap, Map, MapBatches, RandomMap
from shardstream.stages.lengths import exact_length
from shardstream.stages.ordering import Repeat, Shuffle, Slice
from shardstream.stages.packing import Pack

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")
Side = Literal["left", "right"]
Mask = bool | Mapping[str, str]
Key = str | list[str] | Callable[[Any], Any] | None


class Dataset:
    """Elements, and the stages that make them. It is immutable, lazy and picklable.

    Make one with `ss.open` or another source. Iterating runs epoch 0 in this process; a `Loader`
    runs any epoch in workers. Indexing with a number gives an element, and with a slice, positions
    or a mask another Dataset.

    >>> ds = ss.from_items(range(10)).map(str)
    >>> len(ds), ds[3], list(ds[::4])
    (10, '3', ['0', '4', '8'])
    """

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def __len__(self) -> int:
        return exact_length(self._stage)

    def __bool__(self) -> bool:
        return self._stage.length != 0

    def __iter__(self) -> Iterator[Any]:
        for block in Pass().blocks(self._stage):
            yield from block

    @overload
    def __getitem__(self, index: "int | np.integer[Any]") -> Any: ...
    @overload
    def __getitem__(self, index: slice | Iterable[int]) -> "Dataset": ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Dataset(indexing.sliced(self._stage, index))
        if np.ndim(index):
            return Dataset(indexing.picked(self._stage, index))
        position = indexing.position(self._stage, index)
        task = Read(self._runner.job.numbers[self._stage], FIRST, range(position, position + 1))
        return self._runner.read_now(task).elements()[0]

    def __repr__(self) -> str:
        calls, stage = [self._stage.call], self._stage
        while len(stage.inputs) == 1:
            calls.append((stage := stage.inputs[0]).call)
        length = self._stage.length
        size = "unknown length" if length is None else f"{length:,} elements"
        size = "endless" if Trait.ENDLESS in self._stage.traits else size
        return f"<Dataset {'.'.join(filter(None, reversed(calls)))}: {size}>"

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # So that lambdas travel too.

        return _unpickled, (cloudpickle.dumps(self._stage),)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._stage)

    @cached_property
    def spec(self) -> Spec:
        """The names, dtypes and shapes of an element, with None for an axis that varies.

        Of files and arrays it is exact. After your own function, or where unlike datasets are
        joined, it describes the first few elements.

        >>> ss.from_arrays({"x": np.zeros((5, 3), np.float32)}).spec
        {'x': float32[3]}
        """
        known = self._stage.spec
        return spec_of(list(islice(self, 8))) if known is None else known

    def map(self, fn: Callable[[Any], Any]) -> "Dataset":
        """One element in, one out. Return a dict to name the results.

        >>> ss.from_items(["ab"]).map(lambda text: {"text": text, "size": len(text)})[0]
        {'text': 'ab', 'size': 2}
        """
        return Dataset(Map(self._stage, function("map", fn)))

    def random_map(
        self, fn: Callable[[Any, "np.random.Generator"], Any], seed: int = 0
    ) -> "Dataset":
        """`fn(element, rng)`. The generator depends on the seed, stage, epoch and element alone.

        An element is known by its position. So branches that are zipped draw alike, as an image and
        its mask should, unless you give them different seeds.

        >>> noisy = ss.from_items([1.0]).random_map(lambda x, rng: x + rng.normal())
        >>> noisy[0] == noisy[0]
        True
        """
        return Dataset(
            RandomMap(self._stage, function("random_map", fn), whole("seed", seed, None))
        )

    def map_batches(self, fn: Callable[[Any], Any], size: int = 1024) -> "Dataset":
        """`map` on a batch of up to `size` elements at once, for tokenizers and NumPy.

        As many must come out as went in, each depending on its own input only. Sequences that are
        not known to be of one shape arrive as `Ragged`.

        >>> list(ss.from_items(["a", "b"]).map_batches(lambda texts: [t.upper() for t in texts]))
        ['A', 'B']
        """
        return Dataset(MapBatches(self._stage, function("map_batches", fn), whole("size", size)))

    def filter(self, fn: Callable[[Any], Any]) -> "Dataset":
        """The elements for which `fn` is true. The length is unknown until `counted`.

        >>> list(ss.from_items(range(5)).filter(lambda n: n % 2))
        [1, 3]
        """
        return Dataset(Filter(self._stage, function("filter", fn)))

    def flat_map(self, fn: Callable[[Any], Iterable[Any]], size: int | None = None) -> "Dataset":
        """`fn` returns or yields any number of elements. With `size`, always that many.

        >>> list(ss.from_items(["a b", "c"]).flat_map(str.split))
        ['a', 'b', 'c']
        """
        stage = FlatMap(self._stage, function("flat_map", fn), whole_or_none("size", size))
        return Dataset(sized(stage))

    def unbatch(self, size: int | None = None) -> "Dataset":
        """Splits every field along its first axis. Fixed shapes or `size` keep the length known.

        >>> list(ss.from_items([{"n": [1, 2], "name": ["a", "b"]}]).unbatch())
        [{'n': 1, 'name': 'a'}, {'n': 2, 'name': 'b'}]
        """
        return _checked(sized(Unbatch(self._stage, whole_or_none("size", size))))

    def window(
        self,
        size: int,
        step: int | None = None,
        *,
        fields: str | Iterable[str] | None = None,
        last: Literal["drop", "pad"] = "drop",
        value: Any = 0,
    ) -> "Dataset":
        """Cuts `fields`, by default every sequence, into windows `step` apart, one element each.

        The other fields are repeated. `last="pad"` keeps a short tail, filled with `value`.

        >>> list(ss.from_arrays(np.arange(5).reshape(1, 5)).window(3, 2))
        [array([0, 1, 2]), array([2, 3, 4])]
        """
        size, keep_tail = whole("size", size), one_of("last", last, "drop", "pad") == "pad"
        step = whole_or_none("step", step) or size
        return _checked(
            sized(Window(self._stage, size, step, field_names(fields), keep_tail, value))
        )

    def select(self, *names: str) -> "Dataset":
        """Only these fields. Before any function of yours, the others are not even decoded.

        >>> ss.from_items([{"a": 1, "b": 2}]).select("b")[0]
        {'b': 2}
        """
        if not names or any(isinstance(name, list | tuple) for name in names):
            raise UsageError('select takes one or more names, as in select("a", "b").')
        names = tuple(dict.fromkeys(names))
        _checked(Select(self._stage, names))
        return Dataset(Select(self._stage.narrowed(names), names))

    def rename(self, mapping: Mapping[str, str]) -> "Dataset":
        """Gives fields new names.

        >>> ss.from_items([{"a": 1, "b": 2}]).rename({"a": "x"})[0]
        {'x': 1, 'b': 2}
        """
        if not isinstance(mapping, Mapping):
            raise UsageError(f"rename takes a dict of new names by old name, not {mapping!r}.")
        return _checked(Rename(self._stage, dict(mapping)))

    def apply(self, fn: "Callable[[Dataset], T]") -> T:
        """`fn(ds)`, which keeps a chain of calls in order.

        >>> len(ss.from_items(range(6)).apply(lambda ds: ds.shuffle().batch(2)))
        3
        """
        return fn(self)

    def pad(
        self,
        length: int | Mapping[str, int],
        *,
        value: Any = 0,
        side: Side = "right",
        truncate: Side | Literal[False] | None = None,
        mask: Mask = False,
    ) -> "Dataset":
        """Pads or truncates every numeric sequence, or those that a dict names, to `length`.

        `truncate=False` raises on a longer one; left out, it cuts on the right and warns once.
        `value` may be a dict by field. `mask=True` adds `<field>_mask`, and a dict names the masks.

        >>> list(ss.from_items([[1], [2, 2, 2]]).pad(2, value=-1, truncate="right"))
        [array([ 1, -1]), array([2, 2])]
        """
        one_of("truncate", truncate, "right", "left", False, None)
        padding = _padding(value, side, mask)
        return _checked(Pad(self._stage, whole_by_field("length", length), padding, truncate))

    def batch(self, size: int, *, drop_last: bool = False, ragged: bool = False) -> "Dataset":
        """Stacks numbers and arrays, and lists all else. `ragged` gives sequences as `Ragged`.

        >>> ss.from_items([{"n": 1, "name": "a"}, {"n": 2, "name": "b"}]).batch(2)[0]
        {'n': array([1, 2]), 'name': ['a', 'b']}
        """
        return Dataset(Batch(self._stage, whole("size", size), bool(drop_last), ragged))

    def padded_batch(
        self,
        size: int,
        *,
        value: Any = 0,
        side: Side = "right",
        multiple_of: int = 1,
        max_length: int | Mapping[str, int] | None = None,
        mask: Mask = False,
        drop_last: bool = False,
    ) -> "Dataset":
        """`batch`, with each sequence padded to the longest of its field, or cut to `max_length`.

        >>> ss.from_items([[1], [2, 2]]).padded_batch(2)[0].tolist()
        [[1, 0], [2, 2]]
        """
        to_longest = _to_longest(_padding(value, side, mask), multiple_of, max_length)
        return _checked(Batch(self._stage, whole("size", size), bool(drop_last), False, to_longest))

    def bucket_batch(
        self,
        by: str | Iterable[str] | None = None,
        *,
        size: int | None = None,
        max_tokens: int | None = None,
        value: Any = 0,
        side: Side = "right",
        multiple_of: int = 1,
        max_length: int | Mapping[str, int] | None = None,
        mask: Mask = False,
        chunk: int = 4096,
    ) -> "Dataset":
        """`padded_batch` of elements of similar length, sorted `chunk` at a time.

        `by` is a field, or several whose longest counts. A batch has at most `size` rows, and its
        rows times its padded length is at most `max_tokens`.

        >>> ds = ss.from_items([{"ids": [7] * n} for n in (1, 4, 2, 3)])
        >>> sorted(batch["ids"].shape for batch in ds.bucket_batch("ids", max_tokens=8))
        [(2, 2), (2, 4)]
        """
        if size is None and max_tokens is None:
            raise UsageError("bucket_batch needs size=, max_tokens= or both.")
        limits = whole_or_none("size", size), whole_or_none("max_tokens", max_tokens)
        to_longest = _to_longest(_padding(value, side, mask), multiple_of, max_length)
        return _checked(
            BucketBatch(self._stage, field_names(by), *limits, to_longest, whole("chunk", chunk))
        )

    def pack(
        self,
        length: int,
        *,
        strategy: Literal["concat", "fit"] = "concat",
        eos: Any = None,
        value: Any = 0,
        start: Any = None,
        chunk: int = 2048,
    ) -> "Dataset":
        """Rows of exactly `length`, with `segment_ids` (0 is padding) and `position_ids`.

        `"concat"` cuts documents at row ends. `"fit"` keeps them whole and reorders them to fill
        the rows. `eos` follows each document, and `start={"labels": -100}` overwrites each
        segment's first value. `chunk` inputs are packed at a time, and their last row is padded.

        >>> [row["tokens"] for row in ss.from_items([[1, 1], [2]]).pack(4, eos=9)]
        [array([1, 1, 9, 2]), array([9, 0, 0, 0])]
        """
        one_of("strategy", strategy, "concat", "fit")
        length, chunk = whole("length", length), whole("chunk", chunk)
        return _checked(Pack(self._stage, length, strategy, eos, value, start, chunk))

    def shuffle(
        self, *, seed: int = 0, reshuffle: bool = True, locality: Literal["auto"] | None = "auto"
    ) -> "Dataset":
        """A new order every epoch, unless `reshuffle=False`.

        Up to 1 GiB, or with `locality=None`, it is a permutation of everything. Beyond that, and
        after a stage that changes the count, pieces from all over are mixed a window at a time.

        >>> sorted(ss.from_items(range(5)).shuffle(seed=1))
        [0, 1, 2, 3, 4]
        """
        local = one_of("locality", locality, "auto", None) is not None
        if Trait.ENDLESS in self._stage.traits and self._stage.length is not None:
            raise UsageError("An endless dataset cannot be permuted. Shuffle before repeat or mix.")
        if not local:
            exact_length(self._stage, "shuffle(locality=None)")
        return Dataset(Shuffle(self._stage, whole("seed", seed, None), bool(reshuffle), local))

    def repeat(self, count: int | None = None) -> "Dataset":
        """`count` passes, or no end of them. Each is a new epoch for the stages before it.

        >>> list(ss.from_items("ab").repeat(2))
        ['a', 'b', 'a', 'b']
        """
        if count is None and self._stage.length == 0:
            raise UsageError("An empty dataset cannot be repeated for ever.")
        return Dataset(Repeat(self._stage, whole_or_none("count", count, 0)))

    def take(self, n: int) -> "Dataset":
        """The first `n`. A shuffle before it keeps its first order, so `skip(n)` stays disjoint.

        >>> list(ss.from_items(range(5)).take(2))
        [0, 1]
        """
        return Dataset(Slice(self._stage, 0, whole("n", n, 0)))

    def skip(self, n: int) -> "Dataset":
        """All but the first `n`. A shuffle before it keeps its first order.

        >>> list(ss.from_items(range(5)).skip(2))
        [2, 3, 4]
        """
        return Dataset(Slice(self._stage, whole("n", n, 0), None))

    def shard(self, *, index: int, count: int) -> "Dataset":
        """Every `count`th element, from the `index`th. For ranks, the Loader does this itself.

        >>> list(ss.from_items(range(5)).shard(index=1, count=2))
        [1, 3]
        """
        if whole("index", index, 0) >= whole("count", count):
            raise UsageError(f"index must be below count, but they are {index} and {count}.")
        return Dataset(Slice(self._stage, int(index), None, int(count), shard=True))

    def counted(
        self,
        path: str | PathLike[str] | None = None,
        *,
        key: Any = None,
        workers: int | str = "auto",
        executor: "Executor | None" = None,
    ) -> "Dataset":
        """The same elements in the same order, with a length, after one parallel pass.

        With `path` the counts are stored, and reused until the corpus or `key` changes or a spot
        check of your functions disagrees. Of several ranks, one counts and the others wait.

        >>> len(ss.from_items(range(10)).filter(lambda n: n > 2).counted())
        7
        """
        return Dataset(counted(self._stage, path, key, Pass(worker_count(workers), executor)))

    def write(
        self,
        folder: str | PathLike[str],
        *,
        format: str = "msgpack",
        compression: str | None = "zstd",
        key: Any = None,
        workers: int | str = "auto",
        executor: "Executor | None" = None,
    ) -> "Dataset":
        """Runs the stages in parallel, stores the elements with a manifest, and opens them.

        A folder that already holds them is opened as it is. That is judged by the corpus, the
        stages, `key` and the first elements, so change `key` when a function changes rare cases.
        Data in memory is written anew unless there is a `key`, or there are several ranks.

        >>> ss.from_items([{"x": np.uint8([1, 2])}]).write("written")[0]
        {'x': array([1, 2], dtype=uint8)}
        """
        from shardstream.engine.storing import write

        how = Pass(worker_count(workers), executor)
        manifest = write(self._stage, folder, format, compression, key, how)
        return Dataset(opened(manifest, Reader(manifest)))

    def split(
        self,
        sizes: Mapping[str, float | None],
        *,
        seed: int = 0,
        by: Key = None,
        group: Key = None,
        stratify: Key = None,
        shuffle: bool = True,
        workers: int | str = "auto",
        executor: "Executor | None" = None,
    ) -> "dict[str, Dataset]":
        """Disjoint parts that cover the dataset and keep its order.

        `sizes` are fractions that sum to 1, or counts with one None for the rest. By default they
        are met exactly, without reading; `shuffle=False` cuts consecutive ranges. `by`, `group` and
        `stratify` take a field or a function. `by` hashes it, so nothing changes sides when the
        corpus grows. `group` keeps equal keys together in the nearest sizes. `stratify` holds the
        fractions within each value.

        >>> parts = ss.from_items(range(10)).split({"train": 0.8, "val": 0.1, "test": 0.1})
        >>> [len(part) for part in parts.values()]
        [8, 1, 1]
        """
        splitter = self._splitter(seed, by, group, stratify, shuffle, workers, executor)
        return {name: Dataset(part) for name, part in splitter.split(sizes).items()}

    def train_test_split(self, test_size: float, **options: Any) -> "tuple[Dataset, Dataset]":
        """`(train, test)`, by a fraction or a count. The options are those of `split`.

        >>> [len(part) for part in ss.from_items(range(10)).train_test_split(0.2, seed=1)]
        [8, 2]
        """
        train, test = self.split({"train": None, "test": test_size}, **options).values()
        return train, test

    def folds(self, k: int, **options: Any) -> "list[tuple[Dataset, Dataset]]":
        """`k` pairs of `(train, test)`, whose tests cover the dataset. Options are as for `split`.

        >>> [len(test) for train, test in ss.from_items(range(10)).folds(3)]
        [4, 3, 3]
        """
        pairs = self._splitter(**options).folds(whole("k", k, 2))
        return [(Dataset(train), Dataset(test)) for train, test in pairs]

    def _splitter(
        self,
        seed: int = 0,
        by: Key = None,
        group: Key = None,
        stratify: Key = None,
        shuffle: bool = True,
        workers: int | str = "auto",
        executor: "Executor | None" = None,
    ) -> Splitter:
        how = Pass(worker_count(workers), executor)
        return Splitter(self._stage, whole("seed", seed, None), by, group, stratify, shuffle, how)


def stage_of(ds: Any, user: str) -> Stage:
    if not isinstance(ds, Dataset):
        raise UsageError(
            f"{user} needs a Dataset, not {type(ds).__name__}. Make one with ss.open, "
            "ss.from_items or ss.from_arrays."
        )
    return ds._stage


def _checked(stage: Stage) -> Dataset:
    _ = stage.spec  # Working it out raises for a field that is not there.
    return Dataset(stage)


def _unpickled(pickled: bytes) -> Dataset:
    import cloudpickle

    return Dataset(cloudpickle.loads(pickled))


def _padding(value: Any, side: Side, mask: Mask) -> Padding:
    if isinstance(mask, str):
        raise UsageError(f"To name a mask, say whose it is, as in mask={{'input_ids': {mask!r}}}.")
    return Padding(value, one_of("side", side, "right", "left"), mask)


def _to_longest(padding: Padding, multiple_of: int, max_length: Any) -> ToLongest:
    limit = None if max_length is None else whole_by_field("max_length", max_length)
    return ToLongest(padding, whole("multiple_of", multiple_of), limit)
