import gc
import json
import locale
import math
import sys
from decimal import Decimal, localcontext

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstream import _core
from shardstream.blocks.columns import Dense, Lists, Nullable, Objects, Strings
from shardstream.blocks.spec import Field, Lengths
from shardstream.errors import BadFileError, UsageError
from shardstream.formats.interface import Records
from shardstream.formats.jsonl import JsonLines
from tests.support.oracles import check_json_array, check_json_lines, read, records_of
from tests.support.scanning import read_in_steps

JSON = JsonLines()
STEPS = st.integers(1, 300)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "b", "\ud800"]), inner),
    max_leaves=10,
)


def dump(values, **options):
    return "".join(json.dumps(value, **options) + "\n" for value in values).encode()


def survey_of(values):
    return read(JSON, dump(values))[2]


def block_of(values, *names):
    data = dump(values)
    starts, _, survey, _ = read(JSON, data)
    spec = JSON.spec(survey)
    spec = {name: spec[name] for name in names} or spec
    return JSON.decode(records_of(data, starts, [*starts[1:], len(data)]), spec)


@given(st.lists(VALUES), STEPS)
def test_any_values(values, step):
    check_json_lines(dump(values), step)


@given(st.lists(VALUES), st.sampled_from([None, 0, 2]), STEPS)
def test_any_array(values, indent, step):
    check_json_array(json.dumps(values, indent=indent).encode(), step)


@given(st.lists(st.lists(st.integers(-(10**9), 10**9), min_size=20)), st.sampled_from([",", ", "]))
def test_long_lists_of_integers(rows, comma):
    check_json_lines(dump(rows, separators=(comma, ":")), 1 << 20)


@pytest.mark.parametrize(
    "odd", ["01", "-", "1-", "--1", "", "1 2", "+1", "1.", "-01", "1.5", "-0", "123456789"]
)
def test_an_odd_item_anywhere_in_a_long_list(odd):
    lines = [
        f"[{'1' * (1 + at % 6)}{',12345' * (at // 6)},{odd}{', 6' * 40}]\n" for at in range(150)
    ]
    check_json_lines("".join(lines).encode(), 1 << 20)


@given(st.floats(0, 1e308), st.integers(1, 30) | st.just(800))
def test_floats_are_rounded_correctly(value, digits):
    with localcontext(prec=2000):
        midway = (Decimal(value) + Decimal(math.nextafter(value, math.inf))) / 2
        near = [midway, midway.next_plus(), midway.next_minus()]
    texts = [
        repr(value),
        *(f"{one:e}" for one in near),
        f"{midway:.{digits}e}",
        f"{midway:.{digits}f}",
    ]
    check_json_lines("\n".join(texts).encode(), 1 << 20)


def test_floats_do_not_depend_on_the_locale():
    before = locale.setlocale(locale.LC_NUMERIC)
    try:
        locale.setlocale(locale.LC_NUMERIC, "de_DE.UTF-8")
        check_json_lines(b"1.5\n1.5e-200\n0.12345678901234567890123", 99)
    except locale.Error:
        pytest.skip("there is no German locale")
    finally:
        locale.setlocale(locale.LC_NUMERIC, before)


@pytest.mark.parametrize(
    "text",
    [
        "NaN\nInfinity\n-Infinity\n1e400\n-1e-400\n-0.0\n0e99999999999999999999\n1E+2",
        "9223372036854775807\n-9223372036854775808\n-0",
        "9223372036854775808\n18446744073709551617\n-9223372036854775809",
        "9" * 4300 + "\n" + "9" * 4301,
        r'"\ud800"' "\n" r'"\udc00\ud800\ud83d\ude00\u0000\/"' "\n" r'"\ud800\u0041\ud800\n"',
        '{"a": "x", "a": 1}\n{"\\u0061": 2}\n{"a": {"b": 1}, "a": 3}',
        ' \t{ "a" : [ 1 , 2 ] } \r\n\n  \n\ufeff{"a":[]}',
        '"a\tb"\n"\\x"\n"\\u12g4"\n"a\n{"a":1,}\n'
        "[1,]\n{1:2}\n{\"a\" 1}\n[1}\n1 2\n'a'\nnul\n-NaN\n.5\n\x0c1",
    ],
    ids=range(8),
)
def test_json_as_python_reads_it(text):
    check_json_lines(text.encode(), 7)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2], "int64"),
        ([1, 2.5, 2**60], "float64"),
        ([2**53 + 1, 1], "int64"),
        ([2**53 + 1, 0.5], "object"),
        ([2**63], "object"),
        ([True, False], "bool"),
        ([True, 1], "object"),
        ([1, "a"], "object"),
        ([None, "a"], "str | None"),
        ([None], "object | None"),
        ([[1, 2], [3, 4.5]], "float64[2]"),
        ([[1, 2], []], "int64[?]"),
        ([[1, 2], None], "int64[?] | None"),
        ([[[1, 2]], [[3, 4], [5, 6]], []], "int64[?, 2]"),
        ([[[1], [2, 3]]], "int64[2, ?]"),
        ([["a"], ["b", "c"]], "str[?]"),
        ([[1, None]], "object"),
        ([[{"a": 1}]], "object"),
        ([[]], "object"),
        ([{"b": 1}, {"a": {"c": "x"}, "b": 2}], "{'b': int64, 'a': object | None}"),
        ([{"a": {"b": 1}}, {"a": {}}], "{'a': {'b': int64 | None}}"),
        ([{"a": 1}, [1]], "object"),
        ([], "{}"),
    ],
    ids=str,
)
def test_types(values, expected):
    assert repr(JSON.spec(survey_of(values))) == expected
    check_json_lines(dump(values), 1)


