"""The start of two workers whose function uses torch, in a trainer that has already imported it."""

from itertools import islice
from time import perf_counter

import torch
from torch.utils.data import DataLoader

import shardstream as ss
from benchmarks.contestants.shardstream import loaded
from benchmarks.processes import cpu_seconds

ELEMENTS, BATCH, WORKERS = 100_000, 64, 2


def scaled(number):
    return (torch.arange(256) * number).numpy()


class Scaled:
    def __len__(self):
        return ELEMENTS

    def __getitem__(self, number):
        return scaled(number)


def by_shardstream():
    return loaded(ss.from_items(range(ELEMENTS)).map(scaled).batch(BATCH), 1, WORKERS)


def by_torch():
    return iter(DataLoader(Scaled(), BATCH, num_workers=WORKERS))


def first_batch(loader):
    """Memory is taken some batches later, by when both workers are running."""
    cpu, start = cpu_seconds(), perf_counter()
    batches = {"shardstream": by_shardstream, "torch": by_torch}[loader]()
    first = next(batches)
    figures = {"seconds": perf_counter() - start, "cpu": cpu_seconds() - cpu}
    if first[:, 1].tolist() != list(range(BATCH)):
        raise ValueError("The first batch is wrong.")
    for _ in islice(batches, 200):
        pass
    yield figures
