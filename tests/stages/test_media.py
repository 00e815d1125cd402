"""The decoding stage in pipelines: on each format, with broken files, on workers and resumed."""

import io
import struct
import subprocess
import sys
import tarfile
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardstream as ss
from tests.support.plain import plain
from tests.support.tfrecord import write_tfrecord
from tests.support.token_files import mds_file

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 12, 16, 3), np.uint8)
RANDOM = {"size": 4, "crop": "random", "flip": True}


def encoded(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


FILES = list(map(encoded, PIXELS))


def corpus(kind, files, folder):
    """A dataset with the files in its field "data"."""
    path = folder / f"a.{kind}"
    if kind == "tar":
        with tarfile.open(path, "w") as tar:
            for n, data in enumerate(files):
                member = tarfile.TarInfo(f"{n}.data")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    elif kind == "tfrecord":
        write_tfrecord(path, [{"data": data, "n": n} for n, data in enumerate(files)])
    elif kind == "mds":
        path.write_bytes(mds_file({"data": ("png", None)}, [[data] for data in files]))
    elif kind == "parquet":
        pq.write_table(pa.table({"data": [{"bytes": data, "path": None} for data in files]}), path)
    else:
        for n, data in enumerate(files):
            (folder / f"a.{n:02}.png").write_bytes(data)
    return ss.open(folder, format=kind)


@pytest.mark.parametrize("kind", ["tar", "tfrecord", "mds", "parquet", "files"])
@pytest.mark.parametrize("size", [None, (12, 16)])
def test_each_format_is_decoded_and_a_broken_file_is_named_or_passed_over(kind, size, tmp_path):
    ds = corpus(kind, [*FILES[:5], FILES[5][:99], *FILES[6:]], tmp_path)
    images = ds.decode_image("data", size=size)
    assert len(images) == 24
    assert images.spec["data"].shape == (*(size or (None, None)), 3)
    np.testing.assert_array_equal(images.batch(5)[0]["data"], PIXELS[:5])
    where = r"a\.05\.png" if kind == "files" else rf"record 5 of .*a\.{kind}"
    with pytest.raises(ss.ElementError, match=rf"(?s)truncated.*decode_image\('data'\).*{where}"):
        images.batch(8)[0]

    good = np.delete(PIXELS, 5, 0)
    (skipped,) = ds.decode_image("data", size=size, on_error="skip").batch(24)
    np.testing.assert_array_equal(skipped["data"], good)
    (replaced,) = ds.decode_image("data", size=size, on_error="replace").batch(24)
    np.testing.assert_array_equal(np.delete(replaced["data"], 5, 0), good)
    assert replaced["data"][5].tolist() in good.tolist()


def test_the_raw_images_of_mds_are_decoded(tmp_path):
    raw = struct.pack("<III", 16, 12, 3) + b"RGB" + PIXELS[0].tobytes()
    (tmp_path / "a.mds").write_bytes(mds_file({"image": ("pil", None)}, [[raw]]))
    np.testing.assert_array_equal(ss.open(tmp_path).decode_image("image")[0]["image"], PIXELS[0])


def test_a_wrong_or_missing_field(tmp_path):
    with pytest.raises(ss.UnknownFieldError, match="'__key__', 'data'"):
        corpus("tar", FILES, tmp_path).decode_image("jpg")
    ds = ss.from_items([{"png": FILES[0]}, {"jpg": b""}, 3, {"png": FILES[1], "n": 1}])
    with pytest.raises(ss.UnknownFieldError, match="no field 'png'"):
        ds.decode_image("png")[1]
    kept = ds.decode_image("png", size=(12, 16), on_error="skip", max_error_rate=1)
    assert plain(list(kept)) == plain([{"png": PIXELS[0]}, {"png": PIXELS[1], "n": 1}])


def test_fields_can_be_selected_after_it(tmp_path):
    images = corpus("tfrecord", FILES, tmp_path).decode_image("data")
    assert plain([images.select(name)[2] for name in ("n", "data")]) == [
        {"n": 2},
        {"data": PIXELS[2].tolist()},
    ]


def test_a_field_that_is_not_asked_for_is_not_decoded():
    ds = ss.from_arrays({"png": [encoded(PIXELS[0]), b"broken"], "label": np.array([7, 8])})
    assert ds.decode_image("png", **RANDOM).column("label", workers=0).tolist() == [7, 8]
    kept = ds.decode_image("png", on_error="skip", max_error_rate=1)
    assert kept.column("label", workers=0).tolist() == [7]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_draws_are_the_same_on_workers_and_resumed_and_differ_elsewhere(on_error, tmp_path):
    same = corpus("tar", [encoded(PIXELS.reshape(72, 64, 3))] * 24, tmp_path).shuffle()
    ds = same.decode_image("data", **RANDOM, on_error=on_error).batch(4)

    def loader_of(rank, workers=0):
        return ss.Loader(ds, workers=workers, rank=rank, world_size=2, remainder="uneven")

    def crops(batches):
        return [image.tobytes() for batch in batches for image in batch["data"]]

    seen = []
    for rank in range(2):
        with loader_of(rank) as loader:
            epochs = crops(loader), crops(loader)
        seen += [*epochs[0], *epochs[1]]
    assert len(set(seen)) == 48

    with loader_of(1) as loader:
        first, state = crops(islice(loader, 1)), loader.state_dict()
    with loader_of(1, workers=2) as loader:
        loader.load_state_dict(state)
        assert (first + crops(loader), crops(loader)) == epochs


def test_fields_share_their_draws_unless_their_seeds_differ():
    ds = ss.from_items([dict.fromkeys("abc", data) for data in FILES])
    ds = ds.decode_image("a", **RANDOM).decode_image("b", **RANDOM)
    for element in plain(list(ds.decode_image("c", **RANDOM, seed=1))):
        assert element["a"] == element["b"] != element["c"]


def test_elements_made_from_one_input_draw_apart():
    ds = ss.from_items(FILES[:1]).flat_map(lambda data: [{"a": data}] * 9)
    assert len({element["a"].tobytes() for element in ds.decode_image("a", **RANDOM)}) == 9


def test_a_written_result_is_not_reused_for_another_size(tmp_path):
    ds = ss.from_items([{"a": FILES[0]}])
    for size in 2, 3:
        written = ds.decode_image("a", size=size).write(tmp_path / "out", key=1, workers=0)
        assert written[0]["a"].shape == (size, size, 3)


def test_each_stage_names_its_extra_and_nothing_else_needs_one():
    script = """
import sys
sys.modules.update(dict.fromkeys("PIL simplejpeg cykooz_resizer miniaudio soundfile soxr".split()))
import shardstream as ss
ds = ss.from_items([{"a": b""}])
for decode in ds.decode_image, ds.decode_audio:
    try:
        decode("a")
    except ss.MissingExtraError as error:
        print(str(error).split()[-1])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ['"shardstream[image]".', '"shardstream[audio]".']
