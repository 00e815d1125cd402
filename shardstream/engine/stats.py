"""Where a loader's time went, and what to do about it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """What `Loader.stats()` gives. Printed, it is a table that ends with the bottleneck.

    The first batch took `startup` seconds. `seconds` is the time spent inside epochs since then, of
    which the trainer `waited` for batches. `stages` has each stage's own seconds, summed over the
    workers, and `worker_use` is the share of the time for which they were busy.

    >>> loader = ss.Loader(ss.from_items(range(100)).batch(10), workers=0)
    >>> batches = list(loader)
    >>> loader.stats().steps
    10
    """

    steps: int
    startup: float
    seconds: float
    waited: float
    stages: dict[str, float]
    workers: int
    worker_use: float
    bytes_read: int
    bytes_decoded: int
    bytes_fetched: int
    restarts: int

    @property
    def bottleneck(self) -> str:
        """What holds the job back, and what to change.

        >>> ss.Loader(ss.from_items("ab")).stats().bottleneck
        'starting up, so far. Read more batches to see what else there is.'
        """
        if self.seconds < self.startup or not self.stages:
            return "starting up, so far. Read more batches to see what else there is."
        if self.waited < 0.05 * self.seconds:
            return "the training step. The loader keeps up, so change nothing here."
        if self.workers and self.worker_use < 0.6:
            if self.bytes_fetched or self.bytes_decoded:
                cause = "remote storage" if self.bytes_fetched else "decompression"
                return f"{cause}. If later epochs are as slow, raise SHARDSTREAM_CACHE_SIZE."
            return "this process, while workers idle. Use larger batches, or fewer workers."
        slowest = max(self.stages, key=self.stages.__getitem__)
        remedies = {
            "open": "decode only the fields that you need, with fields= or select",
            "map": "give it many elements at once with map_batches, or store its result with write",
            "map_batches": "store its result once, with write",
            "filter": "store its result once, with write",
            "flat_map": "store its result once, with write",
        }
        remedy = remedies.get(slowest.partition("(")[0])
        return f"{slowest}. Add workers{f', or {remedy}' if remedy else ''}."

    def __str__(self) -> str:
        total = sum(self.stages.values()) or 1
        rows = [(name, f"{s:.2f} s", f"{s / total:.0%}") for name, s in self.stages.items()]
        rows.append(
            ("trainer waited", f"{self.waited:.2f} s", f"{self.waited / (self.seconds or 1):.0%}")
        )
        if self.workers:
            rows.append(
                (
                    f"{self.workers} workers, {self.restarts} restarts",
                    "busy",
                    f"{self.worker_use:.0%}",
                )
            )
        moved = {
            "read": self.bytes_read,
            "decoded": self.bytes_decoded,
            "fetched": self.bytes_fetched,
        }
        rows += [(name, f"{count / 1e6:,.1f} MB", "") for name, count in moved.items() if count]
        width = max(len(row[0]) for row in rows)
        table = [
            f"{name:<{width}}  {value:>12}  {share:>4}".rstrip() for name, value, share in rows
        ]
        title = f"{self.steps:,} steps in {self.seconds:.2f} s, after {self.startup:.2f} s to start"
        return "\n".join([title, *table, f"Bottleneck: {self.bottleneck}"])
