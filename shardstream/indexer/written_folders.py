"""Reading only the published result of a folder that `write` fills in an object store.

While one result replaces another there, the folder holds parts of both, and a marker. The receipt
lists the parts of the one that is whole.
"""

import json
import re

from shardstream.errors import BadFileError
from shardstream.indexer.search import Search
from shardstream.manifest.container import MALFORMED
from shardstream.manifest.paths import RECEIPT_NAME, folder_of, name_of

MARKER = "part-unfinished"
PART_NAME = re.compile(
    r"part-(?P<number>\d{6,}(?P<id>-[0-9a-f]{8})?|unfinished)(?P<suffix>\.[\w.]+)"
)


def keep_published_parts(search: Search) -> None:
    """Passes over the parts that are not on their folder's receipt. Raises if none is whole."""
    suffixes = {
        folder_of(file.path): match["suffix"]
        for file in search.files
        if "/part-" in file.path
        and (match := PART_NAME.fullmatch(name_of(file.path)))
        and (match["id"] or match["number"] == "unfinished")
    }
    for folder, suffix in suffixes.items():
        if search.has_file(folder + RECEIPT_NAME):
            _follow_receipt(search, folder)
        elif search.has_file(folder + MARKER + suffix):
            raise BadFileError(
                f"{folder} is still being written, or its write was stopped. Wait for it, or run "
                "the same write again, which keeps the parts that are finished."
            )


def _follow_receipt(search: Search, folder: str) -> None:
    """Keeps those of a folder's parts that its receipt lists, all of which must be there."""
    try:
        receipt = json.loads(search.read(folder + RECEIPT_NAME))
        listed = {folder + name for name in receipt["files"] if PART_NAME.fullmatch(name)}
    except MALFORMED:
        raise BadFileError(f"{folder}{RECEIPT_NAME} is damaged. Write the folder again.") from None
    if search.pattern is None and (missing := [p for p in listed if not search.has_file(p)]):
        raise BadFileError(
            f"{min(missing)} is missing. Open the folder again if it was being replaced just now, "
            "and else write it again."
        )
    search.pass_over(
        "not of the result that was last written whole",
        lambda path: path not in listed and PART_NAME.fullmatch(path.removeprefix(folder)),
    )
