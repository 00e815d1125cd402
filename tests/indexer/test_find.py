import gzip
import zlib

import numpy as np
import pytest

from shardstream.errors import BadFileError, MissingFileError, UsageError
from shardstream.indexer.build import index, open_manifest
from tests.support.corpora import flipped, read_all, scans, text_of, write, write_jsonl, write_lines
from tests.support.tfrecord import frame


@pytest.fixture
def corpus(tmp_path):
    for name in ("b.txt", "a/z.TXT", "a/b/c.txt.GZ", "B.txt"):
        data = f"{name}\n".encode()
        write(tmp_path / name, gzip.compress(data) if name.endswith("GZ") else data)
    return tmp_path


def test_a_folder_or_glob_is_sorted_and_a_list_keeps_its_order(corpus, monkeypatch):
    monkeypatch.chdir(corpus)
    everything = ["B.txt", "a/b/c.txt.GZ", "a/z.TXT", "b.txt"]
    for source in (corpus, ".", "./", "*", "**", f"{corpus}/**/*.*", f"file://{corpus}"):
        assert read_all(open_manifest(source)) == everything
    assert read_all(open_manifest("[bB].txt")) == ["B.txt", "b.txt"]
    listed = open_manifest(["b.txt", corpus / "a", "b.txt"], allow="repeats")
    assert read_all(listed) == ["b.txt", *everything[1:3], "b.txt"]


