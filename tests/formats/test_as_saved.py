"""Files as Windows, spreadsheets and people save them give the clean result, or name the cause."""

import codecs
import gzip
import json
import warnings

import numpy as np
import pytest

import shardstream as ss
from shardstream.errors import BadFileError

pytestmark = pytest.mark.filterwarnings("error::shardstream.errors.ShardstreamWarning")

ROWS = [
    {"id": 1, "name": "Zoë", "score": 1234.5},
    {"id": 2, "name": "Bo", "score": -0.25},
    {"id": 3, "name": "Ané Lee", "score": 3.0},
]
TABLE = "id,name,score\n1,Zoë,1234.5\n2,Bo,-0.25\n3,Ané Lee,3\n"
CLEAN = {
    "txt": ("Zoë\nBo\nAné Lee\n", [row["name"] for row in ROWS]),
    "jsonl": ("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS), ROWS),
    "csv": (TABLE, ROWS),
    "tsv": (TABLE.replace(",", "\t"), ROWS),
}
every_format = pytest.mark.parametrize("kind", CLEAN)


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return list(ss.open(tmp_path / name, **options))

    return read


SAVED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 1),
    "no last line end": lambda text: text[:-1],
    "Notepad": lambda text: "\ufeff" + text[:-1].replace("\n", "\r\n"),
}


@every_format
@pytest.mark.parametrize("way", SAVED)
def test_marks_and_line_ends(read, kind, way):
    text, expected = CLEAN[kind]
    assert read(f"a.{kind}", SAVED[way](text)) == expected
    assert read(f"B.{kind.upper()}.GZ", gzip.compress(SAVED[way](text).encode())) == expected


@every_format
def test_blank_lines(read, kind):
    text, expected = CLEAN[kind]
    options = {"skip_blank": True} if kind == "txt" else {}
    assert read(f"a.{kind}", "\n" + text.replace("\n", "\n\r\n") + "\n", **options) == expected


@every_format
def test_unicode_line_separators_do_not_end_a_record(read, kind):
    text, expected = CLEAN[kind]
    changed = json.loads(json.dumps(expected).replace("Bo", "B\u2028\x85o"))
    assert read(f"a.{kind}", text.replace("Bo", "B\u2028\x85o")) == changed


@every_format
def test_cr_alone(read, kind):
    text, expected = CLEAN[kind]
    if kind != "txt":
        assert read(f"a.{kind}", text.replace("\n", "\r")) == expected
    else:
        with pytest.raises(BadFileError, match="CR"):
            read(f"a.{kind}", text.replace("\n", "\r"))


@every_format
@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "utf-16-le", "utf-16"])
def test_other_encodings(read, kind, encoding):
    text, expected = CLEAN[kind]
    with pytest.raises(BadFileError, match="encoding="):
        read(f"a.{kind}", text.encode(encoding))
    assert read(f"a.{kind}", text.encode(encoding), encoding=encoding) == expected


def test_excels_unicode_text(read):
    data = codecs.BOM_UTF16_LE + CLEAN["tsv"][0].replace("\n", "\r\n").encode("utf-16-le")
    assert read("a.txt", data, format="csv", encoding="utf-16") == ROWS


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


TABLES = {
    "spaces after delimiters": lambda text: text.replace(",", ", "),
    "spaces after names": lambda text: text.replace("id,name,score", "id ,name ,score "),
    "all quoted": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "reversed columns": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "a delimiter ends each line": each_line(lambda line: line + ","),
    "a delimiter ends each record": lambda text: text.replace("\n", ",\n").replace(",\n", "\n", 1),
    "rows of bare delimiters": lambda text: ",,\n" + text + ",,\n  \n,,\n",
    "CR CR LF": lambda text: text.replace("\n", "\r\r\n"),
    "a sep line": lambda text: "\ufeffsep=,\r\n" + text,
    "a title": lambda text: "Scores\n\n" + text,
    "a title in a spreadsheet's cell": lambda text: "Scores,,\n,,\n" + text,
    "a title that holds delimiters": lambda text: "Scores, 2024\n\n" + text,
    "details of the export": lambda text: "Exported,2024-01-02,\nBy,me,\n,,\n" + text,
}


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("way", TABLES)
def test_tables(read, way, delimiter):
    assert read("a.csv", TABLES[way](TABLE).replace(",", delimiter)) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("row", ["Total,,1237.25", ',"GRAND TOTAL:",1237', "Summe,,3\n\n,,\n"])
def test_a_last_row_of_totals_is_kept_and_named(read, row, delimiter):
    with pytest.warns(ss.ShardstreamWarning) as caught:
        assert len(read("a.csv", (TABLE + row).replace(",", delimiter))) == 4
    shown = row.splitlines()[0].replace(",", delimiter)
    assert str(caught[0].message).startswith(f"Record 3, {shown!r}, ends its file")


def test_totals_are_placed_in_the_whole_corpus(read, tmp_path):
    assert len(read("a.csv", "name,n\nTotal,1\nTotal Recall,2\n")) == 2
    for name in "bc":
        (tmp_path / f"{name}.csv").write_text("name,n\n" + "x,1\n" * 1_200_000 + "Total,9\n")
    with pytest.warns(ss.ShardstreamWarning, match=r"Record 1,200,002, 'Total,9'.*all, 2 do"):
        assert ss.open(tmp_path)[1_200_002] == {"name": "Total", "n": 9}


def test_semicolons_with_decimal_commas(read):
    assert read("a.csv", TABLE.replace(",", ";").replace(".", ",")) == ROWS
    assert read("b.csv", "Name;Preis, EUR\nTee;1,5\n") == [{"Name": "Tee", "Preis, EUR": 1.5}]


@pytest.mark.parametrize(
    ("early", "late", "spec", "first"),
    [
        ("1", "2.5", "float64", np.float64([1, 1])),
        ("1", '"x"', "object", [1, 1]),
        ("null", '"x"', "str | None", [None, None]),
        ("null", "2.5", "float64 | None", [None, None]),
    ],
)
def test_a_type_that_shows_after_a_million_records(tmp_path, early, late, spec, first):
    (tmp_path / "a.jsonl").write_text(f'{{"a": {early}}}\n' * 10**6 + f'{{"a": {late}}}\n')
    with warnings.catch_warnings(action="ignore"):
        ds = ss.open(tmp_path)
    batch = next(iter(ds.batch(2)))["a"]
    assert (repr(ds.spec["a"]), repr(batch)) == (spec, repr(first))
    assert ds[-1] == {"a": json.loads(late)}


@pytest.mark.parametrize("header", ["en,de", '"en","de"', "\ufeffen,de"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_csv_files_joined_end_to_end(tmp_path, header, end):
    rows = [header, "cat,Katze", "en,den", header, "dog,Hund", header]
    (path := tmp_path / "a.csv").write_bytes(end.join(rows).encode())
    with pytest.warns(ss.ShardstreamWarning, match=r"Record 2, .* repeats the header.*all, 2 do"):
        assert len(ss.open(path)) == 5
