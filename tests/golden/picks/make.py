"""Pipelines that pick and then shuffle. Run with the released version, it made expected.json."""

import gzip
import json
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np

import shardstream as ss
from shardstream.order import lanes

WINDOW_BYTES = 2000
MASK = np.arange(1000) % 3 != 1


def corpus(folder, suffix=".txt.gz", count=1000):
    """The numbers up to `count`, a hundred to a file."""
    for first in range(0, count, 100):
        text = "".join(f"{n:05}\n" for n in range(first, first + 100)).encode()
        data = gzip.compress(text, mtime=0) if suffix.endswith(".gz") else text
        (folder / f"{first:05}{suffix}").write_bytes(data)
    return ss.open(f"{folder}/*{suffix}")


def picks(folder):
    return corpus(folder)[MASK]


def mix(folder):
    return ss.mix([picks(folder).shuffle(), ss.from_items("abc")], [5, 1], length=700)


KEPT = {
    "plain local files": lambda at: corpus(at, ".txt")[MASK].shuffle(),
    "a small corpus": lambda at: corpus(at, count=300)[MASK[:300]].shuffle(),
    "unsorted positions": lambda at: corpus(at)[np.flatnonzero(MASK)[::-1]].shuffle(),
    "take": lambda at: picks(at).shuffle().take(200),
    "skip, after a map": lambda at: picks(at).shuffle().map(str).skip(200),
    "a slice": lambda at: picks(at).shuffle()[-200:],
    "positions": lambda at: picks(at).shuffle()[[5, 3, 400, 77]],
    "a split": lambda at: picks(at).shuffle(reshuffle=False).train_test_split(0.2)[1],
    "take of a mix": lambda at: mix(at).take(200),
    "take of a stream": lambda at: picks(at).filter(bool).shuffle().take(200),
    "zip": lambda at: ss.zip((picks(at).shuffle(), ss.from_items(range(667)).shuffle())).map(str),
}
CORRECTED = {
    "mask": lambda at: picks(at).shuffle(),
    "sorted positions": lambda at: corpus(at)[np.arange(1500) * 2 // 3].shuffle(),
    "repeat": lambda at: picks(at).shuffle().repeat(2),
    "mix": mix,
    "counted": lambda at: corpus(at).filter(bool).counted(workers=0)[MASK].shuffle(),
}


def observed(make):
    """The first elements, the state after them, and the elements that follow."""
    with tempfile.TemporaryDirectory() as folder:
        loader = ss.Loader(make(Path(folder)), workers=0)
        elements = iter(loader)
        begins, state = list(islice(elements, 3)), loader.state_dict()
        return {"begins": begins, "state": state, "then": list(islice(elements, 30))}


if __name__ == "__main__":
    lanes.WINDOW_BYTES = lanes.COMPUTED_WINDOW_BYTES = WINDOW_BYTES
    expected = {name: observed(make) for name, make in (KEPT | CORRECTED).items()}
    Path(__file__).with_name("expected.json").write_text(json.dumps(expected) + "\n")
