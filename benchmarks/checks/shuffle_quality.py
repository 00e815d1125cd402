"""The entropy of a batch's labels, against a true permutation's, on a corpus sorted by label."""

import numpy as np

import shardstream as ss
from benchmarks.checks import harness
from benchmarks.checks.harness import Row, at_least, equal
from benchmarks.processes import call
from shardstream.order.lanes import WINDOW_BYTES

BATCH = 256


def entropy(labels):
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return -(shares * np.log2(shares)).sum()


def entropies(labels):
    return [entropy(batch) for batch in labels[: len(labels) // BATCH * BATCH].reshape(-1, BATCH)]


def epoch(corpus, manifest):
    records = ss.open(manifest, fields=["id", "label"])
    ids, labels = [], []
    with ss.Loader(records.shuffle(seed=0).batch(BATCH), workers=2) as loader:
        for batch in loader:
            ids.append(batch["id"].copy())
            labels.append(batch["label"].copy())
    labels = np.concatenate(labels)
    ours, true = entropies(labels), np.mean(entropies(np.random.default_rng(0).permutation(labels)))
    yield {
        "once": harness.seen_once(ids, corpus.records),
        "mean": 100 * np.mean(ours) / true,
        "worst": 100 * min(ours) / true,
    }


def check(windows, keep):
    for suffix in ".jsonl", ".jsonl.zst":
        with harness.temporary(
            harness.documents(windows * WINDOW_BYTES, suffix, 100), keep
        ) as corpus:
            found = call(f"{__spec__.name}:epoch", corpus, harness.indexed(corpus))
        yield equal(f"100 {suffix}: records given exactly once", found["once"], corpus.records)
        yield at_least(f"100 {suffix}: mean entropy", [found["mean"]], 85, "%")
        yield Row(f"100 {suffix}: the worst batch's", f"{found['worst']:.1f}%")


if __name__ == "__main__":
    harness.run(check, __doc__, windows=10.0, keep=False)
