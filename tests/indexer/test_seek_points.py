import gzip
import shutil
import tracemalloc
import zlib
from contextlib import closing
from functools import cache
from random import Random

import numpy as np
import pytest
import zstandard

import shardstream as ss
from shardstream.errors import ShardstreamWarning, StaleManifestError
from shardstream.indexer.build import index, open_manifest
from shardstream.indexer.seek_points import IndexingReader
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.writer import write_manifest
from shardstream.reading.reader import Reader
from shardstream.storage.cache import Cache
from shardstream.storage.compression import SeekPoint
from shardstream.storage.decoded_reader import DecodedReader, Layers
from shardstream.storage.local import LOCAL
from shardstream.storage.raw_reader import RawReader
from tests.support import servers
from tests.support.compressors import COMPRESSORS, noise, program, prose
from tests.support.corpora import counting_io, flipped, overwrite_unnoticed, read_all, write

web, s3 = servers.web, servers.s3
SHARD = 128 << 10
MB = 1 << 20
PACKAGE = "shardstream.indexer.seek_points"


@pytest.fixture
def dense(monkeypatch):
    """Makes shards small and lifts the limits on cost, so that megabytes have many seek points."""
    monkeypatch.setattr("shardstream.indexer.scan.SHARD_BYTES", SHARD)
    monkeypatch.setattr(f"{PACKAGE}.deflate_primers._SHARE", 100)
    monkeypatch.setattr(f"{PACKAGE}.deflate_primers._LONG_BLOCK", 128 << 10)
    monkeypatch.setattr(f"{PACKAGE}.zstd_primers._SHARE", 100)


def points_of(path, compression, spacing=SHARD):
    """The seek points of a file, which is read in steps of random sizes."""
    reader = IndexingReader(RawReader(LOCAL, LOCAL.stat(str(path))), Layers(compression), spacing)
    rng, position = Random(0), 0
    while data := reader.read(position, position + rng.randrange(1, MB)):
        position += len(data)
    return [SeekPoint.unpack(memoryview(packed)) for _, packed in reader.finder.found]


def check_points(path, compression, plain):
    """Checks that each seek point gives all the rest of the file, and returns the points."""
    points = points_of(path, compression)
    for point in points:
        stored = RawReader(LOCAL, LOCAL.stat(str(path)))
        rest = DecodedReader(stored, Layers(compression), point).read(point.plain, len(plain) + 1)
        assert zlib.crc32(rest) == zlib.crc32(plain[point.plain :])
    return points


