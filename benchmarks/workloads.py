"""The workloads, who runs each in which configurations, and the ratios that are aimed at."""

import math
from dataclasses import dataclass, field, replace

from benchmarks.corpora import Corpus
from benchmarks.functions import IMAGE_SHAPE

OURS = "shardstream"


@dataclass(frozen=True)
class Entrant:
    """A contestant in one configuration."""

    module: str
    options: dict = field(default_factory=dict)
    whole: bool = False
    """Whether it is timed over whole passes, start-up included, and not in steady state."""
    converted: bool = False
    """Whether it reads its own copy of the corpus. It is then shown, but is not the rival."""
    spare: bool = False
    """Whether it is far enough behind to be left out of all but a thorough run."""

    @property
    def label(self):
        return " ".join([self.module, *(f"{key}={value}" for key, value in self.options.items())])


@dataclass(frozen=True)
class Workload:
    name: str
    function: str
    corpus: Corpus
    entrants: list
    first: float
    target: float
    sample: int = 0
    """The size of the small corpus of which every entrant sums up an epoch."""
    witness: Entrant = field(default_factory=lambda: Entrant("plain"))
    """Gives the sums that the others must match."""
    summed_whole: bool = True
    """Whether an epoch of the whole corpus is short enough for shardstream to sum that up too."""
    rival: str | None = None
    """Whom the ratio is against, if not the fastest peer that reads the raw files."""
    unit: str = "records"
    units_per_element: int = 1
    has_text: bool = True
    """Whether there is a second spelling."""

    def spelled(self, spelling):
        return replace(self, corpus=replace(self.corpus, spelling=spelling))

    @property
    def sample_corpus(self):
        return replace(self.corpus, records=self.sample) if self.sample else None


def entrant(module, **options):
    return Entrant(module, options)


def with_workers(module, *counts, **flags):
    return [Entrant(module, {"workers": count}, **flags) for count in counts]


def spare(*entrants):
    return [replace(entrant, spare=True) for entrant in entrants]


def indexers(*modules):
    return [Entrant(module, whole=True) for module in modules]


def documents(suffix):
    # The cache would answer a second epoch, and the first window is decoded before the first batch.
    ours = with_workers(OURS, 2, whole=True)
    peers = [entrant("plain"), *with_workers("torch", 2), *with_workers("datasets", 0)]
    peers += spare(*with_workers("datasets", 2))
    corpus = replace(DOCUMENTS, suffix=suffix)
    name = f"documents-{suffix.rpartition('.')[2]}"
    return Workload(name, "documents", corpus, ours + peers, first=1, target=1.5, sample=4000)


def pretrain(name, *entrants):
    return Workload(
        name,
        "pretrain",
        DOCUMENTS,
        [*entrants, entrant("bare", processes=2, threads=1)],
        first=0.8,
        target=0.92,
        sample=4000,
        summed_whole=False,
        rival="bare",
        unit="tokens",
    )


LINES = Corpus("lines", 5_000_000, ".txt")
TOKENS = Corpus("tokens", 200_000, ".jsonl")
EXAMPLES = replace(TOKENS, suffix=".tfrecord")
DOCUMENTS = Corpus("documents", 700_000, ".jsonl.zst")

WORKLOADS = [
    Workload(
        "index-text",
        "index",
        LINES,
        indexers(OURS, "wc", "plain", "datasets") + spare(*indexers("tfdata")),
        first=1 / 3,
        target=1 / 1.5,
        rival="wc",
    ),
    Workload(
        "index-jsonl", "index", TOKENS, indexers(OURS, "datasets", "litdata"), first=8, target=15
    ),
    Workload(
        "lines",
        "lines",
        LINES,
        [
            *with_workers(OURS, 0, 1, 2),
            entrant("plain", shuffle="buffer"),
            entrant("plain", shuffle="offsets"),
            *with_workers("torch", 2),
            entrant("tfdata"),
            *with_workers("datasets", 2),
            *with_workers("grain", 2),
            *spare(*with_workers("datasets", 0), *with_workers("grain", 0)),
        ],
        first=1.2,
        target=2.5,
        sample=20_000,
    ),
    Workload(
        "tokens-jsonl",
        "tokens",
        TOKENS,
        [
            *with_workers(OURS, 0, 2),
            entrant("plain"),
            entrant("pyarrow"),
            *with_workers("torch", 2),
            *with_workers("datasets", 0),
            *with_workers("grain", 2),
            *with_workers("datasets_converted", 0, converted=True),
            *with_workers("litdata", 0, converted=True),
            *spare(
                entrant("torch", workers=2, tensors=True),
                *with_workers("datasets", 2),
                *with_workers("grain", 0),
                *with_workers("datasets_converted", 2, converted=True),
                *with_workers("litdata", 2, converted=True),
            ),
        ],
        first=4,
        target=8,
        sample=4000,
    ),
    Workload(
        "tokens-tfrecord",
        "tokens",
        EXAMPLES,
        [
            *with_workers(OURS, 0, 2),
            entrant("plain"),
            entrant("tfdata"),
            *with_workers("torch", 2),
            *with_workers("grain", 2),
            *spare(entrant("torch", workers=2, tensors=True), *with_workers("grain", 0)),
        ],
        first=4,
        target=8,
        sample=4000,
    ),
    Workload(
        "windows",
        "windows",
        Corpus("signals", 2 * 2000, ".npy", files=2),
        [
            entrant(OURS, workers=0, source="arrays"),
            entrant(OURS, workers=2, source="files"),
            entrant("plain"),
            entrant("tfdata", by="unbatch"),
            entrant("tfdata", by="rebatch"),
            *with_workers("grain", 0),
        ],
        first=0.5,
        target=1,
        sample=2 * 51,
        unit="windows",
        has_text=False,
    ),
    Workload(
        "python-map",
        "python_map",
        replace(LINES, records=200_000),
        [
            *with_workers(OURS, 2),
            entrant("bare", processes=2),
            *with_workers("torch", 2),
            entrant("tfdata"),
            *with_workers("grain", 2),
        ],
        first=0.85,
        target=0.95,
        sample=1000,
        summed_whole=False,
        rival="bare",
    ),
    Workload(
        "transport",
        "transport",
        Corpus("numbers", 100_000, files=0),
        [*with_workers(OURS, 2), *with_workers("torch", 2), *with_workers("grain", 2)],
        first=3,
        target=6,
        sample=1000,
        witness=entrant("torch", workers=0),
        summed_whole=False,
        unit="B",
        units_per_element=math.prod(IMAGE_SHAPE),
        has_text=False,
    ),
    documents(".jsonl.zst"),
    documents(".json.gz"),
    # A few seconds may fall between two windows' decompression, so a whole epoch is timed.
    pretrain(
        "pretrain",
        *with_workers(OURS, 2, whole=True),
        entrant("bare", processes=1, threads=2),
        *with_workers("torch", 2),
        *spare(entrant("plain")),
    ),
    pretrain("pretrain-cached", entrant(OURS, workers=2, cached=True)),
]
