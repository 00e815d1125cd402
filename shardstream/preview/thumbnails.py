"""Small pictures of image files and of arrays of pixels. Without Pillow there are none."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

_SIDE = 96
_MOST_PIXELS = 25_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_CHANNELS = (1, 3, 4)
_SMALLEST_ARRAY = 8


def thumbnail(value: Any) -> str | None:
    """A small JPEG of the value as a `data:` URL, or None if it is not a readable image."""
    try:
        if (image := _image_of(value)) is None:
            return None
        from PIL import ImageOps

        image.thumbnail((_SIDE, _SIDE))
        image, file = ImageOps.exif_transpose(image), io.BytesIO()
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
            image = _from_pixels(np.asarray(image))
        image.convert("RGB").save(file, "JPEG", quality=85)
    except Exception:  # Pillow is absent, or raises one of many errors on a damaged file.
        return None
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _image_of(value: Any) -> Any:
    """A new Pillow image for a file's bytes, the hub's dict, an image or an array."""
    if isinstance(value, Mapping):
        value = value.get("bytes")
    if isinstance(value, bytes):
        from PIL import Image

        image = Image.open(io.BytesIO(value), formats=_FORMATS)
        return image if image.width * image.height <= _MOST_PIXELS else None
    if hasattr(value, "getbands"):
        return value.copy()
    if getattr(value, "ndim", 0) not in (2, 3):
        return None
    pixels = np.asarray(value)
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)  # As torch has them.
    # Other tables of numbers are far more often tokens or features than grey images.
    fits = pixels.dtype == np.uint8 if pixels.ndim == 2 else pixels.shape[2] in _CHANNELS
    if not fits or pixels.dtype.kind not in "uf" or min(pixels.shape[:2]) < _SMALLEST_ARRAY:
        return None
    step = max(1, min(pixels.shape[:2]) // (4 * _SIDE))
    return _from_pixels(pixels[::step, ::step])


def _from_pixels(pixels: Any) -> Any:
    """An image of the array. Values other than bytes run from 0 to 1, or as far as they must."""
    from PIL import Image

    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        black, white = min(pixels.min(), 0), max(pixels.max(), 1)
        pixels = ((pixels - black) / (white - black) * 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
