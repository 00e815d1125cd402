"""torch's DataLoader over the members of tars by number, with torchvision's transforms.

Images stay uint8, and the default collation stacks them straight into shared memory.
"""

import io
import mmap
import tarfile

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

from benchmarks.functions import IMAGE_SHAPE

AUGMENT = v2.Compose([v2.RandomResizedCrop(IMAGE_SHAPE[:2]), v2.RandomHorizontalFlip()])


def by_pillow(data):
    return np.array(AUGMENT(Image.open(io.BytesIO(data))))


def by_torchvision(data):
    return AUGMENT(decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8))).permute(
        1, 2, 0
    )


DECODERS = {"pillow": by_pillow, "torchvision": by_torchvision}


class Photographs:
    """The tars are mapped, and their members listed, before the workers are forked."""

    def __init__(self, paths, decode):
        self.decode, self.members = decode, []
        for path in paths:
            with tarfile.open(path) as tar:
                mapped = mmap.mmap(tar.fileobj.fileno(), 0, prot=mmap.PROT_READ)
                self.members += [(mapped, member) for member in tar]

    def __len__(self):
        return len(self.members)

    def __getitem__(self, number):
        mapped, member = self.members[number]
        data = mapped[member.offset_data : member.offset_data + member.size]
        return {"__key__": member.name.removesuffix(".jpg"), "jpg": self.decode(data)}


def batches_of(dataset, workers, **options):
    loader = DataLoader(dataset, 64, num_workers=workers, **options)
    for batch in loader:
        yield {"__key__": batch["__key__"], "jpg": batch["jpg"].numpy()}


def jpeg(corpus, epochs, workers, decoder):
    photographs = Photographs(corpus.paths, DECODERS[decoder])
    orders = (np.random.default_rng(epoch).permutation(len(photographs)) for epoch in range(epochs))
    return batches_of(photographs, workers, sampler=(n for order in orders for n in order.tolist()))
