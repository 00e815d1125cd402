"""Reading a dataset of unknown length from the front, and coming back to where one was.

A flow gives blocks, each with a mark: a JSON value from which the same flow can start again. A
cursor is a mark and the number of elements since it. So a stage keeps no state but its inputs'
cursors, and resuming redoes one chunk or one shuffle window, not the epoch.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from shardstream.blocks.columns import Block, Objects
from shardstream.blocks.joining import join

Mark: TypeAlias = Any
Cursor: TypeAlias = list[Any] | None
Flow: TypeAlias = Iterator[tuple[Mark, Block]]
Source: TypeAlias = Callable[[Mark], Flow]
"""Starts a flow at a mark, or at its beginning for None."""


class Stream:
    def __init__(self, source: Source, cursor: Cursor = None) -> None:
        self._mark: Mark = cursor[0] if cursor else None
        self._offset: int = cursor[1] if cursor else 0
        self._flow = source(self._mark)
        self._block: Block = Objects([])
        self._at = 0
        self._owed = self._offset
        """Elements that the flow gives again, and that were read before."""

    @property
    def cursor(self) -> list[Any]:
        return [self._mark, self._offset]

    def ready(self) -> int:
        """How many elements are at hand, after waiting for some. At the end, 0."""
        while self._at == len(self._block):
            self._block, self._at = Objects([]), 0
            if (output := next(self._flow, None)) is None:
                break
            mark, self._block = output
            if mark != self._mark:
                self._mark, self._offset = mark, self._owed
            self._at = min(self._owed, len(self._block))
            self._owed -= self._at
        return len(self._block) - self._at

    def read(self, count: int) -> Block:
        """The next `count` elements, or as many as are left."""
        blocks = []
        while count and (size := min(count, self.ready())):
            whole = size == len(self._block)
            blocks.append(self._block if whole else self._block.slice(self._at, self._at + size))
            self._at += size
            self._offset += size
            count -= size
        return blocks[0] if len(blocks) == 1 else join(blocks)
