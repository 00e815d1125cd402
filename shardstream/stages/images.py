"""The decoder of `ds.decode_image`.

Pillow reads metadata, and decodes all but JPEG, which simplejpeg does faster. Whichever gave the
pixels, they are then turned upright, cropped, resized and flipped by the same code.
"""

import io
import math
import re
import struct
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, Self

import numpy as np

from shardstream.arguments import one_of
from shardstream.blocks.columns import Array
from shardstream.blocks.spec import Field
from shardstream.errors import MissingExtraError, UsageError
from shardstream.stages import crops
from shardstream.stages.crops import Bounds, Box, Size
from shardstream.stages.media import Decoder

try:
    import cykooz_resizer as resizer
    import simplejpeg
    from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
except ImportError as error:
    raise MissingExtraError(
        f'decode_image needs {error.name}: pip install "shardstream[image]".'
    ) from error

MAX_PIXELS = 89_478_485
"""The size from which Pillow, too, suspects a decompression bomb. It is 256 MiB of RGB."""

# For each EXIF orientation: whether to swap the axes, and then the steps along rows and columns.
_AS_STORED = False, 1, 1
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_LOST_PIXELS = re.compile(r"[Pp]remature end|bad \w+ code|instead of RST")
"""The warnings of libjpeg after which it makes pixels up. Its others are about harmless flaws."""
_JPEG_START = b"\xff\xd8\xff"
_JPEG_METADATA = re.compile(b"\xff\xe1")
"""The marker of EXIF and of XMP, either of which may hold an orientation."""
_MDS_HEADER = struct.Struct("<III")
_MDS_MODES = {b"1", b"L", b"LA", b"RGB", b"RGBA", b"CMYK", b"I;16"}
_BILINEAR = resizer.ResizeAlg.convolution(resizer.FilterType.bilinear)


@dataclass(frozen=True)
class ImageDecoder(Decoder):
    """Decodes an image file to RGB, and crops, resizes and flips it."""

    size: Size | None
    crop: str | None
    flip: bool
    scale: Bounds
    ratio: Bounds

    method = "decode_image"

    @classmethod
    def checked(cls, size: Any, crop: str | None, flip: bool, scale: Any, ratio: Any) -> Self:
        """The decoder for a user's arguments."""
        one_of("crop", crop, None, "center", "random")
        one_of("flip", flip, False, True)
        bounds = crops.checked_bounds("scale", scale), crops.checked_bounds("ratio", ratio)
        if crop and size is None:
            raise UsageError(f"crop={crop!r} needs size=(height, width).")
        if crop != "random" and bounds != (crops.SCALE, crops.RATIO):
            raise UsageError("scale and ratio apply only to crop='random'.")
        return cls(None if size is None else crops.checked_size(size), crop, bool(flip), *bounds)

    @property
    def result(self) -> Field:
        return Field(np.dtype(np.uint8), (*(self.size or (None, None)), 3))

    def decode(self, data: bytes, key: int, out: Array | None) -> Array:
        """Chooses the crop from the header, so that a JPEG is decoded no finer than it needs."""
        header, draws = _plain_jpeg_header(data) or _header(data), Random(key)
        mirrored = draws.random() < 0.5 and self.flip
        swap, down, across = _TURNS.get(header.orientation, _AS_STORED)
        height, width = header.size[::-1] if swap else header.size
        box = self._box(height, width, draws)
        shrink = self._shrink(box) if header.is_jpeg else 1
        pixels = _jpeg_pixels(header, data, shrink) if header.is_jpeg else None
        if pixels is None:
            pixels, shrink = _rgb_pixels(header.image or _opened(data)), 1
        pixels = (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]
        if self.size:
            # A shrunk JPEG ends in a part of a pixel, which comes first if the axis is reversed.
            top = box.top + (-height % shrink if down < 0 else 0)
            left = box.left + (-width % shrink if across < 0 else 0)
            box = Box(top / shrink, left / shrink, box.height / shrink, box.width / shrink)
            pixels = _resized(pixels, box, self.size)
        return _copied(pixels, mirrored, np.empty(pixels.shape, np.uint8) if out is None else out)

    def _box(self, height: int, width: int, draws: Random) -> Box:
        if self.crop == "random":
            return crops.random_box(height, width, self.scale, self.ratio, draws)
        if self.crop and self.size:
            shape = self.size[1] / self.size[0]
            return crops.center_box(height, width, (shape, shape))
        return Box(0, 0, height, width)

    def _shrink(self, box: Box) -> int:
        """By what factor a JPEG can be decoded smaller, and leave the box twice the final size."""
        if not self.size:
            return 1
        # Below 16 pixels, several factors give the same size, and simplejpeg could take another.
        room = min(box.height / max(2 * self.size[0], 16), box.width / max(2 * self.size[1], 16))
        return next((factor for factor in (8, 4, 2) if factor <= room), 1)


