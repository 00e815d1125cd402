"""Damaged deflate headers, gzip files, zstd files and seek points, against the libraries alone.

The search for seek points must not change what a file decodes to, or whether it is refused. A
damaged seek point may give any bytes, since checksums catch those, but only ever our own errors.
"""

import zlib
from contextlib import suppress
from functools import cache
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import zstandard

from shardstream import _core
from shardstream.errors import BadFileError
from shardstream.indexer.seek_points import IndexingReader, deflate_primers, zstd_primers
from shardstream.storage.compression import SeekPoint
from shardstream.storage.decoded_reader import DecodedReader, Layers
from shardstream.storage.filesystem import File
from shardstream.storage.raw_reader import RawReader
from tests.support.compressors import noise, prose
from tools.fuzzers._mutation import mutated

SIZE = 700_000


@cache
def original(compression: str, level: int) -> bytes:
    plain = prose(SIZE // 2) + noise(SIZE // 10) + prose(SIZE * 2 // 5, seed=1)
    if compression == "gzip":
        return zlib.compress(plain, level, wbits=31)
    parameters = zstandard.ZstdCompressionParameters.from_level(level, window_log=11 + level)
    return zstandard.ZstdCompressor(compression_params=parameters).compress(plain)


def reader_of(data: bytes) -> RawReader:
    filesystem = SimpleNamespace(read=lambda path, start, stop: data[start:stop])
    return RawReader(filesystem, File("a", len(data), 0))


def decoded(reader: DecodedReader) -> bytes | None:
    """What a reader gives, or None if it refuses the file."""
    with suppress(BadFileError):
        return bytes(reader.read(reader.start, reader.start + 2 * SIZE))
    return None


def check_header(rng: Random) -> None:
    """A header that zlib wrote is found at any bit, and zlib takes the literals' code of any."""
    deflater = zlib.compressobj(rng.randint(1, 9), wbits=-15)
    block = deflater.compress(prose(9000)[rng.randrange(8000) :]) + deflater.flush(zlib.Z_BLOCK)
    bit = rng.randint(1, 200)
    moved = (int.from_bytes(block, "little") << bit).to_bytes(len(block) + 26, "little")
    assert _core.find_deflate_block(moved) == bit
    data = mutated(rng, block[:200])
    assert (_core.find_deflate_block(data) or 0) <= 8 * len(data)
    if bits := _core.deflate_header_bits(data):
        try:
            zlib.decompressobj(-15).decompress(data[: -(-bits // 8)])
        except zlib.error as error:
            cause = str(error)
            assert "distance" in cause, cause


def check_file(rng: Random) -> None:
    """Indexes a damaged file, and then enters it at a sound point and at a damaged one."""
    compression = rng.choice(["gzip", "zstd"])
    data, layers = mutated(rng, original(compression, rng.choice([1, 6]))), Layers(compression)
    with patch.object(deflate_primers, "_SHARE", 100), patch.object(zstd_primers, "_SHARE", 100):
        reader = IndexingReader(reader_of(data), layers, 1 << 16)
        plain = decoded(reader)
    assert plain == decoded(DecodedReader(reader_of(data), layers))
    if plain and reader.finder.found:
        start, packed = rng.choice(reader.finder.found)
        point = SeekPoint.unpack(memoryview(packed))
        assert decoded(DecodedReader(reader_of(data), layers, point)) == plain[start:]
        with suppress(BadFileError):
            point = SeekPoint.unpack(memoryview(mutated(rng, packed[:24]) + packed[24:]))
            point = point._replace(primer=mutated(rng, point.primer))
            decoded(DecodedReader(reader_of(data), layers, point))


def trial(rng: Random) -> None:
    (check_file if rng.random() < 0.1 else check_header)(rng)
