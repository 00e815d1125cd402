"""Megatron's index. One that is accepted gives the documents that a naive reading of it gives."""

import io
import struct
from itertools import pairwise
from random import Random

import numpy as np

from shardstream.errors import BadFileError
from shardstream.formats.megatron import Megatron
from tests.support.token_files import megatron_index
from tools.fuzzers._indexed import decode_all
from tools.fuzzers._mutation import mutated, size


def naive(index: bytes, data: bytes) -> list[bytes]:
    code, count, bounds = struct.unpack_from("<BQQ", index, 17)
    tables = struct.unpack_from(f"<{count}i{count + bounds}q", index, 34)
    width = [1, 1, 2, 4, 8, 8, 4, 2][code - 1]
    sequences = [data[tables[count + n] :][: tables[n] * width] for n in range(count)]
    return [b"".join(sequences[a:b]) for a, b in pairwise(tables[2 * count :])]


def trial(rng: Random) -> None:
    documents = [[size(rng) for _ in range(rng.randrange(3))] for _ in range(rng.randrange(6))]
    dtype = rng.choice(["uint8", "uint16", "int32", "float64"])
    data = rng.randbytes(sum(map(sum, documents)) * np.dtype(dtype).itemsize)
    index = mutated(rng, whole := megatron_index(documents, dtype))
    try:
        scan = Megatron().scan_sidecar(io.BytesIO(index), len(index), len(data))
    except BadFileError:
        assert index != whole
        return
    found = [tokens.tobytes() for tokens in decode_all(Megatron(), scan, data, index)]
    assert found == naive(index, data)
    assert b"".join(found) == data
