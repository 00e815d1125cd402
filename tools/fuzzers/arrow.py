"""Arrow streams and files. One that is accepted gives what pyarrow reads, and damage that comes
after indexing gives an error or other values, but never a crash.
"""

import io
from contextlib import suppress
from random import Random

import numpy as np
import pyarrow as pa

from shardstream.errors import BadFileError
from shardstream.formats.arrow import Arrow
from shardstream.formats.interface import SectionData
from tools.fuzzers._mutation import mutated, size

COLUMNS = [
    (pa.int32(), lambda rng: rng.randrange(99)),
    (pa.bool_(), lambda rng: rng.choice([True, False, None])),
    (pa.string(), lambda rng: rng.choice([None, "é" * size(rng)])),
    (pa.list_(pa.list_(pa.int8(), 2)), lambda rng: [[1, 2]] * size(rng)),
    (pa.large_list(pa.binary()), lambda rng: [b"ab"] * size(rng)),
    (pa.list_(pa.struct([("k", pa.string())])), lambda rng: [{"k": "v"}] * size(rng)),
    (pa.dictionary(pa.int8(), pa.string()), lambda rng: rng.choice("abc")),
]


def written(rng: Random) -> bytes:
    rows, columns = size(rng) + 1, rng.sample(COLUMNS, rng.randint(1, 3))
    arrays = [pa.array([value(rng) for _ in range(rows)], kind) for kind, value in columns]
    table, out = pa.table(arrays, list("abc"[: len(arrays)])), io.BytesIO()
    options = pa.ipc.IpcWriteOptions(compression=rng.choice([None, None, "lz4", "zstd"]))
    with rng.choice([pa.ipc.new_file, pa.ipc.new_stream])(out, table.schema, options=options) as to:
        to.write_table(table, rows // rng.randint(1, 3) + 1)
    return out.getvalue()


def overwritten(rng: Random, data: bytes) -> bytes:
    """Changes bytes and keeps the length, since a file whose parts have moved fails at once."""
    changed = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        changed[rng.randrange(len(data))] = rng.choice([0, 1, 8, 127, 255, rng.randrange(256)])
    return bytes(changed)


def rows_of(data: bytes, scan) -> list:
    format, rows = Arrow(), []
    spec = format.spec(scan.survey)
    for section in scan.sections:
        if format.is_packed(scan.context, spec):
            held = b"".join(format.unpack(io.BytesIO(data), section, spec, scan.context))
        else:
            held = data[section.start : section.stop]
        part = SectionData(memoryview(held), section, scan.context, "")
        rows += format.decode(part, np.arange(section.rows), spec).elements()
    return rows


def trial(rng: Random) -> None:
    whole = written(rng)
    data = rng.choice([mutated, overwritten, overwritten])(rng, whole)
    try:
        scan = Arrow().scan(io.BytesIO(data), len(data))
        rows = rows_of(data, scan)
    except BadFileError:
        assert data != whole
        return
    with suppress(pa.ArrowInvalid, OSError):  # pyarrow also checks parts that hold no row.
        opener = pa.ipc.open_file if scan.context["footer"] else pa.ipc.open_stream
        assert repr(rows) == repr(opener(data).read_all().to_pylist())
    with suppress(BadFileError, ValueError):
        rows_of(overwritten(rng, data), scan)
