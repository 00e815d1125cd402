"""Whole corpora in xz and bz2, and Parquet files that are named after their codec."""

import bz2
import io
import lzma
import shutil
import subprocess
import tarfile

import msgpack
import numpy as np
import pytest

import shardstream as ss
from shardstream.indexer import scan
from shardstream.indexer.build import open_manifest
from shardstream.indexer.verify import verify
from tests.support import corpora, servers, tfrecord
from tests.support.corpora import flipped, lines, shuffled_equals, slices_of, text_of, write

small_shards, web = corpora.small_shards, servers.web

ROWS = lines(600)
CODECS = pytest.mark.parametrize(("suffix", "module"), [("xz", lzma), ("bz2", bz2)])


def tar_bytes():
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for number in range(20):
            tar.addfile(tarfile.TarInfo(f"{number}.txt"))
    return out.getvalue()


def npy_bytes():
    np.save(out := io.BytesIO(), np.arange(5000))
    return out.getvalue()


FILES = {
    "a.txt": (text_of(ROWS), {}),
    "a.jsonl": (text_of(f'"{row}"' for row in ROWS), {}),
    "a.csv": (text_of(["id,text", *(f"{n},{row}" for n, row in enumerate(ROWS))]), {}),
    "a.msgpack": (b"".join(map(msgpack.packb, ROWS)), {}),
    "a.tfrecord": (b"".join(tfrecord.frame(row.encode()) for row in ROWS), {"raw": True}),
    "a.tar": (tar_bytes(), {}),
    "a.npy": (npy_bytes(), {}),
    "a.bin": (text_of(ROWS), {"dtype": "u1", "length": 99}),
}


@CODECS
@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("name", FILES)
def test_every_format_reads_as_its_plain_file_does(tmp_path, name, suffix, module):
    data, options = FILES[name]
    streams = b"".join(map(module.compress, slices_of(data, 9999)))
    path = write(tmp_path / f"{name}.{suffix}", streams)
    found, plain = ss.open(path, **options), ss.open(write(tmp_path / name, data), **options)
    np.testing.assert_equal(list(found)[::-1], [plain[-1 - n] for n in range(len(plain))])
    assert not verify(path, **options).differences


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize(
    "command", ["xz -T2 --block-size=9999", "xz -C sha256 --x86 --lzma2", "bzip2"]
)
def test_what_the_commands_write_is_known_without_a_suffix(tmp_path, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"there is no {command}")
    data = subprocess.check_output(command.split(), input=text_of(ROWS))
    assert shuffled_equals(open_manifest(write(tmp_path / "a.txt", data)), ROWS)


@CODECS
def test_workers_read_them_from_a_server(web, suffix, module):
    write(web.folder / f"a.txt.{suffix}", module.compress(text_of(ROWS)))
    ds = ss.open(f"{web.url}/a.txt.{suffix}")
    with ss.Loader(ds.shuffle(), workers=2) as loader:
        assert sorted(loader) == sorted(ROWS)


@pytest.mark.parametrize(("name", "mode"), [("a.txz", "w:xz"), ("a.tbz2", "w:bz2")])
def test_short_suffixes_of_tar(tmp_path, name, mode):
    with tarfile.open(tmp_path / name, mode) as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))
    assert list(ss.open(tmp_path)) == [{"__key__": "a", "txt": b""}]


@CODECS
def test_a_damaged_file_is_named_or_left_out_whole(tmp_path, suffix, module):
    data = module.compress(text_of(ROWS))
    write(tmp_path / f"0.txt.{suffix}", data)
    write(tmp_path / f"1.txt.{suffix}", flipped(data, len(data) // 2))
    with pytest.raises(ss.BadFileError, match=r"1\.txt.*damaged"):
        ss.open(tmp_path)
    with pytest.warns(ss.ShardstreamWarning, match="whole file"):
        assert list(ss.open(tmp_path, on_bad="skip")) == ROWS


def test_a_bomb_of_blank_lines_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_SURELY_AFFORDABLE", 1 << 20)
    with pytest.raises(ss.BadFileError, match="bomb"):
        ss.open(write(tmp_path / "a.jsonl.bz2", bz2.compress(b"\n" * (8 << 20))))


@pytest.mark.parametrize("name", ["{}.parquet.{}", "{}.{}.parquet"])
@pytest.mark.parametrize("codec", ["gzip", "gz", "zstd", "snappy", "lz4", "brotli"])
def test_parquet_named_after_its_codec(tmp_path, name, codec):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for number, stem in enumerate("ab"):
        path = tmp_path / name.format(stem, codec)
        pq.write_table(
            pa.table({"id": [number]}), path, compression={"gz": "gzip"}.get(codec, codec)
        )
    assert list(ss.open(tmp_path)) == [{"id": 0}, {"id": 1}]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ss.BadFileError, match=path.name):
        ss.open(tmp_path)
