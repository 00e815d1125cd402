"""Where a loader's time went, and what to do about it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """What `Loader.stats()` gives. Printed, it is a table that ends with the bottleneck.

    The first batch took `startup` seconds. `seconds` is the time spent inside epochs since then, of
    which the trainer `waited` for batches. `stages` has each stage's own seconds, summed over the
    workers, and `worker_use` is the share of the time for which they were busy. `errors` counts the
    elements that `on_error` has skipped or replaced.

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
    errors: int = 0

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
        """A table of the stages' time and the bytes moved, and then the bottleneck."""
        total = sum(self.stages.values())
        rows = [_time_row(name, seconds, total) for name, seconds in self.stages.items()]
        rows.append(_time_row("trainer waited", self.waited, self.seconds))
        if self.workers:
            workers = f"{self.workers} workers, {self.restarts} restarts"
            rows.append((workers, "busy", f"{self.worker_use:.0%}"))
        for name in "read", "decoded", "fetched":
            if count := getattr(self, f"bytes_{name}"):
                rows.append((name, f"{count / 1e6:,.1f} MB", ""))
        if self.errors:
            rows.append(("failed elements", f"{self.errors:,}", ""))
        width = max(len(row[0]) for row in rows)
        table = [
            f"{name:<{width}}  {value:>12}  {share:>4}".rstrip() for name, value, share in rows
        ]
        title = f"{self.steps:,} steps in {self.seconds:.2f} s, after {self.startup:.2f} s to start"
        return "\n".join([title, *table, f"Bottleneck: {self.bottleneck}"])


def _time_row(name: str, seconds: float, total: float) -> tuple[str, str, str]:
    return name, f"{seconds:.2f} s", f"{seconds / (total or 1):.0%}"
