"""A folder of real images to classify: crops of a photograph, by the quarter that they are from."""

from pathlib import Path

import numpy as np
from PIL import Image

import shardstream as ss

PHOTOGRAPH = Path(__file__).parents[1] / "stages" / "media" / "cat.jpg"


def labelled_crops(folder):
    """Writes the folder, and returns batches to train on and batches to test on."""
    rng, side = np.random.default_rng(0), 120
    with Image.open(PHOTOGRAPH) as photograph:
        quarter = np.array(photograph.size) // 2
        for label, corner in enumerate(np.ndindex(2, 2)):
            Path(folder, str(label)).mkdir()
            for number in range(40):
                left, top = (quarter * corner + rng.integers(quarter - side)).tolist()
                crop = photograph.crop((left, top, left + side, top + side))
                crop.save(Path(folder, str(label), f"{number}.jpg"))
    files = ss.open(f"{folder}/*/*.jpg", format="files")
    ds = files.map(lambda file: {"image": file["data"], "label": int(file["path"].split("/")[-2])})
    train, test = ds.train_test_split(0.25, seed=0)
    train = train.shuffle(seed=0).decode_image("image", size=16, crop="random", scale=(0.8, 1.0))
    return train.batch(16), test.decode_image("image", size=16).batch(16)
