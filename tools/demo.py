"""Trains a model of each byte given the one before: tools/demo [FILES]

FILES are text files, folders or globs. By default they are the standard library's own sources.
"""

import sys
import sysconfig
import warnings
from pathlib import Path

import numpy as np

import shardstream as ss


def standard_library():
    root = Path(sysconfig.get_path("stdlib"))
    installed = {"site-packages", "dist-packages"}
    return sorted(p for p in root.rglob("*.py") if p.relative_to(root).parts[0] not in installed)


def count_pairs(lines):
    """How often each byte follows each other in a batch of lines. This runs in the workers."""
    text = np.frombuffer("\n".join(["", *lines, ""]).encode(), np.uint8).astype(np.int32)
    counts = np.bincount(text[:-1] * 256 + text[1:], minlength=256 * 256)
    return counts.reshape(256, 256).astype(np.float32)


def softmax(logits):
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def gradient(logits, counts):
    """Of the cross-entropy, averaged within each row so that rare bytes learn too."""
    totals = counts.sum(axis=1, keepdims=True)
    return (totals * softmax(logits) - counts) / np.maximum(totals, 1)


def bits_per_byte(logits, counts):
    return -(counts * np.log2(softmax(logits))).sum() / counts.sum()


def main(files):
    # A few lines of the standard library are not UTF-8. They are left out, with a warning.
    lines = ss.open(files or standard_library(), format="text", on_bad="skip")
    train, test = lines.train_test_split(0.1, seed=0)
    print(f"{len(lines):,} lines: {len(train):,} to train on and {len(test):,} to test")

    logits = np.zeros((256, 256), np.float32)
    held_out = sum(test.batch(4096).map(count_pairs))
    before = bits_per_byte(logits, held_out)

    size = min(len(train) // 5000 + 1, 256)
    with ss.Loader(train.shuffle(seed=0).batch(size).map(count_pairs), workers=2) as loader:
        steps = len(loader)  # Exact, and known before a line is read.
        rates = np.linspace(0.1, 0.01, steps).tolist()
        shown = set(np.linspace(1, steps, 6, dtype=int).tolist())
        for step, (rate, counts) in enumerate(zip(rates, loader, strict=True), start=1):
            if step in shown:
                loss = bits_per_byte(logits, counts)
                print(f"step {step:>6,} of {steps:,}: learning rate {rate:.4f}, loss {loss:.3f}")
            logits -= rate * gradient(logits, counts)

    after = bits_per_byte(logits, held_out)
    print(f"test loss, in bits per byte: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__, end="")
        sys.exit()
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    try:
        main(sys.argv[1:])
    except ss.ShardstreamError as error:
        sys.exit(f"Error: {error}")
