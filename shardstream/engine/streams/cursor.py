"""Reading a stream from the front, and coming back to where one was.

A stream gives blocks, each with a **mark**: a JSON value from which that stream can start again,
such as the number of a chunk. A **cursor** is `[mark, offset]`, where the offset counts the
elements read since the mark. To resume, the stream starts at the mark and the reader skips the
offset. So resuming redoes one chunk or one shuffle window, and not the epoch.

A stage's mark holds the cursor of its input, so a pipeline's cursor nests as its stages do. For
`ds.filter(fn).batch(8)`, the cursor `[[5, 16, 8], 2]` is two batches of 8 after element 16 of the
filter's chunk 5. Marks are stored in states: items may be added to the end of one, but never
changed.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from shardstream.blocks.columns import Block, Objects
from shardstream.blocks.concatenate import join

Mark: TypeAlias = Any
"""None is the beginning of any stream."""
Cursor: TypeAlias = list[Any]
MarkedBlocks: TypeAlias = Iterator[tuple[Mark, Block]]


class StreamReader:
    """Reads any number of elements at a time from `start(mark)`, and keeps the cursor."""

    def __init__(self, start: Callable[[Mark], MarkedBlocks], cursor: Cursor | None = None) -> None:
        self._mark: Mark = cursor[0] if cursor else None
        self._offset: int = cursor[1] if cursor else 0
        self._blocks = start(self._mark)
        self._block: Block = Objects([])
        self._row = 0
        self._to_skip = self._offset
        """Elements that the stream gives again, and that were read before the cursor was saved."""

    @property
    def cursor(self) -> Cursor:
        return [self._mark, self._offset]

    @property
    def at_hand(self) -> int:
        """How many elements can be read without waiting."""
        return len(self._block) - self._row

    def ready(self) -> int:
        """How many elements the current block has left, after waiting for one. At the end, 0."""
        while self._row == len(self._block):
            self._block, self._row = Objects([]), 0
            if (output := next(self._blocks, None)) is None:
                break
            mark, self._block = output
            if mark != self._mark:
                self._mark, self._offset = mark, self._to_skip
            self._row = min(self._to_skip, len(self._block))
            self._to_skip -= self._row
        return self.at_hand

    def skip(self, count: int) -> None:
        """Passes over the next `count` elements, or as many as are left."""
        while count and (size := min(count, self.ready())):
            self._row += size
            self._offset += size
            count -= size

    def read(self, count: int) -> Block:
        """The next `count` elements, or as many as are left."""
        blocks = self.read_parts(count)
        return blocks[0] if len(blocks) == 1 else join(blocks)

    def read_parts(self, count: int) -> list[Block]:
        """The same elements, as the parts of the stream's own blocks."""
        blocks = []
        while count and (size := min(count, self.ready())):
            block, start = self._block, self._row
            blocks.append(block if size == len(block) else block.slice(start, start + size))
            self.skip(size)
            count -= size
        return blocks


def item(mark: Mark, index: int, default: Any = None) -> Any:
    """One item of a mark, or `default` if the mark is None or is too short to have it."""
    return mark[index] if isinstance(mark, list) and index < len(mark) else default
