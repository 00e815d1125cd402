"""Helpers for tests of folders, whose files each hold one record with a number of its own."""

import json
from pathlib import Path

from tests.support.corpora import write_jsonl

GOLDEN = Path(__file__).parents[1] / "golden" / "folders"


def put(folder, *names):
    """Writes `{"id": n}` into the nth of the files, and returns their paths."""
    return [write_jsonl(folder / name, [{"id": n}]) for n, name in enumerate(names)]


def ids(records):
    return [record["id"] for record in records]


def expected(folder):
    """What its own reader gives for a folder of `GOLDEN`."""
    return json.loads((GOLDEN / "expected.json").read_text())[folder]
