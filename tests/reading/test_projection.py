import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardstream as ss
from shardstream.blocks.columns import Dense, Lists, Objects
from shardstream.blocks.spec import Field
from shardstream.errors import ElementError, ShardstreamWarning, UnknownFieldError, UsageError
from shardstream.indexer.build import open_manifest
from shardstream.reading.casting import CastError, cast
from shardstream.reading.reader import Reader
from tests.support.corpora import read_all, write_jsonl
from tests.support.tfrecord import write_tfrecord

RECORDS = [
    {"id": 1, "tokens": [1, 2], "text": "a", "score": 5, "meta": {"n": 1, "w": None}},
    {"id": 2, "tokens": [], "text": None, "meta": {"n": 2, "w": 0.5}},
    {"id": 3, "tokens": [3, 300], "text": "c", "score": None, "meta": {"n": 3}},
]


@pytest.fixture
def manifest(tmp_path):
    return open_manifest(write_jsonl(tmp_path / "a.jsonl", RECORDS))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fields", [["text", "id"], ("id",), "tokens", []])
def test_names_choose_fields_and_their_order(manifest, fields):
    names = [fields] if isinstance(fields, str) else list(fields)
    found = read_all(manifest, fields=fields)
    assert found == [{name: record[name] for name in names} for record in RECORDS]
    assert list(found[0]) == list(Reader(manifest, fields=fields).spec) == names


def test_dtypes_are_imposed(manifest):
    reader = Reader(manifest, fields={"id": "float32", "tokens": np.uint16, "meta": {"n": "i1"}})
    assert repr(reader.spec) == "{'id': float32, 'tokens': uint16[?], 'meta': {'n': int8}}"
    block = reader.read([2, 0])
    assert block.fields["id"].array.dtype == np.float32
    assert block.fields["tokens"].items.array.dtype == np.uint16
    assert block.fields["tokens"].items.array.tolist() == [3, 300, 1, 2]
    assert block.fields["meta"].elements() == [{"n": 3}, {"n": 1}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tokens": "uint8"}, r"a.jsonl: record 2: field 'tokens'.*300 does not fit uint8"),
        ({"id": bool}, "record 2.*3 does not fit bool"),
        ({"id": str}, "record 2.*3 is not a string"),
        ({"text": Field(np.dtype(int))}, "record 1.*no value.*defaults="),
        ({"tokens": Field(np.dtype(int), (2,))}, r"record 1.*\[\] does not have 2 values"),
        ({"tokens": Field(np.dtype(int))}, "record 2.*is not one value"),
    ],
)
def test_a_value_that_does_not_fit_is_named(manifest, fields, words):
    with pytest.raises(ElementError, match=words):
        Reader(manifest, fields=fields).read([2, 1, 0])


def test_a_numeric_field_with_gaps_warns_until_it_has_a_default(manifest, recwarn):
    with pytest.warns(ShardstreamWarning, match=r"'score', 'meta.w'.*defaults="):
        assert read_all(manifest) == RECORDS
    for weight in ({"meta.w": 1}, {"meta": {"w": 1}}):
        reader = Reader(manifest, defaults={"score": -1, "text": "", **weight})
        for positions in ([0, 1, 2], [1], [0]):
            block = reader.read(positions)
            assert isinstance(block.fields["score"], Dense)
            assert [(row["score"], row["text"], row["meta"]["w"]) for row in block.elements()] == [
                [(5, "a", 1), (-1, "", 0.5), (-1, "c", 1)][at] for at in positions
            ]
    assert not recwarn


def test_a_field_of_mixed_types_stays_one_with_a_default(tmp_path):
    manifest = open_manifest(write_jsonl(tmp_path / "a.jsonl", [{"v": 1}, {"v": "a"}, {}]))
    for positions in ([0], [2], [0, 2]):
        assert Reader(manifest, defaults={"v": 0}).read(positions).fields["v"].opaque


def test_a_default_must_fit_its_field(manifest):
    with pytest.raises(UsageError, match=r"default for field 'score'.*nan"):
        Reader(manifest, defaults={"score": math.nan})
    found = read_all(manifest, fields={"score": float}, defaults={"score": math.nan})
    assert np.array_equal([row["score"] for row in found], [5, math.nan, math.nan], equal_nan=True)


