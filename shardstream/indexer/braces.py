"""Expanding the braces in a path or URL as a shell does: `{000..127}`, `{0..8..2}` and `{a,b}`."""

import math
import os
import re
from itertools import product

from shardstream.errors import UsageError

MAX_PATHS = 1_000_000
_RANGE = re.compile(r"(\d{1,18})\.\.(\d{1,18})(?:\.\.([1-9]\d{0,17}))?")
_BRACES = re.compile(r"\{(" + _RANGE.pattern + r"|[^{},]*,[^{}]*)\}")


def expand(path: str) -> list[str]:
    """The paths that `path` stands for, in the order written.

    Braces are plain text in a URL's query, and in the name of a local file or folder that exists.
    """
    if "{" not in path:
        return [path]
    texts, choices, done = [], [], 0
    on_web = path.lower().startswith(("http://", "https://"))
    for braces in _BRACES.finditer(path.partition("?")[0] if on_web else path):
        name = path[: braces.end()] + path[braces.end() :].partition("/")[0]
        if not os.path.lexists(os.path.expanduser(name.removeprefix("file://"))):
            texts.append(path[done : braces.start()])
            choices.append(_choices(braces[1]))
            done = braces.end()
    if math.prod(len(values) for values, _ in choices) > MAX_PATHS:
        raise UsageError(f"Braces may stand for up to {MAX_PATHS:,} paths. Use a pattern with *.")
    pieces = [
        [text + str(value).zfill(width) for value in values]
        for text, (values, width) in zip(texts, choices, strict=True)
    ]
    return ["".join(chosen) + path[done:] for chosen in product(*pieces)]


def _choices(inside: str) -> tuple[range | list[str], int]:
    """The values of one pair of braces, and the width to which zeros fill them."""
    if not (match := _RANGE.fullmatch(inside)):
        return inside.split(","), 0
    ends = match[1], match[2]
    first, last = map(int, ends)
    filled = any(end != str(int(end)) for end in ends)
    sign = 1 if first <= last else -1
    return range(first, last + sign, sign * int(match[3] or 1)), max(map(len, ends)) * filled
