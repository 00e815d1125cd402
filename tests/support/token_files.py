"""Writers of Megatron, llm.c and MDS files that share no code with the product."""

import json
import struct
import sys
from decimal import Decimal
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from itertools import accumulate
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).parents[1] / "golden" / "tokens"
_CODES = ["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"]


def expected(name):
    """What the owner's reader gave for the corpus `GOLDEN / name`, in the form of `plain`."""
    return json.loads((GOLDEN / "expected.json").read_text())[name]


def plain(value):
    """A value as JSON holds it, but so that values of unlike types or dtypes differ."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return {value.dtype.name: value.tolist()}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    return {type(value).__name__: str(value)} if isinstance(value, Decimal | float) else value


def owners_module(name):
    """Imports a module of Megatron or Mosaic, without Mosaic's text and vision libraries."""
    for package in ("streaming", "streaming.base") if name.startswith("streaming") else ():
        if package not in sys.modules:
            sys.modules[package] = module_from_spec(find_spec(package))
    return import_module(name)


def megatron_index(documents, dtype="uint16"):
    """The .idx file of `documents`, each a list of the lengths of its sequences."""
    lengths = [length for document in documents for length in document]
    offsets = np.cumsum([0, *lengths])[:-1] * np.dtype(dtype).itemsize
    bounds = list(accumulate(map(len, documents), initial=0))
    head = struct.pack("<QBQQ", 1, _CODES.index(dtype) + 1, len(lengths), len(bounds))
    tables = np.int32(lengths).tobytes() + np.int64(offsets).tobytes() + np.int64(bounds).tobytes()
    return b"MMIDIDX\0\0" + head + tables


def write_megatron(prefix, documents, dtype="uint16"):
    """Writes a pair of files whose tokens count upwards, and returns each document's tokens."""
    bounds = list(accumulate(map(sum, documents), initial=0))
    tokens = np.arange(bounds[-1]).astype(dtype)
    tokens.tofile(f"{prefix}.bin")
    Path(f"{prefix}.idx").write_bytes(megatron_index(documents, dtype))
    return [part.tolist() for part in np.split(tokens, bounds[1:-1])][: len(documents)]


def llmc_file(tokens):
    """An llm.c file of these uint16 or uint32 tokens."""
    header = np.zeros(256, np.int32)
    header[:3] = *{2: (20240520, 1), 4: (20240801, 7)}[tokens.itemsize], len(tokens)
    return header.tobytes() + tokens.tobytes()


def mds_file(columns, samples):
    """A shard of `samples`, each a list of encoded values. `columns` is
    `{name: (encoding, size or None)}`."""
    encodings, sizes = zip(*columns.values(), strict=True)
    settings = {"column_names": [*columns], "column_encodings": encodings, "column_sizes": sizes}
    text = json.dumps(settings | {"format": "mds", "version": 2}).encode()
    bodies = [
        b"".join(struct.pack("<I", len(v)) for v, size in zip(one, sizes, strict=True) if not size)
        + b"".join(one)
        for one in samples
    ]
    offsets = accumulate(map(len, bodies), initial=4 * len(bodies) + 8 + len(text))
    return np.uint32([len(bodies), *offsets]).tobytes() + text + b"".join(bodies)
