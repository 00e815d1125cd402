import csv
import gzip
import io
import json

import numpy as np
import pytest
import zstandard

from shardstream.errors import BadFileError, BadRecordError, ShardstreamWarning
from shardstream.formats.text import Text
from shardstream.indexer.build import index, open_manifest
from shardstream.indexer.verify import verify
from shardstream.reading.reader import Reader
from tests.support import corpora
from tests.support.corpora import (
    SHARD,
    bgzf,
    counting_io,
    flipped,
    lines,
    read_all,
    shuffled_equals,
    slices_of,
    text_of,
    write,
    write_lines,
)
from tests.support.tfrecord import frame

small_shards = corpora.small_shards
pytestmark = pytest.mark.usefixtures("small_shards")

# Some are longer than a shard, and one is longer than a piece.
ROWS = [*lines(900), *lines(9, 1, 5 * SHARD), "x" * 20 * SHARD, *lines(900, 2)]


def as_csv(rows):
    """Every cell holds what looks like whole rows, to mislead a guess at where one begins."""
    records = [{"a": f"{row}\nx,y\nz,w\n", "b": "b"} for row in rows]
    writer = csv.DictWriter(text := io.StringIO(), ["a", "b"])
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode(), records


def as_tfrecord(rows):
    records = [{"a": frame(row.encode())} for row in rows]
    return b"".join(map(frame, records)), records


FORMS = {
    "txt": lambda rows: (text_of(rows)[:-1], rows),
    "jsonl": lambda rows: (text_of(f"{json.dumps(row)}\n" for row in rows), rows),
    "json": lambda rows: (json.dumps(rows, indent=1).encode(), rows),
    "csv": as_csv,
    "tfrecord": as_tfrecord,
}
PACKINGS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bgz": bgzf,
    ".zst": lambda data: b"".join(map(zstandard.compress, slices_of(data, 3 * SHARD + 1))),
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("form", FORMS)
def test_a_large_file_gives_its_records_on_any_number_of_workers(tmp_path, form, packing):
    data, expected = FORMS[form](ROWS)
    path = write(tmp_path / f"a.{form}{packing}", PACKINGS[packing](data))
    one, many = (index(path, tmp_path / f"{n}.manifest", workers=n) for n in (0, 5))
    assert one.digest == many.digest
    assert (many.nbytes, many.shard_count > 20) == (len(data), True)
    assert shuffled_equals(many, expected)
    assert verify(many).differences == []


@pytest.mark.parametrize("guess", [None, 1, 17])
def test_a_wrong_guess_at_a_record_changes_nothing(tmp_path, monkeypatch, guess):
    monkeypatch.setattr(Text, "resync", lambda *_: guess)
    assert shuffled_equals(open_manifest(write_lines(tmp_path / "a.txt", ROWS)), ROWS)


def test_bad_records_are_numbered_across_pieces_and_files(tmp_path):
    rows = [f"[{number}, {'0, ' * 30}0]" for number in range(2000)]
    bad = [700, 701, 1500, 1999]
    for number in bad:
        rows[number] = "[oops"
    for name in ("a.jsonl", "b.jsonl.gz"):
        write_lines(tmp_path / name, rows)
    with pytest.raises(BadRecordError) as failure:
        open_manifest(tmp_path)
    error = failure.value
    assert (error.path, error.record) == (str(tmp_path / "a.jsonl"), 700)
    assert error.offset == len(text_of(rows[:700]))
    with pytest.warns(ShardstreamWarning, match="8 bad records"):
        manifest = open_manifest(tmp_path, on_bad="skip")
    assert manifest.skipped.tolist() == bad + [2000 + number for number in bad]
    assert [problem.record for problem in manifest.problems()] == bad * 2
    good = [number for number in range(2000) if number not in bad] * 2
    found = read_all(manifest, origin=True)
    assert [row["value"][0] for row in found] == [row["__record__"] for row in found] == good
    raw = Reader(manifest).raw(np.arange(len(good)))
    assert raw == [text_of([rows[number]]) for number in good]


@pytest.mark.parametrize("suffix", [".txt", ".txt.gz"])
def test_a_record_over_the_limit_is_refused_by_number(tmp_path, suffix):
    path = write_lines(tmp_path / f"a{suffix}", ROWS)
    with pytest.raises(BadRecordError, match=r"record 909.*max_record_bytes"):
        open_manifest(path, max_record_bytes=19 * SHARD)
    assert len(open_manifest(path, max_record_bytes=20 * SHARD + 1)) == len(ROWS)


