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
from shardstream.formats.csv import Csv
from shardstream.formats.interface import Header
from shardstream.formats.msgpack import MessagePack
from shardstream.formats.msgpack_values import unpack
from tests.support.oracles import FixedHeader, records_of, same
from tests.support.scanning import scan_in_steps


def read_with(format, data, step, context=None):
    _, starts, bad, survey = scan_in_steps(FixedHeader(format, Header(0, context)), data, step)
    records = records_of(data, starts, [*starts, len(data)][1:])._replace(contexts=[context])
    return format.decode(records, format.spec(survey)).elements(), bad


def check_stale(format, indexed, data, start, stop, context=None):
    """Like `oracles.check_stale`, for formats whose files may need a `context`."""
    spec = format.spec(format.scan(memoryview(indexed), context, True).survey)
    records = records_of(data, [start], [stop])._replace(contexts=[context])
    with suppress(BadFileError):
        assert len(format.decode(records, spec)) == 1


def _spells(cell, value):
    """Whether `value` is a faithful reading of the text of a CSV cell."""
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


def check_csv(data, step, quoting, escape=None):
    """Checks CSV against `csv.reader`. `data` has no header, and should have two columns.

    An `escape` in `data` must come before a quote or another escape: that reader drops any other.
    """
    options = {"escape": escape, "escape_unquoted": True} if escape else {}
    format = Csv(delimiter=",", names=["p", "q"], quoting=quoting, **options)
    elements, bad = read_with(format, data, step, format.header(b"", "a.csv").context)
    try:
        lines = io.StringIO(data.decode(), newline="").readlines()
        mode = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
        reader = csv.reader(lines, strict=True, quoting=mode, escapechar=escape)
        rows = [row for row in reader if lines[reader.line_num - 1].strip(", \t\r\n")]
    except (csv.Error, UnicodeError):
        assert bad
        return
    good = [row for row in rows if len(row) == 2]
    assert len(bad) == len(rows) - len(good)
    for row, element in zip(good, elements, strict=True):
        assert all(map(_spells, row, element.values())), (row, element)


def identical(found, expected):
    """Like `same`, but also compares tuples, keys of any type, and dtypes."""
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
    """Checks MessagePack against the `msgpack` package, which finds each object's end and value.

    The two may disagree about damage only in data that uses our extension type.
    """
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
        elements, bad = read_with(MessagePack(), data, step)
    except BadFileError:
        assert broken or ours
        return
    if not ours:
        assert bool(bad) == broken
    if not (ours and (bad or broken)):
        assert identical(elements, expected)
