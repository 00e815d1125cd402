import io
import subprocess
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardstream as ss
from shardstream.errors import BadFileError, BadRecordError, ShardstreamWarning
from shardstream.formats.tar import Tar
from tests.support import corpora
from tests.support.scanning import read_in_steps

small_shards = corpora.small_shards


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
    elements, _ = read_in_steps(Tar(dotted_keys=False), data, 100_000)
    assert elements == [{"__key__": str(n), f"{n}.jpg": b"ab"} for n in range(1100)]


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "a.tar").write_text("<html>Not found</html>")
    with pytest.raises(BadFileError, match="does not begin as a tar"):
        ss.open(tmp_path)


def packed(path, names):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(archive([(name, name.encode()) for name in names], tarfile.GNU_FORMAT))
    return path


@pytest.mark.usefixtures("small_shards")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [2, 400])
def test_scattered_samples_warn_until_they_are_packed_in_order(tmp_path, count):
    path = packed(tmp_path / "a.tar", [f"d/{n}.{end}" for end in "xy" for n in range(count)])
    for _ in range(2):
        with pytest.warns(ShardstreamWarning, match="not adjacent.*--sort=name"):
            ss.open(path)
    assert len(ss.open(path, allow_scattered=True, defaults={"x": b"", "y": b""})) == 2 * count
    if subprocess.run(["tar", "--sort=name", "--version"], capture_output=True).returncode:
        pytest.skip("tar is not GNU tar")
    for words in ["xf", "a.tar"], ["--sort=name", "-cf", "b.tar", "d"]:
        subprocess.run(["tar", *words], cwd=tmp_path, check=True)
    assert len(ss.open(tmp_path / "b.tar")) == count


@pytest.mark.filterwarnings("error")
@pytest.mark.filterwarnings("ignore:.*defaults=")
@pytest.mark.parametrize("key", ["scan.{}", "{0}.rf.a{0}"])
@pytest.mark.parametrize("count", [8, 600])
def test_dots_in_keys_warn_until_the_option_is_given(tmp_path, key, count):
    keys = list(map(key.format, range(count)))
    path = packed(tmp_path / "a.tar", [f"{key}.{end}" for key in keys for end in "xy"])
    for _ in range(2):
        with pytest.warns(ShardstreamWarning, match="dotted_keys=True"):
            ss.open(path)
    assert list(ss.open(path, dotted_keys=True)) == [
        {"__key__": key, "x": f"{key}.x".encode(), "y": f"{key}.y".encode()} for key in keys
    ]
    assert ss.open(path, dotted_keys=False)[0]["__key__"] == keys[0].partition(".")[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.filterwarnings("ignore:.*defaults=")
@pytest.mark.parametrize(
    "archives",
    [
        [["0001.jpg", "0001.seg.png", "0001.depth.png"]],
        [[f"{n}.view{view}.jpg" for n in range(2) for view in range(24)]],
        [[f"{n}.{image}.jpg" for n in range(20) for image in range(30 if n == 7 else 3)]],
        [["0.jpg", "1.jpg"], ["0.png", "1.png"]],
        [["0.jpg", "1.png", "0.jpg", "1.png"]],
        [["0.jpg"], []],
    ],
)
def test_ordinary_archives_do_not_warn(tmp_path, archives):
    for number, names in enumerate(archives):
        packed(tmp_path / f"{number}.tar", names)
    bodies = [body for one in ss.open(tmp_path) for body in list(one.values())[1:]]
    assert sorted(bodies) == sorted(name.encode() for names in archives for name in names)


def test_an_archive_of_no_bytes_is_cut_short_and_can_be_skipped(tmp_path):
    packed(tmp_path / "0.tar", ["a.x"])
    (tmp_path / "1.tar").touch()
    with pytest.raises(BadRecordError, match=r"1\.tar.*no bytes"):
        ss.open(tmp_path)
    for _ in range(2):
        with pytest.warns(ShardstreamWarning, match=r"1\.tar.*no bytes"):
            assert len(ss.open(tmp_path, on_bad="skip")) == 1
