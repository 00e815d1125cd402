"""CSV rows and numbers against `csv`, and headers, which must give a layout or a message."""

import warnings
from contextlib import suppress
from random import Random

from shardstream.errors import BadFileError, ShardstreamWarning
from shardstream.formats.csv import Csv
from tests.support.references import check_csv, check_stale
from tests.support.scanning import read_in_steps
from tools.fuzzers._mutation import mutated, size, span, step
from tools.fuzzers.json import integer, real, token

WORDS = [*(bytes([byte]) for byte in b',,""; \t\r\n-+.eE019\x00\x80\xc3'), b'""', b"inf", b"NaN"]

warnings.simplefilter("ignore", ShardstreamWarning)


def text(rng: Random) -> str:
    cell = "".join(rng.choices(rng.choice(["abc ", 'aé€,"\r\n']), k=size(rng)))
    return '"{}"'.format(cell.replace('"', '""')) if rng.random() < 0.8 else cell


def trial(rng: Random) -> None:
    columns = [rng.choices([integer, token, real, real, text], k=2) for _ in range(2)]
    rows = [
        ",".join(rng.choice(makers)(rng) for makers in columns) for _ in range(rng.randint(1, 5))
    ]
    clean = rng.choice(["\n", "\r\n", "\r", "\n\n"]).join(rows).encode() + rng.choice([b"", b"\n"])
    data = mutated(rng, clean, WORDS)
    check_csv(data, step(rng, data), quoting=rng.random() < 0.8)

    format = Csv(null_values=rng.choice([[""], ["", "0", "abc"]]))
    with suppress(BadFileError):
        read_in_steps(format, mutated(rng, rng.choice([b"", b"a, b\n"]) + data, WORDS), 1000)
    context = format.header(b"a,b\n", "a.csv").context
    check_stale(format, clean, data, *span(rng, data), context)
