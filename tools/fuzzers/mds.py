"""MDS shards. One that is accepted can be decoded, and its values are the bytes that it holds."""

import io
import json
from random import Random

import numpy as np

from shardstream.errors import BadFileError
from shardstream.formats.mds import Mds
from tests.support.token_files import GOLDEN, mds_file
from tools.fuzzers._indexed import decode_all
from tools.fuzzers._mutation import mutated

SHARD = (GOLDEN / "mds" / "encodings" / "shard.00000.mds").read_bytes()


def naive(data: bytes) -> tuple[dict, list[list[bytes]]]:
    """A shard's columns, as `mds_file` takes them, and the bytes of each sample's values."""
    count = int.from_bytes(data[:4], "little")
    offsets = np.frombuffer(data, "<u4", count + 1, 4).tolist()
    settings = json.loads(data[4 * count + 8 : offsets[0]])
    names, encodings, sizes = (settings[f"column_{key}"] for key in ("names", "encodings", "sizes"))
    samples = []
    for offset in offsets[:-1]:
        file = io.BytesIO(data[offset:])
        stated = [size or int.from_bytes(file.read(4), "little") for size in sizes]
        samples.append([file.read(int(size)) for size in stated])
    return dict(zip(names, zip(encodings, sizes, strict=True), strict=True)), samples


def damaged(rng: Random) -> bytes:
    """A few columns of a shard that Mosaic wrote, with edits to the file or to its values."""
    columns, samples = naive(SHARD)
    kept = rng.sample(range(len(columns)), rng.randint(1, 3))
    columns = dict(list(columns.items())[at] for at in kept)
    samples = [[sample[at] for at in kept] for sample in samples]
    if rng.random() < 0.5:
        return mutated(rng, mds_file(columns, samples))
    values = rng.choice(samples)
    values[0] = mutated(rng, values[0])
    return mds_file(columns, samples)


def trial(rng: Random) -> None:
    data = damaged(rng)
    try:
        scan = Mds().scan(io.BytesIO(data), len(data))
    except BadFileError:
        return
    columns, samples = naive(data)
    for element, sample in zip(decode_all(Mds(), scan, data, data), samples, strict=True):
        assert list(element) == list(columns)
        for value, stored, (encoding, _) in zip(
            element.values(), sample, columns.values(), strict=True
        ):
            if isinstance(value, np.ndarray | np.generic):
                assert stored.endswith(value.tobytes())
            elif isinstance(value, bytes) or encoding == "str":
                assert stored == (value if isinstance(value, bytes) else value.encode())
