"""The text of every corpus: the standard library's source and the system's documentation.

There are only tens of megabytes of it, so a file goes round it in order. A passage then comes
again only after all the others, which is further back than a compressor looks.
"""

import gzip
import random
import re
import sysconfig
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks import functions
from benchmarks.environments import TOKENIZER, WORK, locked

PASSAGE = 3000
"""Characters that stay together. Neighbours in a crawl have little to do with each other."""
LEAST, MOST = 16_000_000, 64_000_000
"""Characters in all. zstd looks back 2 MiB at its default level, and 8 MiB at level 19."""
CONTROL = re.compile("[\0-\x08\x0b\r\x0e-\x1f\ufeff]")


def sources(spelling):
    """The second spelling adds the translated manual pages, for their scripts."""
    library = Path(sysconfig.get_path("stdlib"))
    yield from (path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    for pattern in "*.gz", "*.txt", "*.md", "*.rst", "README":
        yield from Path("/usr/share/doc").rglob(pattern)
    if spelling == "second":
        yield from Path("/usr/share/man").glob("*/man*/*.gz")


def text_of(path):
    """Nothing, for a broken link or a file that is not text."""
    try:
        data = path.read_bytes()
        text = (gzip.decompress(data) if path.suffix == ".gz" else data).decode()
    except (OSError, UnicodeDecodeError):
        return ""
    return "" if CONTROL.search(text) else text


def gathered(spelling):
    """The distinct passages of the sources, shuffled."""
    texts = map(text_of, sorted(sources(spelling)))
    cuts = (text[at : at + PASSAGE] for text in texts for at in range(0, len(text), PASSAGE))
    passages = list(dict.fromkeys(cuts))
    random.Random(0).shuffle(passages)
    text = "".join(passages)[:MOST]
    if len(text) < LEAST:
        raise RuntimeError(
            f"This machine has {len(text):,} characters of text, and {LEAST:,} are needed. "
            "Install some documentation in /usr/share/doc, such as Debian's linux-doc."
        )
    return text


def stored(name, make):
    """The bytes that `make` gave the first time, so that all corpora are cut from the same."""
    path = WORK / "text" / name
    with locked(path):
        if not path.exists():
            unfinished = path.with_suffix(".unfinished")
            unfinished.write_bytes(make())
            unfinished.rename(path)
    return path.read_bytes()


@cache
def prose(spelling):
    return stored(f"prose-{spelling}", lambda: gathered(spelling).encode()).decode()


@cache
def one_line(spelling):
    """The text with single spaces for its line ends and indentation."""
    return stored(f"line-{spelling}", lambda: " ".join(prose(spelling).split()).encode()).decode()


@cache
def token_ids(spelling):
    """The text as GPT-2's tokens."""

    def tokenized():
        text = one_line(spelling)
        passages = [text[at : at + PASSAGE] for at in range(0, len(text), PASSAGE)]
        ids = functions.tokenize({"text": passages})["tokens"]
        return np.concatenate(ids).astype(np.uint16).tobytes()

    return np.frombuffer(stored(f"tokens-{spelling}", tokenized), np.uint16)


def pieces(whole, lengths, rng):
    """Consecutive slices of these lengths, from a random place. At its end, `whole` starts over."""
    start = int(rng.integers(len(whole)))
    for length in lengths.tolist():
        if start + length > len(whole):
            start = 0
        yield whole[start : start + length]
        start += length


def download_tokenizer():
    Tokenizer.from_pretrained("openai-community/gpt2").save(str(TOKENIZER))
    yield {}
