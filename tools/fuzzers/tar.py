"""Tar archives. What is read is what `tarfile` reads, wherever the bytes are cut."""

import io
import tarfile
import warnings
from random import Random

from shardstream.errors import BadFileError, ShardstreamWarning
from shardstream.formats.tar import Tar
from tests.support.scanning import read_in_steps
from tools.fuzzers._mutation import mutated, size, step

warnings.simplefilter("ignore", ShardstreamWarning)


def archive(rng: Random) -> bytes:
    out, folder = io.BytesIO(), rng.choice(["", "d.1/", "é" * 60 + "/"])
    format = rng.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    with tarfile.open(fileobj=out, mode="w", format=format) as tar:
        for number in range(rng.randint(1, 6)):
            info = tarfile.TarInfo(f"{folder}{number // 2}.{rng.choice('abcdefgh')}")
            info.size = size(rng) * 8
            tar.addfile(info, io.BytesIO(rng.choice([rng.randbytes, bytes])(info.size)))
        end = out.tell() + 1024
    return out.getvalue()[:end]


def trial(rng: Random) -> None:
    data = mutated(rng, archive(rng))
    try:
        elements, bad = read_in_steps(Tar(), data, len(data) + 1)
    except BadFileError:
        return
    assert (elements, bad) == read_in_steps(Tar(), data, step(rng, data))
    if elements and not bad and len(data) % 512 == 0:  # A checksum cannot see zeros come or go.
        with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as tar:
            bodies = {tar.extractfile(member).read() for member in tar}
        assert all(body in bodies for one in elements for body in list(one.values())[1:])
