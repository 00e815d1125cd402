"""Escapes, and quote marks in TSV files."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss
from shardstream.errors import BadRecordError, ShardstreamWarning, UsageError
from shardstream.export.copies import export
from shardstream.indexer.build import open_manifest

pytestmark = pytest.mark.filterwarnings(
    "error::shardstream.errors.ShardstreamWarning", "ignore:.*defaults="
)

GOLDEN = Path(__file__).parents[1] / "golden/csv"
# Spark 4.3.0 wrote spark.csv from these rows, with
# spark.createDataFrame(ROWS, "id long, text string, ok boolean").write.csv(path, header=True)
TEXTS = [
    *('say "hi", then go', "C:\\temp\\new", "C:\\a,b\\", "ends\\", "\\\\server\\share"),
    *("\\\\server, share", '5"', '"', '""', 'a\\"b', 'line\nbreak "x"', '{"k": "v\\n"}', "\\"),
    *("plain", None, ""),
]
ROWS = [
    {"id": n, "text": text or None, "ok": None if n % 5 == 4 else n % 2 == 0}
    for n, text in enumerate(TEXTS)
]


@pytest.fixture
def put(tmp_path):
    def put(text, name="a.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return put


def texts(source, **options):
    return [row["text"] for row in ss.open(source, **options)]


@pytest.mark.parametrize("delimiter", ",\t")
def test_what_spark_writes(put, delimiter):
    path = put((GOLDEN / "spark.csv").read_text().replace(",", delimiter))
    with pytest.raises(BadRecordError, match="escape="):
        ss.open(path)
    rows = [row | {"text": row["text"] and row["text"].replace(",", delimiter)} for row in ROWS]
    assert repr(list(ss.open(path, escape="\\", booleans=True))) == repr(rows)


@pytest.mark.parametrize("mode", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE])
@pytest.mark.parametrize("escape", "\\^")
@pytest.mark.parametrize("delimiter", ",\t")
def test_what_python_escapes(tmp_path, mode, escape, delimiter):
    cells = [text.replace("\\", escape) for text in filter(None, TEXTS)]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        options = {"quoting": mode, "escapechar": escape, "delimiter": delimiter}
        csv.writer(file, doublequote=False, **options).writerows(
            [['"n"', "text"], *enumerate(cells)]
        )
    assert list(ss.open(tmp_path, escape=escape)) == [
        {'"n"': n, "text": cell} for n, cell in enumerate(cells)
    ]


def test_doubled_escapes_outside_quotes_are_not_guessed(put):
    path = put("n,text\n1,a\\\\b\n")
    with pytest.warns(ShardstreamWarning, match="Record 0.*escape_unquoted="):
        ss.open(path, escape="\\")
    assert texts(path, escape="\\", escape_unquoted=False) == ["a\\\\b"]
    assert texts(path, escape="\\", escape_unquoted=True) == ["a\\b"]


@pytest.mark.parametrize(
    ("rows", "plain", "escaped"),
    [
        ('say \\"hi\\"\n', ['say \\"hi\\"'], ['say "hi"']),
        ('"one\\"\ntwo"\n', ["one\\", 'two"'], ['one"\ntwo']),
    ],
)
def test_escapes_that_also_make_sense_as_text_warn(put, rows, plain, escaped):
    path = put("text\n" + rows)
    with pytest.warns(ShardstreamWarning, match="Record 0.*escape="):
        ss.open(path)
    assert (texts(path, escape=""), texts(path, escape="\\")) == (plain, escaped)


def test_an_escaped_quote_before_a_delimiter_names_escape(put):
    with pytest.raises(BadRecordError, match=r"has 3.*escape="):
        ss.open(put('n,text\n1,"5\\", or so"\n'))


@pytest.mark.parametrize("mode", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ",\t")
def test_backslashes_in_an_ordinary_file_are_text(tmp_path, mode, delimiter):
    cells = [*filter(None, TEXTS), '{"a": "say \\"hi\\", then"}', 'na\\"ive']
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file, quoting=mode, delimiter=delimiter).writerows(
            [["n", "text"], *enumerate(cells)]
        )
    assert texts(tmp_path) == cells


@pytest.mark.parametrize(
    "options", [{"escape": "ab"}, {"escape": ":", "delimiter": ":"}, {"escape_unquoted": True}]
)
def test_wrong_escapes_are_named(put, options):
    with pytest.raises(UsageError, match=f"{next(iter(options))}="):
        ss.open(put("a\n"), **options)


LATE = {
    "closed two rows on": ['"an opening', "plain", 'a closing"'],
    "closed many shards on": ['"an opening', *["plain words " * 9] * 3000, 'a closing"'],
    "never closed": ['"an opening', *["plain words " * 9] * 3000],
    "closed within its cell": ['"Stop," she said.', "plain"],
}


@pytest.mark.parametrize("last_column", [True, False])
@pytest.mark.parametrize("way", LATE)
def test_a_late_quote_in_a_tsv_swallows_no_row(put, monkeypatch, way, last_column):
    monkeypatch.setattr("shardstream.indexer.scan.SHARD_BYTES", 1 << 15)
    monkeypatch.setattr("shardstream.indexer.scan.SEGMENT_BYTES", 1 << 17)
    cells = ["plain words " * 90] * 1100 + LATE[way]
    rows = [("id", "text"), *enumerate(cells)]
    path = put("".join(f"{a}\t{b}\n" if last_column else f"{b}\t{a}\n" for a, b in rows), "a.tsv")
    with pytest.warns(ShardstreamWarning, match="Record 1,100,.*quoting=False"):
        assert texts(ss.index(path.parent, workers=2)) == cells
    assert texts(path, quoting=False) == cells


def test_late_cells_that_are_quoted_properly_stay_so(put):
    plain = "0\t" + "plain words " * 90 + "\n"
    path = put("id\ttext\n" + plain * 1100 + '1\t"two\nlines"\n2\t"a ""b"""\n3\t"a\tb"\n', "a.tsv")
    assert texts(path)[1100:] == ["two\nlines", 'a "b"', "a\tb"]


