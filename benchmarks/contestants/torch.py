"""torch's DataLoader. Workers make whole batches, and live for the whole run.

Tensors travel in shared memory, at a cost for each; `tensors=False` pickles arrays instead.
"""

import sys
from functools import partial

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks import functions
from benchmarks.contestants import plain


class Share(IterableDataset):
    """`batches(part=...)` gives the batches of one worker's slice of the corpus."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        worker = get_worker_info()
        return self.batches(
            part=slice(worker.id, None, worker.num_workers) if worker else plain.ALL
        )


def arrays(batch):
    if isinstance(batch, dict):
        return {name: arrays(column) for name, column in batch.items()}
    return batch.numpy() if isinstance(batch, torch.Tensor) else batch


def served(batches, corpus, epochs, workers, tensors=False):
    loader = DataLoader(
        Share(partial(batches, corpus, epochs)),
        batch_size=None,
        num_workers=workers,
        collate_fn=None if tensors else lambda batch: batch,
        prefetch_factor=4 if workers else None,
    )
    for batch in loader:
        yield arrays(batch)


lines = partial(served, plain.lines)
tokens = partial(served, plain.tokens)
python_map = partial(served, plain.python_map)
documents = partial(served, plain.documents)
pretrain = partial(served, plain.pretrain)


class Images:
    def __len__(self):
        return sys.maxsize

    def __getitem__(self, number):
        return functions.image(number)


def transport(corpus, epochs, workers):
    """The default collation stacks straight into shared memory."""
    numbers = (number for _ in range(epochs) for number in range(corpus.records))
    for batch in DataLoader(Images(), batch_size=64, sampler=numbers, num_workers=workers):
        yield batch.numpy()
