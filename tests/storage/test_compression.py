import bz2
import gzip
import lzma
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import zstandard

from shardstream.errors import BadFileError
from shardstream.storage.decoded_reader import DecodedReader, Layers
from shardstream.storage.local import LOCAL
from shardstream.storage.raw_reader import RawReader
from tests.support.corpora import bgzf, flipped, lines, slices_of, text_of, write

DATA = text_of(lines(3000)) + bytes(300_000)
checked = zstandard.ZstdCompressor(write_checksum=True).compress


def skippable(data, number=0):
    return struct.pack("<II", 0x184D2A50 + number, len(data)) + data


def streamed(data, **parameters):
    """With no size in the frame's header, so that its window is as stated."""
    settings = zstandard.ZstdCompressionParameters(**parameters)
    compressor = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    return compressor.compress(data) + compressor.flush()


def seekable(data):
    frames = [(checked(part), len(part)) for part in slices_of(data, 30_000)]
    table = b"".join(struct.pack("<II", len(frame), size) for frame, size in frames)
    table += struct.pack("<IBI", len(frames), 0, 0x8F92EAB1)
    return b"".join(frame for frame, _ in frames) + skippable(table, 14)


def pzstd(data):
    frames = map(checked, slices_of(data, 30_000))
    return b"".join(skippable(struct.pack("<I", len(frame))) + frame for frame in frames)


ARCHIVES = {
    "one member": ("gzip", gzip.compress),
    "members": ("gzip", lambda data: b"".join(map(gzip.compress, [b"", *slices_of(data, 70_001)]))),
    "zeros": (
        "gzip",
        lambda data: b"".join(gzip.compress(p) + bytes(9) for p in slices_of(data, 9999)),
    ),
    "bgzf": ("gzip", bgzf),
    "zlib": ("zlib", zlib.compress),
    "one frame": ("zstd", checked),
    "frames": (
        "zstd",
        lambda data: b"".join(map(zstandard.compress, [b"", *slices_of(data, 777)])),
    ),
    "streamed": ("zstd", streamed),
    "long": ("zstd", lambda data: streamed(data, window_log=31)),
    "seekable": ("zstd", seekable),
    "pzstd": ("zstd", pzstd),
    "xz": ("xz", lambda data: lzma.compress(data, preset=0)),
    "xz streams": (
        "xz",
        lambda data: bytes(4).join(map(lzma.compress, [b"", *slices_of(data, 70_001)])),
    ),
    "bz2": ("bz2", bz2.compress),
    "pbzip2": ("bz2", lambda data: b"".join(map(bz2.compress, [b"", *slices_of(data, 70_001)]))),
}


def stored(tmp_path, data):
    return RawReader(LOCAL, LOCAL.stat(str(write(tmp_path / "file", data))))


@pytest.mark.parametrize("step", [333, 100_000, 10**7])
@pytest.mark.parametrize("kind", ARCHIVES)
def test_every_kind_of_archive_gives_its_bytes(tmp_path, monkeypatch, kind, step):
    monkeypatch.setattr("shardstream.storage.raw_reader._LOCAL_STEP", step)
    compression, compress = ARCHIVES[kind]
    plain = DecodedReader(stored(tmp_path, compress(DATA)), Layers(compression))
    parts = [plain.read(at, at + step) for at in range(0, len(DATA) + step, step)]
    assert b"".join(parts) == DATA
    assert plain.read(5, 50) == DATA[5:50]


@pytest.mark.parametrize(
    "kind", ["members", "zeros", "bgzf", "seekable", "pzstd", "xz streams", "pbzip2"]
)
def test_every_entry_point_can_be_entered(tmp_path, kind):
    compression, compress = ARCHIVES[kind]
    file = stored(tmp_path, compress(DATA))
    plain = DecodedReader(file, Layers(compression))
    plain.read(0, len(DATA))
    entries = plain.entries_after(0)
    assert len(entries) >= 7
    for entry in entries:
        start, stop = entry.plain + 3, entry.plain + 2000
        assert DecodedReader(file, Layers(compression), entry).read(start, stop) == DATA[start:stop]


@pytest.mark.parametrize("kind", ["one member", "zlib", "one frame", "streamed", "xz", "bz2"])
def test_an_archive_cut_anywhere_is_refused(tmp_path, kind):
    compression, compress = ARCHIVES[kind]
    first = compress(DATA[:300])
    whole = first + compress(DATA[300:600])
    for size in {*range(1, len(whole))} - {len(first)}:
        with pytest.raises(BadFileError, match="cut short"):
            DecodedReader(stored(tmp_path, whole[:size]), Layers(compression)).read(0, 601)


@pytest.mark.parametrize("kind", ["one member", "zlib", "one frame", "xz", "bz2"])
def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path, kind):
    compression, compress = ARCHIVES[kind]
    whole, refused = compress(DATA[:600]), 0
    for at in range(len(whole)):
        plain = DecodedReader(stored(tmp_path, flipped(whole, at)), Layers(compression))
        try:
            assert plain.read(0, 10**6) == DATA[:600]
        except BadFileError:
            refused += 1
    assert refused > len(whole) - 20


@pytest.mark.parametrize("kind", ["one member", "one frame", "xz", "bz2"])
def test_junk_after_an_archive_is_refused(tmp_path, kind):
    compression, compress = ARCHIVES[kind]
    plain = DecodedReader(
        stored(tmp_path, compress(b"abc") + b"what is this, then?"), Layers(compression)
    )
    with pytest.raises(BadFileError, match="damaged"):
        plain.read(0, 4)


@pytest.mark.parametrize("kind", ["one member", "streamed", "xz", "bz2"])
def test_a_bomb_gives_only_what_is_asked_for(tmp_path, kind):
    compression, compress = ARCHIVES[kind]
    plain = DecodedReader(stored(tmp_path, compress(bytes(64 << 20))), Layers(compression))
    tracemalloc.start()
    try:
        assert plain.read(60 << 20, (60 << 20) + 9) == bytes(9)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_the_zstd_window_has_a_limit(tmp_path):
    file = stored(tmp_path, streamed(DATA, window_log=28))
    with pytest.raises(BadFileError, match=r"268,435,456 bytes.*max_window_bytes="):
        DecodedReader(file, Layers("zstd", max_window_bytes=1 << 27)).read(0, 1)


def test_the_xz_window_has_a_limit(tmp_path):
    file = stored(tmp_path, lzma.compress(b"abc", preset=6))  # Its window is 8 MiB.
    assert DecodedReader(file, Layers("xz", max_window_bytes=8 << 20)).read(0, 9) == b"abc"
    with pytest.raises(BadFileError, match=r"xz window.*max_window_bytes="):
        DecodedReader(file, Layers("xz", max_window_bytes=4 << 20)).read(0, 1)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "shift_jis", "iso2022_jp"])
def test_text_becomes_utf8_wherever_it_is_cut(tmp_path, encoding):
    text = "".join(np.random.default_rng(0).choice(list("ab\n猫である"), 30_000))
    file = stored(tmp_path, bgzf(text.encode(encoding), 333))
    plain = DecodedReader(file, Layers("gzip", encoding))
    assert b"".join(plain.read(at, at + 1001) for at in range(0, 99_000, 1001)) == text.encode()


def test_text_that_ends_within_a_character_is_refused(tmp_path):
    plain = DecodedReader(stored(tmp_path, "abc".encode("utf-16")[:-1]), Layers(None, "utf-16"))
    with pytest.raises(BadFileError, match="encoding="):
        plain.read(0, 10)
