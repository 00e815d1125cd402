"""The workloads, who runs each in which configurations, and the ratios that are aimed at."""

import math
from dataclasses import dataclass, field, replace

from benchmarks.corpora import Corpus
from benchmarks.environments import PEERS, VISION
from benchmarks.functions import IMAGE_SHAPE

OURS = "shardstream"


@dataclass(frozen=True)
class Entrant:
    """A contestant in one configuration."""

    module: str
    options: dict = field(default_factory=dict)
    whole: bool = False
    """Whether it is timed over whole passes, start-up included, and not in steady state."""
    count_start: bool = True
    """Whether the trainer's time in a whole pass includes that before the first batch."""
    converted: bool = False
    """Whether it reads its own copy of the corpus. It is then shown, but is not the rival."""
    spare: bool = False
    """Whether it is too far behind, or not eligible, to be the rival. A thorough run has it."""
    baseline: bool = False
    """Whether it is shardstream on easier work, standing as the rival."""
    imports: tuple = ()
    """What it would import only once the clock is running."""

    @property
    def ours(self):
        return self.module == OURS and not self.baseline

    @property
    def environment(self):
        return {OURS: None, "torchvision": VISION, "webdataset": VISION}.get(self.module, PEERS)

    @property
    def label(self):
        return " ".join([self.module, *(f"{key}={value}" for key, value in self.options.items())])


@dataclass(frozen=True)
class Workload:
    """One job on one corpus. Each entrant's module has a generator named `function` for it."""

    name: str
    function: str
    corpus: Corpus
    entrants: list
    target: float
    second_target: float | None = None
    """The target in the second spelling, if that is another."""
    metric: str = "rate"
    """Or "seconds", a rate that is shown as the time of a pass. Or "trainer", the trainer's
    processor time for a batch, whose ratio must stay under the target."""
    stores: bool = False
    """Whether its pipelines store a result when they are first built, which is done beforehand."""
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
        target = self.second_target if spelling == "second" and self.second_target else self.target
        return replace(self, corpus=replace(self.corpus, spelling=spelling), target=target)

    @property
    def sample_corpus(self):
        return replace(self.corpus, records=self.sample) if self.sample else None


def entrant(module, **options):
    return Entrant(module, options)


def with_workers(module, *counts, **flags):
    return [Entrant(module, {"workers": count}, **flags) for count in counts]


def spare(*entrants):
    return [replace(entrant, spare=True) for entrant in entrants]


def whole_passes(*modules):
    return [Entrant(module, whole=True) for module in modules]


def documents(suffix):
    # The cache would answer a second epoch, and the first window is decoded before the first batch.
    ours = with_workers(OURS, 2, whole=True)
    peers = [entrant("plain"), *with_workers("torch", 2), *with_workers("datasets", 0)]
    peers += spare(*with_workers("datasets", 2))
    corpus = replace(DOCUMENTS, suffix=suffix)
    name = f"documents-{suffix.rpartition('.')[2]}"
    return Workload(name, "documents", corpus, ours + peers, target=1.5, sample=4000)


def pretrain(name, *entrants):
    return Workload(
        name,
        "pretrain",
        DOCUMENTS,
        [*entrants, entrant("bare", processes=2, threads=1)],
        target=0.92,
        sample=4000,
        summed_whole=False,
        rival="bare",
        unit="tokens",
    )


def parquet(kind, records, target, sample):
    """Two workloads: `records` decode to 0.7 GB, and twice as many are past 1 GiB."""
    entrants = [
        *with_workers(OURS, 0, 2, whole=True, imports=("pyarrow.parquet",)),
        *(Entrant("pyarrow", {"threads": by}, whole=True) for by in ("groups", "columns")),
    ]
    return [
        Workload(
            f"parquet-{kind}{ending}",
            f"parquet_{kind}",
            Corpus(kind, size, ".parquet"),
            entrants,
            target,
            sample=sample,
            witness=entrant("pyarrow", threads="columns"),
            has_text=False,
        )
        for ending, size in (("", records), ("-large", 2 * records))
    ]


def enter(name, corpus, target):
    return Workload(
        name,
        "last_record",
        corpus,
        whole_passes(OURS, "plain"),
        target,
        metric="seconds",
        sample=4000,
        unit="entries",
        has_text=False,
    )


def windows(name, entrants):
    corpus = Corpus("signals", 2 * 2000, ".npy", files=2)
    entrants = [
        *entrants,
        entrant("plain"),
        *with_workers("grain", 0),
        *spare(entrant("tfdata", by="unbatch"), entrant("tfdata", by="rebatch")),
    ]
    return Workload(
        name, "windows", corpus, entrants, 0.8, sample=2 * 51, unit="windows", has_text=False
    )


LINES = Corpus("lines", 5_000_000, ".txt")
TOKENS = Corpus("tokens", 200_000, ".jsonl")
EXAMPLES = replace(TOKENS, suffix=".tfrecord")
DOCUMENTS = Corpus("documents", 450_000, ".jsonl.zst")
ONE_MEMBER = Corpus("documents", 95_000, ".jsonl.gz", files=1)
ONE_FRAME = Corpus("documents", 285_000, ".jsonl.zst", files=1)

