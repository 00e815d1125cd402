import io
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardstream as ss
from shardstream.errors import BadFileError, BadRecordError, ShardstreamWarning
from shardstream.formats.tar import Tar
from tests.support.scanning import read_in_steps


def archive(files, format=tarfile.PAX_FORMAT):
    """`files` pairs names with their bytes, or with a type of member."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as tar:
        for name, body in files:
            info = tarfile.TarInfo(name)
            info.mtime = 0.5 if format == tarfile.PAX_FORMAT else 0
            if body in (tarfile.DIRTYPE, tarfile.SYMTYPE):
                info.type = body
            else:
                info.size = len(body)
            tar.addfile(info, io.BytesIO(body))
    return out.getvalue()


SAMPLES = st.dictionaries(
    st.sampled_from(["a", "./b", "v1.2/c", "é", "\udcff", "deep/" * 25 + "d"]),
    st.dictionaries(
        st.sampled_from(["jpg", "seg.png", "cls"]),
        st.sampled_from([b"", b"x", bytes(512), b"y" * 513, archive([("inner.txt", b"")])]),
        min_size=1,
    ),
)


@given(
    SAMPLES,
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.integers(100, 5000),
)
def test_samples_are_what_tarfile_packed_wherever_the_bytes_are_cut(samples, format, step):
    files = [(f"{key}.{name}", body) for key in samples for name, body in samples[key].items()]
    expected = [{"__key__": key, **fields} for key, fields in samples.items()]
    assert read_in_steps(Tar(), archive(files, format) * 2, step) == (expected * 2, [])


def test_what_is_not_data_is_passed_over(tmp_path):
    files = [
        ("d", tarfile.DIRTYPE),
        ("d/a.JPG", b"picture"),
        ("d/._a.cls", b"finder"),
        ("d/.DS_Store", b"finder"),
        ("__meta__/a.json", b"{}"),
        ("d/a.cls", b"7 "),
        ("d/b.jpg", tarfile.SYMTYPE),
        ("README", b"hello"),
    ]
    (tmp_path / "a.tar").write_bytes(archive(files))
    with pytest.warns(ShardstreamWarning, match=r"2 members.*d/b\.jpg"):
        ds = ss.open(tmp_path)
    assert list(ds) == [{"__key__": "d/a", "jpg": b"picture", "cls": b"7 "}]


FOUR = archive([(f"{key}.{n}", b"body") for key in "abcd" for n in "xy"], tarfile.GNU_FORMAT)


@pytest.mark.parametrize("size", [512, 514, 1024, 1100, 2048, 8 * 1024, 8 * 1024 + 100])
def test_a_cut_archive_is_never_a_shorter_one(tmp_path, size):
    (tmp_path / "a.tar").write_bytes(FOUR[:size])
    with pytest.raises(BadRecordError, match=r"a\.tar.*cut short"):
        ss.open(tmp_path)


@pytest.mark.parametrize("step", [300, 100_000])
@pytest.mark.parametrize(("member", "kept"), [(2, "cd"), (3, "ad"), (7, "abc")])
def test_no_sample_lacks_a_file_whose_header_is_damaged(member, kept, step):
    data = bytearray(FOUR)
    data[member * 1024] ^= 1
    elements, bad = read_in_steps(Tar(), bytes(data), step)
    assert elements == [{"__key__": key, "x": b"body", "y": b"body"} for key in kept]
    assert ["damaged" in reason for _, reason in bad] == [True]


def test_a_repeated_field_is_a_bad_record():
    data = archive([("a.x", b"ab"), ("b.x", b"cd"), ("b.X", b"ef"), ("c.x", b"gh")])
    elements, [(_, reason)] = read_in_steps(Tar(), data, 700)
    assert [element["__key__"] for element in elements] == ["a", "c"]
    assert "two files of type 'x'" in reason


def test_names_that_are_data_do_not_become_columns():
    data = archive([(f"{n}.{n}.jpg", b"ab") for n in range(1100)], tarfile.GNU_FORMAT)
    elements, _ = read_in_steps(Tar(), data, 100_000)
    assert elements == [{"__key__": str(n), f"{n}.jpg": b"ab"} for n in range(1100)]


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "a.tar").write_text("<html>Not found</html>")
    with pytest.raises(BadFileError, match="does not begin as a tar"):
        ss.open(tmp_path)
