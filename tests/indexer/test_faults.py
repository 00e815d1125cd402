"""Faults of disks and processes. Each is real, and is met by a process of its own."""

import gzip
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zstandard

from shardstream.errors import BadRecordError, ShardstreamWarning, StaleManifestError
from shardstream.formats.text import Text
from shardstream.indexer.build import index, open_manifest
from shardstream.storage.cache import Cache
from tests.support.corpora import flipped, read_all, scans, write, write_corpus, write_lines
from tests.support.leaks import no_leaks
from tests.support.scripts import output, run
from tests.support.tfrecord import frame


def read_only(path):
    return f"mount --bind {path} {path} && mount -o remount,bind,ro {path}"


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_an_interrupted_index_keeps_the_old_manifest_and_the_files_it_finished(
    tmp_path, cache, name
):
    write_corpus(tmp_path, files=1)
    old = Path(index(tmp_path).path).read_bytes()
    rows = write_corpus(tmp_path, files=6)
    before = files_in(tmp_path)
    script = f"""
        from shardstream.indexer.journal import Journal
        from shardstream.indexer.parallel_scan import _ParallelScan

        add, drive = Journal.add, _ParallelScan.drive
        def add_then_signal(journal, files):
            add(journal, files)
            if len(journal) == 2:
                os.kill(os.getpid(), signal.{name})
        def drive_two(run, files):
            while files[0].path[-5] > "1" and not run._stopped:
                os.sched_yield()
            drive(run, files)
        Journal.add, _ParallelScan.drive = add_then_signal, drive_two
        signal.signal(signal.SIGINT, signal.default_int_handler)
        index(".", workers=1)
    """
    done = run(tmp_path, script)
    assert done.returncode == -getattr(signal, name)
    assert done.stderr.count("Traceback") == (name == "SIGINT")
    assert (files_in(tmp_path), (tmp_path / "shardstream.manifest").read_bytes()) == (before, old)
    [journal] = cache.rglob("*.journal")
    journal.write_bytes(journal.read_bytes() + journal.read_bytes()[:50])
    with scans() as scanned:
        assert read_all(index(tmp_path)) == rows
    assert (scanned, files_in(cache)) == ([4], [])


@pytest.mark.parametrize("work", ['index(".")', 'read(".")'])
def test_a_kill_while_writing_or_caching_leaves_no_partial_file(tmp_path, cache, work):
    rows = write_corpus(tmp_path, suffix=".txt.gz")
    open_manifest(tmp_path)
    before = files_in(tmp_path)
    script = f"""
        from shardstream.storage.atomic import TempFile
        TempFile.publish = lambda draft: os.kill(os.getpid(), signal.SIGKILL)
        {work}
    """
    assert run(tmp_path, script).returncode == -signal.SIGKILL
    assert files_in(tmp_path) == before
    assert Cache.configured().contents().shards == 0
    assert read_all(index(tmp_path)) == rows


def test_a_full_disk_keeps_the_old_manifest(tmp_path):
    write_lines(tmp_path / "a.txt", ["a"])
    write_lines(tmp_path / "b.txt", [""] * 100_000)
    (tmp_path / "disk").mkdir()
    script = """
        outcome(index, "a.txt", "disk/all.manifest")
        outcome(index, "*.txt", "disk/all.manifest")
        outcome(read, "disk/all.manifest")
        print(*os.listdir("disk"))
    """
    first, failure, *rest = output(tmp_path, script, "mount -t tmpfs -o size=64k none disk")
    assert (first, rest) == ("1", ["1", "all.manifest"])
    assert "StorageError The manifest" in failure
    assert "No space left" in failure


def test_the_cache_never_fills_a_small_disk_and_says_when_it_is_full(tmp_path, cache):
    write_corpus(tmp_path, files=80, count=1000, suffix=".txt.zst")
    index(tmp_path)
    script = f"""
        reader, least = Reader(open_manifest(".")), 1 << 20
        for start in range(0, 80_000, 1000):
            reader.read(np.arange(start, start + 1000))
            least = min(least, shutil.disk_usage("{cache}").free)
        print(least > 100_000)
        del reader
        shutil.rmtree(next(os.scandir("{cache}")))
        with open("{cache}/other", "wb") as file:
            file.write(bytes(4_100_000))
        outcome(read, ".")
    """
    roomy, failure = output(tmp_path, script, f"mount -t tmpfs -o size=4m none {cache}")
    assert roomy == "True"
    assert "nearly full. Set SHARDSTREAM_CACHE" in failure


def test_a_read_only_corpus_is_indexed_into_the_cache(tmp_path):
    write_corpus(tmp_path / "data")
    script = 'outcome(index, "data"); outcome(read, "data"); outcome(index, "data", "data/x")'
    *counts, failure = output(tmp_path, script, read_only("data"))
    assert counts == ["600", "600"]
    assert "data/x cannot be written: Read-only" in failure