@cache
def mixture(size):
    """Text, noise, zeros and archives, whose own blocks are decoys, in pieces of random sizes."""
    rng, text = Random(1), prose(size)
    pieces = []
    while sum(map(len, pieces)) < size:
        part = text[(at := rng.randrange(size // 2)) : at + rng.randrange(200_000)]
        decoy = gzip.compress(part, rng.choice([0, 1]), mtime=0)
        pieces.append(rng.choice([part, part, noise(len(part), at), bytes(len(part) // 4), decoy]))
    return b"".join(pieces)


@pytest.mark.usefixtures("dense")
@pytest.mark.parametrize("make", [prose, noise, mixture])
@pytest.mark.parametrize("name", COMPRESSORS)
def test_every_point_gives_the_rest_of_the_file(tmp_path, name, make):
    compression, compress = COMPRESSORS[name]
    plain = make(4 * MB if name == "zstd -3" else 2 * MB + SHARD)
    member = compress(plain)
    path = write(tmp_path / "a", member + compress(b"short") + member)
    points = check_points(path, compression, plain + b"short" + plain)
    assert {point.stored > len(member) for point in points} == {False, True}


@pytest.mark.parametrize(("name", "size", "share"), [("isal 1", 6, 0.01), ("zstd -1", 48, 0.04)])
def test_points_take_a_small_share_of_the_file(tmp_path, name, size, share):
    compression, compress = COMPRESSORS[name]
    path = write(tmp_path / "a", compress(prose(3 * MB) * (size // 3)))
    points = points_of(path, compression)
    assert share / 2 < sum(len(point.pack()) for point in points) / path.stat().st_size < share


@pytest.mark.usefixtures("dense")
def test_a_huge_window_gives_no_points_and_is_not_kept(tmp_path):
    path = write(tmp_path / "a", program("zstd", "--long")(prose(MB) * 40))
    tracemalloc.start()
    try:
        assert not points_of(path, "zstd")
        assert tracemalloc.get_traced_memory()[1] < 10 * MB
    finally:
        tracemalloc.stop()


@cache
def one_member(suffix):
    """The stored bytes of some text, and its lines."""
    text = prose(MB) * 8
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=17)
    frame = zstandard.ZstdCompressor(compression_params=parameters).compress
    numbered = [b"%d %s" % pair for pair in enumerate(text.splitlines(keepends=True))]
    text = b"".join(numbered)
    return gzip.compress(text, 1) if suffix == ".gz" else frame(text), text.decode().splitlines()


@pytest.fixture(params=[".gz", ".zst"])
def corpus(request, tmp_path, dense):
    """A folder with one file that is a single member, and the file's lines."""
    stored, rows = one_member(request.param)
    return write(tmp_path / "corpus" / f"a.txt{request.param}", stored), rows


def with_points(manifest, change):
    """Writes a manifest again, with `change` applied to its only file's packed seek points."""
    indexed = manifest.indexed(0)
    files = [indexed._replace(seek_points=change(indexed.seek_points))]
    write_manifest(manifest.path, manifest.storage, manifest.settings, files)
    return StoredManifest(manifest.path)


@pytest.mark.filterwarnings("error")
def test_a_record_costs_a_few_shards_wherever_it_is(corpus):
    path, rows = corpus
    manifest = index(path.parent)
    part = manifest.with_selection(path.parent.parent / "part.manifest", [])
    for position in range(len(rows) - 1, 0, -len(rows) // 9):
        for one in manifest, part:
            Cache.configured().clear()
            with counting_io() as moved:
                assert Reader(one).read([position]).elements() == [rows[position]]
            assert moved.decoded < 2 * MB


def test_reading_straight_through_decodes_little_twice(corpus):
    path, rows = corpus
    manifest = index(path.parent)
    assert len(manifest.stretches) > len(manifest.runs) == 2
    for threads, most in (1, 1), (3, 1.1):
        Cache.configured().clear()
        with closing(Reader(manifest).fetcher(threads)) as fetcher, counting_io() as moved:
            fetcher.request(np.arange(len(rows))).wait()
            assert read_all(manifest) == rows
        assert moved.decoded <= most * manifest.nbytes


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_state_from_without_points_resumes_cheaply_after_a_rescan(corpus, monkeypatch, shuffled):
    monkeypatch.setattr("shardstream.order.lanes.WINDOW_BYTES", MB // 2)
    path, rows = corpus

    def loader():
        ds = ss.open(path.parent)
        return ss.Loader((ds.shuffle(seed=1) if shuffled else ds).batch(100), workers=0)

    bare = with_points(index(path.parent), lambda points: {})
    with loader() as first:
        batches = iter(first)
        for _ in range(len(rows) * 9 // 1000):
            next(batches)
        state, expected = first.state_dict(), list(map(list, batches))
    rescanned = index(path.parent, rescan=True)
    assert (len(bare.seek_tables.shards), bare.digest) == (0, rescanned.digest)
    Cache.configured().clear()
    with loader() as second, counting_io() as moved:
        second.load_state_dict(state)
        assert list(map(list, second)) == expected
    assert moved.decoded < rescanned.nbytes // 2


def repacked(**changes):
    def change(packed):
        point = SeekPoint.unpack(packed)
        return point._replace(**{k: f(getattr(point, k)) for k, f in changes.items()}).pack()

    return change


@pytest.mark.parametrize(
    "damage",
    [
        lambda packed: packed[:-9],
        lambda packed: packed[:5],
        repacked(plain=lambda plain: plain - 1),
        repacked(stored=lambda stored: stored + 1),
        repacked(primer=lambda primer: primer.replace(b"e ", b"a ")),
    ],
)
def test_a_wrong_point_falls_back_to_reading_forward(corpus, damage):
    path, rows = corpus
    manifest = with_points(
        index(path.parent), lambda points: {n: damage(one) for n, one in points.items()}
    )
    positions = manifest.shard_starts[manifest.seek_tables.shards]
    with pytest.warns(ShardstreamWarning, match=r"seek point of .*a\.txt.*--rescan"):
        assert Reader(manifest).read(positions).elements() == [rows[at] for at in positions]


def test_a_damaged_page_of_points_falls_back_and_a_later_version_is_passed_over(
    corpus, monkeypatch
):
    path, rows = corpus
    monkeypatch.setattr("shardstream.manifest.container.PAGE", 512)
    manifest = index(path.parent)
    stored, last = (path.parent / "shardstream.manifest"), manifest.seek_tables.shards[-1]
    at = stored.read_bytes().index(manifest.seek_tables.packed(last)) + 600
    damaged = write(path.parent / "damaged.manifest", flipped(stored.read_bytes(), at))
    with pytest.warns(ShardstreamWarning, match="seek point"):
        assert Reader(StoredManifest(str(damaged))).read([len(rows) - 1]).elements() == rows[-1:]
    monkeypatch.setattr("shardstream.manifest.seek_tables.SEEK_VERSION", 0)
    Cache.configured().clear()
    with counting_io() as moved:
        assert Reader(StoredManifest(str(stored))).read([len(rows) - 1]).elements() == rows[-1:]
    assert moved.decoded == manifest.nbytes


def test_a_changed_file_is_noticed_past_a_point(corpus):
    path, rows = corpus
    manifest = index(path.parent)
    overwrite_unnoticed(path, flipped(path.read_bytes(), path.stat().st_size - 200))
    with pytest.raises(StaleManifestError, match=r"a\.txt"):
        Reader(manifest).read([len(rows) - 1])


def test_an_update_keeps_the_points_of_files_that_it_does_not_scan(corpus):
    path, rows = corpus
    index(path.parent)
    shutil.copy(path, path.with_name(f"0{path.name}"))
    manifest = index(path.parent)
    positions = [len(rows) - 1, len(rows), 2 * len(rows) - 1]
    with counting_io() as moved:
        assert Reader(manifest).read(positions).elements() == [rows[-1], rows[0], rows[-1]]
    assert moved.decoded < 4 * MB


@pytest.mark.usefixtures("dense")
def test_transcoded_text_is_read_forward(tmp_path):
    text = "é" + prose(MB).decode()
    path = write(tmp_path / "a.txt.gz", gzip.compress(text.encode("latin-1"), 1))
    manifest = open_manifest(path, encoding="latin-1")
    assert (len(manifest.seek_tables.shards), read_all(manifest)) == (0, text.splitlines())


@pytest.mark.parametrize("kind", ["web", "s3"])
def test_a_remote_record_fetches_little_of_the_file_and_of_the_points(
    corpus, request, monkeypatch, kind
):
    monkeypatch.setattr("shardstream.manifest.container.PAGE", 4096)
    monkeypatch.setattr("shardstream.manifest.container._SMALL_BYTES", 4096)
    (path, rows), site = corpus, request.getfixturevalue(kind)
    shutil.copy(path, site.folder)
    options = {"storage_options": site.storage_options}
    local = index(f"{site.url}/{path.name}", site.folder / "a.manifest", **options)
    points = local.container.header["tables"]["seek_points"][1]
    Cache.configured().clear()
    site.sent = 0
    ds = ss.open(f"{site.url}/a.manifest", **options)
    assert site.sent < (site.folder / "a.manifest").stat().st_size - points // 2
    site.sent = 0
    assert ds[len(rows) - 1] == rows[-1]
    assert site.sent < path.stat().st_size // 3
