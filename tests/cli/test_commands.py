import gzip
import json
import subprocess
import sys
from dataclasses import fields
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zstandard

import shardstream as ss
from shardstream import formats
from shardstream.cli import messages
from tests.support.corpora import flipped, overwrite_unnoticed, write, write_jsonl
from tests.support.servers import s3, web  # noqa: F401
from tests.support.tfrecord import write_tfrecord


def lines_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_installed_script_tells_its_version():
    script = Path(sys.executable).with_name("shardstream")
    assert subprocess.check_output([script, "--version"]).split()[1] == ss.__version__.encode()


@pytest.mark.parametrize("name", ["index", "info", "head", "split", "verify", "convert", "cache"])
def test_help_has_an_example(shell, name):
    assert f"Example:\n    shardstream {name} " in shell(name, "--help").stdout


def test_index_scans_only_what_is_new_and_names_what_it_passes_over(shell, records, tmp_path):
    size = sum(path.stat().st_size for path in Path("corpus").iterdir())
    facts = shell.json("index", "corpus")
    assert [facts[key] for key in ("records", "files", "bytes", "bad_records")] == [300, 2, size, 0]
    assert facts["manifest"] == str(tmp_path / "corpus" / "shardstream.manifest")

    write_jsonl(Path("corpus/c.jsonl"), records * 3)
    write(Path("corpus/README.md"), b"About")
    done = shell("index", "corpus", "--workers", "1")
    assert done.stdout.split()[:2] == ["records", "1,200"]
    assert done.stderr.splitlines() == [
        "Scanning 1 of 3 files.",
        "Passed over, as hidden or not data: README.md.",
    ]


def test_index_takes_sources_in_their_order(shell, records):
    shell("index", "corpus/b.jsonl.gz", "corpus/a.*", "-o", "my.manifest")
    assert list(ss.open("my.manifest")) == records[200:] + records[:200]


def test_a_bad_record_stops_it_or_is_reported(shell):
    write(Path("a.jsonl"), b'{"a": 1}\n{oops\n{"a": 2}\n')
    done = shell("index", "a.jsonl", "--json", status=1)
    assert "a.jsonl: record 1, at byte 9" in done.stderr
    assert not done.stdout

    done = shell("index", "a.jsonl", "--on-bad", "skip", "--json")
    assert [lines_of(done)[0][key] for key in ("records", "bad_records")] == [2, 1]
    assert "Warning: Left out 1 bad record:\n" in done.stderr


def test_index_gives_the_warnings_of_the_survey(shell):
    write(Path("a.csv"), b"n\n1\n2\nn/a\n")
    assert "record 2 has 'n/a'" in shell("index", "a.csv").stderr


def test_options_reach_the_format(shell):
    write(Path("table"), "x\ty\né\tNaN\n".encode("latin-1"))
    options = "-O", r"delimiter=\t", "-O", 'null_values=["NaN"]', "-O", "quoting=False"
    assert "--encoding" in shell("head", "table", "--format", "CSV", *options, status=1).stderr
    done = shell("head", "table", "--format", "csv", "--encoding", "latin-1", *options)
    assert lines_of(done) == [{"x": "é", "y": None}]


@pytest.mark.parametrize("cell", ["NaN", "null", "-999", "False"])
def test_a_null_value_that_looks_like_json_is_text(shell, cell):
    write(Path("a.csv"), f"n\n1\n{cell}\n".encode())
    assert lines_of(shell("head", "a.csv", "-O", f"null_values={cell}")) == [{"n": 1}, {"n": None}]


def test_every_option_of_a_format_has_a_spelling(capsys):
    own_flags = {"record_path": "--record-path"}
    for name in formats.NAMES:
        given = {"dtype": "u1", "length": 1} if name == "bin" else {}
        for option in fields(formats.create(name, given)):
            messages.say(f"Give {option.name}=1.")
            spelling = own_flags.get(option.name, f"--option {option.name}=VALUE")
            assert spelling in capsys.readouterr().err


def test_info_describes_the_fields(shell, records):
    described = shell.json("info", "corpus")["fields"]
    assert described["id"] == {"dtype": "int64", "shape": [], "nullable": False}
    sizes = [len(record["tokens"]) for record in records]
    bounds = [(0, 0), (1, 1), (2, 3), (4, 7), (8, 15), (16, 19)]
    assert described["tokens"]["lengths"] == {
        "shortest": 0,
        "longest": 19,
        "total": sum(sizes),
        "histogram": [
            {"from": low, "to": high, "count": sum(low <= size <= high for size in sizes)}
            for low, high in bounds
        ],
    }
    rows = [line.split() for line in shell("info", "corpus").stdout.splitlines()]
    assert ["tokens", "int64[?]"] in rows
    assert ["8", "-", "15", "120", "#" * 40] in rows
    assert sorted(path.name for path in Path("corpus").iterdir()) == ["a.jsonl", "b.jsonl.gz"]


@pytest.mark.parametrize(("size", "world", "drop"), [(7, 1, False), (7, 3, True), (6, 7, False)])
def test_info_gives_the_steps_that_a_loader_takes(shell, records, size, world, drop):
    flags = [f"--batch-size={size}", f"--world-size={world}", *["--drop-last"] * drop]
    ds = ss.open("corpus", fields=["id"]).batch(size, drop_last=drop)
    steps = sum(1 for _ in ss.Loader(ds, workers=0, rank=world - 1, world_size=world))
    assert shell.json("info", "corpus", *flags)["steps_per_epoch"] == steps


