"""Feed training jobs from large file corpora, in place, with exact lengths.

>>> train, test = ss.from_items(range(1000)).train_test_split(0.2, seed=0)
>>> with ss.Loader(train.shuffle(seed=0).batch(50), workers=2) as loader:
...     len(loader), sum(len(batch) for batch in loader)
(16, 800)
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if "t" in getattr(sys, "abiflags", ""):  # Loading the C core would fail obscurely.
    raise ImportError(
        "shardstream does not support free-threaded Python. Run it in the regular build, "
        "such as python3.14 in place of python3.14t."
    )

if TYPE_CHECKING:
    from shardstream.blocks.ragged import Ragged
    from shardstream.blocks.spec import Field
    from shardstream.dataset import Dataset
    from shardstream.engine.stats import Stats
    from shardstream.errors import (
        BadFileError,
        BadRecordError,
        ElementError,
        MissingExtraError,
        MissingFileError,
        PositionError,
        ShardstreamError,
        ShardstreamWarning,
        StaleManifestError,
        StorageError,
        UnknownFieldError,
        UnknownLengthError,
        UsageError,
        WorkerError,
    )
    from shardstream.indexer.public_manifest import Manifest
    from shardstream.loader import Loader
    from shardstream.plugins import Format
    from shardstream.sources import (
        chunks,
        concat,
        from_arrays,
        from_generator,
        from_items,
        index,
        mix,
        open,
        partition,
        zip,
    )

__version__ = "0.1.0"

__all__ = [
    "BadFileError",
    "BadRecordError",
    "Dataset",
    "ElementError",
    "Field",
    "Format",
    "Loader",
    "Manifest",
    "MissingExtraError",
    "MissingFileError",
    "PositionError",
    "Ragged",
    "ShardstreamError",
    "ShardstreamWarning",
    "StaleManifestError",
    "Stats",
    "StorageError",
    "UnknownFieldError",
    "UnknownLengthError",
    "UsageError",
    "WorkerError",
    "chunks",
    "concat",
    "from_arrays",
    "from_generator",
    "from_items",
    "index",
    "mix",
    "open",
    "partition",
    "zip",
]

_HOMES = (
    "errors",
    "plugins",
    "blocks.ragged",
    "blocks.spec",
    "engine.stats",
    "indexer.public_manifest",
    "dataset",
    "sources",
    "loader",
)

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        """Names load at their first use, so a worker starts without the indexer or the Loader."""
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := import_module(f"{__name__}.{home}"), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