class _Header(NamedTuple):
    """What is known of an image before it is cropped. `size` is as stored, and not upright."""

    size: Size
    is_jpeg: bool
    orientation: Any = None
    image: Image.Image | None = None


def _plain_jpeg_header(data: bytes) -> _Header | None:
    """The header of a colour or grey JPEG with no EXIF or XMP, read without Pillow. Else None."""
    if not data.startswith(_JPEG_START) or _JPEG_METADATA.search(data):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # The latter is for a subsampling that it has no name for.
        return None
    _check_size(width, height)
    return _Header((height, width), is_jpeg=True) if colours in ("YCbCr", "Gray") else None


def _header(data: bytes) -> _Header:
    image = _opened(data)
    if not (is_jpeg := image.format in ("JPEG", "MPO")):
        _load(image)  # The orientation may follow the pixels, or be applied along with them.
    orientation = _orientation(image)
    return _Header((image.height, image.width), is_jpeg, orientation, image)


def _opened(data: bytes) -> Image.Image:
    """The image with only its header read, or one in the raw form of MDS's `pil` encoding."""
    width, height, length = _MDS_HEADER.unpack(data[: _MDS_HEADER.size].ljust(_MDS_HEADER.size))
    start = _MDS_HEADER.size + length
    if length <= 4 and (mode := data[_MDS_HEADER.size : start]) in _MDS_MODES:
        _check_size(width, height)
        return Image.frombytes(mode.decode(), (width, height), data[start:])
    try:
        image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        raise ValueError(
            f"it is not an image that Pillow knows, and begins {data[:12]!r}"
        ) from None
    if image.format == "EPS":
        raise ValueError("it is PostScript, a program that Pillow would have to run")
    _check_size(*image.size)
    return image


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and 1 to {MAX_PIXELS:,} are allowed")


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Broken metadata leaves the pixels good.
        return None


def _load(image: Image.Image) -> None:
    """Has Pillow decode the image, and refuse a cut one even if the program has told it not to."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        image.load()
    finally:
        if lenient:
            ImageFile.LOAD_TRUNCATED_IMAGES = True


def _jpeg_pixels(header: _Header, data: bytes, shrink: int) -> Array | None:
    """A JPEG's RGB pixels, `shrink` times smaller each way, or None to leave it to Pillow."""
    height, width = (-(-side // shrink) for side in header.size)
    least = {"min_height": height, "min_width": width} if shrink > 1 else {}
    try:
        pixels: Array = simplejpeg.decode_jpeg(data, **least)
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise ValueError(f"it is cut short or damaged ({error})") from None
        return None
    is_cmyk = header.image and header.image.mode == "CMYK"
    return None if is_cmyk else pixels  # The two libraries convert it in different ways.


def _rgb_pixels(image: Image.Image) -> Array:
    """Any image's RGB pixels, by Pillow. Its own conversion would clip 16 bits, not scale them."""
    _load(image)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its values are signed, 32-bit or floats, so it has no known white")
    image.info.pop("transparency", None)  # It is dropped anyway, and Pillow would warn.
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _resized(pixels: Array, box: Box, size: Size) -> Array:
    """The box resized with an antialiased bilinear filter, as Pillow and torchvision do it."""
    top, left = int(box.top), int(box.left)
    part = pixels[top : math.ceil(box.top + box.height), left : math.ceil(box.left + box.width)]
    rgb = resizer.PixelType.U8x3
    source = resizer.ImageData(part.shape[1], part.shape[0], rgb, part.tobytes())
    target = resizer.ImageData(size[1], size[0], rgb)
    within = resizer.CropBox(box.left - left, box.top - top, box.width, box.height)
    resizer.Resizer().resize(source, target, resizer.ResizeOptions(_BILINEAR, crop_box=within))
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, 3)


def _copied(pixels: Array, mirrored: bool, out: Array) -> Array:
    if not mirrored:
        out[:] = pixels
        return out
    for channel in range(3):  # NumPy reverses whole pixels six times more slowly.
        out[:, :, channel] = pixels[:, ::-1, channel]
    return out
