"""How much 8 ranks with separate caches fetch over HTTP in an epoch, by the server's own count.

The ranks run one after another. Under `mix`, each half of the files is one source. It needs the
`http` extra.
"""

import os

import shardstream as ss
from benchmarks.checks import harness, latency
from benchmarks.checks.server import serving
from benchmarks.processes import call
from shardstream.order.lanes import WINDOW_BYTES

RANKS = 8


def alone(whole, *halves):
    return whole.shuffle(seed=0)


def split(whole, *halves):
    return whole.train_test_split(0.1, seed=0)[0].shuffle(seed=0)


def mixed(whole, *halves):
    sources = [half.shuffle(seed=0) for half in halves]
    return ss.mix(sources, [1] * len(halves), length=len(whole))


def epoch(pipeline, manifests, rank):
    build = {build.__name__: build for build in (alone, split, mixed)}[pipeline]
    records = build(*(ss.open(manifest, fields=["id"]) for manifest in manifests))
    place = {"rank": rank, "world_size": RANKS, "remainder": "uneven"}
    with ss.Loader(records.batch(256), workers=2, **place) as loader:
        ids = [batch["id"].copy() for batch in loader]
    yield {"ids": ids, "length": len(records)}


def check(windows, keep):
    corpus = harness.documents(windows * WINDOW_BYTES, ".jsonl", 16)
    with harness.temporary(corpus, keep), serving(corpus) as server:
        size = sum(map(os.path.getsize, corpus.paths))
        parts = {"whole": server.urls, "even": server.urls[::2], "odd": server.urls[1::2]}
        manifests = [corpus.derived(f"{name}.manifest") for name in parts]
        for urls, manifest in zip(parts.values(), manifests, strict=True):
            call(f"{latency.__name__}:index", urls, manifest)
        for pipeline in "alone", "split", "mixed":
            server.sent.clear()
            found = [call(f"{__spec__.name}:epoch", pipeline, manifests, r) for r in range(RANKS)]
            once = harness.seen_once([ids for rank in found for ids in rank["ids"]], corpus.records)
            # A mix keeps its proportions only to within 64 elements.
            length, slack = found[0]["length"], 128 * (pipeline == "mixed")
            name = f"{pipeline}: records given exactly once"
            yield harness.Row(name, f"{once:,}", f"{length - slack:,}", once >= length - slack)
            yield harness.at_most(f"{pipeline}: fetched", sum(server.sent) / size, 1.3, "x")


if __name__ == "__main__":
    harness.run(check, __doc__, windows=4.0, keep=False)
