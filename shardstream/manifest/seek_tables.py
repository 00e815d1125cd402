"""The manifest's tables of seek points, which say where else a compressed file can be entered.

They only save time. Neither the digest nor the runs depend on them, so a manifest gives the same
order with other seek points or with none.
"""

from array import array
from collections.abc import Mapping
from functools import cached_property
from typing import IO

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.manifest.container import SEEK_POINTS_TABLE, Container, ContainerWriter

SEEK_VERSION = 1
"""Seek points of another version are passed over, and their files are read forward."""


class SeekTablesWriter:
    """Collects packed seek points in the temporary file `spool`, and then writes their tables."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._shards, self._starts = array("q"), array("q", [0])

    def add(self, first_shard: int, points: Mapping[int, bytes | memoryview]) -> None:
        """Adds the points of the file whose shards are numbered from `first_shard` on."""
        for index, packed in sorted(points.items()):
            self._shards.append(first_shard + index)
            self._starts.append(self._starts[-1] + self._spool.write(packed))

    def finish(self, out: ContainerWriter) -> dict[str, int]:
        """Appends the tables, which must be the last ones. Returns their entry for the header."""
        if not self._shards:
            return {}
        out.append("seek_shards", self._shards)
        out.append("seek_starts", self._starts)
        self._spool.seek(0)
        while data := self._spool.read(1 << 20):
            out.append(SEEK_POINTS_TABLE, data)
        return {"seek_version": SEEK_VERSION}


class SeekTables:
    """The seek points of an open manifest. Each is read only when it is asked for."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._usable = container.header.get("seek_version") == SEEK_VERSION
        if self._usable:
            container.table("seek_shards", "<i8")
            container.table("seek_starts", "<i8")
            container.table(SEEK_POINTS_TABLE, "u1")

    @cached_property
    def shards(self) -> Indices:
        """The number of each shard that has a seek point just before it, in rising order."""
        shards = self._container.rows("seek_shards") if self._usable else np.empty(0, np.int64)
        self._container.require((np.diff(shards, prepend=-1) > 0).all())
        return shards

    def among(self, shards: range) -> Indices:
        """Those of `shards` that have a seek point."""
        first, stop = self.shards.searchsorted((shards.start, shards.stop))
        return self.shards[first:stop]

    def packed(self, shard: int) -> memoryview:
        """The seek point of a shard that has one, as `SeekPoint.pack` gave it."""
        row = int(self.shards.searchsorted(shard))
        start, stop = self._container.rows("seek_starts", row, row + 2).tolist()
        return self._container.rows(SEEK_POINTS_TABLE, start, stop).data