def test_an_empty_file_is_an_empty_corpus(shell):
    write(Path("a.jsonl"), b"")
    assert "steps per epoch  0" in shell("info", "a.jsonl", "--batch-size", "2").stdout
    assert shell("head", "a.jsonl").stdout == ""


def test_head_gives_the_first_elements(shell, records):
    assert lines_of(shell("head", "corpus")) == records[:10]
    assert lines_of(shell("head", "corpus", "-n", "9" * 30)) == records
    assert shell.json("head", "corpus", "-n1", "--field", "id") == {"elements": [{"id": 0}]}


def test_head_writes_json_as_python_does(shell):
    values = [float("nan"), float("-inf"), 2**70, None, {"a": [1, "b"]}, "\ud800"]
    write_jsonl(Path("a.jsonl"), values)
    assert shell("head", "a.jsonl").stdout == Path("a.jsonl").read_text()


def test_head_writes_arrays_bytes_and_odd_keys(shell):
    row = np.zeros(1, [("at", "M8[ns]"), ("xy", "f2", 2), ("z", "c8"), ("name", "S2")])
    np.save("a.npy", row)
    assert lines_of(shell("head", "a.npy")) == [
        {"at": "1970-01-01T00:00:00.000000000", "xy": [0, 0], "z": "0j", "name": ""}
    ]
    write_tfrecord("a.tfrecord", [{"ids": [1, 2], "x": 0.5, "data": b"caf\xc3\xa9\xff"}])
    assert lines_of(shell("head", "a.tfrecord")) == [{"ids": [1, 2], "x": 0.5, "data": r"café\xff"}]
    write(Path("a.msgpack"), msgpack.packb({1: b"one", b"two": [2]}))
    assert lines_of(shell("head", "a.msgpack")) == [{"1": "one", "two": [2]}]


def test_head_writes_times_and_decimals(shell):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = {"day": date(2020, 1, 2), "at": datetime(2020, 1, 2, 3, tzinfo=UTC), "n": Decimal("1.10")}
    pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    assert lines_of(shell("head", "a.parquet")) == [
        {"day": "2020-01-02", "at": "2020-01-02T03:00:00+00:00", "n": "1.10"}
    ]


def test_verify_lists_what_differs(shell, records, tmp_path):
    assert "`shardstream index`" in shell("verify", "corpus", status=2).stderr
    shell("index", "corpus")
    assert shell.json("verify", "corpus")["differences"] == []

    changed = tmp_path / "corpus" / "a.jsonl"
    changed.write_bytes(flipped(changed.read_bytes(), 7))
    Path("corpus/b.jsonl.gz").rename("corpus/c.jsonl.gz")
    found = shell.json("verify", "corpus", status=1)["differences"]
    assert [Path(one["path"]).name for one in found] == ["a.jsonl", "b.jsonl.gz", "c.jsonl.gz"]
    done = shell("verify", "corpus", status=1)
    assert done.stdout.startswith(f"{changed} ")
    assert "`shardstream index`" in done.stderr


@pytest.mark.parametrize("source", ["corpus", "corpus/a.jsonl", "corpus/shardstream.manifest"])
def test_verifys_advice_mends_a_change_that_kept_size_and_time(shell, source):
    path = write(Path("corpus/a.jsonl"), b"1\n2\n")
    ss.index("corpus")
    ss.index(path)
    overwrite_unnoticed(path, b"123\n")
    assert "`shardstream index --rescan`" in shell("verify", source, status=1).stderr
    assert shell.json("index", source, "--rescan")["records"] == 1
    assert shell.json("verify", source)["differences"] == []
    assert list(ss.open(source)) == [123]


def test_convert_keeps_every_byte(shell, records):
    assert shell.json("convert", "corpus", "-o", "seekable")["records"] == 300
    with zstandard.open("seekable/b.jsonl.zst") as file:
        assert file.read() == gzip.decompress(Path("corpus/b.jsonl.gz").read_bytes())
    assert list(ss.open("seekable")) == records
    assert shell.json("convert", "corpus", "-o", "corpus.zst/")["files"] == 2
    assert "twice" in shell("convert", "corpus", "-o", "corpus/seekable", status=2).stderr


def test_convert_says_what_it_needs_and_that_it_keeps_the_format(shell):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"n": [1]}), "a.parquet")
    missing = shell("convert", "a.parquet", status=2).stderr
    assert "-o DIR is missing. The copy goes in this new or empty folder." in missing
    refused = shell("convert", "a.parquet", "-o", "copy", status=2).stderr
    assert "keeps a corpus's format" in refused
    assert "Parquet can already be read from any row group" in refused
    assert not Path("copy").exists()


def test_cache_shows_and_clears(shell, records, cache):
    assert list(ss.open("corpus")) == records
    facts = shell.json("cache")
    assert (facts["folder"], facts["manifests"], facts["shards"]) == (str(cache), 1, 1)
    facts = shell.json("cache", "--clear")
    assert (facts["manifests"], facts["shards"], facts["shard_bytes"]) == (0, 0, 0)


@pytest.mark.parametrize("server", ["web", "s3"])
def test_remote_files(shell, request, server):
    site = request.getfixturevalue(server)
    write_jsonl(site.folder / "a.jsonl", range(10))
    options = site.storage_options
    if server == "web":
        site.password, options = "sesame", {"headers": {"Authorization": "sesame"}}
        shell("info", f"{site.url}/a.jsonl", status=1)
    flags = [f"--storage-option={key}={json.dumps(value)}" for key, value in options.items()]
    shell("split", f"{site.url}/a.jsonl", "a=7", "b=3", "--no-shuffle", "-o", "parts", *flags)
    assert lines_of(shell("head", "parts/b.manifest", *flags)) == [7, 8, 9]
