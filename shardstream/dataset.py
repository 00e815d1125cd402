"""The Dataset class. A method checks its arguments, and returns a Dataset with one more stage."""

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
    whole_or_none,
    worker_count,
)
from shardstream.blocks.infer_spec import spec_of
from shardstream.blocks.spec import Spec
from shardstream.engine.random_access import RandomAccess
from shardstream.errors import UsageError
from shardstream.passes.column import column
from shardstream.passes.count import counted
from shardstream.passes.run import Pass
from shardstream.passes.series import sliding
from shardstream.passes.split import Splitter
from shardstream.passes.unique import unique
from shardstream.reading.reader import Reader
from shardstream.released_orders import (
    input_for_column,
    input_for_picking,
    input_for_pinning,
    shuffle_stage,
)
from shardstream.stages import subscript
from shardstream.stages.base import Stage, StageFlag
from shardstream.stages.batching import Batch
from shardstream.stages.bucketing import BucketBatch
from shardstream.stages.collating import collated
from shardstream.stages.corpus import opened
from shardstream.stages.crops import RATIO, SCALE
from shardstream.stages.cutting import Unbatch, Window
from shardstream.stages.describing import description, summary
from shardstream.stages.fields import Pad, Rename, Select
from shardstream.stages.functions import Filter, FlatMap, Map, RandomMap
from shardstream.stages.lengths import exact_length
from shardstream.stages.locality import window_bytes_of
from shardstream.stages.media import decoding
from shardstream.stages.on_error import OnError
from shardstream.stages.ordering import Repeat, Slice
from shardstream.stages.packing import Pack
from shardstream.stages.padding_options import pad_lengths_of, padding_of, to_longest_of
from shardstream.stages.planned_buckets import checked_lengths, planned_buckets
from shardstream.stages.precomputed import sized
from shardstream.stages.sampling import sampled
from shardstream.stages.sequence_checks import SequenceChecks

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")
Side = Literal["left", "right"]
Truncate = Side | Literal[False] | None
ErrorAction = Literal["raise", "skip", "replace"]
Mask = bool | Mapping[str, str]
PerAxis = int | tuple[int, ...] | Mapping[str, int | tuple[int, ...]]
Key = str | list[str] | Callable[[Any], Any] | None


