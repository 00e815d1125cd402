"""The receipt: a hidden file that lists a written folder's files, and says what they were made of.

A file that shardstream did not write is never deleted, and the receipt is how it tells.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardstream.errors import BadFileError, UsageError
from shardstream.manifest.paths import MANIFEST_NAME, PARQUET_MANIFEST_NAME, RECEIPT_NAME

_VERSION = 2
MANIFEST_NAMES = (MANIFEST_NAME, PARQUET_MANIFEST_NAME)


class Receipt(NamedTuple):
    """A receipt's contents."""

    stamp: Any
    """What the files were made of. It is text in version 1, and any JSON value in version 2."""
    files: dict[str, int]
    """The size of each file, by its path below the folder."""
    manifest: str = MANIFEST_NAME
    """The manifest's name."""
    digest: str | None = None
    """The manifest's digest, for a store that cannot publish it and the receipt in one step."""

    @classmethod
    def parse(cls, stored: bytes | None, folder: str) -> "Receipt | None":
        """The receipt in these bytes, or None if it is missing or damaged."""
        try:
            fields = json.loads(stored or b"")
            newer = fields["version"] > _VERSION
            manifest = fields.get("manifest", MANIFEST_NAME)
            receipt = cls(
                fields["stamp"] or "", dict(fields["files"]), manifest, fields.get("digest")
            )
        except (ValueError, KeyError, TypeError):
            return None
        if newer:
            raise BadFileError(
                f"{folder} was written by a newer shardstream. Upgrade, or name another folder."
            )
        return receipt

    def encoded(self) -> bytes:
        return json.dumps({"version": _VERSION, **self._asdict()}).encode()


def refuse_foreign(folder: str, sizes: Mapping[str, int], receipt: Receipt | None) -> None:
    """Raises if a folder with files of these `sizes` holds one that is not on its receipt."""
    ours = (RECEIPT_NAME, *MANIFEST_NAMES)  # Indexing the folder again may change a manifest.
    foreign = [
        name
        for name, size in sizes.items()
        if receipt is None or (name not in ours and receipt.files.get(name) != size)
    ]
    if foreign:
        raise UsageError(
            f"{folder} holds {min(foreign)!r}, which shardstream did not write or which has "
            "changed since. Name a new or empty folder."
        )
