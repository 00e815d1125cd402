import csv
import io
import math
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstream as ss
from shardstream.errors import BadFileError, BadRecordError, ShardstreamWarning, UsageError
from shardstream.formats.csv import Csv
from tests.support.references import check_csv
from tests.support.scanning import read_in_steps

pytestmark = pytest.mark.filterwarnings(
    "error::shardstream.errors.ShardstreamWarning", "ignore:.*defaults="
)


@pytest.fixture
def read(tmp_path):
    """Opens texts as the files of one corpus."""

    def read(*texts, suffix=".csv", **options):
        for number, text in enumerate(texts):
            (tmp_path / f"{number}{suffix}").write_bytes(text.encode())
        return list(ss.open(tmp_path, **options))

    return read


CELLS = st.text(st.sampled_from('a ,;\t"\r\né\0\u2028'), max_size=12).map("x".__add__) | st.text(
    st.sampled_from('b,"\n'), min_size=1
).filter(lambda cell: cell.strip(","))


@settings(max_examples=150)
@given(
    st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=6),
    st.sampled_from([",", ";", "\t"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(1, 80),
)
def test_what_python_writes_comes_back_wherever_it_is_cut(rows, delimiter, quoting, step):
    out = io.StringIO(newline="")
    csv.writer(out, delimiter=delimiter, quoting=quoting).writerows(["pqr", *rows])
    expected = [dict(zip("pqr", row, strict=True)) for row in rows]
    assert read_in_steps(Csv(quoting=True), out.getvalue().encode(), step) == (expected, [])


@settings(max_examples=500)
@given(st.text(st.sampled_from('aa,,""\r\n'), max_size=14), st.booleans(), st.integers(1, 9))
def test_any_text_is_split_or_refused_as_pythons_reader_does(text, quoting, step):
    check_csv(text.encode(), step, quoting)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["0", "-7", " 12 ", '"3"'], [0, -7, 12, 3]),
        (["9223372036854775807", "-9223372036854775808"], [2**63 - 1, -(2**63)]),
        (["1", "2.50", ".5", "5.", "-1E-3", "1e+22"], [1.0, 2.5, 0.5, 5.0, -0.001, 1e22]),
        (["1", "-0", "-Infinity", "inf", "NaN"], [1.0, -0.0, -math.inf, math.inf, math.nan]),
        (["1.000000000000000056e-01", "0.50000000000000000000000"], [0.1, 0.5]),
        (["1", '""', "3"], [1, None, 3]),
        *[
            (cells, cells)
            for cells in [
                ["1", "007"],
                ["1", "+4930123456"],
                ["1", "9223372036854775808"],
                ["0.5", "9007199254740993"],
                ["0.5", "9007199254740993.0"],
                ["0.5", "0.12345678901234567890123"],
                ["0.5", "12e3456"],
                ["0.5", "1e-400"],
                ["0.5", "01.5"],
                ["1", "1_000", "0x1f", "-", ".", "1e", "\uff11"],
                ["Nan", "Inf"],
            ]
        ],
    ],
    ids=str,
)
def test_a_column_is_numeric_only_if_nothing_is_lost(read, cells, values):
    with warnings.catch_warnings(action="ignore"):
        assert repr([row["v"] for row in read("\n".join(["v", *cells]))]) == repr(values)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_floats_come_back_exactly(values):
    text = "v\n" + "".join(f"{value!r}\n{value:.18e}\n" for value in values)
    elements, _ = read_in_steps(Csv(), text.encode(), 1000)
    assert [row["v"].hex() for row in elements] == [v.hex() for v in values for _ in range(2)]


def test_a_type_holds_for_the_whole_corpus(read):
    with pytest.warns(ShardstreamWarning, match="Only some files have the columns 'c'"):
        rows = read("a,b\n1,1\n", "b,c,a\n0.5,x,y\n")
    assert repr(rows) == "[{'a': '1', 'b': 1.0}, {'a': 'y', 'b': 0.5, 'c': 'x'}]"


def test_a_mostly_numeric_column_warns_and_names_the_cell(read):
    texts = "v\n1\n2\n", "v\n3\nn/a\n?\n"
    with pytest.warns(ShardstreamWarning, match="'v'.*record 3 has 'n/a'.*null_values="):
        assert read(*texts)[0] == {"v": "1"}
    assert [row["v"] for row in read(*texts, null_values=["n/a", "?"])] == [1, 2, 3, None, None]


@pytest.mark.parametrize(
    ("text", "decimal", "values"),
    [
        ("k;v\na;1.500\nb;2.250\n", ".", [1.5, 2.25]),
        ("k\tv\na\t1,5\nb\t2\n", ",", [1.5, 2.0]),
        ('k,v\na,"1,500"\nb,2\n', ",", [1.5, 2.0]),
    ],
)
def test_an_ambiguous_mark_is_not_guessed(read, text, decimal, values):
    with pytest.warns(ShardstreamWarning, match="decimal="):
        assert isinstance(read(text)[0]["v"], str)
    assert [row["v"] for row in read(text, decimal=decimal)] == values


