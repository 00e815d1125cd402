"""WebDataset in torch's DataLoader. Samples are shuffled before they are decoded."""

import webdataset

from benchmarks.contestants.torchvision import DECODERS, batches_of

BUFFER = 1000
"""The size of the shuffle buffer in WebDataset's own examples."""


def jpeg(corpus, epochs, workers, decoder):
    def decoded(sample):
        return {"__key__": sample["__key__"], "jpg": DECODERS[decoder](sample["jpg"])}

    samples = webdataset.WebDataset(corpus.paths, shardshuffle=corpus.files, seed=0)
    return batches_of(samples.shuffle(BUFFER).map(decoded).repeat(epochs), workers)
