import base64
import gzip
import io
import os
import random
import threading
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import shardstream as ss
from shardstream.preview import table
from tests.support.pictures import PHOTOGRAPH
from tests.support.waiting import wait_until


class Page(HTMLParser):
    """What a browser would find in a Dataset's HTML."""

    def __init__(self, ds):
        super().__init__()
        self.tags, self.text, self.cells, self.images, self._in_cell = set(), "", [], [], False
        self.html = ds._repr_html_()
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "td":
            self._in_cell = True
            self.cells.append("")
        if tag == "img":
            data = base64.b64decode(dict(attributes)["src"].partition(",")[2])
            self.images.append(Image.open(io.BytesIO(data)))

    def handle_endtag(self, tag):
        self._in_cell &= tag != "td"

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.cells[-1] += data


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(table, "_SECONDS", 60)


def is_reading():
    return any(thread.name == "shardstream-preview" for thread in threading.enumerate())


def test_length_fields_and_rows():
    page = Page(ss.from_arrays({"n": np.arange(1000), "x": np.ones((1000, 2), np.float32)}))
    assert all(part in page.text for part in ["1,000 elements", "nint64", "xfloat32[2]"])
    assert page.cells == [cell for n in range(5) for cell in (str(n), "[1.0, 1.0]")]


@pytest.mark.parametrize(
    ("ds", "cells"),
    [
        (ss.from_items([]), []),
        (ss.from_items("ab").repeat(), list("ababa")),
        (ss.from_items(range(3)).filter(bool).repeat(), list("12121")),
        (ss.from_generator(lambda: iter(range(10**12))), list("01234")),
        (ss.from_items([(1, None)]), ["1", "None"]),
        (ss.from_items([{"a": 1}, {"b": 2}]), ["1", "", "", "2"]),
        (ss.from_items([[1], [2, 3]]).batch(2, ragged=True), ["[[1], [2, 3]]"]),
        (ss.from_items([b"\xff\xd8\xff\xe0"]), [r"b'\xff\xd8\xff\xe0'"]),
    ],
)
def test_kinds_of_dataset(ds, cells):
    page = Page(ds)
    assert page.cells == cells
    assert "raised" not in page.text


def test_all_text_stays_text():
    markup = '<b a="1">&amp;'

    def function(row):
        if row is None:
            raise ValueError(markup)
        return row

    function.__name__ = markup
    image = {"bytes": PHOTOGRAPH.read_bytes(), "path": markup}
    row = {markup: markup, "nested": {markup: [markup]}, "image": image, "odd": "\ud800\x1b"}
    page = Page(ss.from_items([row, None]).map(function))
    assert "b" not in page.tags
    assert (page.cells[0], page.cells[2], page.cells[3]) == (markup, markup, r"\ud800\x1b")
    assert f"raised ValueError: {markup}" in page.text


def test_thumbnails_look_like_the_image():
    data, image = PHOTOGRAPH.read_bytes(), Image.open(PHOTOGRAPH)
    pixels = np.asarray(image)
    values = data, {"bytes": data, "path": None}, image, pixels, pixels.transpose(2, 0, 1) / 255
    page = Page(ss.from_items([(*values, np.stack([pixels] * 6), [data] * 2)]))
    assert len(page.images) == 5 + 4 + 2
    expected = np.asarray(image.resize((96, 64)), float)
    for thumbnail in page.images:
        assert np.abs(np.asarray(thumbnail) - expected).mean() < 8
    assert image.size == (450, 300)
    assert not Page(ss.from_arrays(np.ones((2, 32, 32), np.int64))).images


def test_the_size_is_bounded():
    noise = np.random.default_rng(0).integers(256, size=(4, 96, 96, 3), dtype=np.uint8)
    row = {"text": "a" * 10**6, "bytes": bytes(10**6), "list": [0] * 1000}
    page = Page(ss.from_items([row | dict.fromkeys(range(100), noise)] * 9))
    assert len(page.html) < 350_000
    assert "Only the first 30 fields" in page.text


def test_it_leaves_no_trace():
    calls = []

    def drawing(n):
        calls.append(n)
        return len(calls), random.random(), np.random.rand(), len(psutil.Process().children())

    states, children = (random.getstate(), np.random.get_state()), psutil.Process().children()
    page = Page(ss.from_items(range(9)).map(drawing))
    assert (page.cells[::4], page.cells[3::4]) == (list("12345"), [str(len(children))] * 5)
    assert not calls
    np.testing.assert_equal((random.getstate(), np.random.get_state()), states)


def test_torchs_generator_is_put_back():
    torch = pytest.importorskip("torch")
    state = torch.get_rng_state()
    assert len(set(Page(ss.from_items("ab").map(lambda _: torch.rand(1).item())).cells)) == 2
    assert torch.equal(torch.get_rng_state(), state)


def test_what_cannot_be_copied_is_not_run():
    numbers = (n for n in range(9))
    page = Page(ss.from_items("ab").map(lambda _: next(numbers)))
    assert (page.cells, next(numbers)) == ([], 0)
    assert "could disturb" in page.text


def test_an_exit_is_only_a_note():
    def leave(_):
        raise SystemExit(3)

    assert "raised SystemExit" in Page(ss.from_items("a").map(leave)).text


def spin(n):
    while n:
        np.random.rand()
    return n


@pytest.mark.parametrize(
    "ds",
    [
        ss.from_items([0, 1]).map(spin),
        ss.from_items([0, 1]).map(spin, seed=0, on_error="replace"),
        ss.from_items([0]).repeat().filter(bool),
    ],
)
def test_work_without_end_is_stopped(ds, monkeypatch):
    monkeypatch.setattr(table, "_SECONDS", 0.2)
    state = np.random.get_state()
    assert "Stopped reading rows" in Page(ds).text
    wait_until(lambda: not is_reading())
    np.testing.assert_equal(np.random.get_state(), state)


def test_a_stalled_read_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_SECONDS", 0.2)
    os.mkfifo(pipe := str(tmp_path / "pipe"))
    page = Page(ss.from_items([pipe]).map(lambda path: Path(path).read_text()))
    assert "Stopped reading rows" in page.text
    assert is_reading()
    os.close(os.open(pipe, os.O_RDWR))
    wait_until(lambda: not is_reading())


def test_a_compressed_corpus_from_an_empty_cache(tmp_path):
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(b'{"a": 1}\n{"a": 2}\n'))
    ds = ss.open(tmp_path / "rows.jsonl.gz")
    assert Page(ds.filter(bool)).cells == Page(ds).cells == ["1", "2"]
