"""Fuzzes CSV rows, numbers and escapes against `csv`. A header gives a layout or a clear error."""

import csv
import io
import re
import warnings
from contextlib import suppress
from random import Random

from shardstream.errors import BadFileError, ShardstreamWarning
from shardstream.formats.csv import Csv
from tests.support.references import check_csv, check_stale, read_with
from tests.support.scanning import read_in_steps
from tools.fuzzers._mutation import mutated, size, span, step
from tools.fuzzers.json import integer, real, token

WORDS = [*(bytes([byte]) for byte in b',,""; \t\r\n-+.eE019\x00\x80\xc3'), b'""', b"inf", b"NaN"]
WORDS += [b"\\", b'\\"', b"\\\\", b"#", b"true", b"FALSE"]

warnings.simplefilter("ignore", ShardstreamWarning)


def text(rng: Random) -> str:
    cell = "".join(rng.choices(rng.choice(["abc ", 'aé€,"\r\n']), k=size(rng)))
    return '"{}"'.format(cell.replace('"', '""')) if rng.random() < 0.8 else cell


def boolean(rng: Random) -> str:
    return rng.choice(["true", "False", "TRUE", ""])


def check_escapes(rng: Random) -> None:
    """Checks that what Python's writer escapes comes back, and damages it for Python's reader."""
    rows = [
        ["".join(rng.choices('a,"\\\r\n', k=size(rng))) + "z" * bool(n) for n in (0, 1)]
        for _ in range(rng.randint(1, 4))
    ]
    mode = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE])
    out = io.StringIO(newline="")
    csv.writer(out, quoting=mode, escapechar="\\", doublequote=rng.random() < 0.3).writerows(rows)
    data = out.getvalue().encode()
    format = Csv(delimiter=",", names=["p", "q"], null_values=[], escape="\\", escape_unquoted=True)
    elements, bad = read_in_steps(format, data, step(rng, data))
    assert ([list(element.values()) for element in elements], bad) == (rows, [])

    data = re.sub(rb'(\\["\\])|\\', rb"\1", mutated(rng, data, WORDS))
    check_csv(data, step(rng, data), quoting=rng.random() < 0.8, escape="\\")


def check_guessed_quotes(rng: Random) -> None:
    """Checks that a TSV file's rows do not depend on where its scan is cut, and decode as found."""
    data = bytes(rng.choices(b'aa\t\t\n\n""\\', k=size(rng)))
    format = Csv(delimiter="\t", skip_lines=0, escape=rng.choice([None, "\\"]))
    context = format.header(b"p\tq\n", "a.tsv").context
    (cut, cut_bad), (whole, bad) = (read_with(format, data, n, context) for n in (3, len(data) + 1))
    assert (cut, [at for at, _ in cut_bad]) == (whole, [at for at, _ in bad])


def trial(rng: Random) -> None:
    """Checks one mutated table of two columns, with and without a header."""
    columns = [rng.choices([integer, token, real, real, text, boolean], k=2) for _ in range(2)]
    rows = [
        ",".join(rng.choice(makers)(rng) for makers in columns) for _ in range(rng.randint(1, 5))
    ]
    clean = rng.choice(["\n", "\r\n", "\r", "\n\n"]).join(rows).encode() + rng.choice([b"", b"\n"])
    data = mutated(rng, clean, WORDS)
    check_csv(data, step(rng, data), quoting=rng.random() < 0.8)

    check_escapes(rng)
    check_guessed_quotes(rng)

    nulls = rng.choice([[""], ["", "0", "abc"]])
    format = Csv(null_values=nulls, escape=rng.choice([None, "\\"]), booleans=rng.random() < 0.5)
    with suppress(BadFileError):
        read_in_steps(format, mutated(rng, rng.choice([b"", b"a, b\n"]) + data, WORDS), 1000)
    context = format.header(b"a,b\n", "a.csv").context
    check_stale(format, clean, data, *span(rng, data), context)
