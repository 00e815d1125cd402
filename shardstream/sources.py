"""The functions that make a Dataset, and `index`, which prepares files to be opened as one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from shardstream.arguments import function, whole, whole_or_none
from shardstream.blocks.columns import Lists, offsets_of
from shardstream.blocks.structure import map_leaves
from shardstream.blocks.values import tuple_type
from shardstream.dataset import Dataset, stage_of
from shardstream.errors import UsageError
from shardstream.indexer import build
from shardstream.indexer.public_manifest import Manifest
from shardstream.plugins import Format
from shardstream.reading.reader import Reader
from shardstream.stages.corpus import FileChunks, opened
from shardstream.stages.in_memory import Arrays, Items, arrays_source, columns_of
from shardstream.stages.precomputed import Generated
from shardstream.stages.preconditions import concatenated, mixed, zipped
from shardstream.storage.waiting import RETRIES, STALL_TIMEOUT

if TYPE_CHECKING:
    from concurrent.futures import Executor


def open(
    source: Any,
    *,
    split: str | None = None,
    format: str | Format | None = None,
    fields: Any = None,
    defaults: Mapping[str, Any] | None = None,
    on_bad: str = "error",
    origin: bool = False,
    partitions: bool = True,
    allow: str | Iterable[str] = (),
    encoding: str = "utf-8",
    storage_options: Mapping[str, Any] | None = None,
    retries: int = RETRIES,
    stall_timeout: float = STALL_TIMEOUT,
    **format_options: Any,
) -> Dataset:
    """Opens a file, folder, glob, URL or manifest, or a list of them, as a Dataset of records.

    The files are read where they are. Those that are not yet indexed are scanned once, and their
    manifest is kept in the user's cache.

    - `split` takes the files that are named for one split, such as "train", or else "all".
    - `format` is a format's name, or an instance of your own `ss.Format`.
    - `fields` is the names to decode, a dict of `{name: dtype}`, or another dataset's `spec`.
    - `defaults` gives values for fields that are absent or null.
    - `on_bad="skip"` leaves out bad records and reports them, instead of raising an error.
    - `origin=True` adds the fields `__file__` and `__record__`, which say where a record is.
    - `partitions=False` leaves out the fields that `key=value` folders give.
    - `allow` settles warnings about the files, each of which says its name.
    - `retries` is how often a request to a store is tried again. It has failed if it gives no byte
      for `stall_timeout` seconds.

    >>> _ = Path("pets.jsonl").write_text('{"name": "Rex", "age": 3}\\n{"name": "Tom"}\\n')
    >>> list(ss.open("pets.jsonl", defaults={"age": 0}))
    [{'name': 'Rex', 'age': 3}, {'name': 'Tom', 'age': 0}]
    """
    manifest = build.open_manifest(
        source,
        split=split,
        partitions=partitions,
        allow=allow,
        format=format,
        on_bad=on_bad,
        encoding=encoding,
        storage_options=storage_options,
        retries=retries,
        stall_timeout=stall_timeout,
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

    Without `output`, the manifest goes where `ss.open(source)` looks for it: in a writable folder
    as `shardstream.manifest`, and otherwise in the cache. `executor` is any
    `concurrent.futures.Executor` whose workers can read the files. `rescan=True` also scans the
    files whose size and time have not changed. The options are those of `ss.open`, less
    `fields`, `defaults` and `origin`.

    >>> _ = Path("lines.txt").write_text("one\\ntwo\\n")
    >>> manifest = ss.index("lines.txt", "lines.manifest")
    >>> len(manifest), ss.open(manifest.path)[1]
    (2, 'two')
    """
    made = build.index(source, output, workers=workers, executor=executor, rescan=rescan, **options)
    return Manifest(made)


