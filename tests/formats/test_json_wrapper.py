"""JSON that is not one record to a line: wrapped records, and objects end to end."""

import gzip
import json
import lzma
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import shardstream as ss
from shardstream.formats.jsonl import JsonLines
from shardstream.indexer.build import open_manifest
from tests.support import corpora
from tests.support.corpora import SHARD, shuffled_equals, write
from tests.support.scanning import read_in_steps

small_shards = corpora.small_shards
pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")

ROWS = [{"id": n, "text": '}{ ],"data": [\\' * (n % 4), "tags": ["a", "b"]} for n in range(1500)]
OTHER = [{"data": [n], "note": '"data": [\\'} for n in range(3000)]
REPLY = {"before": OTHER, "result": {"long": "x" * 99_000, "items": ROWS, "n": 1}, "after": OTHER}


def dumped(path, *values, indent=None, between="\n"):
    text = between.join(json.dumps(value, indent=indent) for value in values)
    compress = {".gz": gzip.compress, ".xz": lzma.compress}.get(path.suffix, bytes)
    return write(path, compress(text.encode()))


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.jsonl.xz"])
def test_records_between_members_that_are_larger_than_any_record_may_be(tmp_path, name, indent):
    path = dumped(tmp_path / name, REPLY, indent=indent)
    manifest = open_manifest(path, record_path="result.items", max_record_bytes=SHARD)
    assert shuffled_equals(manifest, ROWS)


def test_the_wrapper_is_never_in_memory(tmp_path):
    text = b'{"a": [%s0], "data": [1, 2]}' % (b'"0123456789",' * 5_000_000)
    path = write(tmp_path / "a.json.gz", gzip.compress(text, 1))
    tracemalloc.start()
    try:
        assert list(ss.open(path, record_path="data")) == [1, 2]
        assert tracemalloc.get_traced_memory()[1] < len(text) / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("step", [1, 999])
@pytest.mark.parametrize(
    ("text", "path", "expected"),
    [
        ('\ufeff {"d\\u0061ta" : [ 1 , 2 ] }\r\n', "data", [1, 2]),
        ('{"a": {}, "a.b": [1]}', "a.b", [1]),
        ('{"a": {"b": []}}', "a.b", []),
        ('{"data": [1], "next": 2}\n\ufeff{"data": []}{"data": [2]}', "data", [1, 2]),
        ("[1, 2]\n[]\n[3]", "[]", [1, 2, 3]),
        ("[\n 1,\n 2\n]\n[\n 3\n]", ".", [[1, 2], [3]]),
        ("[1, 2]", ".", [[1, 2]]),
    ],
)
def test_paths(text, path, expected, step):
    assert read_in_steps(JsonLines(record_path=path), text.encode(), step, "a.json") == (
        expected,
        [],
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"rows": [1], "info": {}}', "nothing at record_path='data'.*array 'rows', the object"),
        ('{"data": [1]} {"error": 500}', "nothing at"),
        ('{"data": {"a": 1}}', "not an array"),
        ('{"data": [1], "data": [2]}', "twice"),
        ('[{"data": [1]}]', "holds an array"),
        ('{"data": [1]} x', "not JSON"),
        ('{"data": [1] "a": 1}', "expected ',' or '}'"),
        ("{'data': [1]}", "double quotes"),
    ],
)
def test_a_wrapper_that_does_not_fit_is_refused(tmp_path, text, cause):
    with pytest.raises(ss.BadFileError, match=rf"a\.json.*{cause}"):
        ss.open(write(tmp_path / "a.json", text.encode()), record_path="data", on_bad="skip")


@pytest.mark.parametrize("step", [1, 99])
def test_a_wrapper_that_is_cut_anywhere_is_refused(step):
    data = rb'{"a": ["\"]"], "b": {"c": [{"d": 1}, 22], "e": 3}, "f": null}'
    for cut in range(1, len(data)):
        with pytest.raises(ss.BadFileError, match="cut short"):
            read_in_steps(JsonLines(record_path="b.c"), data[:cut], step)


