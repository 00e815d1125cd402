"""A shuffled epoch over HTTP and over S3, from an empty cache, with a good store and a bad one.

The bad store stalls, cuts, throttles or fails 5% of requests, and is down for a while in the middle
of the epoch. The limits are the defaults.

It needs `rclone` and the extras `http`, `s3` and `test`.
"""

import logging
import os
import threading
import time
from hashlib import blake2b
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import shardstream as ss
from benchmarks.checks import harness
from tests.support import servers


def write_corpus(folder, megabytes, files):
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(files):
        count = int(megabytes * 1e6 / files / 1000)
        text = "".join(f"{rng.bytes(500).hex()}\n" for _ in range(count))
        (folder / f"{number:05}.txt").write_text(text)


def epoch(source, **options):
    """A hash of each batch, read through an empty cache."""
    with TemporaryDirectory() as cache:
        os.environ["SHARDSTREAM_CACHE"] = cache
        batches = ss.open(source, **options).shuffle(seed=0).batch(256)
        with ss.Loader(batches, workers=2) as loader:
            return [blake2b("\n".join(batch).encode()).digest() for batch in loader]


def go_down_after(site, requests, seconds):
    """Has the store go down once it has answered so many more requests."""
    left = threading.Semaphore(requests)

    def meddle(_):
        if not left.acquire(blocking=False) and not site.down_until:
            site.down_until = time.monotonic() + seconds

    site.meddle = meddle


def check(megabytes, files, outage):
    logging.getLogger("shardstream").addHandler(log := BufferingHandler(1 << 30))
    with TemporaryDirectory() as root:
        write_corpus(folder := Path(root, "buckets", "corpus"), megabytes, files)
        expected = epoch(folder)
        for name, serve in ("HTTP", servers.web_site), ("S3", lambda f: servers.s3_site(f, "1h")):
            with serve(folder) as site:
                options = {"storage_options": site.storage_options}
                manifest = ss.index(site.url, Path(root, f"{name}.manifest"), **options).path
                for store in "good", "bad":
                    if store == "bad":
                        site.failing = site.cutting = site.stalling = site.throttling = 0.0125
                        site.retry_after = 2
                        go_down_after(site, files // 2, outage)
                    site.requests.clear()
                    log.flush()
                    began = time.monotonic()
                    found = epoch(manifest, **options)
                    same = sum(a == b for a, b in zip(found, expected, strict=True))
                    yield harness.equal(
                        f"{name}, {store}: batches as from disk", same, len(expected)
                    )
                    yield harness.Row(
                        f"{name}, {store}: the epoch",
                        f"{time.monotonic() - began:.0f} s, {len(site.requests):,} requests, "
                        f"{site.faults:,} faults, {len(log.buffer):,} retries logged",
                    )
                yield harness.equal(f"{name}: outages", int(site.down_until > 0), 1)


if __name__ == "__main__":
    harness.run(check, __doc__, megabytes=100.0, files=400, outage=60.0)
