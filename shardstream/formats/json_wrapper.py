"""Finding the array that `record_path=` names, in a JSON file of any size.

The object around the array (the wrapper) is never held in memory. Each scan walks as far as its
bytes go, and hands a `WalkState` to the next. The core passes over the wrapper's other members by
their quotes and brackets, and parses only the array's items.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardstream import _core
from shardstream.errors import BadFileError
from shardstream.formats.interface import Scan

TOP_ARRAY = "[]"
"""The `record_path` of an array that lies in no object."""

_GAP = re.compile(rb"(?:[ \t\r\n]++|\xef\xbb\xbf)*+")
_KEY = re.compile(rb'("(?:[^"\\]++|\\.)*+")[ \t\r\n]*+(:?)[ \t\r\n]*+', re.DOTALL)
_MOST_NAMED = 8


@dataclass
class WalkState:
    """How far a `Walk` has come in the wrapper. The next scan of the file goes on from it."""

    expects: str = "wrapper"
    """What comes next, as the name of the `Walk` method that reads it."""
    keys: tuple[str, ...] = ()
    """The keys that lead from the wrapper to the object that the walk is in."""
    nesting: tuple[int, bool] = (0, False)
    """Within a value that is being passed over: how deep, and whether in a string."""
    found: bool = False
    """Whether this wrapper's array has been met."""
    others: tuple[str, ...] = ()
    """The paths of the first arrays and objects that were passed over, for an error message."""


class Walk:
    """Goes through `data` from `state` on, and has `scan_items` scan the items of each array.

    Each step reads one thing, and returns False if it needs bytes that `data` lacks.
    """

    def __init__(
        self,
        path: str,
        data: memoryview,
        state: WalkState,
        scan_items: Callable[[memoryview], Scan],
    ) -> None:
        self.state = replace(state)
        self.at = 0
        self.scans: list[tuple[int, Scan]] = []
        """Each scan of items, with the offset in `data` at which it began."""
        self._path, self._data, self._scan_items = path, data, scan_items

    def run(self, final: bool) -> None:
        """Walks as far as it can. If the file ends here (`final`), no wrapper may be left open."""
        while True:
            gap = _GAP.match(self._data, self.at)
            assert gap
            self.at = gap.end()
            if self.at == len(self._data) or not getattr(self, self.state.expects)():
                break
        if final and (self.state.expects != "wrapper" or self.at < len(self._data)):
            raise BadFileError(
                "its JSON is never closed: the file is cut short, or lacks a quote or a bracket."
            )

    def wrapper(self) -> bool:
        """Begins a top-level value. A file may hold several, such as the pages of a reply."""
        if self._next == 0xEF and len(self._data) - self.at < 3:  # Part of a byte-order mark.
            return False
        self.state = WalkState()
        if self._take(b"[" if self._path == TOP_ARRAY else b"{"):
            self.state.expects = "first_item" if self._path == TOP_ARRAY else "first_member"
            return True
        if self._next in b"[{":
            kind = "an object" if self._path == TOP_ARRAY else "an array"
            raise BadFileError(
                f"it holds {kind}, which record_path={self._path!r} does not fit. Open it apart "
                "from the files that need that option, and join the datasets with ss.concat."
            )
        raise self._not_json("an object or an array")

    def first_member(self) -> bool:
        self.state.expects = "after_member" if self._next == ord("}") else "member"
        return True

    def member(self) -> bool:
        """Reads a key, and enters its value if that is on the path. A key may hold dots itself."""
        if self._next != ord('"'):
            raise self._not_json("a key in double quotes")
        match = _KEY.match(self._data, self.at)
        if not match or match.end() == len(self._data):
            return False
        try:
            keys = (*self.state.keys, json.loads(match[1].decode()))
        except ValueError:
            raise self._not_json("a key in UTF-8, with no raw control character") from None
        if not match[2]:
            raise self._not_json("a key and ':'")
        self.at, state, path = match.end(), self.state, ".".join(keys)
        if path == self._path:
            if state.found:
                raise BadFileError(f"one object has {path!r} twice. Remove or rename one.")
            if not self._take(b"["):
                raise BadFileError(f"its {path!r} is not an array, as record_path= has to be.")
            state.expects, state.found = "first_item", True
        elif self._path.startswith(f"{path}.") and self._take(b"{"):
            state.expects, state.keys = "first_member", keys
        else:
            state.expects = "other_value"
            if self._next in b"[{" and len(state.others) < _MOST_NAMED:
                kind = "array" if self._next == ord("[") else "object"
                state.others += (f"the {kind} {path[:80]!r}",)
        return True

    def other_value(self) -> bool:
        passed, depth, quoted = _core.skip_json(self._data[self.at :], *self.state.nesting)
        self.at, self.state.nesting = self.at + passed, (depth, quoted)
        if quoted or self.at == len(self._data):
            return False
        self.state.expects = "after_member"
        return True

    def after_member(self) -> bool:
        """Goes on to the next member, or leaves the object."""
        state = self.state
        if self._take(b","):
            state.expects = "member"
        elif not self._take(b"}"):
            raise self._not_json("',' or '}'")
        elif state.keys:
            state.keys = state.keys[:-1]
        elif state.found:
            state.expects = "wrapper"
        else:
            raise BadFileError(
                f"an object in it has nothing at record_path={self._path!r}, which has to lead "
                f"through objects to an array. It has {', '.join(state.others) or 'no array'}."
            )
        return True

    def first_item(self) -> bool:
        if not self._end_array():
            self.state.expects = "items"
        return True

    def items(self) -> bool:
        scan = self._scan_items(self._data[self.at :])
        self.scans.append((self.at, scan))
        self.at += scan.consumed
        return self._end_array()

    def _end_array(self) -> bool:
        if ended := self._take(b"]"):
            self.state.expects = "wrapper" if self._path == TOP_ARRAY else "after_member"
        return ended

    @property
    def _next(self) -> int:
        return self._data[self.at]

    def _take(self, byte: bytes) -> bool:
        """Moves past `byte` if it comes next."""
        taken = self._data[self.at : self.at + 1] == byte
        self.at += taken
        return taken

    def _not_json(self, expected: str) -> BadFileError:
        near = bytes(self._data[self.at : self.at + 30])
        return BadFileError(f"it is not JSON around its records: expected {expected} at {near!r}.")


def brackets(path: str) -> tuple[bytes, bytes]:
    """The text before and after the items, in the smallest wrapper that has an array at `path`."""
    keys = [] if path == TOP_ARRAY else path.split(".")
    opening = "".join(f"{{{json.dumps(key)}: " for key in keys)
    return f"{opening}[".encode(), b"]" + b"}" * len(keys)
