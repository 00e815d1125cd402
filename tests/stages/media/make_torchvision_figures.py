"""Writes the figures of torchvision that `test_images.py` compares with, and their photograph.

Run it in this folder, with torchvision and scikit-image installed. The photograph is scikit-image's
cat, which is CC0. The stored figures name the version of torchvision that made them.
"""

import numpy as np
import skimage.data
import torch
import torchvision
from PIL import Image
from torchvision.io import decode_image
from torchvision.transforms import RandomResizedCrop, v2

# The height and width of an image, then `scale` and `ratio`. The last two often miss ten times.
CASES = [
    (375, 500, 0.08, 1.0, 3 / 4, 4 / 3),
    (640, 300, 0.3, 0.6, 0.5, 3.0),
    (60, 900, 0.08, 1.0, 3 / 4, 4 / 3),
    (500, 375, 0.9, 1.0, 1.0, 2.0),
]


def sorted_boxes(height, width, *bounds):
    """Every 20th of 20,000 sorted tops, lefts, heights, widths, areas and shapes."""
    image = torch.empty(3, height, width)
    boxes = [RandomResizedCrop.get_params(image, bounds[:2], bounds[2:]) for _ in range(20_000)]
    top, left, rows, columns = np.array(boxes).T
    return np.sort([top, left, rows, columns, rows * columns, columns / rows])[:, 10::20]


torch.manual_seed(0)
Image.fromarray(skimage.data.chelsea()[:, :450]).save("cat.jpg", quality=85)
cat = decode_image("cat.jpg")
pixels = {
    "corner": cat[:, 100:148, 150:214],
    "resized": v2.Resize((90, 80))(cat),
    "center": v2.CenterCrop(80)(v2.Resize(80)(cat)),
}
np.savez_compressed(
    "torchvision.npz",
    version=torchvision.__version__,
    cases=CASES,
    boxes=[sorted_boxes(*case) for case in CASES],
    **{name: image.permute(1, 2, 0).numpy() for name, image in pixels.items()},
)
