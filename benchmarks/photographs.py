"""Writes tars of JPEGs: crops of the photographs that scikit-image and scikit-learn ship."""

import io
import tarfile
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

WIDTH, HEIGHT, QUALITY = 500, 375, 90
PHOTOGRAPHS = {
    "skimage/data": "astronaut.png coffee.png motorcycle_left.png motorcycle_right.png rocket.jpg",
    "sklearn/datasets/images": "china.jpg flower.jpg",
}


def originals():
    for folder, names in PHOTOGRAPHS.items():
        package, _, inside = folder.partition("/")
        for name in names.split():
            yield Image.open(files(package) / inside / name).convert("RGB")


def cropped(photograph, rng):
    left, top = rng.integers(np.subtract(photograph.size, (WIDTH, HEIGHT)) + 1).tolist()
    file = io.BytesIO()
    photograph.crop((left, top, left + WIDTH, top + HEIGHT)).save(file, "JPEG", quality=QUALITY)
    return file.getvalue()


def write(corpus, folder):
    photographs, rng = list(originals()), np.random.default_rng(0)
    for path, ids in zip(corpus.paths, corpus.ids, strict=True):
        with tarfile.open(folder / Path(path).name, "w") as tar:
            for number in ids:
                data = cropped(photographs[number % len(photographs)], rng)
                member = tarfile.TarInfo(f"{number:08}.jpg")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    yield {}
