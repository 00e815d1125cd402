import io
import subprocess
import sys
import tarfile
import warnings
from contextlib import suppress
from dataclasses import fields

import numpy as np
import pytest

import shardstream as ss
from shardstream import formats
from shardstream.errors import UsageError
from shardstream.formats import example_encoder


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("x-train.tfrecord-00000-of-00010", "tfrecord"),
        ("data_tfrecord-00000-of-00012", "tfrecord"),
        ("val.record-00000-of-00010", "tfrecord"),
        ("train00-2071.tfrec", "tfrecord"),
        ("c4-train.00000-of-01024.json", "jsonl"),
        ("events.NDJSON", "jsonl"),
        ("Export.TSV", "csv"),
        ("train.csv-00001-of-00005", "csv"),
        ("part.snappy.parquet", "parquet"),
        ("shard.tgz", "tar"),
        ("my.json.txt", "text"),
        ("train-00000-of-01024", None),
        ("read_csv", None),
        ("a.csv/notes", None),
        ("train.de", None),
    ],
)
def test_names(name, format):
    assert formats.by_name(name) == format


def signed_files():
    array, archive = io.BytesIO(), io.BytesIO()
    np.save(array, [1])
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))
    return {
        "npy": array.getvalue(),
        "tar": archive.getvalue(),
        "tfrecord": example_encoder.encode([{"a": 1}]),
    }


@pytest.mark.parametrize("format", ["npy", "tar", "tfrecord"])
def test_a_signature_outweighs_the_name(format):
    assert formats.detect("data.txt", signed_files()[format]) == format


@pytest.mark.parametrize(
    ("name", "head", "format"),
    [
        ("setup.py", b"import os\n\x0c\n", "text"),
        ("train.de", "Grüße\n".encode("latin-1"), "text"),
        ("notes", "hello\n".encode("utf-16"), "text"),
        ("run.log", b"\x1b[31mred\x1b[0m\n", "text"),
        ("golf", b"PAR1 is rare\n", "text"),
        ("table.csv", b"a,b\n", "csv"),
        ("tokens.npy", b"\1\0\2\0", "npy"),
        ("photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", None),
        ("empty", b"", None),
    ],
)
def test_files_without_a_signature(name, head, format):
    assert formats.detect(name, head) == format


@pytest.mark.parametrize("name", formats.NAMES)
def test_every_format_can_be_made(name):
    options = {"dtype": "uint16", "length": 4} if name == "bin" else {}
    assert formats.create(name, options).name == name


def test_wrong_names_list_the_right_ones():
    with pytest.raises(UsageError, match=r"no format 'xml'.*jsonl"):
        formats.create("xml", {})
    with pytest.raises(UsageError, match=r"A \.tsv file is 'csv'"):
        formats.create("tsv", {})
    with pytest.raises(UsageError, match=r"no option 'sep'.*delimiter"):
        formats.create("csv", {"sep": ";"})


@pytest.mark.parametrize("name", formats.NAMES)
def test_every_option_is_taken_or_refused_by_name(tmp_path, name):
    needed = {"dtype": "uint8", "length": 1} if name == "bin" else {}
    path = tmp_path / "a"
    path.write_bytes(b"1\n2\n")
    for option in fields(formats.create(name, needed)):
        for value in ["1GB", 10**30, -1, 1.5, [1], {"a": 1}, b"no"]:
            if value != "1GB" or option.name not in (
                "null_values",
                "as_text",
                "names",
                "record_path",
            ):
                with pytest.raises(UsageError, match=f"{option.name}="):
                    ss.open(path, format=name, **needed | {option.name: value})
        for value in [0, 2**63 - 1, True, None, ""]:
            with suppress(ss.ShardstreamError), warnings.catch_warnings(action="ignore"):
                ds = ss.open(path, format=name, **needed | {option.name: value})
                assert len(list(ds)) == len(ds)


def test_options_become_plain_values():
    given = {"null_values": "NA", "skip_lines": np.int64(2), "quoting": np.True_}
    plain = {"null_values": ("NA",), "skip_lines": 2, "quoting": True}
    assert repr(formats.create("csv", given)) == repr(formats.create("csv", plain))
    given = {"dtype": np.dtype("<u2"), "length": np.int8(4)}
    assert formats.create("bin", given).stored_options == {"dtype": "<u2", "length": 4, "step": 4}


def test_only_parquet_needs_pyarrow():
    program = """
import sys
sys.modules["pyarrow"] = None
from shardstream import formats
print(formats.detect("x", b"\\0\\1\\2"), formats.detect("x", b"PAR1\\x15\\0"))
formats.create("parquet", {})
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "None parquet\n"
    assert 'MissingExtraError: Parquet needs pyarrow: pip install "shardstream[' in done.stderr