def test_a_bad_item_is_left_out():
    elements, bad = read_in_steps(JsonLines(record_path="a"), b'{"a": [1, x, 3,], "b": 1}', 3)
    assert (elements, [offset for offset, _ in bad]) == ([1, 3], [10, 15])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("value", "path"), [({"v": 1, "a": {"b": ROWS}, "c": ROWS[:9]}, "a.b"), (ROWS, "[]")]
)
def test_a_wrapper_warns_on_every_opening_until_it_is_settled(tmp_path, value, path, indent):
    file = dumped(tmp_path / "a.jsonl", value, indent=None if path == "[]" else indent)
    for _ in range(2):
        with pytest.warns(ss.ShardstreamWarning) as caught:
            assert list(ss.open(file)) == [value]
        assert f'give record_path="{path}" (1,500 objects)' in str(caught[0].message)
    assert list(ss.open(file, record_path=path)) == ROWS
    assert list(ss.open(file, record_path=".")) == [value]


def test_an_array_among_files_of_lines_warns(tmp_path):
    dumped(tmp_path / "0.jsonl", *ROWS), dumped(tmp_path / "1.jsonl", ROWS[:3])
    with pytest.warns(ss.ShardstreamWarning, match="record_path"):
        ss.open(tmp_path)


def test_a_wrapper_that_is_too_long_for_a_record_names_the_option(tmp_path, small_shards):
    with pytest.raises(ss.BadRecordError, match="record_path="):
        ss.open(dumped(tmp_path / "a.json", REPLY), max_record_bytes=SHARD)


@pytest.mark.parametrize("chat", [{"messages": ROWS[:9]}, ROWS[:9]])
@pytest.mark.parametrize("lines", [[2], [20, 1], [1] * 12])
def test_records_that_hold_objects_do_not_warn(tmp_path, chat, lines):
    for number, count in enumerate(lines):
        dumped(tmp_path / f"{number:02}.jsonl", *[chat] * count)
    assert list(ss.open(tmp_path)) == [chat] * sum(lines)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("name", ["a.json", "a.jsonl.gz"])
@pytest.mark.parametrize(("indent", "between"), [(2, "\n"), (0, ""), (None, ""), (None, " \r")])
def test_objects_end_to_end(tmp_path, name, indent, between):
    rows = [{**row, "parts": [{"a": 1}, {"a": 2}]} for row in ROWS]
    path = dumped(tmp_path / name, *rows, indent=indent, between=between)
    assert shuffled_equals(open_manifest(path), rows)


@pytest.mark.parametrize("step", [1, 999])
@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("first", [[], [{}]])
def test_no_part_of_a_bad_object_passes_for_a_record(indent, step, first):
    rows = [{"id": n, "parts": [{"a": 1}, {"a": 2}, "last"]} for n in range(3)]
    text = "\n".join(json.dumps(row, indent=indent) for row in first + rows)
    elements, bad = read_in_steps(JsonLines(), text.replace('d": 1', 'd": x').encode()[:-1], step)
    assert (elements, len(bad)) == (first + rows[:1], 2)


def test_lines_with_a_bad_first_line_stay_lines():
    elements, bad = read_in_steps(JsonLines(), b'{"a": [1,\n{"a": 2}\n{"a": 3}\n', 99)
    assert (elements, len(bad)) == ([{"a": 2}, {"a": 3}], 1)


@pytest.mark.parametrize("path", ["result.items", "[]", None])
def test_exported_parts_are_json_and_hold_every_record(tmp_path, path):
    values = {"result.items": [REPLY], "[]": [ROWS[:9], ROWS[9:]], None: ROWS}[path]
    file = dumped(tmp_path / "in" / "a.json", *values, indent=1)
    words = ["split", str(file), "a=0.5", "b=0.5", "-o", str(tmp_path / "out"), "--export"]
    words += ["--record-path", path] if path else []
    subprocess.run([sys.executable, "-m", "shardstream", *words], check=True)
    found = []
    for part in "ab":
        text = (tmp_path / "out" / part / "a.json").read_text()
        rows = json.loads(text) if path else list(map(json.loads, text.splitlines()))
        rows = rows["result"]["items"] if path == "result.items" else rows
        assert list(ss.open(tmp_path / "out" / part)) == rows
        found += rows
    assert sorted(found, key=lambda row: row["id"]) == ROWS


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("json", [{"data": [{"id": 0}, {"id": 1}]}, {"data": [{"id": 2}]}]),
        ("tar", [{"__key__": key, end: b""} for end in "xy" for key in "01"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*defaults=")
def test_a_released_manifest_gives_what_it_gave(folder, expected):
    """Each folder was indexed by the released version, with `shardstream index FOLDER`."""
    golden = Path(__file__).parents[1] / "golden" / "json-and-tar" / folder
    assert list(ss.open(golden / "shardstream.manifest")) == expected