def test_columns():
    rows = [
        {"n": 1, "pair": [1, 2], "ids": [7], "text": "a", "any": 1},
        {"any": "x", "text": "b", "ids": [], "pair": [3, 4], "n": 2, "rare": 0.5},
    ]
    columns = block_of(rows).fields
    assert list(map(type, columns.values())) == [Dense, Dense, Lists, Strings, Objects, Nullable]
    assert columns["pair"].array.tolist() == [[1, 2], [3, 4]]
    assert columns["pair"].array.flags.writeable
    assert columns["any"].opaque
    assert block_of(rows, "pair", "rare").elements() == [
        {"pair": [1, 2]},
        {"pair": [3, 4], "rare": 0.5},
    ]


def test_lengths():
    spec = JSON.spec(survey_of([{"ids": [1] * n, "text": "é" * n} for n in (0, 3, 5)]))
    assert spec["ids"].lengths == Lengths(0, 5, 8, (1, 0, 1, 1))
    assert spec["text"].lengths == Lengths(0, 10, 16, (1, 0, 0, 1, 1))


@given(st.lists(VALUES), st.integers(0, 5), st.integers(0, 5))
def test_surveys_merge_in_any_grouping(values, first, second):
    parts = values[:first], values[first : first + second], values[first + second :]
    a, b, c = (msgpack.unpackb(msgpack.packb(survey_of(part))) for part in parts)
    assert JSON.merge([JSON.merge([a, b]), c]) == JSON.merge([a, JSON.merge([b, c])])
    assert JSON.merge([a, b, c]) == survey_of(values)


@pytest.mark.parametrize("step", [50, 1 << 20])
@pytest.mark.parametrize("over", [0, 1])
def test_a_field_with_too_many_keys_is_an_object(step, over):
    rows = [{"id": n, "counts": {f"w{n}": 1}} for n in range(_core.MOST_PATHS + over)]
    _, _, survey, elements = read(JSON, dump(rows), step)
    assert elements == rows
    assert (JSON.spec(survey)["counts"] == Field(object)) == over
    assert JSON.spec(survey)["id"] == Field(np.dtype(np.int64))


@pytest.mark.parametrize("step", [9999, 1 << 20])
def test_records_with_too_many_keys_are_objects(step):
    rows = [{f"w{n}": 1} for n in range(_core.MOST_FIELDS + 1)]
    _, _, survey, elements = read(JSON, dump(rows), step)
    assert (elements, JSON.spec(survey), len(survey)) == (rows, Field(object), 1)


@pytest.mark.parametrize("depth", [15, 16, 17, 256])
def test_deep_values(depth):
    check_json_lines(b"[" * depth + b"1" + b"]" * depth, 999)
    check_json_lines(b'{"a":' * depth + b"1" + b"}" * depth, 9999)