@pytest.mark.parametrize(("cell", "options"), [("1,234.5", {}), ("1.200", {"decimal": ","})])
def test_thousands_marks_are_named_as_the_cause(read, cell, options):
    with pytest.warns(ShardstreamWarning, match="no thousands marks"):
        assert read(f"k;v\na;1\nb;2\nc;{cell}\n", **options)[2]["v"] == cell


def test_sentences_in_place_of_a_header_warn(read):
    text = "Good day.\tGuten Tag.\nBye.\tTschüss.\n"
    with pytest.warns(ShardstreamWarning, match="looks like a record.*names="):
        assert len(read(text)) == 1
    assert [row["en"] for row in read(text, names=["en", "de"])] == ["Good day.", "Bye."]


@pytest.mark.parametrize(
    "text",
    [
        "great film,positive\ndull,negative\nfine,positive\ngood,positive\n",
        "2024-01-05,rain\n2024-01-06,sun\n",
        "5/1/2024;rain\n12/10/2024;sun\n",
        "u17\tAnn\nu204\tBob\n",
        "cats/tom.jpg,cat\ndogs/rex.jpg,dog\n",
        "Ann,ann@example.org\nBob,bob@example.com\n",
        "https://example.org/a,cat\nhttp://example.org/b.png,dog\n",
    ],
)
def test_a_header_like_its_column_warns(read, text):
    with pytest.warns(ShardstreamWarning, match="looks like a record.*names="):
        read(text)
    assert len(read(text, names=["a", "b"])) == text.count("\n")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "file.name,user.email\ntom.jpg,ann@example.org\n",
        "town,2024-01,2024-02\nRome,5,7\n",
        ",cat,dog\ncat,9,1\ndog,2,8\n",
        "sentence1,sentence2\nroom 1,room 2\n",
        "node1,node2,weight\nnode5,node7,1\nnode6,node8,2\n",
        "id,Python,R\n1,Python,\n2,Python,R\n3,,R\n",
        "word,tag\n" + "word,noun\n" * 2 + "go,verb\n" * 40,
        "Sepal.Length,P@1\n5.1,0.5\n",
    ],
)
def test_names_with_digits_and_marks_are_names(read, text):
    assert len(read(text)) == text.count("\n") - 1


@pytest.mark.parametrize("names", [["No.", "Qty."], ["Your age?", "Your town?"]])
def test_abbreviations_and_questions_are_names(read, names):
    assert read(",".join(names) + "\n1,2\n") == [dict(zip(names, [1, 2], strict=True))]


def test_columns_can_be_kept_as_text(read):
    assert read("zip,n\n08123,1.10\n10115,2\n80331,3\n", as_text=["zip", "n"])[0] == {
        "zip": "08123",
        "n": "1.10",
    }
    with pytest.raises(UsageError, match="no field 'Zip'"):
        read("zip\n1\n", as_text=["Zip"])


def test_a_point_among_decimal_commas_may_group_thousands(read):
    with pytest.warns(ShardstreamWarning, match=r"'count'.*'1\.500'"):
        assert read("price;count\n0,5;1.500\n1.25;7\n")[0] == {"price": 0.5, "count": "1.500"}


@pytest.mark.parametrize(
    "cells",
    [
        ['"Stop," she said.', "plain"],
        ['"Never closed', "plain"],
        ['a 5" disk', "plain"],
    ],
)
def test_unquoted_tsv_keeps_its_quote_marks(read, cells):
    text = "id\ttext\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells))
    assert [row["text"] for row in read(text, suffix=".tsv")] == cells


def test_tsv_that_makes_sense_with_and_without_quoting_warns(read):
    text = 'id\ttext\n1\t"Opening\n2\tand closing"\n'
    with pytest.warns(ShardstreamWarning, match="quoting="):
        assert [row["text"] for row in read(text)] == ['"Opening', 'and closing"']
    assert read(text, quoting=True) == [{"id": 1, "text": "Opening\n2\tand closing"}]


def test_an_empty_row_among_records_is_no_end_of_a_title(read):
    assert len(read("a,b\nx,y\n\nz,w\nu,v\n")) == 3
    with pytest.warns(ShardstreamWarning, match="mostly numbers|repeats the header"):
        assert len(read("a,b\n1,2\n\na,b\n3,4\n")) == 3


def test_quoting_can_be_turned_off(read):
    assert read('a\tb\n1\t"x"\n') == [{"a": 1, "b": "x"}]
    assert read('a\tb\n1\t"x"\n', quoting=False) == [{"a": 1, "b": '"x"'}]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        (",a,b", ["column_1", "a", "b"]),
        ("a,a,a_2", ["a", "a_3", "a_2"]),
        ("a, b ,", ["a", "b", "column_3"]),
        ("country,2019,2020", ["country", "2019", "2020"]),
        ("0,1,2", ["0", "1", "2"]),
    ],
)
def test_every_column_gets_a_name_of_its_own(read, header, names):
    assert read(f"{header}\nx,y,z\n") == [dict(zip(names, "xyz", strict=True))]