WORKLOADS = [
    Workload(
        "index-text",
        "index",
        LINES,
        whole_passes(OURS, "wc") + spare(*whole_passes("plain", "datasets", "tfdata")),
        target=1,
        metric="seconds",
        rival="wc",
    ),
    Workload(
        "index-jsonl",
        "index",
        TOKENS,
        whole_passes(OURS, "datasets", "litdata"),
        target=15,
        metric="seconds",
    ),
    Workload(
        "tiny-files",
        "index_folder",
        replace(LINES, records=500_000, files=100_000),
        whole_passes(OURS, "plain"),
        target=1 / 3,
        metric="seconds",
        has_text=False,
    ),
    Workload(
        "lines",
        "lines",
        LINES,
        [
            *with_workers(OURS, 2),
            entrant("plain", shuffle="buffer"),
            entrant("plain", shuffle="offsets"),
            *spare(
                *with_workers(OURS, 0, 1),
                *with_workers("torch", 2),
                entrant("tfdata"),
                *with_workers("datasets", 0, 2),
                *with_workers("grain", 0, 2),
            ),
        ],
        target=2.5,
        sample=20_000,
    ),
    Workload(
        "many-sources",
        "lines",
        LINES,
        [
            entrant(OURS, workers=2, sources=1000),
            Entrant(OURS, {"workers": 2, "sources": 2}, baseline=True),
        ],
        target=0.1,
        sample=20_000,
        summed_whole=False,
        has_text=False,
    ),
    Workload(
        "tokens-jsonl",
        "tokens",
        TOKENS,
        [
            *with_workers(OURS, 2),
            entrant("plain"),
            entrant("pyarrow"),
            *with_workers("torch", 2),
            *with_workers("datasets", 0),
            *spare(
                *with_workers(OURS, 0),
                entrant("torch", workers=2, tensors=True),
                *with_workers("datasets", 2),
                *with_workers("grain", 0, 2),
                *with_workers("datasets_converted", 0, 2, converted=True),
                *with_workers("litdata", 0, 2, converted=True),
            ),
        ],
        target=20,
        second_target=16,
        sample=4000,
    ),
    Workload(
        "tokens-tfrecord",
        "tokens",
        EXAMPLES,
        [
            *with_workers(OURS, 2),
            entrant("tfdata"),
            *spare(
                *with_workers(OURS, 0),
                entrant("plain"),
                *with_workers("torch", 2),
                entrant("torch", workers=2, tensors=True),
                *with_workers("grain", 0, 2),
            ),
        ],
        target=12,
        sample=4000,
    ),
    Workload(
        "token-windows",
        "token_windows",
        Corpus("windows", 340_000, ".bin", files=1),
        [*with_workers(OURS, 0, 2), entrant("plain", by="take"), entrant("plain", by="index")],
        target=1,
        sample=4000,
        unit="windows",
        has_text=False,
    ),
    Workload(
        "trainer-time",
        "packed",
        TOKENS,
        [
            Entrant(OURS, {"workers": 2, "after": "counted"}, whole=True, count_start=False),
            Entrant(
                OURS, {"workers": 2, "after": "write"}, whole=True, count_start=False, baseline=True
            ),
        ],
        target=3,
        metric="trainer",
        stores=True,
        sample=4000,
        unit="tokens",
        has_text=False,
    ),
    *parquet("documents", 230_000, target=1, sample=12_000),
    *parquet("tokens", 720_000, target=1.5, sample=4000),
    *parquet("table", 2_700_000, target=0.8, sample=40_000),
    windows(
        "windows",
        [entrant(OURS, workers=0, source="arrays"), entrant(OURS, workers=2, source="files")],
    ),
    windows("windows-sized", [entrant(OURS, workers=0, source="arrays", size=768)]),
    Workload(
        "python-map",
        "python_map",
        replace(LINES, records=200_000),
        [
            *with_workers(OURS, 2),
            entrant("bare", processes=2),
            *spare(*with_workers("torch", 2), entrant("tfdata"), *with_workers("grain", 2)),
        ],
        target=0.95,
        sample=1000,
        summed_whole=False,
        rival="bare",
    ),
    Workload(
        "transport",
        "transport",
        Corpus("numbers", 100_000, files=0),
        [*with_workers(OURS, 2), *with_workers("torch", 2), *spare(*with_workers("grain", 2))],
        target=6,
        sample=1000,
        witness=entrant("torch", workers=0),
        summed_whole=False,
        unit="B",
        units_per_element=math.prod(IMAGE_SHAPE),
        has_text=False,
    ),
    Workload(
        "jpeg",
        "jpeg",
        Corpus("photographs", 8192, ".tar"),
        [
            *with_workers(OURS, 2),
            entrant("torchvision", workers=2, decoder="pillow"),
            entrant("torchvision", workers=2, decoder="torchvision"),
            entrant("webdataset", workers=2, decoder="pillow"),
            entrant("webdataset", workers=2, decoder="torchvision"),
        ],
        target=1.8,
        sample=256,
        witness=entrant("torchvision", workers=0, decoder="pillow"),
        summed_whole=False,
        unit="images",
        has_text=False,
    ),
    documents(".jsonl.zst"),
    documents(".json.gz"),
    enter("enter-gz", ONE_MEMBER, target=10),
    enter("enter-zst", ONE_FRAME, target=4),
    # A few seconds may fall between two windows' decompression, so a whole epoch is timed.
    pretrain(
        "pretrain",
        *with_workers(OURS, 2, whole=True),
        entrant("bare", processes=1, threads=2),
        *spare(*with_workers("torch", 2), entrant("plain")),
    ),
    pretrain("pretrain-cached", entrant(OURS, workers=2, cached=True)),
]