def test_a_read_only_cache_is_done_without_or_named(tmp_path, cache):
    write_corpus(tmp_path / "plain")
    write_corpus(tmp_path / "packed", suffix=".txt.gz")
    script = """
        for name in ("plain", "packed"):
            outcome(read, name), outcome(index, name), outcome(read, name)
    """
    found = output(tmp_path, script, read_only(cache))
    assert [line == "600" for line in found] == [False, True, True, False, True, False]
    assert all("Set SHARDSTREAM_CACHE" in line for line in found if line != "600")


def test_of_several_indexers_one_scans(tmp_path):
    rows = write_corpus(tmp_path, files=50)
    with scans() as scanned, no_leaks(), ThreadPoolExecutor(4) as threads:
        digests = {manifest.digest for manifest in threads.map(index, [tmp_path] * 4)}
    assert (scanned, len(digests)) == ([50], 1)
    (tmp_path / "shardstream.manifest").unlink()
    with ThreadPoolExecutor(2) as threads:
        scripts = [
            f'os.environ["SHARDSTREAM_CACHE"] += "/{n}"; outcome(index, ".")' for n in (1, 2)
        ]
        assert list(threads.map(output, [tmp_path] * 2, scripts)) == [["10000"]] * 2
    assert read_all(open_manifest(tmp_path / "shardstream.manifest")) == rows


def test_20_000_files_with_256_descriptors(tmp_path):
    for number in range(20_000):
        (tmp_path / f"{number}.txt").write_bytes(b"line\n")
    script = 'resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); outcome(read, ".")'
    assert output(tmp_path, script) == ["20000"]


def test_huge_records_and_bombs_are_refused_in_2_gb(tmp_path):
    with write(tmp_path / "line.txt", b"a" * 5000).open("ab") as file:
        file.truncate(5 << 30)
    write(tmp_path / "bomb.txt.gz", gzip.compress(b"a" * (1 << 24)) * 640)
    write(tmp_path / "bomb.jsonl.zst", zstandard.compress(b'"' + b"a" * (1 << 24)) * 640)
    write(tmp_path / "lines.txt.zst", zstandard.compress(b"\n" * (1 << 24)) * 640)
    window = zstandard.ZstdCompressionParameters(window_log=31)
    long = zstandard.ZstdCompressor(compression_params=window).compressobj()
    write(tmp_path / "long.txt.zst", long.compress(b"a\n") + long.flush())
    script = """
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        for name in ("line.txt", "bomb.txt.gz", "bomb.jsonl.zst", "lines.txt.zst", "long.txt.zst"):
            outcome(lambda: index(name, workers=2))
    """
    *records, lines, window = output(tmp_path, script)
    assert ["max_record_bytes=" in line for line in records] == [True] * 3
    assert "decompression bomb" in lines
    assert "not enough memory" in window


def test_a_flipped_byte_in_a_tfrecord_is_named_or_skipped(tmp_path):
    frames = [frame({"id": number}) for number in range(5)]
    for at in range(len(frames[2])):
        data = b"".join([*frames[:2], flipped(frames[2], at), *frames[3:]])
        path = write(tmp_path / f"{at}.tfrecord", data)
        with pytest.raises(BadRecordError, match=f"record 2, at byte {2 * len(frames[0])}"):
            open_manifest(path)
        with pytest.warns(ShardstreamWarning):
            assert read_all(open_manifest(path, on_bad="skip")) == [{"id": n} for n in (0, 1, 3, 4)]


def test_a_file_that_is_cut_under_the_indexer_is_named(tmp_path):
    write(tmp_path / "a.txt", b"a line\n" * 2_000_000)
    script = """
        from shardstream.formats.text import Text

        def cut_then_scan(*arguments, scan=Text.scan):
            writer = threading.Thread(target=os.truncate, args=("a.txt", 10))
            writer.start()
            writer.join(2)  # It may have to wait for the scan.
            return scan(*arguments)
        Text.scan = cut_then_scan
        outcome(index, "a.txt")
    """
    [failure] = output(tmp_path, script)
    assert "a.txt changed while it was being indexed" in failure


def test_a_file_that_is_edited_under_the_indexer_is_named(tmp_path, monkeypatch):
    path, scan = write_lines(tmp_path / "a.txt", ["a" * 300_000]), Text.scan
    monkeypatch.setattr(Text, "scan", lambda *arguments: os.utime(path, (1, 1)) or scan(*arguments))
    with pytest.raises(StaleManifestError, match="while it was being indexed"):
        index(path)