class Dataset:
    """A sequence of elements, described by a source and the stages that transform it.

    Make one with `ss.open` or another source. Its methods return a new Dataset and leave this one
    as it is, and elements are read only when you ask for them. It can be pickled.

    Iterating over it runs epoch 0 in this process. To run other epochs, or to use workers, give it
    to a `Loader`. Indexing with a number gives an element. Indexing with a slice, a list of
    positions or a boolean mask gives another Dataset.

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
            return Dataset(subscript.sliced(input_for_pinning(self._stage), index))
        if np.ndim(index):
            return Dataset(subscript.picked(input_for_picking(self._stage), index))
        return self._access.element(subscript.position(self._stage, index))

    def __repr__(self) -> str:
        return f"<Dataset {summary(self._stage)}>"

    def _repr_html_(self) -> str:
        from shardstream.preview.table import as_html

        return as_html(self._stage, repr(self))

    def __reduce__(self) -> tuple[Any, ...]:
        from shardstream.workers.by_value import dumps  # So that lambdas travel too.

        return _unpickled, (dumps(self._stage),)

    @cached_property
    def _access(self) -> RandomAccess:
        return RandomAccess(self._stage)

    @cached_property
    def spec(self) -> Spec:
        """The names, dtypes and shapes of an element's fields. An axis that varies has size None.

        For files and arrays it is exact. After a function of yours, or where datasets of different
        specs are joined, it is worked out from the first few elements.

        >>> ss.from_arrays({"x": np.zeros((5, 3), np.float32)}).spec
        {'x': float32[3]}
        """
        known = self._stage.spec
        return spec_of(list(islice(self, 8))) if known is None else known

    def describe(self) -> str:
        """The stages and their lengths, as text to print. Nothing is read.

        For a mix it adds each source's share and, if it has a length, its elements and passes.

        >>> print(ss.from_items(range(10)).shuffle().batch(4).describe())
        stage              length
        from_items(range)      10
        shuffle(seed=0)        10
        batch(4)                3
        """
        return description(self._stage)

    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        seed: int | None = None,
        on_error: ErrorAction = "raise",
        max_error_rate: float = 0.1,
    ) -> "Dataset":
        """Replaces each element by `fn(element)`. Return a dict to get named fields.

        With `seed`, the global random generators of Python, NumPy and torch are seeded before each
        call, from the seed, the epoch and the element's position. A library's random transforms
        then give the same results on any number of workers, and after a resume.

        Each worker has its own copy of `fn`, so a function that remembers earlier elements sees
        only some of them.

        If `fn` raises, `on_error="skip"` leaves the element out, as `filter` would, and `"replace"`
        gives another element's result, which keeps the length. Each failure is logged. The last is
        raised once their share passes `max_error_rate`, judged after 1,000 elements or at the end.

        >>> ss.from_items(["ab"]).map(lambda text: {"text": text, "size": len(text)})[0]
        {'text': 'ab', 'size': 2}
        """
        seed = None if seed is None else whole("seed", seed, None)
        errors = OnError(on_error, max_error_rate)
        return Dataset(errors.after(Map(self._stage, errors.catching(function("map", fn)), seed)))

    def random_map(
        self,
        fn: Callable[[Any, "np.random.Generator"], Any],
        seed: int = 0,
        *,
        on_error: ErrorAction = "raise",
        max_error_rate: float = 0.1,
    ) -> "Dataset":
        """Replaces each element by `fn(element, rng)`, where `rng` is a NumPy generator.

        The generator depends only on the seed, the stage, the epoch and the element's position. So
        results are repeatable, and differ from epoch to epoch. Two datasets that are zipped get the
        same draws, as an image and its mask should, unless you give them different seeds.
        `on_error` and `max_error_rate` are as for `map`.

        >>> noisy = ss.from_items([1.0]).random_map(lambda x, rng: x + rng.normal())
        >>> noisy[0] == noisy[0]
        True
        """
        fn, seed = function("random_map", fn), whole("seed", seed, None)
        errors = OnError(on_error, max_error_rate)
        return Dataset(errors.after(RandomMap(self._stage, errors.catching(fn), seed)))

    def map_batches(
        self,
        fn: Callable[[Any], Any],
        size: int = 1024,
        *,
        on_error: ErrorAction = "raise",
        max_error_rate: float = 0.1,
    ) -> "Dataset":
        """Like `map`, but calls `fn` on a batch of up to `size` elements at once.

        Use it for tokenizers and NumPy, which are much faster on batches. The result is still a
        dataset of single elements. `fn` must return as many as it was given, and each must depend
        only on its own input. Sequences that are not known to be of one shape arrive as `Ragged`.

        `on_error` and `max_error_rate` are as for `map`. A batch that fails is tried again in
        halves, so only the elements that fail by themselves are affected.

        >>> list(ss.from_items(["a", "b"]).map_batches(lambda texts: [t.upper() for t in texts]))
        ['A', 'B']
        """
        fn, size = function("map_batches", fn), whole("size", size)
        return Dataset(OnError(on_error, max_error_rate).map_batches(self._stage, fn, size))

    def decode_image(
        self,
        field: str,
        *,
        size: int | tuple[int, int] | None = None,
        crop: Literal["center", "random"] | None = None,
        flip: bool = False,
        scale: tuple[float, float] = SCALE,
        ratio: tuple[float, float] = RATIO,
        seed: int = 0,
        on_error: ErrorAction = "raise",
        max_error_rate: float = 0.1,
    ) -> "Dataset":
        """Replaces the image file in `field` by its upright RGB pixels, uint8 `[height, width, 3]`.

        `size` is the `(height, width)` to resize to. `crop="center"` first cuts the image to that
        shape, and `crop="random"` is torchvision's random resized crop, with its `scale` and
        `ratio`. `flip=True` mirrors half of the images. Both go by the seed, the epoch and the
        position. `on_error` and `max_error_rate` are as for `map`. It needs the `image` extra.

        >>> ds = ss.from_items([{"image": b"P5 1 1 255 A"}])  # One grey pixel.
        >>> ds.decode_image("image", size=(1, 2))[0]["image"].tolist()
        [[[65, 65, 65], [65, 65, 65]]]
        """
        from shardstream.stages.images import ImageDecoder

        decoder = ImageDecoder.checked(size, crop, flip, scale, ratio)
        seed, errors = whole("seed", seed, None), OnError(on_error, max_error_rate)
        used_seed = seed if flip or crop == "random" else None
        return _checked(decoding(self._stage, field, decoder, used_seed, errors))

    def decode_audio(
        self,
        field: str,
        *,
        rate: int | None = None,
        mono: bool = True,
        on_error: ErrorAction = "raise",
        max_error_rate: float = 0.1,
    ) -> "Dataset":
        """Replaces the WAV, FLAC, Ogg or MP3 file in `field` by its samples, float32 `[time]`.

        Clips are resampled to `rate`, and without it each keeps its own. The channels are averaged,
        unless `mono=False`, which gives `[time, channels]`. `on_error` and `max_error_rate` are as
        for `map`. It needs the `audio` extra.

        >>> import soundfile
        >>> soundfile.write("second.wav", np.zeros(44100), 44100)
        >>> ss.open("second.wav", format="files").decode_audio("data", rate=16000)[0]["data"].shape
        (16000,)
        """
        from shardstream.stages.audio import AudioDecoder

        decoder = AudioDecoder(whole_or_none("rate", rate), bool(mono))
        errors = OnError(on_error, max_error_rate)
        return _checked(decoding(self._stage, field, decoder, None, errors))

    def filter(self, fn: Callable[[Any], Any]) -> "Dataset":
        """Keeps the elements for which `fn(element)` is true.

        The result has no length until you call `counted`.

        >>> list(ss.from_items(range(5)).filter(lambda n: n % 2))
        [1, 3]
        """
        return Dataset(Filter(self._stage, function("filter", fn)))

    def flat_map(self, fn: Callable[[Any], Iterable[Any]], size: int | None = None) -> "Dataset":
        """Replaces each element by all those that `fn(element)` returns or yields.

        If there are always the same number, give it as `size`, and the length stays known.

        >>> list(ss.from_items(["a b", "c"]).flat_map(str.split))
        ['a', 'b', 'c']
        """
        stage = FlatMap(self._stage, function("flat_map", fn), whole_or_none("size", size))
        return Dataset(sized(stage))

    def unbatch(self, size: int | None = None) -> "Dataset":
        """Splits each element into several, along the first axis of every field.

        The length stays known if that axis has a fixed size in the spec, or if you give `size`.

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
        """Cuts sequences into windows of `size` values, each of which becomes an element.

        Windows begin `step` apart, which by default is `size`. `fields` names the sequences to cut,
        and by default all are. The other fields are repeated in each window. A short last window is
        dropped, or with `last="pad"` is filled with `value`.

        >>> list(ss.from_arrays(np.arange(5).reshape(1, 5)).window(3, 2))
        [array([0, 1, 2]), array([2, 3, 4])]
        """
        size, keep_tail = whole("size", size), one_of("last", last, "drop", "pad") == "pad"
        step = whole_or_none("step", step) or size
        stage = Window(self._stage, size, step, field_names(fields), keep_tail, value)
        return _checked(sized(stage))

    def sliding(
        self,
        size: int,
        step: int = 1,
        *,
        by: Key = None,
        workers: int | str = "auto",
        executor: "Executor | None" = None,
    ) -> "Dataset":
        """Stacks every `size` consecutive elements into one, as `batch` would, `step` apart.

        `by` is a field, a list of fields or a function, and no window then spans two of its values.
        That takes one parallel pass, and equal values must be adjacent. Only whole windows are
        given. It needs a length, and has one. To cut the sequences within an element, use `window`.

        >>> ds = ss.from_arrays({"store": list("aaabb"), "sold": np.arange(5)})
        >>> [window["sold"].tolist() for window in ds.sliding(2, by="store")]
        [[0, 1], [1, 2], [3, 4]]
        """
        stage = self._stage if by is None else input_for_pinning(self._stage)
        data_pass = Pass(worker_count(workers), executor)
        return Dataset(sliding(stage, whole("size", size), whole("step", step), by, data_pass))

    def select(self, *names: str) -> "Dataset":
        """Keeps only the named fields.

        If it comes before any function of yours, the other fields are not even decoded.

        >>> ss.from_items([{"a": 1, "b": 2}]).select("b")[0]
        {'b': 2}
        """
        if not names or any(isinstance(name, list | tuple) for name in names):
            raise UsageError('select takes one or more names, as in select("a", "b").')
        names = tuple(dict.fromkeys(names))
        _checked(Select(self._stage, names))  # Here an error can still list all the fields.
        return Dataset(Select(self._stage.with_fields(names), names))

    def rename(self, mapping: Mapping[str, str]) -> "Dataset":
        """Renames fields. `mapping` has the new name for each old one, and the others stay.

        >>> ss.from_items([{"a": 1, "b": 2}]).rename({"a": "x"})[0]
        {'x': 1, 'b': 2}
        """
        if not isinstance(mapping, Mapping):
            raise UsageError(f"rename takes a dict of new names by old name, not {mapping!r}.")
        return _checked(Rename(self._stage, dict(mapping)))

    def apply(self, fn: "Callable[[Dataset], T]") -> T:
        """Returns `fn(ds)`, so that your own steps can be part of a chain of method calls.

        >>> len(ss.from_items(range(6)).apply(lambda ds: ds.shuffle().batch(2)))
        3
        """
        return fn(self)

    def pad(
        self,
        length: PerAxis,
        *,
        axis: PerAxis = 0,
        value: Any = 0,
        side: Side = "right",
        truncate: Truncate = None,
        mask: Mask = False,
    ) -> "Dataset":
        """Pads or truncates every sequence of numbers to `length`.

        To pad only some fields, give a dict, as in `pad({"tokens": 40})`. Do that when there is an
        image or a vector beside the sequences, or it is padded too.

        - `axis` is the axis to pad, or a dict of them by field. `(0, 1)` pads both levels of a list
          of lists, and a length may then be a pair.
        - `value` is the padding, as one value or a dict by field. It goes on the given `side`.
        - `truncate` is the side on which to cut a longer sequence, or False to raise an error.
          If you leave it out, sequences are cut on the right, with one warning.
        - `mask=True` adds a `<field>_mask` that marks the real values, and a dict names the masks.
          If the data already has a mask of that name, its zeros are kept.

        >>> list(ss.from_items([[1], [2, 2, 2]]).pad(2, value=-1, truncate="right"))
        [array([ 1, -1]), array([2, 2])]
        """
        one_of("truncate", truncate, "right", "left", False, None)
        padding = padding_of(value, side, mask, axis)
        return _checked(
            Pad(self._stage, pad_lengths_of("length", length, padding), padding, truncate)
        )

    def batch(
        self,
        size: int,
        *,
        drop_last: bool = False,
        ragged: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> "Dataset":
        """Groups every `size` elements into a batch, field by field.

        Numbers and arrays are stacked into arrays, and all other values are put in lists. With
        `ragged=True`, sequences may differ in length, and come as `Ragged`. `drop_last=True` leaves
        out a short last batch.

        With `collate`, a worker gives that function the list of elements, and it makes the batch.
        The global random generators are seeded for each batch, as by `map(seed=)`.

        >>> ss.from_items([{"n": 1, "name": "a"}, {"n": 2, "name": "b"}]).batch(2)[0]
        {'n': array([1, 2]), 'name': ['a', 'b']}
        """
        batch = Batch(self._stage, whole("size", size), bool(drop_last), ragged)
        return Dataset(batch if collate is None else collated(batch, collate))

    def padded_batch(
        self,
        size: int,
        *,
        value: Any = 0,
        side: Side = "right",
        multiple_of: int = 1,
        max_length: PerAxis | None = None,
        axis: PerAxis = 0,
        truncate: Truncate = None,
        mask: Mask = False,
        drop_last: bool = False,
    ) -> "Dataset":
        """Like `batch`, but pads each field's sequences to the longest one in the batch.

        That length is rounded up to a multiple of `multiple_of`, and is at most `max_length`.
        `axis`, `value`, `side`, `mask` and `truncate` are as for `pad`. So without `truncate`, a
        sequence that is longer than `max_length` is cut on the right, with one warning.

        >>> ss.from_items([[1], [2, 2]]).padded_batch(2)[0].tolist()
        [[1, 0], [2, 2]]
        """
        checks = SequenceChecks("padded_batch", self._stage.spec)
        padding = padding_of(value, side, mask, axis)
        to_longest = to_longest_of(padding, multiple_of, max_length, truncate, checks)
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
        max_length: PerAxis | None = None,
        axis: PerAxis = 0,
        truncate: Truncate = None,
        mask: Mask = False,
        chunk: int = 4096,
        lengths: Any = None,
        seed: int = 0,
    ) -> "Dataset":
        """Like `padded_batch`, but batches elements of similar length, to need less padding.

        Elements are sorted `chunk` at a time, by the length of the field `by`. If that is several
        fields, the longest counts. A batch has at most `size` rows, and its rows times its padded
        length is at most `max_tokens`. Give either limit, or both. The other options are as for
        `padded_batch`.

        With `lengths`, an array of every element's length, the batches are planned over the whole
        dataset before anything is read, and `chunk` plays no part. Their number is then known, and
        `seed` shuffles them and their members anew in each epoch.

        >>> ds = ss.from_items([{"ids": [7] * n} for n in (1, 4, 2, 3)])
        >>> sorted(batch["ids"].shape for batch in ds.bucket_batch("ids", max_tokens=8))
        [(2, 2), (2, 4)]
        """
        if size is None and max_tokens is None:
            raise UsageError("bucket_batch needs size=, max_tokens= or both.")
        limits = whole_or_none("size", size), whole_or_none("max_tokens", max_tokens)
        # Sorting puts equal lengths together, so it takes more of them to show a length is fixed.
        checks = SequenceChecks("bucket_batch", self._stage.spec, evidence=1024)
        padding = padding_of(value, side, mask, axis)
        to_longest = to_longest_of(padding, multiple_of, max_length, truncate, checks)
        names, chunk = field_names(by), whole("chunk", chunk)
        if lengths is None:
            if seed != 0:
                raise UsageError("seed= needs lengths=. Without it, shuffle before bucket_batch.")
            return _checked(BucketBatch(self._stage, names, *limits, to_longest, chunk))
        lengths, shuffle = checked_lengths(lengths, self._stage), self.shuffle(seed=seed)._stage
        return _checked(planned_buckets(shuffle, names, *limits, to_longest, lengths))

    def pack(
        self,
        length: int,
        *,
        strategy: Literal["concat", "fit"] = "concat",
        bos: Any = None,
        eos: Any = None,
        value: Any = 0,
        start: Any = None,
        chunk: int = 2048,
    ) -> "Dataset":
        """Packs the elements' sequences, called documents, into rows of exactly `length` values.

        Each row also gets `segment_ids`, which number its documents and are 0 for padding, and
        `position_ids`, which count within each document.

        - `strategy="concat"` lays documents end to end, and cuts them where a row ends. `"fit"`
          keeps them whole, and reorders them to fill the rows.
        - `bos` is put before each document and `eos` after it, and `value` is the padding.
          `start={"labels": -100}` overwrites the first value of each segment. Each of the four is
          one number for all packed fields, or a dict by field. A field that is missing from the
          dict of `bos` or `eos` gets its `value` there.
        - `chunk` elements are packed at a time, and their last row is padded.

        An `attention_mask` is packed like any other field. It then marks only the padding, and a
        model that is given it lets a row's documents attend to each other. To keep them apart,
        leave it out and give the model `position_ids`, or build a mask from `segment_ids`.

        >>> [row["tokens"] for row in ss.from_items([[1, 1], [2]]).pack(4, eos=9)]
        [array([1, 1, 9, 2]), array([9, 0, 0, 0])]
        """
        one_of("strategy", strategy, "concat", "fit")
        length, chunk = whole("length", length), whole("chunk", chunk)
        return _checked(Pack(self._stage, length, strategy, eos, value, start, chunk, bos))

    def shuffle(
        self, *, seed: int = 0, reshuffle: bool = True, locality: str | int | None = "auto"
    ) -> "Dataset":
        """Shuffles the elements, in a new order every epoch unless `reshuffle=False`.

        Up to 1 GiB of data, any element can land anywhere. Beyond that, and after a stage that
        changes the number of elements, parts from all over the dataset are mixed one window at a
        time, so that reading stays fast.

        `locality` may be a size such as "64MiB", to use instead of 1 GiB. A mix of many large
        sources needs that. `locality=None` permutes everything at any size, and needs a known
        length.

        >>> sorted(ss.from_items(range(5)).shuffle(seed=1))
        [0, 1, 2, 3, 4]
        """
        seed, reshuffle, local = whole("seed", seed, None), bool(reshuffle), locality is not None
        size = window_bytes_of(locality)
        if StageFlag.ENDLESS in self._stage.flags and self._stage.length is not None:
            raise UsageError("An endless dataset cannot be permuted. Shuffle before repeat or mix.")
        if not local:
            exact_length(self._stage, "shuffle(locality=None)")
        return Dataset(shuffle_stage(self._stage, seed, reshuffle, local, size))

    def sample(self, weights: Any, *, length: int | None = None, seed: int = 0) -> "Dataset":
        """Draws `length` elements with replacement, anew in each epoch. By default, `len(ds)`.

        `weights` has a number of 0 or more for each element, in the order of `column`, and its
        chance at each draw is in proportion to that. The order is random, so no shuffle is needed.

        >>> list(ss.from_items("abc").sample([0, 5, 0], length=2))
        ['b', 'b']
        """
        length, seed = whole_or_none("length", length, 0), whole("seed", seed, None)
        return Dataset(sampled(input_for_picking(self._stage), weights, length, seed))

    def repeat(self, count: int | None = None) -> "Dataset":
        """Repeats the dataset `count` times, or for ever if no count is given.

        Each pass is a new epoch for the stages before it, so a shuffle gives a new order.

        >>> list(ss.from_items("ab").repeat(2))
        ['a', 'b', 'a', 'b']
        """
        if count is None and self._stage.length == 0:
            raise UsageError("An empty dataset cannot be repeated for ever.")
        return Dataset(Repeat(self._stage, whole_or_none("count", count, 0)))

    def take(self, n: int) -> "Dataset":
        """Keeps the first `n` elements.

        A shuffle before it keeps its first order in every epoch, so that `take(n)` and `skip(n)`
        never share an element.

        >>> list(ss.from_items(range(5)).take(2))
        [0, 1]
        """
        return Dataset(Slice(input_for_pinning(self._stage), 0, whole("n", n, 0)))

    def skip(self, n: int) -> "Dataset":
        """Leaves out the first `n` elements. As with `take`, a shuffle before it keeps one order.

        A `repeat` or `mix` after it never gives those `n`. To start a source at element `n` and
        still have all of it in later passes, use `repeat().skip(n)`.

        >>> list(ss.from_items(range(5)).skip(2))
        [2, 3, 4]
        """
        return Dataset(Slice(input_for_pinning(self._stage), whole("n", n, 0), None))

    def shard(self, *, index: int, count: int) -> "Dataset":
        """Keeps every `count`th element, starting with the one at position `index`.

        You do not need it to train on several ranks, because the Loader deals to them itself.

        >>> list(ss.from_items(range(5)).shard(index=1, count=2))
        [1, 3]
        """
        if whole("index", index, 0) >= whole("count", count):
            raise UsageError(f"index must be below count, but they are {index} and {count}.")
        return Dataset(Slice(self._stage, int(index), None, int(count), shard=True))

    def column(
        self,
        key: str | int | Callable[[Any], Any],
        *,
        workers: int | str = "auto",
        executor: "Executor | None" = None,
    ) -> "np.ndarray[Any, Any]":
        """Returns a field, or a function's result, for every element, after one parallel pass.

        The result is one array, in the order by which `ds[mask]` and `sample` go. Its dtype is
        `object` unless all the values are numbers of one shape. If the field is named before any
        function of yours, the other fields are not decoded.

        >>> ss.from_items([{"label": 3}, {"label": 1}]).column("label")
        array([3, 1])
        """
        return column(input_for_column(self._stage), key, Pass(worker_count(workers), executor))

    def unique(
        self, key: Key, *, workers: int | str = "auto", executor: "Executor | None" = None
    ) -> "Dataset":
        """Keeps the first of the elements that have equal keys, in order, after one parallel pass.

        `key` is a field, a list of fields or a function of an element. Only a 128-bit hash of each
        key is held. The result has a length: if this dataset has none, it is counted first.

        >>> list(ss.from_items(["a", "B", "A", "b"]).unique(str.lower, workers=0))
        ['a', 'B']
        """
        return Dataset(
            unique(input_for_pinning(self._stage), key, Pass(worker_count(workers), executor))
        )

    def counted(
        self,
        path: str | PathLike[str] | None = None,
        *,
        key: Any = None,
        workers: int | str = "auto",
        executor: "Executor | None" = None,
    ) -> "Dataset":
        """Counts the elements in one parallel pass, and returns the same dataset with a length.

        Use it after `filter`, `flat_map`, `pack` and the like. The order stays the same.

        With `path`, the counts are stored in that file. A later call reuses them if the corpus, the
        stages' settings and your functions are the same, and if a few chunks that it runs again
        give the same counts. With `key`, the key is compared instead of the functions, so change it
        when they change. On several ranks, one counts and the others wait for it.

        >>> len(ss.from_items(range(10)).filter(lambda n: n > 2).counted())
        7
        """
        return Dataset(counted(self._stage, path, key, Pass(worker_count(workers), executor)))

    def write(
        self,
        folder: str | PathLike[str],
        *,
        format: str = "msgpack",
        compression: str | None = "auto",
        key: Any = None,
        workers: int | str = "auto",
        executor: "Executor | None" = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """Runs the stages in parallel, writes the elements to `folder`, and opens the result.

        `folder` may be a URL, with `storage_options` for fsspec. `format` is "msgpack", "jsonl",
        "text", "tfrecord", "parquet" or "megatron". `compression` is "zstd", "gzip" or None, and by
        default zstd where the format has any. A write that was stopped goes on from the parts that
        it finished, and one whose corpus has gained files does only the new work where it can.

        If the folder holds an earlier result, that is opened instead, provided that the corpus, the
        stages' settings and your functions are the same, and that the first elements come out the
        same when they are made again. With `key`, the key is compared instead of the functions, so
        change it when they change. A generator's elements are always written again unless there is
        a `key`. On several ranks, one writes and the others wait for it.

        >>> ss.from_items([{"x": np.uint8([1, 2])}]).write("written")[0]
        {'x': array([1, 2], dtype=uint8)}
        """
        from shardstream.passes.write import write

        data_pass = Pass(worker_count(workers), executor)
        manifest = write(self._stage, folder, format, compression, key, data_pass, storage_options)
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
        """Splits the dataset into named parts. Each element is in one, and keeps its order there.

        `sizes` are fractions that sum to 1, or counts with one None for the rest. By default the
        elements are drawn at random, the sizes are exact, and nothing is read. `shuffle=False` cuts
        consecutive ranges instead. Use that for overlapping sequence windows, or the parts will
        share data.

        These options take a field's name or a function of an element:

        - `by` chooses the part from a hash of that value, so no element changes parts when the
          corpus grows.
        - `group` keeps elements with equal values in one part, with sizes as near as that allows.
        - `stratify` keeps the fractions within the elements of each value.

        >>> parts = ss.from_items(range(10)).split({"train": 0.8, "val": 0.1, "test": 0.1})
        >>> [len(part) for part in parts.values()]
        [8, 1, 1]
        """
        splitter = Splitter(self._stage, seed, by, group, stratify, shuffle, workers, executor)
        return {name: Dataset(part) for name, part in splitter.split(sizes).items()}

    def train_test_split(self, test_size: float, **options: Any) -> "tuple[Dataset, Dataset]":
        """Splits into `(train, test)`. `test_size` is a fraction or a count.

        The options are those of `split`.

        >>> [len(part) for part in ss.from_items(range(10)).train_test_split(0.2, seed=1)]
        [8, 2]
        """
        train, test = self.split({"train": None, "test": test_size}, **options).values()
        return train, test

    def folds(self, k: int, **options: Any) -> "list[tuple[Dataset, Dataset]]":
        """Returns `k` pairs of `(train, test)` for cross-validation.

        Every element is in exactly one of the test sets. The options are those of `split`.

        >>> [len(test) for train, test in ss.from_items(range(10)).folds(3)]
        [4, 3, 3]
        """
        pairs = Splitter(self._stage, **options).folds(whole("k", k, 2))
        return [(Dataset(train), Dataset(test)) for train, test in pairs]


def stage_of(ds: Any, caller: str) -> Stage:
    """A Dataset's last stage. For anything else it raises, naming the function `caller`."""
    if not isinstance(ds, Dataset):
        raise UsageError(
            f"{caller} needs a Dataset, not {type(ds).__name__}. Make one with ss.open, "
            "ss.from_items or ss.from_arrays."
        )
    return ds._stage


def _checked(stage: Stage) -> Dataset:
    """A Dataset of the stage, which fails now and not later if it names an unknown field."""
    _ = stage.spec  # Working it out raises for a field that is not there.
    return Dataset(stage)


def _unpickled(pickled: bytes) -> Dataset:
    import cloudpickle

    return Dataset(cloudpickle.loads(pickled))
