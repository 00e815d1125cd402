"""Checks that CSV and MessagePack are read as `csv` and `msgpack` read them, whatever the bytes.

Tests give them drawn values, and tools/fuzz gives them mutated bytes.
"""

import csv
import io
import math
from contextlib import suppress
from decimal import Decimal

import msgpack
import numpy as np

from shardstream.errors import BadFileError
from shardstream.formats.base import Header
from shardstream.formats.csv import Csv
from shardstream.formats.msgpack import MessagePack
from shardstream.formats.msgpack_values import unpack
from tests.support.oracles import Bare, records_of, same
from tests.support.scanning import scan_in_steps


def _read(format, data, step, context=None):
    _, starts, bad, survey = scan_in_steps(Bare(format, Header(0, context)), data, step)
    records = records_of(data, starts, [*starts, len(data)][1:])._replace(contexts=[context])
    return format.decode(records, format.spec(survey)).elements(), bad


def check_stale(format, indexed, data, start, stop, context=None):
    """Decoding other bytes than those surveyed, from anywhere, is refused or is well formed."""
    spec = format.spec(format.scan(memoryview(indexed), context, True).survey)
    records = records_of(data, [start], [stop])._replace(contexts=[context])
    with suppress(BadFileError):
        assert len(format.decode(records, spec)) == 1


def _spells(cell, value):
    if isinstance(value, int):
        return str(value) == cell.strip(" ")
    if not isinstance(value, float):
        return cell == (value or "")
    if value == 0:  # Its exponent may be past what Decimal holds.
        return same(value, float(cell)) and Decimal(cell.lower().partition("e")[0]) == 0
    exact = Decimal(cell)
    near = not exact.is_finite() or abs(exact) < 1e-300 or math.isclose(exact, value, rel_tol=1e-15)
    whole = not cell.strip(" ").isdecimal() or exact == Decimal(value)
    return near and whole and same(value, float(cell))


def check_csv(data, step, quoting):
    """`data` has no header, and should have two columns."""
    format = Csv(delimiter=",", names=["p", "q"], quoting=quoting)
    elements, bad = _read(format, data, step, format.header(b"", "a.csv").context)
    try:
        lines = io.StringIO(data.decode(), newline="").readlines()
        mode = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
        reader = csv.reader(lines, strict=True, quoting=mode)
        rows = [row for row in reader if lines[reader.line_num - 1].strip(", \t\r\n")]
    except (csv.Error, UnicodeError):
        assert bad
        return
    good = [row for row in rows if len(row) == 2]
    assert len(bad) == len(rows) - len(good)
    for row, element in zip(good, elements, strict=True):
        assert all(map(_spells, row, element.values())), (row, element)


def identical(found, expected):
    """As `same`, with tuples, keys of any type, and dtypes."""
    if isinstance(expected, np.ndarray | np.generic) and found.dtype != expected.dtype:
        return False
    if type(found) is type(expected) and type(found) in (tuple, list):
        return len(found) == len(expected) and all(map(identical, found, expected))
    if type(found) is type(expected) is dict:
        found, expected = ({repr(key): one[key] for key in one} for one in (found, expected))
        return found.keys() == expected.keys() and all(
            identical(found[k], expected[k]) for k in found
        )
    return same(found, expected)


def check_msgpack(data, step):
    """The package finds each object's end and value. Only our own extension may hide damage."""
    walker = msgpack.Unpacker(io.BytesIO(data), max_buffer_size=0)
    expected, start, broken = [], 0, False
    try:
        while start < len(data):
            walker.skip()
            part, start = data[start : walker.tell()], walker.tell()
            try:
                expected.append(unpack(part))
            except (ValueError, TypeError, OverflowError):
                broken = True
    except (msgpack.UnpackException, ValueError):
        broken = True
    ours = b"Sss" in data
    try:
        elements, bad = _read(MessagePack(), data, step)
    except BadFileError:
        assert broken or ours
        return
    if not ours:
        assert bool(bad) == broken
    if not (ours and (bad or broken)):
        assert identical(elements, expected)