def test_rows_joined_in_a_tsv_that_does_use_quotes_warn(put):
    path = put('id\ttext\n0\t"two\nlines"\n1\t"an opening\n2\ta closing"\n', "a.tsv")
    with pytest.warns(ShardstreamWarning, match="Record 1,.*quoting=True"):
        ss.open(path)
    assert len(ss.open(path, quoting=True)) == 2


def test_an_exported_part_keeps_options_and_guesses(put, tmp_path):
    path = put('Notes,,\nid,text,ok\n1,\\"hi\\",true\n,a\\\\b,FALSE\n')
    export(open_manifest(path, escape="\\", booleans=True), np.array([1]), tmp_path / "out")
    assert repr(list(ss.open(tmp_path / "out"))) == repr(
        [{"id": None, "text": "a\\b", "ok": False}]
    )


def test_a_released_manifest_keeps_its_records_and_fields(tmp_path):
    # Made by the released version's ss.index(["details.csv", "quoted.tsv"], "released.manifest").
    path = shutil.copytree(GOLDEN / "released", tmp_path / "in") / "released.manifest"
    cells = ["true", "false", 'a "b" \\', "two\nlines"]
    assert list(ss.open(path)) == [{"id": n, "ok": cell} for n, cell in enumerate(cells, 1)]
    export(open_manifest(path), np.array([2]), tmp_path / "quoted")
    assert list(ss.open(tmp_path / "quoted")) == [{"id": 3, "ok": cells[2]}]
    with pytest.raises(UsageError, match=r"details\.csv.*skip_lines="):
        export(open_manifest(path), np.array([1]), tmp_path / "details")


def test_the_options_on_the_command_line(put):
    path = put('text,ok\n"a \\"b\\"",True\n')
    command = [sys.executable, "-m", "shardstream", "head", path]
    assert "--option escape=" in subprocess.run(command, capture_output=True, text=True).stderr
    shown = subprocess.check_output([*command, "-O", "escape=\\", "-O", "booleans=true"])
    assert json.loads(shown) == {"text": 'a "b"', "ok": True}