def test_runs_are_shards_or_lie_between_entry_points(tmp_path):
    rows = lines(3000)
    plain = open_manifest(write_lines(tmp_path / "a.txt", rows))
    assert plain.runs.tolist() == plain.shard_starts.tolist()
    assert open_manifest(write_lines(tmp_path / "a.txt.gz", rows)).runs.tolist() == [0, 3000]
    members = [gzip.compress(text_of(part)) for part in slices_of(rows, 1000)]
    joined = open_manifest(write(tmp_path / "b.txt.gz", b"".join(members)))
    assert joined.runs.tolist() == [0, 1000, 2000, 3000]


@pytest.mark.parametrize("size", [SHARD // 4, SHARD - 1, SHARD + 1])
def test_a_shard_of_a_seekable_file_costs_little_more_than_itself(tmp_path, size):
    rows = lines(3000)
    data = b"".join(map(zstandard.compress, slices_of(text_of(rows), size)))
    manifest = open_manifest(write(tmp_path / "a.txt.zst", data))
    with counting_io() as moved:
        for position in manifest.runs[-2::-1]:
            assert Reader(manifest).read([position]).elements() == [rows[position]]
    assert moved.decoded < 1.2 * manifest.nbytes


@pytest.mark.parametrize("packing", PACKINGS)
def test_tables_with_headers_and_overlaps(tmp_path, monkeypatch, packing):
    for module in ("npy", "windows"):
        monkeypatch.setattr(f"shardstream.formats.{module}.SHARD_BYTES", SHARD)
    values = np.arange(30_000, dtype="u2")
    np.save(npy := io.BytesIO(), values)
    path = write(tmp_path / f"a.npy{packing}", PACKINGS[packing](npy.getvalue()))
    assert shuffled_equals(open_manifest(path), values.tolist())
    path = write(tmp_path / f"a.bin{packing}", PACKINGS[packing](values.tobytes()))
    manifest = open_manifest(path, dtype="u2", length=101, step=100)
    with counting_io() as moved:
        windows = read_all(manifest)
    assert np.array_equal(windows, np.lib.stride_tricks.sliding_window_view(values, 101)[::100])
    assert moved.decoded < 1.3 * values.nbytes
    assert verify(manifest).differences == []


def test_compressed_parquet(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"a": ROWS}), file := io.BytesIO(), row_group_size=500)
    path = write(tmp_path / "a.parquet.gz", gzip.compress(file.getvalue()))
    assert shuffled_equals(open_manifest(path), [{"a": row} for row in ROWS])


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("encoding", ["utf-16", "UTF-16-LE", "latin-1", "utf-8-sig"])
def test_other_encodings(tmp_path, encoding, packing):
    data = text_of(ROWS).decode().encode(encoding)
    path = write(tmp_path / f"a.txt{packing}", PACKINGS[packing](data))
    assert shuffled_equals(open_manifest(path, encoding=encoding), ROWS)


@pytest.mark.parametrize("on_bad", ["error", "skip"])
@pytest.mark.parametrize("packing", [".gz", ".zst"])
def test_a_cut_archive_is_never_a_shorter_corpus(tmp_path, packing, on_bad):
    path = write(tmp_path / f"a.txt{packing}", PACKINGS[packing](text_of(ROWS))[:-20])
    with pytest.raises(BadFileError, match=f"a.txt{packing}: it is cut short"):
        open_manifest(path, on_bad=on_bad)


@pytest.mark.parametrize("alone", [False, True])
def test_a_damaged_archive_is_named_or_left_out_whole(tmp_path, alone):
    data = gzip.compress(text_of(map(json.dumps, ROWS)))
    write(tmp_path / "a.jsonl.gz", flipped(data, len(data) - 6))
    if not alone:
        write_lines(tmp_path / "b.jsonl", ["1"])
    with pytest.raises(BadFileError, match=r"a.jsonl.gz: its compressed data is damaged"):
        open_manifest(tmp_path)
    with pytest.warns(ShardstreamWarning, match=r"a.jsonl.gz.*whole file is left out"):
        assert read_all(open_manifest(tmp_path, on_bad="skip")) == ([] if alone else [1])


def test_empty_files_have_no_records(tmp_path):
    for name, rows in [("a.txt", []), ("b.txt", ["b"]), ("c.txt.gz", []), ("d.txt", ["d"])]:
        write_lines(tmp_path / name, rows)
    manifest = open_manifest(tmp_path)
    assert (manifest.file_starts.tolist(), manifest.runs.tolist()) == ([0, 0, 1, 1, 2], [0, 1, 2])
    assert Reader(manifest).locate(1) == (str(tmp_path / "d.txt"), 0)
    assert read_all(open_manifest(tmp_path / "a.txt")) == []
