"""Checks that text, JSON and TFRecord are read as Python, `json` and `protobuf` read them.

Tests call these with generated values, and the fuzzers with mutated bytes. `step` is how many more
bytes each call of `scan` is given. `references.py` does the same for CSV and MessagePack.
"""

import codecs
import json
import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from google.protobuf.message import DecodeError

from shardstream import _core
from shardstream.errors import BadFileError
from shardstream.formats.interface import Header, RecordFormat, Records
from shardstream.formats.jsonl import JsonLines
from shardstream.formats.text import Text
from shardstream.formats.tfrecord import TFRecord
from tests.support import tfrecord
from tests.support.scanning import scan_in_steps

BAD = object()


def exact_copy(data):
    """A copy with no spare byte at either end, so that a sanitizer sees a read past it."""
    return memoryview(np.frombuffer(data, np.uint8).copy())


@dataclass
class FixedHeader:
    """Wraps a format to use a given header instead of reading one, and to scan exact copies."""

    format: RecordFormat
    start: Header

    def header(self, head, name):
        return self.start

    def scan(self, data, context, final):
        return self.format.scan(exact_copy(data), context, final)

    def merge(self, surveys):
        return self.format.merge(surveys)


def records_of(data, starts, stops):
    starts, stops = np.array(starts, np.int64), np.array(stops, np.int64)
    return Records([exact_copy(data)], [None], np.zeros_like(starts), starts, stops)


def read(format, data, step=1 << 30, header=None):
    """Scans and decodes `data`, and returns the starts, bad records, survey and elements.

    It does so with and without the core's vector instructions, and checks that both agree.
    """
    results = []
    for vectors in False, True:
        _core.use_vectors(vectors)
        _, starts, bad, survey = scan_in_steps(FixedHeader(format, header or Header()), data, step)
        records = records_of(data, starts, [*starts, len(data)][1:])
        results.append(
            (starts, bad, survey, format.decode(records, format.spec(survey)).elements())
        )
    assert results[0][:3] == results[1][:3]
    assert same(results[0][3], results[1][3])
    return results[1]


def same(found, expected):
    """Whether two values are equal in value and type, though an int may be found as a float."""
    if type(expected) is int and type(found) is float:
        return found == expected
    if type(found) is not type(expected):
        return False
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and all(same(found[k], expected[k]) for k in found)
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(same, found, expected))
    if isinstance(expected, np.ndarray | np.generic):
        return found.shape == expected.shape and found.tobytes() == expected.tobytes()
    if isinstance(expected, float):
        return found.hex() == expected.hex() or (math.isnan(found) and math.isnan(expected))
    return found == expected


def check_records(format, parts, expected, step):
    """Checks the scan of `parts` joined, and returns the elements found and those expected.

    `expected` maps the index of each part that is a record to its value, or to BAD.
    """
    offsets = list(accumulate(map(len, parts), initial=0))
    good = [index for index, value in expected.items() if value is not BAD]
    starts, bad, survey, elements = read(format, b"".join(parts), step)
    assert starts == [offsets[index] for index in good]
    assert [offset for offset, _ in bad] == [offsets[i] for i in expected if expected[i] is BAD]
    assert survey == read(format, b"".join(parts[index] for index in good))[2]
    return elements, [expected[index] for index in good]


def split_lines(data):
    *ended, last = data.split(b"\n")
    return [line + b"\n" for line in ended] + ([last] if last else [])


def attempt(function, *arguments):
    """The function's result, or BAD if it refuses its input."""
    try:
        return function(*arguments)
    except (ValueError, DecodeError):
        return BAD


def check_text(data, step, skip_blank=False):
    lines = split_lines(data)
    expected = {
        index: attempt(bytes.decode, line[:-1].removesuffix(b"\r") if b"\n" in line else line)
        for index, line in enumerate(lines)
        if line.strip() or not skip_blank
    }
    assert same(*check_records(Text(skip_blank=skip_blank), lines, expected, step))


def loads(data):
    return attempt(lambda: json.loads(data.decode()))


def check_json_lines(data, step):
    lines = split_lines(data)
    texts = [line.removeprefix(codecs.BOM_UTF8) for line in lines]
    expected = {index: loads(text) for index, text in enumerate(texts) if text.strip(b" \t\r\n")}
    assert same(*check_records(JsonLines(max_depth=900), lines, expected, step))


def check_json_array(data, step):
    """Checks a file that begins with a bracket: if it is not JSON, something must be refused."""
    format, expected = JsonLines(max_depth=900), loads(data)
    try:
        header = format.header(data, "a.json")
        if not header.context:
            assert expected is BAD
            return
        _, bad, _, elements = read(format, data, step, header)
    except BadFileError:
        assert expected is BAD
    else:
        assert bad if expected is BAD else not bad and same(elements, expected)


def _as_lists(value, expected):
    """A feature as `tfrecord.parse` gives it. A scalar is a list of one, and so is a step's."""
    if isinstance(expected, tfrecord.Steps):
        return tfrecord.Steps(_as_lists(step, None) for step in value)
    if isinstance(value, np.ndarray | np.generic):
        return np.atleast_1d(value).tolist()
    return [value] if isinstance(value, bytes) else value


def check_features(elements, expected):
    for element, features in zip(elements, expected, strict=True):
        assert element.keys() == features.keys()
        for name, values in features.items():
            if isinstance(values, tfrecord.Steps):
                values = tfrecord.Steps(step or [] for step in values)
            assert same(_as_lists(element[name], values), values), name


def check_examples(payloads, step):
    """Checks Examples against protobuf. Only a payload that is not a plain one may be refused."""
    format, parts = TFRecord(), list(map(tfrecord.frame, payloads))
    expected = {}
    for index, (payload, part) in enumerate(zip(payloads, parts, strict=True)):
        if format.scan(exact_copy(part), None, True).bad:
            assert not tfrecord.is_plain(payload)
            expected[index] = BAD
        else:
            expected[index] = tfrecord.parse(payload)
    check_features(*check_records(format, parts, expected, step))


def check_framing(data, step):
    """Checks TFRecord framing: after a damaged header, reading goes on at the next whole record."""

    def sound(at, size):
        return tfrecord.checked(data[at : at + size]) == data[at : at + size + 4]

    def size(at):
        return int.from_bytes(data[at : at + 8], "little")

    def whole(at):
        return sound(at, 8) and at + size(at) + 16 <= len(data) and sound(at + 12, size(at))

    parts, expected, at = [], {}, 0
    while at < len(data):
        later = filter(whole, range(at + 1, len(data)))
        stop = at + size(at) + 16 if sound(at, 8) else next(later, len(data))
        expected[len(parts)] = data[at + 12 : stop - 4] if whole(at) else BAD
        parts.append(data[at:stop])
        at = stop
    try:
        assert same(*check_records(TFRecord(raw=True), parts, expected, step))
    except BadFileError:
        assert sound(len(data) - len(parts[-1]), 8)
        assert size(len(data) - len(parts[-1])) > TFRecord().max_record_bytes


def check_stale(format, indexed, data, start, stop):
    """Checks that decoding `data` with the spec of `indexed` is refused or gives one element.

    This is what happens when a file changes after it was indexed.
    """
    spec = format.spec(read(format, indexed)[2])
    with suppress(BadFileError):
        assert len(format.decode(records_of(data, [start], [stop]), spec).elements()) == 1
