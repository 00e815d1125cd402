"""Writes the corpora, with other libraries than the one under test.

The second spelling has another key order in every file (in TFRecord, in every record), JSON as
`json.dumps` spaces it, labels that are floats, fields that nobody asks for, and non-ASCII text.
"""

import io
import json
import os
import random
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import orjson
import zstandard
from isal import igzip
from tokenizers import Tokenizer

from benchmarks import tfrecords
from benchmarks.corpora import DOCUMENT_BYTES
from benchmarks.environments import TOKENIZER

VOCABULARY = 50_257
LABELS = 100
SYLLABLES = (  # noqa: SIM905
    "the of and to in a is for it on as with be at by re er an or en al ing tion ed es ly com "
    "pro con ment ter per ex de un st ar le ver man port form act ness ity ous ive ma ti ri ca lo"
).split()
FOREIGN = ("é", "ña", "ßü", "да", "то", "語", "の", "🙂")


@cache
def prose(spelling, paragraphs):
    """About 30 MB of words with Zipf's frequencies. Texts are cut from it at random places."""
    rng = random.Random(spelling)
    syllables = SYLLABLES + (list(FOREIGN) if spelling == "second" else [])
    words = ["".join(rng.choices(syllables, k=1 + len(str(n)) // 2)) for n in range(50_000)]
    words[2], words[3] = f"{words[2]},", f"{words[3]}."
    if paragraphs:
        words[6], words[40] = f"{words[6]}.\n", f'"{words[40]}"'
    odds = 1 / np.arange(3, len(words) + 3)
    drawn = np.random.default_rng(0).choice(len(words), 5_000_000, p=odds / odds.sum())
    return " ".join(np.array(words, object)[drawn].tolist())


def texts(rng, lengths, spelling, paragraphs):
    text = prose(spelling, paragraphs)
    starts = rng.integers(len(text) - lengths)
    return map(text.__getitem__, map(slice, starts.tolist(), (starts + lengths).tolist()))


def lines(corpus, ids, rng):
    for line in texts(rng, rng.integers(100, 299, len(ids)), corpus.spelling, False):
        yield f"{line}\n".encode()


def tokens(corpus, ids, rng):
    def record(number):
        length = int(rng.lognormal(np.log(200), 0.6)) + 1
        values = rng.integers(VOCABULARY, size=length).tolist()
        fields = {"id": number, "tokens": values, "label": int(rng.integers(LABELS))}
        if corpus.spelling == "second":  # The label is exact in TFRecord's float32 too.
            title = f"Café 語 №{number}"
            fields |= {"label": fields["label"] / 64, "score": rng.random(), "title": title}
        return fields

    return serialised(corpus, map(record, ids), rng)


def documents(corpus, ids, rng):
    """The labels ascend through the corpus, as when a crawl is sorted by site."""
    lengths = rng.lognormal(np.log(DOCUMENT_BYTES) - 0.8**2 / 2, 0.8, len(ids)).astype(int) + 1

    def record(number, text):
        meta = {"url": f"https://example.org/page/{number}", "language": "en"}
        fields = {"id": number, "text": text, "label": number * LABELS // corpus.records}
        if corpus.spelling == "second":
            meta |= {"quality": rng.random(), "tags": ["actualité", "新闻"]}
        return fields | {"meta": meta}

    return serialised(corpus, map(record, ids, texts(rng, lengths, corpus.spelling, True)), rng)


def signals(corpus, ids, rng):
    file = io.BytesIO()
    np.save(file, rng.standard_normal((len(ids), 24_576), np.float32))
    yield file.getvalue()


def serialised(corpus, records, rng):
    tfrecord, second = corpus.suffix == ".tfrecord", corpus.spelling == "second"
    order, escaped = None, bool(rng.integers(2))
    for record in records:
        if second:
            if order is None or tfrecord:
                order = rng.permutation(list(record)).tolist()
            record = {name: record[name] for name in order}
        if tfrecord:
            yield tfrecords.encode(record)
        elif second:
            yield f"{json.dumps(record, ensure_ascii=escaped)}\n".encode()
        else:
            yield orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)


def write_file(corpus, folder, path, ids):
    """A compressed file is one zstd frame or one gzip member."""
    opener = {".zst": zstandard.open, ".gz": igzip.open}.get(Path(path).suffix, open)
    kind = {kind.__name__: kind for kind in (lines, tokens, documents, signals)}[corpus.kind]
    records = kind(corpus, ids, np.random.default_rng(ids.start))
    with opener(folder / Path(path).name, "wb") as file:
        while data := b"".join(islice(records, 1024)):
            file.write(data)


def write(corpus):
    unfinished = corpus.folder.with_name(f"{corpus.name}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    with ProcessPoolExecutor() as pool:
        jobs = partial(write_file, corpus, unfinished)
        list(pool.map(jobs, corpus.paths, corpus.ids, chunksize=1 + corpus.files // 100))
    unfinished.rename(corpus.folder)
    os.sync()  # Or the writing would go on beside the first measurement.
    yield {}


def download_tokenizer():
    Tokenizer.from_pretrained("openai-community/gpt2").save(str(TOKENIZER))
    yield {}
