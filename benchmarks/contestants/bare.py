"""The user's function alone, on input already in memory. Only counts are handed over."""

import multiprocessing
import time
from functools import partial
from itertools import islice

from benchmarks import functions
from benchmarks.contestants import plain


def counted(work, batches, epochs, processes):
    """Shares the batches among processes, and yields how far `work` has got since it last did."""
    done = multiprocessing.RawArray("q", processes)

    def run(number):
        for _ in range(epochs):
            for batch in batches[number::processes]:
                done[number] += work(batch)

    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=run, args=[number]) for number in range(processes)]
    for child in children:
        child.start()
    try:
        reported, running = 0, True
        while running:
            time.sleep(0.02)
            running = any(child.is_alive() for child in children)
            if step := sum(done) - reported:
                reported += step
                yield step
    finally:
        for child in children:
            child.kill()
            child.join()


def python_map(corpus, epochs, processes):
    def work(lines):
        return len([functions.hash_words(line) for line in lines])

    batches = list(islice(plain.batched(plain.streamed(corpus, 1), 64), 2000))
    return counted(work, batches, epochs, processes)


def pretrain(corpus, epochs, processes, threads):
    """Goes round 100 MB of the texts, which is far more than the processor's caches hold."""
    tokenize = partial(functions.tokenize, threads=threads)
    batches = list(islice(plain.documents(corpus, 1), 128))
    return counted(
        lambda batch: sum(map(len, tokenize(batch)["tokens"])), batches, epochs, processes
    )
