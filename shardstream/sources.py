"""The functions that make a Dataset, and `index`, which readies files to be one."""

import builtins
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from shardstream.arguments import function, whole, whole_or_none
from shardstream.blocks.columns import Block, Dense, Lists, Objects, offsets_of
from shardstream.blocks.structure import from_batch, map_leaves
from shardstream.blocks.values import numbers, tuple_type
from shardstream.dataset import Dataset, stage_of
from shardstream.errors import UsageError
from shardstream.indexer import indexing
from shardstream.manifest.public import Manifest
from shardstream.manifest.reader import Reader
from shardstream.stages.chunked import Generated
from shardstream.stages.files import FileChunks, opened
from shardstream.stages.joins import concatenated, mixed, zipped
from shardstream.stages.memory import Arrays, Items

if TYPE_CHECKING:
    from concurrent.futures import Executor


def open(
    source: Any,
    *,
    format: str | None = None,
    fields: Any = None,
    defaults: Mapping[str, Any] | None = None,
    on_bad: str = "error",
    origin: bool = False,
    encoding: str = "utf-8",
    storage_options: Mapping[str, Any] | None = None,
    **format_options: Any,
) -> Dataset:
    """The records of a file, folder, glob, URL or manifest, or of a list of them, read in place.

    What is not yet indexed is scanned once, into the user's cache. `fields` is the names to decode,
    `{name: dtype}`, or another dataset's `spec`. `defaults` fills absent or null fields.
    `on_bad="skip"` leaves bad records out of the count and reports them. `origin=True` adds
    `__file__` and `__record__`.

    >>> _ = Path("pets.jsonl").write_text('{"name": "Rex", "age": 3}\\n{"name": "Tom"}\\n')
    >>> list(ss.open("pets.jsonl", defaults={"age": 0}))
    [{'name': 'Rex', 'age': 3}, {'name': 'Tom', 'age': 0}]
    """
    manifest = indexing.open_manifest(
        source,
        format=format,
        on_bad=on_bad,
        encoding=encoding,
        storage_options=storage_options,
        **format_options,
    )
    reader = Reader(manifest, fields=fields, defaults=defaults, origin=origin)
    return Dataset(opened(manifest, reader))


def index(
    source: Any,
    output: str | PathLike[str] | None = None,
    *,
    workers: int | str = "auto",
    executor: "Executor | None" = None,
    rescan: bool = False,
    **options: Any,
) -> Manifest:
    """Builds or updates the manifest of `source`, scanning only new and changed files.

    Without `output` it goes where `ss.open(source)` looks: `shardstream.manifest` in a writable
    folder, and else the cache. `executor` is any `concurrent.futures.Executor` whose workers can
    read the files. `rescan` also scans the files that kept their size and time. The options are
    `format`, `on_bad`, `encoding`, `storage_options` and the format's own, as for `ss.open`.

    >>> _ = Path("lines.txt").write_text("one\\ntwo\\n")
    >>> manifest = ss.index("lines.txt", "lines.manifest")
    >>> len(manifest), ss.open(manifest.path)[1]
    (2, 'two')
    """
    made = indexing.index(
        source, output, workers=workers, executor=executor, rescan=rescan, **options
    )
    return Manifest(made)


def chunks(source: Any, size: int, **options: Any) -> Dataset:
    """One element for each run of `size` records of one file, for work on big files piece by piece.

    `start:stop` are positions in `ss.open(source)`. The options are `format`, `on_bad`,
    `encoding`, `storage_options` and the format's own.

    >>> _ = Path("lines.txt").write_text("a\\nb\\nc\\n")
    >>> [(c["index"], c["start"], c["stop"]) for c in ss.chunks("lines.txt", 2)]
    [(0, 0, 2), (1, 2, 3)]
    """
    manifest = indexing.open_manifest(source, **options)
    if manifest.selection:
        raise UsageError(f"{manifest.path} is a part of a split. Cut the chunks, then split those.")
    return Dataset(FileChunks(manifest, whole("size", size)))


def from_items(sequence: Any) -> Dataset:
    """One element for each item of anything with `__len__` and `__getitem__`.

    >>> list(ss.from_items([[1], [2, 3]]))
    [[1], [2, 3]]
    """
    if isinstance(sequence, Dataset):
        return sequence
    if isinstance(sequence, np.ndarray):
        return from_arrays(sequence)
    indexed = hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")
    if not indexed or isinstance(sequence, Mapping) or hasattr(sequence, "iloc"):
        raise UsageError(
            f"from_items needs a sequence indexed by position, not {type(sequence).__name__}. "
            "For columns use from_arrays, and for an iterator from_generator."
        )
    return Dataset(Items(sequence))


