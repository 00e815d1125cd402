"""Writes the files of this folder. Run it here, with shardstream's first release installed.

The table is under 64 KiB as stored, and 1.2 MB once decoded. It is shuffled with one window that
lies between those sizes, and one that is below both.
"""

import json
import zlib
from itertools import islice
from pathlib import Path

import shardstream as ss
from shardstream.order import lanes

WINDOWS = [64 << 10, 2 << 10]
FILES = ["0.parquet", "1.parquet"]


def is_odd(row):
    return row["id"] % 2


def mixed(ds, length):
    return ss.mix([ds.shuffle(), ds.shuffle(seed=1)], [3, 1], length=length)


PINNED = {
    "take": lambda ds: ds.shuffle().take(900),
    "skip after select": lambda ds: ds.shuffle().select("id").skip(100),
    "slice after map": lambda ds: ds.shuffle().map(dict)[-500:],
    "split": lambda ds: ds.shuffle(reshuffle=False).split({"a": 0.8, "b": 0.2})["b"],
    "fold": lambda ds: ds.shuffle(reshuffle=False).folds(3)[0][1],
    "fixed": lambda ds: ds.shuffle(reshuffle=False),
    "stream": lambda ds: ds.filter(is_odd).shuffle().take(300),
    "counted": lambda ds: ds.filter(is_odd).counted(workers=0).shuffle().take(300),
    "counted last": lambda ds: ds.shuffle().take(900).filter(is_odd).counted(workers=0),
    "mix": lambda ds: mixed(ds, None).take(700),
    "repeat first": lambda ds: ds.repeat(2).shuffle().take(900),
}
RESUMED = {
    "shuffle": lambda ds: ds.shuffle(),
    "stream": lambda ds: ds.filter(is_odd).shuffle(),
    "counted": lambda ds: ds.filter(is_odd).counted(workers=0).shuffle(),
    "mix": lambda ds: mixed(ds, 1000),
    "passes": lambda ds: ds.shuffle().repeat().take(1500),
    "counted passes": lambda ds: ds.shuffle().repeat().take(1500).filter(is_odd).counted(workers=0),
}


def digest(rows):
    return zlib.crc32(repr([row["id"] for row in rows]).encode())


def resumed(ds):
    with ss.Loader(ds, workers=0) as loader:
        rows = iter(loader)
        list(islice(rows, 100))
        return [loader.state_dict(), digest(rows)]


if __name__ == "__main__":
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number, name in enumerate(FILES):
        ids = range(600 * number, 600 * number + 600)
        pq.write_table(pa.table({"id": ids, "text": ["a" * 1000] * 600}), name, compression="zstd")
    ss.index(FILES, "released.manifest")
    found = {}
    for window in WINDOWS:
        lanes.WINDOW_BYTES = window
        ds = ss.open("released.manifest")
        found[window] = {
            "whole": digest(ds.shuffle()),
            "pinned": {name: digest(build(ds)) for name, build in PINNED.items()},
            "resumed": {name: resumed(build(ds)) for name, build in RESUMED.items()},
        }
    Path("expected.json").write_text(json.dumps(found) + "\n")
