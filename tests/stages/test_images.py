"""The pixels of `decode_image`, against Pillow and against figures that torchvision made."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import shardstream as ss

pytestmark = pytest.mark.filterwarnings("error")

FOLDER = Path(__file__).parent / "media"
TORCHVISION = dict(np.load(FOLDER / "torchvision.npz"))
JPEG = (FOLDER / "cat.jpg").read_bytes()
CAT = Image.open(io.BytesIO(JPEG)).convert("RGB")


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def decoded(data, **options):
    return ss.from_items([{"image": data}]).decode_image("image", **options)[0]["image"]


def assert_close(got, expected, most, mean=None):
    assert (got.dtype, got.shape) == (np.uint8, np.shape(expected))
    errors = np.abs(got.astype(int) - np.asarray(expected))
    assert errors.max() <= most
    assert errors.mean() <= (mean or most)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        *((mode, "JPEG", {}) for mode in ("RGB", "L", "CMYK")),
        *(("RGB", "JPEG", {name: True}) for name in ("progressive", "keep_rgb")),
        *(("RGB", "JPEG", {"subsampling": n}) for n in (0, 1)),
        *((mode, "PNG", {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        *(("RGB", format, {}) for format in ("WEBP", "GIF", "BMP", "TIFF")),
    ],
)
def test_every_kind_of_file_gives_pillows_rgb_and_fails_if_cut(mode, format, options, monkeypatch):
    data = encoded(CAT.crop((100, 100, 201, 167)).convert(mode), format, **options)
    expected = Image.open(io.BytesIO(data)).convert("RGB")
    assert_close(decoded(data), expected, 0)
    assert_close(decoded(data, size=(40, 150)), expected.resize((150, 40), Image.BILINEAR), 1)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(ss.ElementError, match="Cannot decode field 'image'"):
        decoded(data[: len(data) * 3 // 4], size=8, crop="random")
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_pixels_agree_with_torchvision():
    assert_close(decoded(JPEG)[100:148, 150:214], TORCHVISION["corner"], 0)
    assert_close(decoded(JPEG, size=(90, 80)), TORCHVISION["resized"], 1)
    # torchvision resizes before it crops, so its edges take in a little of what lies beyond.
    inner = np.s_[:, 1:-1]
    assert_close(decoded(JPEG, size=80, crop="center")[inner], TORCHVISION["center"][inner], 1)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_not_clipped(format):
    data = encoded(Image.fromarray(np.uint16([[0, 255, 0x8080, 65535]])), format)
    assert decoded(data).tolist() == [[[value] * 3 for value in (0, 0, 128, 255)]]


def test_transparency_is_dropped():
    image = Image.new("P", (1, 1))
    image.putpalette([9, 8, 7, 1, 1, 1])
    assert decoded(encoded(image, "PNG", transparency=b"\x80\x40")).tolist() == [[[9, 8, 7]]]


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_an_image_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(CAT.crop((100, 50, 301, 195)), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert_close(decoded(data), upright, 0)
    options = {"size": (10, 12), "crop": "random", "scale": (0.5, 1), "flip": True}
    assert_close(decoded(data, **options), decoded(encoded(upright, "BMP"), **options), 8, 1.5)


def test_an_orientation_in_xmp_counts_too():
    data = encoded(CAT.crop((100, 50, 301, 195)), "JPEG", xmp=b'<x tiff:Orientation="6"/>')
    assert_close(decoded(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))), 0)


@pytest.mark.parametrize(("subsampling", "factors"), [(2, 0x41), (2, 0x14), (1, 0x12)])
def test_a_jpeg_with_a_rare_subsampling(subsampling, factors):
    """Flat grey codes every block alike, so the blocks may be grouped anew."""
    grey = Image.new("RGB", (64, 64), (128,) * 3)
    data = bytearray(encoded(grey, "JPEG", subsampling=subsampling))
    data[data.index(b"\xff\xc0") + 11] = factors
    assert_close(decoded(bytes(data)), Image.open(io.BytesIO(data)), 0)


@pytest.mark.parametrize("size", [(70, 100), (35, 50), (16, 24), (1, 1)])
def test_a_jpeg_that_is_decoded_smaller_stays_close(size):
    assert_close(decoded(JPEG, size=size), CAT.resize(size[::-1], Image.BILINEAR), 8, 1.5)


def test_a_jpeg_with_lost_pixels_is_an_error_but_one_with_a_harmless_flaw_is_not():
    padded = JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    for data in padded, JPEG + b"more", JPEG[:-2] + bytes(range(20)) + JPEG[-2:]:
        assert_close(decoded(data), CAT, 0)
    for data in JPEG[:9000] + b"\xff\xd9", JPEG[:-100], padded[:9000]:
        with pytest.raises(ss.ElementError, match=r"cut short|truncated"):
            decoded(data)


def test_broken_exif_is_passed_over():
    data = encoded(CAT, "PNG", exif=b"Exif\0\0nonsense", compress_level=0)
    assert_close(decoded(data), CAT, 0)


@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_too_many_pixels_are_refused_from_the_header(pillows_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    at = JPEG.index(b"\xff\xc0") + 5
    jpeg = JPEG[:at] + struct.pack(">HH", 9000, 10000) + JPEG[at + 4 :]
    for data in jpeg, b"P6 10000 9000 255 ", struct.pack("<III", 10000, 9000, 3) + b"RGB":
        with pytest.raises(ss.ElementError, match=r"89,?478,?485"):
            decoded(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an image"),
        (b"<html>Not found</html>", "begins b'<html>"),
        (encoded(Image.new("F", (2, 2)), "TIFF"), "no known white"),
        (encoded(Image.new("L", (2, 2)), "EPS"), "PostScript"),
        ({"bytes": None, "path": "a.jpg"}, "read the file in a map"),
        (None, "null or missing"),
        ([JPEG], "before batch"),
    ],
    ids=range(7),
)
def test_what_is_no_image_is_explained(data, message):
    with pytest.raises(ss.ElementError, match=message):
        decoded(data)


def test_a_random_crop_is_pillows_crop_of_some_box():
    """Red and green give each pixel's place, so enlarging shows the box in the corners."""
    rows, columns = np.indices((60, 80), np.uint8)
    image = Image.fromarray(np.dstack([rows, columns, np.asarray(CAT)[100:160, 150:230, 0]]))
    ds = ss.from_items([{"image": encoded(image, "BMP")}] * 200)
    boxes, flips = set(), 0
    for element in ds.decode_image("image", size=100, crop="random", flip=True):
        got = element["image"]
        if got[0, 0, 1] > got[0, -1, 1]:
            got, flips = got[:, ::-1], flips + 1
        boxes.add(box := (*got[0, 0, 1::-1].tolist(), *(got[-1, -1, 1::-1] + 1).tolist()))
        assert_close(got, image.crop(box).resize((100, 100), Image.BILINEAR), 1)
    assert len(boxes) > 190
    assert 75 < flips < 125