def chunks(source: Any, size: int, **options: Any) -> Dataset:
    """A Dataset of file ranges, each of up to `size` consecutive records of one file.

    Use it to work through large files a part at a time. An element has the file's `path`, the
    range's `index` in that file, and its `start` and `stop` as positions in `ss.open(source)`. The
    options are those of `ss.open`, less `fields`, `defaults` and `origin`.

    >>> _ = Path("lines.txt").write_text("a\\nb\\nc\\n")
    >>> [(c["index"], c["start"], c["stop"]) for c in ss.chunks("lines.txt", 2)]
    [(0, 0, 2), (1, 2, 3)]
    """
    manifest = build.open_manifest(source, **options)
    if manifest.selection:
        raise UsageError(f"{manifest.path} is a part of a split. Cut the chunks, then split those.")
    return Dataset(FileChunks(manifest, whole("size", size)))


def from_items(sequence: Any) -> Dataset:
    """A Dataset of the items of a list, or of anything with `__len__` and `__getitem__`.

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
    """A Dataset of the rows of an array, or of a dict or tuple of arrays and lists.

    Element `k` has the same structure, with entry `k` of each one's first axis. A pandas or Polars
    DataFrame, or an Arrow table, gives a dict for each row. h5py and Zarr arrays stay on disk, and
    only the rows that are asked for are read.

    >>> ss.from_arrays({"x": np.eye(2), "name": ["a", "b"]})[1]
    {'x': array([0., 1.]), 'name': 'b'}
    """
    return Dataset(arrays_source(structure))


def from_generator(fn: Callable[[], Iterable[Any]], length: int | None = None) -> Dataset:
    """A Dataset of what `fn()` yields. `fn` must make a new iterator at each call.

    It runs once in each epoch, in this process and not in workers. To resume, it is run again from
    the start. If you give a `length` and it proves wrong, an error is raised.

    >>> len(ss.from_generator(lambda: iter("abc"), length=3).batch(2))
    2
    """
    return Dataset(Generated(function("from_generator", fn), whole_or_none("length", length, 0)))


def partition(values: Any, ids: Any, count: int | None = None) -> Dataset:
    """Groups `values` by their `ids`, into a Dataset whose element `k` is `values[ids == k]`.

    There are `count` elements, or by default one more than the largest id.

    >>> list(ss.partition(np.arange(5), [1, 0, 2, 0, 1]))
    [array([1, 3]), array([0, 4]), array([2])]
    """
    block, ids = columns_of(values), np.asarray(ids)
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
    """Joins datasets end to end. The cost of an element does not grow with their number.

    >>> list(ss.concat([ss.from_items([1, 2]), ss.from_items([3])]))
    [1, 2, 3]
    """
    return Dataset(concatenated([stage_of(ds, "concat") for ds in datasets]))


def zip(structure: Mapping[Any, Any] | Sequence[Any]) -> Dataset:
    """Pairs up the elements of datasets of equal length.

    `structure` is a dict or tuple of datasets, which may be nested. Each element has that same
    structure.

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
    datasets: Iterable[Dataset] | Mapping[str, Dataset],
    weights: Iterable[float] | Mapping[Any, float],
    *,
    length: int | None = None,
    phases: Mapping[int, Iterable[float] | Mapping[Any, float]] | None = None,
) -> Dataset:
    """Interleaves datasets in proportion to `weights`, all along and not only on average.

    `datasets` is a list, or a dict by name. Weights are a list in the same order, or a dict, in
    which a dataset that is left out has weight 0. A dataset that runs out starts its next epoch, so
    without `length` the mix is endless.

    `phases` gives other weights from some positions of the mix on, and each dataset goes on where
    it was. A stopped run may be given new phases and datasets from its state's "mix_position" on.

    Every mix begins at the start of its datasets. To go on from element `n` of one, give it as
    `source.repeat().skip(n)`, because `source.skip(n)` would leave those elements out of every
    pass.

    >>> "".join(ss.mix([ss.from_items("a"), ss.from_items("bc")], [3, 1], length=8))
    'abaaacaa'
    >>> sources = {"letters": ss.from_items("abcd"), "digits": ss.from_items("12")}
    >>> "".join(ss.mix(sources, {"letters": 1}, phases={2: [1, 1]}, length=6))
    'ab1c2d'
    """
    named = datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
    sources = {name: stage_of(ds, "mix") for name, ds in named}
    return Dataset(mixed(sources, weights, phases, whole_or_none("length", length, 0)))