def test_a_default_for_a_sequence_may_have_another_length(tmp_path):
    manifest = open_manifest(write_jsonl(tmp_path / "a.jsonl", [{"v": [1, 2]}, {}]))
    assert read_all(manifest, defaults={"v": []}) == [{"v": [1, 2]}, {"v": []}]
    assert read_all(manifest, defaults={"v": [0, 0]}) == [{"v": [1, 2]}, {"v": [0, 0]}]


@pytest.mark.parametrize(
    "options", [{"fields": ["nope"]}, {"fields": {"nope": int}}, {"defaults": {"nope": 0}}]
)
def test_an_unknown_field_is_named(manifest, options):
    with pytest.raises(UnknownFieldError, match=r"'nope'.*'tokens'"):
        Reader(manifest, **options)


@pytest.mark.filterwarnings("ignore:.*null or absent")
def test_another_corpus_takes_this_ones_spec(tmp_path):
    train = [{"v": [1, 2], "w": 0.5, "s": [b"a", b"b"], "rare": 1}, {"v": [], "w": 1.5, "s": b"c"}]
    spec = open_manifest(write_tfrecord(tmp_path / "train", train)).spec
    test = write_tfrecord(tmp_path / "test", [{"v": 7, "w": 2, "s": b"d", "more": 0}])
    reader = Reader(open_manifest(test), fields=spec)
    assert reader.spec == spec
    block = reader.read([0])
    assert isinstance(block.fields["v"], Lists)
    [found] = block.elements()
    assert (found["v"].tolist(), found["w"].dtype, found["s"]) == ([7], np.float32, [b"d"])
    assert sorted(found) == ["s", "v", "w"]


@pytest.mark.parametrize(
    ("train", "test"), [({"x": 0.5}, {"x": 2}), (0.5, 2), ({"value": 0.5}, {"value": 2})]
)
def test_a_spec_with_an_origin_can_be_imposed(tmp_path, train, test):
    first, second = (
        write_jsonl(tmp_path / "a.jsonl", [train]),
        write_jsonl(tmp_path / "b.jsonl", [test]),
    )
    spec = ss.open(first, origin=True).spec
    ds = ss.open(second, fields=spec, origin=True)
    named = test if isinstance(test, dict) else {"value": test}
    assert (ds.spec, ds[0]) == (spec, {**named, "__file__": str(second), "__record__": 0})
    without = ss.open(second, fields=spec)
    assert (without.spec, without[0]) == (ss.open(first).spec, test)


def test_an_origin_that_was_written_is_data(tmp_path):
    ds = ss.open(write_jsonl(tmp_path / "a.jsonl", [{"x": 1}]), origin=True)
    ds.write(tmp_path / "copy", workers=0)
    assert list(ss.open(tmp_path / "copy", fields=ds.spec)) == list(ds)


def test_digits_in_a_csv_file_are_made_text_by_as_text(tmp_path):
    (tmp_path / "a.csv").write_text("zip\n10115\n")
    with pytest.raises(ElementError, match=r"10115 is not a string.*as_text=\['zip'\]"):
        ss.open(tmp_path, fields={"zip": str})[0]
    assert ss.open(tmp_path, fields={"zip": str}, as_text=["zip"])[0] == {"zip": "10115"}


def test_bytes_can_be_read_as_text_if_they_are(tmp_path):
    manifest = open_manifest(write_tfrecord(tmp_path / "a", [{"s": "é"}, {"s": b"\xff"}]))
    reader = Reader(manifest, fields={"s": str})
    assert reader.read([0]).elements() == [{"s": "é"}]
    with pytest.raises(ElementError, match=r"record 1.*not UTF-8"):
        reader.read([0, 1])