def test_the_limit_on_nesting():
    data = b"[[1]]\n[[[1]]]\n" + b"[" * 1_000_000
    elements, bad = read_in_steps(JsonLines(max_depth=2), data, 1 << 30)
    assert elements == [[[1]]]
    assert [offset for offset, reason in bad if "max_depth" in reason] == [6, 14]
    with pytest.raises(BadFileError, match="max_depth"):
        read_in_steps(JSON, b"[" * 1_000_000, 1 << 30, "a.json")
    with pytest.raises(BadFileError, match="setrecursionlimit"):
        read_in_steps(JsonLines(max_depth=10**6), b"[" * 10**6 + b"]" * 10**6, 1 << 30)
    with pytest.raises(UsageError, match="max_depth"):
        JsonLines(max_depth=0)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"a": 1 "b": 2}', "expected ',' or '}', at byte 8 of it"),
        (b"{'a': 1}", "double quotes"),
        (b'{"a": 1}{"a": 2}', "only one"),
        (b'{"a": "b', "not closed"),
        (b'{"a": "caf\xe9"}', "encoding="),
    ],
)
def test_reasons(line, reason):
    [(_, found)] = read_in_steps(JSON, b"0\n" + line, 99)[1]
    assert reason in found


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.json", "[1, 2]\n", [1, 2]),
        ("A.JSON", "\ufeff\r\n[\r\n  [1],\r\n  [2]\r\n]\r\n", [[1], [2]]),
        ("a.json", "[\r1,\r2\r]\r", [1, 2]),
        ("a.json-00001-of-00002", "[[1], [2]\n]", [[1], [2]]),
        ("a.json", " [ ] ", []),
        ("a.json", "[1, 2]\n[3]\n", [[1, 2], [3]]),
        ("a.json", '{"a": 1}\n{"a": 2}', [{"a": 1}, {"a": 2}]),
        ("a.json", '{"rows": [\r\n\t1\r\n]}', [{"rows": [1]}]),
        ("a.json", '{"a": 1}\r{"a": 2}\r', [{"a": 1}, {"a": 2}]),
        ("a.jsonl", '[{"a": 1},\n{"a": 2}]', [{"a": 1}, {"a": 2}]),
        ("a.json.jsonl", "[1, 2]\n", [[1, 2]]),
        ("a.jsonl", '[\n{"a": 1}\n]', [{"a": 1}]),
    ],
)
def test_an_array_is_told_from_lines(name, text, expected):
    assert read_in_steps(JSON, text.encode(), 2, name) == (expected, [])


@pytest.mark.parametrize("step", [1, 99])
def test_an_array_that_is_cut_anywhere_is_refused(step):
    data = b'[ {"a": "],"} ,\n 12, [3] ]'
    for cut in range(1, len(data)):
        with pytest.raises(BadFileError, match="cut short"):
            read_in_steps(JSON, data[:cut], step, "a.json")


@pytest.mark.parametrize("step", [1, 99])
def test_a_bad_item_of_an_array_is_left_out(step):
    elements, bad = read_in_steps(JSON, b'[1, {"a": [x, "\\"]"]}, 2 2, 3,]', step, "a.json")
    assert (elements, [offset for offset, _ in bad]) == ([1, 3], [4, 23, 30])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"[\n1\n]\n[\n2\n]", "more follows"),
        (b"1\r2\r", "CR"),
        ('{"a": 1}'.encode("utf-16-be"), 'encoding="utf-16-be"'),
    ],
)
def test_files_that_are_refused_whole(data, cause):
    with pytest.raises(BadFileError, match=cause):
        read_in_steps(JSON, data, 99, "a.json")


def test_records_come_from_any_buffer_in_any_order():
    buffers = [memoryview(b'{"a": 1}\n\nbad\n{"a": 2}'), memoryview(b'[{"a": 3}]')]
    records = Records(
        buffers, [False, True], *np.array([[1, 0, 0, 1], [1, 14, 0, 1], [10, 22, 14, 10]])
    )
    elements = JSON.decode(records, JSON.spec(survey_of([{"a": 0}]))).elements()
    assert elements == [{"a": 3}, {"a": 2}, {"a": 1}, {"a": 3}]


@pytest.mark.parametrize(
    "now", [{}, {"a": None}, {"a": [1]}, {"a": [1, 2.5]}, {"a": "xy"}, [1]], ids=str
)
def test_a_record_that_has_changed_is_refused(now):
    data = dump([now])
    with pytest.raises(BadFileError, match="when it was indexed"):
        JSON.decode(records_of(data, [0], [len(data)]), JSON.spec(survey_of([{"a": [1, 2]}])))


@pytest.mark.parametrize("name", ["gsm8k_test.head.jsonl", "jsontestsuite_y.jsonl"])
def test_samples(samples, name):
    data = (samples / "jsonl" / name).read_bytes()
    check_json_lines(data, 10_000)
    for line in data.split(b"\n")[:100]:
        check_json_lines(line, 10_000)


def test_a_block_is_freed_without_the_collector():
    data = dump([{"ids": [1, 2], "any": 1}, {"ids": [3], "any": "a"}])
    spec = JSON.spec(read(JSON, data)[2])
    gc.disable()
    try:
        block = JSON.decode(records_of(data, [0], [len(data)]), spec)
        memory = block.fields["ids"].items.array.base
        del block
        holders = sys.getrefcount(memory)
        gc.collect()
        assert sys.getrefcount(memory) == holders
    finally:
        gc.enable()