def from_arrays(structure: Any) -> Dataset:
    """Slices an array, or a dict or tuple of arrays and lists, along the first axis.

    >>> ss.from_arrays({"x": np.eye(2), "name": ["a", "b"]})[1]
    {'x': array([0., 1.]), 'name': 'b'}
    """
    return Dataset(Arrays(_columns(structure)))


def from_generator(fn: Callable[[], Iterable[Any]], length: int | None = None) -> Dataset:
    """What `fn()` yields. It runs once an epoch, in this process, and resumes by replaying.

    A `length` that proves wrong raises.

    >>> len(ss.from_generator(lambda: iter("abc"), length=3).batch(2))
    2
    """
    return Dataset(Generated(function("from_generator", fn), whole_or_none("length", length, 0)))


def partition(values: Any, ids: Any, count: int | None = None) -> Dataset:
    """Element `k` is `values[ids == k]`, for each `k` below `count`, by default the largest id's.

    >>> list(ss.partition(np.arange(5), [1, 0, 2, 0, 1]))
    [array([1, 3]), array([0, 4]), array([2])]
    """
    block, ids = _columns(values), np.asarray(ids)
    if ids.shape != (len(block),) or (ids.size and ids.dtype.kind not in "iub"):
        raise UsageError(f"partition needs a whole number for each of the {len(block):,} values.")
    ids = ids.astype(np.int64)
    least = int(ids.max(initial=-1)) + 1
    count = least if count is None else whole("count", count, 0)
    if count < least or ids.min(initial=0) < 0:
        raise UsageError(
            f"The ids must be from 0 to {count - 1}, but go from {ids.min()} to {least - 1}."
        )
    ordered = block.take(np.argsort(ids, kind="stable"))
    offsets = offsets_of(np.bincount(ids, minlength=count))
    parts = map_leaves(lambda _, leaf: Lists(leaf, offsets), ordered, count)
    return Dataset(Arrays(parts, "partition"))


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The datasets end to end. The cost of an element does not grow with their number.

    >>> list(ss.concat([ss.from_items([1, 2]), ss.from_items([3])]))
    [1, 2, 3]
    """
    return Dataset(concatenated([stage_of(ds, "concat") for ds in datasets]))


def zip(structure: Mapping[Any, Any] | Sequence[Any]) -> Dataset:
    """Datasets of equal length side by side, as a dict or a tuple, which may be nested.

    >>> ss.zip({"en": ss.from_items(["cat"]), "de": ss.from_items(["Katze"])})[0]
    {'en': 'cat', 'de': 'Katze'}
    """
    if not isinstance(structure, Mapping | tuple | list) or not structure:
        raise UsageError("zip takes one dict or tuple of datasets, as in ss.zip((a, b)).")
    named = structure if isinstance(structure, Mapping) else dict(enumerate(structure))
    parts = {
        key: stage_of(zip(part) if isinstance(part, Mapping | tuple | list) else part, "zip")
        for key, part in named.items()
    }
    return Dataset(zipped(parts, dict if named is structure else tuple_type(structure)))


def mix(
    datasets: Iterable[Dataset], weights: Iterable[float], *, length: int | None = None
) -> Dataset:
    """Interleaves so that the weights' proportions hold all along, not only on average.

    A source that runs out starts its next epoch. Without `length` the mix is endless.

    >>> "".join(ss.mix([ss.from_items("a"), ss.from_items("bc")], [3, 1], length=8))
    'abaaacaa'
    """
    parts = [stage_of(ds, "mix") for ds in datasets]
    if isinstance(weights, Mapping) or not isinstance(weights, Iterable):
        raise UsageError(f"mix takes its weights as a list, one for each dataset, not {weights!r}.")
    weights = list(map(float, weights))
    if (
        len(parts) != len(weights)
        or not all(0 <= w < math.inf for w in weights)
        or not any(weights)
    ):
        raise UsageError(
            f"mix needs a weight of 0 or more for each of its {len(parts)} datasets, and one above "
            f"0, not {weights}."
        )
    pairs = [(part, weight) for part, weight in builtins.zip(parts, weights, strict=True) if weight]
    return Dataset(mixed(pairs, whole_or_none("length", length, 0)))


def _columns(structure: Any) -> Block:
    """Evenly nested lists of numbers become arrays, which have a shape."""

    def column(_: Any, leaf: Block) -> Block:
        array = numbers(leaf.values) if isinstance(leaf, Objects) else None
        return leaf if array is None else Dense(array)

    block = from_batch(structure)
    return map_leaves(column, block, len(block))