def test_tuples_stay_whole(tmp_path):
    pairs = ss.from_items([(1, "a"), (300, "b")]).write(tmp_path / "pairs")
    manifest = open_manifest(tmp_path / "pairs")
    assert [row["value"] for row in read_all(manifest, origin=True)] == list(pairs)
    assert Reader(manifest).read([]).elements() == []
    assert read_all(manifest, fields=pairs.spec) == list(pairs)
    with pytest.raises(ElementError, match=r"record 1.*300 does not fit uint8"):
        read_all(manifest, fields=(Field(np.dtype("u1")), Field(str)))


def test_origin_and_narrowing(manifest, tmp_path):
    reader = Reader(
        manifest, fields={"id": "int8", "score": None}, defaults={"score": 0}, origin=True
    )
    path = str(tmp_path / "a.jsonl")
    assert reader.read([1]).elements() == [{"id": 2, "score": 0, "__file__": path, "__record__": 1}]
    for names in (["__record__", "score"], ["id"], ["__file__"]):
        narrow = reader.with_fields(names)
        assert list(narrow.spec) == names
        assert narrow.read([1]).elements() == [
            {n: reader.read([1]).elements()[0][n] for n in names}
        ]
    with pytest.raises(UnknownFieldError):
        reader.with_fields(["text"])


INTEGERS = st.sampled_from([2**n + d for n in (0, 7, 8, 24, 31, 53, 63) for d in (-1, 0, 1)])


@given(
    INTEGERS | INTEGERS.map(int.__neg__) | INTEGERS.map(float) | st.floats(),
    st.sampled_from(["?", "i1", "u1", "i4", "i8", "u8"]),
)
def test_a_number_fits_an_integer_dtype_exactly_when_it_is_in_its_range(number, dtype):
    least, most = (0, 1) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    fits = least <= number <= most and number == int(number)
    for block in (Objects([number]), Dense(np.array([number]))):
        if fits:
            assert cast(block, Field(np.dtype(dtype))).array.tolist() == [number]
        else:
            with pytest.raises(CastError):
                cast(block, Field(np.dtype(dtype)))


@pytest.mark.parametrize(("number", "dtype"), [(2**24 + 1, "f4"), (2**63 - 1, "f8"), (1e39, "f4")])
def test_a_float_dtype_neither_rounds_an_integer_nor_overflows(number, dtype):
    for block in (Objects([number]), Dense(np.array([number]))):
        with pytest.raises(CastError):
            cast(block, Field(np.dtype(dtype)))


@pytest.mark.parametrize("text", ["", "\n"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    "options",
    [{}, {"fields": ["id"]}, {"fields": {"id": "int8"}, "origin": True}, {"defaults": {"id": 0}}],
)
def test_an_empty_file_lacks_no_field(tmp_path, name, text, options):
    (tmp_path / name).write_text(text)
    empty = ss.open(tmp_path / name, **options)
    assert list(empty.select("id").batch(2)) == []
    full = ss.from_arrays({"id": np.eye(2)})
    assert ss.concat([empty, full]).batch(2, ragged=True)[0]["id"].shape == (2, 2)


def test_the_origin_may_be_listed_among_the_fields(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    expected = {"id": 2, "__file__": str(path), "__record__": 1}
    for fields in ["id", "__file__"], {"id", "__record__"}:
        assert ss.open(path, fields=fields, origin=True)[1] == expected
    with pytest.raises(UnknownFieldError, match="__record__"):
        ss.open(path, fields={"id": None, "__record__": "int8"}, origin=True)
    with pytest.raises(UnknownFieldError, match="__file__"):
        ss.open(path, fields=["id", "__file__"])
    (text := tmp_path / "a.txt").write_text("one\n")
    assert ss.open(text, fields=["__record__"], origin=True)[0]["value"] == "one"


@pytest.mark.parametrize("fields", [["value"], {"value": "int32"}, ["value", "__file__"]])
@pytest.mark.parametrize("others", [[None], [{"value": 0, f"k{n}": 0} for n in range(5000)]])
@pytest.mark.filterwarnings("ignore:.*null or absent")
def test_a_field_named_value_is_not_taken_for_the_element(tmp_path, fields, others):
    path = write_jsonl(tmp_path / "a.jsonl", [{"value": 7, "other": 2}, *others])
    assert ss.open(path, fields=fields, origin=True)[0]["value"] == 7
