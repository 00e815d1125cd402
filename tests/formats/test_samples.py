"""Public files of every format give their known counts, and what their reference libraries read."""

import csv
import gzip
import io
import itertools
import json
import tarfile

import msgpack
import numpy as np
import pyarrow.parquet as pq
import pytest
import zstandard

import shardstream as ss
from shardstream.errors import BadFileError
from tests.support import oracles, tfrecord

pytestmark = pytest.mark.filterwarnings("ignore::shardstream.errors.ShardstreamWarning")


def plain_bytes(path):
    if path.suffix == ".zst":
        return zstandard.ZstdDecompressor().stream_reader(path.read_bytes()).read()
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def lines(path):
    text = io.StringIO(plain_bytes(path).decode("utf-8-sig"), newline="\n")
    return [line.removesuffix("\n").removesuffix("\r") for line in text]


def check_text(path, ds):
    assert list(ds) == lines(path)


def check_jsonl(path, ds):
    assert list(ds) == list(map(json.loads, lines(path)))


def check_csv(path, ds):
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
    spelled = [{k: "" if v is None else str(v) for k, v in element.items()} for element in ds]
    assert spelled == rows


def check_msgpack(path, ds):
    assert list(ds) == list(msgpack.Unpacker(io.BytesIO(path.read_bytes()), strict_map_key=False))


def check_npy(path, ds):
    np.testing.assert_array_equal(np.array(list(ds)), np.load(path))


def check_parquet(path, ds):
    assert list(ds) == pq.read_table(path).to_pylist()


def check_tfrecord(path, ds):
    payloads = tfrecord.payloads(plain_bytes(path))
    oracles.check_features(list(ds), list(map(tfrecord.parse, payloads)))


def check_webdataset(path, ds):
    with tarfile.open(path) as tar:
        files = [(*m.name.split(".", 1), tar.extractfile(m).read()) for m in tar if m.isfile()]
    runs = itertools.groupby(files, lambda file: file[0])
    assert list(ds) == [{"__key__": key} | {f[1]: f[2] for f in run} for key, run in runs]


CHECKS = {name.removeprefix("check_"): f for name, f in globals().items() if "check_" in name}


@pytest.mark.parametrize("folder", CHECKS)
def test_counts_and_values(samples, folder):
    with (samples / "SOURCES.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        listed = [row for row in rows if row["file"].rpartition("/")[0] == folder]
    assert listed
    for row in listed:
        path = samples / row["file"]
        if row["expected_records"] == "refuse":
            with pytest.raises(BadFileError, match=path.name):
                ss.open(path)
            continue
        if folder == "tfrecord" and not row["notes"].startswith(("Example;", "SequenceExample;")):
            with pytest.raises(BadFileError, match="raw=True"):
                ss.open(path)
            ds = ss.open(path, raw=True)
            assert len(ds) == int(row["expected_records"])
            assert list(ds) == list(tfrecord.payloads(path.read_bytes()))
            continue
        ds = ss.open(path)
        assert len(ds) == int(row["expected_records"]), path.name
        CHECKS[folder](path, ds)
