"""Titles above a header are left out where that is clear, and rows of the table never are."""

import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstream as ss
from shardstream.errors import ShardstreamWarning
from shardstream.formats.csv import Csv
from tests.support.scanning import scan_in_steps

pytestmark = pytest.mark.filterwarnings(
    "error::shardstream.errors.ShardstreamWarning", "ignore:.*defaults="
)

NUMBERS = "id,name,score\n1,Ann,2.5\n2,Bo,\n"
WORDS = "en,de\ncat,Katze\ndog,Hund\n"


@pytest.fixture(params=",;\t")
def read(request, tmp_path):
    def read(text, **options):
        (tmp_path / "a.csv").write_bytes(text.replace(",", request.param).encode())
        return list(ss.open(tmp_path / "a.csv", **options))

    return read


@pytest.mark.parametrize(
    ("title", "table"),
    [
        ("Scores\n", NUMBERS),
        ("Scores,,\n", NUMBERS),
        (",,\nScores,,\nof 2024,,\n,,\n,,\n", NUMBERS),
        ("a\nb\nc\nd\ne\n\n", NUMBERS),
        ("Scores, north, south, east\n\n", NUMBERS),
        ("Account,123\nOwner,Ann\n\n", NUMBERS),
        ("Account,123,\nOwner,Ann,\n,,\n", NUMBERS),
        ("Animals\n\n", WORDS),
        ("Animals,\n,\n", WORDS),
        ('"Animals, wild",\n,\n', WORDS),
        ("# Exported: today\n# By: me, you, them\n", WORDS),
        ("Sales,,\n,,\n", "land,2019,2020\nPeru,1,2\n"),
    ],
)
def test_a_clear_title_gives_the_clean_result(read, title, table):
    assert read(title + table) == read(table)


@pytest.mark.parametrize(
    ("title", "table"),
    [
        ("Animals,\n", WORDS),
        ("Animals, wild\n\n", WORDS),
        ("Animals,\nwild,\n,\n", WORDS),
        ("Who,,What\n\n", NUMBERS),
        ("Account,123,EUR\nOwner,Ann,Lee\n\n", NUMBERS),
    ],
)
def test_a_title_that_may_be_the_header_is_kept_and_asks(read, title, table):
    lines = title.count("\n")
    with pytest.warns(ShardstreamWarning) as caught:
        rows = read(title + table)
    assert f"skip_lines=0 if that is right, or skip_lines={lines} if" in str(caught[0].message)
    assert len(rows) == sum(bool(line.strip(",")) for line in (title + table).splitlines()) - 1
    assert read(title + table, skip_lines=lines) == read(table)


@pytest.mark.parametrize(
    "text",
    [
        "id,score\na,NA\nb,NA\n\nc,NA\nd,4\ne,5\n",
        "id,score\n\na,1\nb,2\n",
        "en,de\r\r\ncat,Katze\r\r\ndog,Hund\r\r\n",
        "#,name\n#1,Ann\n#2,Bo\n",
        "id,\n1,\n\n2,x\n3,y\n",
        "a,b,c\nx,,\n\ny,z,w\nu,v,t\n",
    ],
)
def test_a_table_with_empty_rows_and_cells_has_no_title(read, text):
    assert len(read(text)) == len(text.split()) - 1


CELLS = st.sampled_from(["", "x", "NA", "word", "1", "2.5", "#3"])


@settings(max_examples=400)
@given(st.lists(st.none() | st.lists(CELLS, min_size=3, max_size=3), max_size=8), st.booleans())
def test_no_row_below_a_header_is_lost(rows, numbered):
    lines = [",".join(row or []) for row in [["#" if numbered else "a", "b", "c"], *rows]]
    with warnings.catch_warnings(action="ignore"):
        _, starts, bad, _ = scan_in_steps(Csv(), "\n".join(lines).encode(), 1000)
    assert (len(starts), bad) == (sum(any(row or []) for row in rows), [])
