"""Damaged manifests. Plain damage must be refused or harmless.

Damage whose checksums were made to agree may give other records, but only ever our own errors.
"""

import gzip
import os
import struct
import warnings
from functools import cache
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from shardstream.errors import ShardstreamError
from shardstream.indexer.build import index
from shardstream.indexer.verify import verify
from shardstream.manifest.container import ContainerWriter, unpack
from shardstream.manifest.manifest import StoredManifest
from shardstream.reading.reader import Reader
from tests.support.tfrecord import frame
from tools.fuzzers._mutation import mutated

NUMBERS = [-(2**63), -1, 0, 1, 2, 7, 1000, 2**32, 2**62, 2**63 - 1]
VALUES = [*NUMBERS, None, True, 0.5, "", "text", "LIST", b"", [], [[]], {}, {"count": 3}]
JSON = b'{"a": [1, 2], "b": {"c": "d"}}\noops\n\n{"a": [], "e": 0.5}\n'


@cache
def originals() -> tuple[TemporaryDirectory[str], list[tuple[Path, bytes, str]]]:
    """Indexes a small corpus of each format. Gives each manifest's path, bytes and `use` text."""
    scratch = TemporaryDirectory()
    folder = Path(scratch.name)
    os.environ["SHARDSTREAM_CACHE"] = str(folder / "cache")
    files = {
        "jsonl/a.jsonl": JSON,
        "jsonl/b.jsonl.gz": gzip.compress(JSON) * 2,
        "text/a.txt": "é\n\nb".encode(),
        "csv/a.csv": b'a,b\n1,"x\ny"\n,z\n',
        "tfrecord/a": frame({"a": [1, 2], "b": b"c"}) * 3,
        "npy/a.npy": b"",
    }
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    np.save(folder / "npy/a.npy", np.arange(12).reshape(4, 3))
    kinds = dict.fromkeys(name.partition("/")[0] for name in files)
    paths = [Path(index(folder / kind, on_bad="skip").path) for kind in kinds]
    return scratch, [(path, path.read_bytes(), use(path)) for path in paths]


def use(path: Path) -> str:
    """Reads all that a manifest offers, and returns it as text that can be compared."""
    manifest = StoredManifest(str(path))
    reader, positions = Reader(manifest, origin=True), np.arange(min(manifest.records, 100))
    seen = [manifest.runs, manifest.skipped, manifest.members, manifest.files]
    seen += [list(manifest.problems()), reader.read(positions).elements(), verify(manifest)[1]]
    return repr(seen)


def changed(rng: Random, value: Any) -> Any:
    """A copy of a plain value, with one item somewhere inside it replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = changed(rng, value[key])
        return value
    return rng.choice(VALUES)


def forge(rng: Random, data: bytes, path: Path) -> None:
    """Writes a manifest with damage in its header or a table, and checksums that agree with it."""
    header = unpack(data[struct.unpack_from("<Q", data, 16)[0] :])
    tables = {
        name: data[32 + at : 32 + at + size] for name, (at, size) in header.pop("tables").items()
    }
    name = rng.choice(list(tables))
    if (luck := rng.random()) < 0.3:
        key = rng.choice(list(header))
        header[key] = changed(rng, header[key])
    elif luck < 0.5 or name == "paths":
        # A path is only ever made into one that names nothing, or something in the corpus.
        damaged = mutated(rng, tables[name])
        tables[name] = damaged.replace(b"/", b"_") if name == "paths" else damaged
    else:
        at = 8 * rng.randrange(len(tables[name]) // 8 + 1)
        tables[name] = (
            tables[name][:at] + struct.pack("<q", rng.choice(NUMBERS)) + tables[name][at + 8 :]
        )
    with path.open("wb") as file:
        writer = ContainerWriter(file)
        for name, table in tables.items():
            writer.append(name, table)
        writer.finish(header)


def trial(rng: Random) -> None:
    """Damages one manifest, and checks that reading it does what this module requires."""
    with warnings.catch_warnings(action="ignore"):
        path, data, expected = rng.choice(originals()[1])
        path.unlink()
        if forged := rng.random() < 0.8:
            forge(rng, data, path)
        else:
            path.write_bytes(mutated(rng, data))
        try:
            found = use(path)
        except ShardstreamError:
            return
    assert forged or found == expected