def test_a_name_with_brackets_is_a_name(tmp_path):
    write_lines(tmp_path / "run [1]" / "a[0].txt", ["x"])
    for source in ("run [1]", "run [1]/a[0].txt", "run [1]/*.txt"):
        assert read_all(open_manifest(tmp_path / source)) == ["x"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_jsonl(tmp_path / "blobs" / "0a1b", [1])
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.jsonl").symlink_to(tmp_path / "blobs" / "0a1b")
    (tmp_path / "data" / "again").symlink_to(tmp_path / "data")
    assert read_all(open_manifest(tmp_path / "data")) == [1]
    (tmp_path / "blobs" / "0a1b").unlink()
    with pytest.raises(MissingFileError, match=r"a.jsonl"):
        open_manifest(tmp_path / "data")


def test_what_is_not_data_is_passed_over_and_named(tmp_path, caplog):
    write_jsonl(tmp_path / "a.jsonl", [1234567])
    others = [
        ".git",
        "LICENSE.txt",
        "README.md",
        "_SUCCESS",
        "dataset_info.json",
        "get.py",
        "x.png",
    ]
    for name in others:
        write(tmp_path / name, b"\0\1" if name == "x.png" else b"words")
    for _ in range(2):
        caplog.clear()
        with caplog.at_level("INFO", "shardstream"):
            manifest = index(tmp_path)
        assert read_all(manifest) == [1234567]
        assert sorted(manifest.passed_over) == [str(tmp_path / name) for name in others]
        assert all(name in caplog.text for name in others)
    assert read_all(open_manifest(tmp_path / "README.md")) == ["words"]


def test_mixed_formats_are_refused_until_one_is_chosen(corpus):
    write_jsonl(corpus / "c.jsonl", [1])
    with pytest.raises(UsageError, match=r"text \(B.txt.*jsonl \(c.jsonl\).*format="):
        open_manifest(corpus)
    assert read_all(open_manifest(corpus, format="jsonl")) == [1]
    assert len(open_manifest(corpus, format="text")) == 4
    assert read_all(open_manifest(corpus / "c.jsonl", format="text")) == ["1"]
    assert len(open_manifest(corpus, format="files")) == 5


def test_a_small_file_of_a_known_format_does_not_pass_for_the_corpus(tmp_path):
    write_lines(tmp_path / "train.en", ["the corpus itself"])
    write_lines(tmp_path / "vocab.txt", ["the"])
    with pytest.raises(UsageError, match=r"vocab\.txt.*train\.en.*format="):
        open_manifest(tmp_path)


def test_tokens_are_not_read_from_the_tables_beside_them(tmp_path):
    write(tmp_path / "part.npy", bytes([1, 0, 2, 0]))
    write_lines(tmp_path / "part.csv.gz", ["start,end", "0,2"])
    manifest = open_manifest(tmp_path, format="bin", dtype="<u2", length=2)
    assert np.array_equal(read_all(manifest), [[1, 2]])
    assert manifest.passed_over == {str(tmp_path / "part.csv.gz"): "not bin"}


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
@pytest.mark.parametrize("name", ["train-00000-of-00001", "misnamed.txt"])
@pytest.mark.parametrize("size", [376, 35_615, 40_056, 559_903])
def test_tfrecord_is_known_by_content_even_when_it_begins_as_an_archive(
    tmp_path, size, name, compress
):
    write(tmp_path / name, compress(frame(b"x" * size)))
    assert read_all(open_manifest(tmp_path, raw=True)) == [b"x" * size]


def test_one_of_a_series_with_a_damaged_start_is_not_passed_over(tmp_path):
    write(tmp_path / "part-0", frame({"a": 1}))
    write(tmp_path / "part-1", flipped(frame({"a": 2}), 0))
    with pytest.raises(BadFileError, match="part-1"):
        open_manifest(tmp_path)


def test_text_and_tokens_that_begin_as_archives_are_left_as_they_are(tmp_path):
    assert read_all(open_manifest(write_lines(tmp_path / "a.txt", ["x^2 + 1"]))) == ["x^2 + 1"]
    path = write(tmp_path / "a.bin", b"\x1f\x8b\x08\0")
    assert np.array_equal(read_all(open_manifest(path, dtype="u1", length=4)), [[31, 139, 8, 0]])


@pytest.mark.parametrize(
    ("name", "data", "error", "words"),
    [
        ("a.txt.gz", b"plain\n", BadFileError, "name says gzip"),
        ("a.txt.zst", b"", BadFileError, "name says zstd"),
        ("a.jsonl.lz4", b'\4"M\30', BadFileError, "lz4 file.*zstd or gzip"),
        ("a.lz4", b'\4"M\30', BadFileError, "a.lz4: it is a lz4 file"),
        ("a.xlsx", b"PK\3\4\24\0", BadFileError, "a.xlsx: it is a ZIP archive.*CSV"),
        ("a.csv", b"PK\3\4\24\0", BadFileError, "a.csv: it is a ZIP archive"),
        ("a.dat", b"\0\1\2", UsageError, "cannot be told.*format="),
        ("README.md", b"words", MissingFileError, "no data files, only README.md"),
    ],
)
def test_files_that_cannot_be_read_say_why(tmp_path, name, data, error, words):
    write(tmp_path / name, data)
    with pytest.raises(error, match=words):
        open_manifest(tmp_path)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl.gz", "a.bin", "train-0-of-1"])
def test_a_git_lfs_pointer_does_not_pass_for_its_data(tmp_path, name):
    pointer = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{'0' * 64}", "size 12"]
    write(tmp_path / name, text_of(pointer))
    with pytest.raises(BadFileError, match=f"{name}: it is a Git LFS pointer"):
        open_manifest(tmp_path, **{"dtype": "u1", "length": 4} if name == "a.bin" else {})


@pytest.mark.parametrize("name", ["nothing.txt", "*.nothing", "nowhere/*.txt", "."])
def test_a_source_with_no_files_is_named(tmp_path, name):
    with pytest.raises(MissingFileError) as failure:
        open_manifest(tmp_path / name)
    assert str(tmp_path / name) in str(failure.value)


@pytest.mark.parametrize("source", [[], 5, None, {"a": "b"}, [[1]]])
def test_what_is_no_source_is_refused(source):
    with pytest.raises(UsageError):
        open_manifest(source)


def test_manifests_and_files_in_one_list(corpus):
    first, second = index(corpus / "a"), index(corpus / "b.txt", corpus / "any name")
    with scans() as scanned:
        joined = open_manifest([second.path, corpus / "B.txt", first])
    assert read_all(joined) == ["b.txt", "B.txt", "a/b/c.txt.GZ", "a/z.TXT"]
    assert scanned == [1]
    with pytest.raises(UsageError, match=r"ss.concat"):
        open_manifest([first, index(write_jsonl(corpus / "c.jsonl", [1]))])
    with pytest.raises(UsageError, match="was made with format='text'"):
        open_manifest(first.path, skip_blank=True)
