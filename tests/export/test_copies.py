import gzip
import io
import json
import os
import tarfile
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from shardstream.blocks.columns import Objects
from shardstream.errors import StaleManifestError, UsageError
from shardstream.export.copies import convert, export
from shardstream.formats.encoders import encode
from shardstream.indexer.build import open_manifest
from shardstream.reading.reader import Reader
from tests.support.references import identical


def as_tar(rows):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for row in rows:
            info = tarfile.TarInfo(f"{row['n']}.txt")
            info.size = len(row["s"])
            tar.addfile(info, io.BytesIO(row["s"].encode()))
    return out.getvalue()


def as_npy(rows):
    out = io.BytesIO()
    np.save(out, np.asfortranarray([[row["n"], 1, 2] for row in rows], ">i2"))
    return out.getvalue()


def as_parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out, row_group_size=2)
    return out.getvalue()


MAKERS = {
    "txt": lambda rows: "\r\n".join(row["s"] for row in rows).encode("utf-8-sig"),
    "jsonl": lambda rows: "\n\n".join(map(json.dumps, rows)).encode(),
    "json": lambda rows: json.dumps(rows, indent=2).encode(),
    "csv": lambda rows: (
        "Title\n\nn;s\n" + "\n".join('{n};"{s}\n"'.format(**r) for r in rows)
    ).encode(),
    "tfrecord": lambda rows: encode(Objects(rows), "tfrecord"),
    "msgpack": lambda rows: encode(Objects(rows), "msgpack"),
    "tar": as_tar,
    "npy": as_npy,
    "bin": lambda rows: np.array([row["n"] for row in rows] + [0], ">i2").tobytes(),
    "parquet": as_parquet,
}


def corpus(folder, kind):
    """Three files of five records, of which the second is compressed."""
    for number, name in enumerate(["a/x", "b/x", "c"]):
        data = MAKERS[kind]([{"n": n, "s": f"s{n}"} for n in range(5 * number, 5 * number + 5)])
        path = folder / f"{name}.{kind}{'.gz' * (number == 1)}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(data) if number == 1 else data)
    options = {"dtype": ">i2", "length": 2, "step": 1} if kind == "bin" else {}
    return open_manifest(folder, **options)


def elements(manifest):
    return Reader(manifest).read(np.arange(len(manifest))).elements()


def unzstd(path):
    return zstandard.ZstdDecompressor().stream_reader(path.read_bytes()).read()


@pytest.mark.parametrize("kind", [kind for kind in MAKERS if kind != "parquet"])
def test_convert_keeps_every_byte(tmp_path, kind):
    source = corpus(tmp_path / "in", kind)
    assert identical(elements(convert(source, tmp_path / "out")), elements(source))
    assert identical(elements(open_manifest(tmp_path / "out")), elements(source))
    plain = gzip.decompress((tmp_path / f"in/b/x.{kind}.gz").read_bytes())
    assert unzstd(tmp_path / f"out/b/x.{kind}.zst") == plain


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("positions", [[0, 4, 6, 7, 14], [8]], ids=str)
def test_export_gives_the_chosen_records(tmp_path, kind, positions):
    source = corpus(tmp_path / "in", kind)
    expected = [elements(source)[position] for position in positions]
    assert identical(elements(export(source, np.array(positions), tmp_path / "out")), expected)
    assert identical(elements(open_manifest(tmp_path / "out")), expected)


def test_exported_records_and_headers_are_unchanged(tmp_path):
    export(corpus(tmp_path / "in", "csv"), np.array([1, 4, 10]), tmp_path / "out")
    assert (tmp_path / "out/a/x.csv").read_text() == 'Title\n\nn;s\n1;"s1\n"\n4;"s4\n"'


def test_a_column_of_text_stays_text_in_every_part(tmp_path):
    (tmp_path / "a.csv").write_text("code\nA7\n12\nB9\n")
    export(open_manifest(tmp_path / "a.csv"), np.array([1]), tmp_path / "out")
    assert elements(open_manifest(tmp_path / "out")) == [{"code": "12"}]


def test_quote_marks_that_are_text_stay_text_in_every_part(tmp_path):
    (tmp_path / "a.tsv").write_text('n\ttext\n1\t"Never closed\n2\t"Quoted"\n')
    export(open_manifest(tmp_path / "a.tsv"), np.array([1]), tmp_path / "out")
    assert elements(open_manifest(tmp_path / "out")) == [{"n": 2, "text": '"Quoted"'}]


def test_whole_files_are_exported_under_their_names(tmp_path):
    corpus(tmp_path / "in", "txt")
    export(open_manifest(tmp_path / "in", format="files"), np.array([1, 2]), tmp_path / "out")
    for name in "b/x.txt.gz", "c.txt":
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "in" / name).read_bytes()


def test_a_lists_order_its_encoding_and_its_bad_records(tmp_path):
    (tmp_path / "b.jsonl").write_bytes('"é"\nbad\n"b"\n'.encode("utf-16"))
    (tmp_path / "a.jsonl").write_bytes('"a"\n'.encode("utf-16"))
    paths = [tmp_path / "b.jsonl", tmp_path / "a.jsonl"]
    with warnings.catch_warnings(action="ignore"):
        source = open_manifest(paths, encoding="utf-16", on_bad="skip")
        convert(source, tmp_path / "whole")
        assert elements(open_manifest(tmp_path / "whole")) == ["é", "b", "a"]
        part = export(source, np.array([0, 2]), tmp_path / "part")
    assert (elements(part), part.bad_records) == (["é", "a"], 0)


def test_overlapping_shards_are_converted_once(tmp_path):
    np.arange(3_000_001, dtype=np.int32).tofile(tmp_path / "a.bin")
    convert(open_manifest(tmp_path / "a.bin", dtype="int32", length=9, step=7), tmp_path / "out")
    assert unzstd(tmp_path / "out/a.bin.zst") == (tmp_path / "a.bin").read_bytes()


def test_another_corpus_or_a_changed_input_is_refused(tmp_path):
    text = corpus(tmp_path / "text", "txt")
    convert(text, tmp_path / "out")
    assert len(convert(text, tmp_path / "out")) == 15
    with pytest.raises(UsageError, match="another corpus"):
        convert(corpus(tmp_path / "json", "jsonl"), tmp_path / "out")
    with pytest.raises(UsageError, match="holds the input"):
        convert(text, tmp_path / "text")
    path = tmp_path / "text" / "c.txt"
    path.write_bytes(path.read_bytes().replace(b"s", b"t"))
    with pytest.raises(StaleManifestError, match=r"c\.txt"):
        convert(text, tmp_path / "new")
    assert sorted(os.listdir(tmp_path)) == ["json", "out", "text"]
