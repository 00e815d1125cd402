"""Runs the main job on an installed shardstream, with nothing but its own dependencies."""

import gzip
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

import zstandard

import shardstream as ss

TOKENS = [list(range(n + 1, n + 2 + n % 23)) for n in range(3000)]
WIDTH = 16


def command(*arguments):
    program = Path(sysconfig.get_path("scripts"), "shardstream")
    return subprocess.check_output([program, *arguments], text=True)


def check_installation():
    package = Path(ss.__file__).parent
    assert package.parent.samefile(sysconfig.get_path("platlib")), f"{package} is not installed"
    for name in ("py.typed", "_core/native.pyi", "_core/native.abi3.so"):
        assert (package / name).is_file(), f"{name} is missing"
    assert metadata.version("shardstream") == ss.__version__ == command("--version").split()[1]


def write_corpus(folder):
    lines = [json.dumps({"id": n, "tokens": tokens}) + "\n" for n, tokens in enumerate(TOKENS)]
    codecs = {"a.jsonl": bytes, "b.jsonl.gz": gzip.compress, "c.jsonl.zst": zstandard.compress}
    folder.mkdir()
    for n, (name, compress) in enumerate(codecs.items()):
        (folder / name).write_bytes(compress("".join(lines[n :: len(codecs)]).encode()))


def one_epoch(part):
    """The ids in the order of their coming, each with the right tokens."""
    batches = part.shuffle(seed=0).pad(WIDTH, truncate="right").batch(50)
    ids = []
    with ss.Loader(batches.map(lambda batch: (os.getpid(), batch)), workers=2) as loader:
        for pid, batch in loader:
            assert pid != os.getpid()
            for n, row in zip(batch["id"].tolist(), batch["tokens"].tolist(), strict=True):
                assert row == (TOKENS[n] + [0] * WIDTH)[:WIDTH]
                ids.append(n)
        assert len(ids) == 50 * len(loader)
    return ids


def run(corpus):
    write_corpus(corpus)
    assert json.loads(command("index", corpus, "--json"))["records"] == len(TOKENS)
    assert "tokens" in command("info", corpus)
    command("verify", corpus)
    train, test = map(one_epoch, ss.open(corpus).train_test_split(0.2, seed=0))
    assert (len(train), len(test)) == (2400, 600)
    assert sorted(train + test) == list(range(len(TOKENS)))
    assert train != sorted(train)


if __name__ == "__main__":
    check_installation()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDSTREAM_CACHE"] = os.path.join(scratch, "cache")
        run(Path(scratch, "corpus"))
    print(f"shardstream {ss.__version__} ran the main job on Python {sys.version.split()[0]}")