@pytest.mark.parametrize(
    ("text", "doubt", "options", "rows"),
    [
        ("Sales\na,b\nx,y\n", "title.*skip_lines=", {"skip_lines": 1}, [{"a": "x", "b": "y"}]),
        ("1,good\n", "looks like a record.*names=", {"names": ["a", "b"]}, [{"a": 1, "b": "good"}]),
        ("t\nx, y\nz, w\n", "title", {"delimiter": "\t"}, [{"t": "x, y"}, {"t": "z, w"}]),
    ],
)
def test_a_doubtful_header_warns_and_can_be_settled(read, text, doubt, options, rows):
    with pytest.warns(ShardstreamWarning, match=doubt):
        read(text)
    assert read(text, **options) == rows


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("3", "header has 2 cells and the row '3' has 1"),
        ("3,x,y", "has 2 cells.* has 3"),
        ("3,x,", "has 2 cells.* has 3"),
        ('3,"x', "quote is not closed"),
        ('3,"x"y', "quote is not closed"),
    ],
)
def test_a_bad_row_is_named_and_can_be_skipped(read, row, reason):
    text = f'a,b\n1,x\n{row}\n4,y\n5,"z"\n'
    with pytest.raises(BadRecordError, match=reason) as caught:
        read(text)
    assert (caught.value.record, caught.value.offset) == (1, 8)
    with warnings.catch_warnings(action="ignore"):
        assert [row["a"] for row in read(text, on_bad="skip")] == [1, 4, 5]


def test_an_unclosed_quote_swallows_nothing(read):
    with pytest.raises(BadRecordError, match="never closed"):
        read('a,b\n1,"x\n2,y\n')
    with pytest.raises(BadFileError, match="quote in its header"):
        read('a,"b\n1,x\n')


def test_a_header_narrower_than_every_row_is_not_taken_for_a_title(read):
    with pytest.raises(BadRecordError, match=r"has 2 cells.* has 3"):
        read("a,b\nr,x,y\ns,z,w\n")


@pytest.mark.parametrize(
    "options",
    [{"delimiter": "::"}, {"null_values": [0]}, {"names": ["a", "a"]}, {"skip_lines": -1}],
    ids=str,
)
def test_wrong_options_are_named(read, options):
    with pytest.raises(UsageError, match=f"{next(iter(options))}="):
        read("a\n", **options)


def test_a_large_file_is_entered_among_quoted_line_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("shardstream.indexer.scan.SEGMENT_BYTES", 4096)
    rows = [{"n": n, "text": f"{n},inner\n" * (n % 40 + 2)} for n in range(500)]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["n", "text"])
        writer.writeheader()
        writer.writerows(rows)
    assert list(ss.open(ss.index(tmp_path, workers=0))) == rows


def test_an_unclosed_quote_is_named_before_the_size_limit_is():
    format = Csv(max_record_bytes=100)
    context = format.header(b"a,b\n", "a.csv").context
    scan = format.scan(memoryview(b'1,"x\n' + b"2,y\n" * 30), context, final=False)
    assert (len(scan.starts), "never closed" in scan.bad[0].reason) == (30, True)


def test_booleans_in_any_case_across_files(read):
    texts = "n,ok\n1,true\n2,FALSE\n", 'ok,n\n,3\n"True",4\n false ,5\n', "n,ok\n6,\n"
    assert repr([row["ok"] for row in read(*texts, booleans=True)]) == repr(
        [True, False, None, True, False, None]
    )
    assert read(*texts)[1]["ok"] == read(*texts, booleans=True, as_text="ok")[1]["ok"] == "FALSE"


def test_booleans_are_batched_as_bool(tmp_path):
    (tmp_path / "a.csv").write_text("n,ok\n1,true\n0,false\n1,\n")
    batch = ss.open(tmp_path, booleans=True, defaults={"ok": True}).batch(3)[0]
    assert (batch["ok"].dtype, batch["ok"].tolist()) == (bool, [True, False, True])
    assert batch["n"].dtype == "int64"


@pytest.mark.parametrize("odd", ["maybe", "1", "-true", "truer"])
def test_one_odd_cell_among_booleans_is_named(read, odd):
    texts = "ok\ntrue\nfalse\n", f"ok\n{odd}\n"
    with pytest.warns(ShardstreamWarning, match=f"'ok' is mostly true.*record 2 has '{odd}'"):
        assert [row["ok"] for row in read(*texts, booleans=True)] == ["true", "false", odd]
    assert [row["ok"] for row in read(*texts, booleans=True, null_values=odd)] == [
        True,
        False,
        None,
    ]
