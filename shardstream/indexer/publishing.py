"""Making a folder that others, and a crash, see complete or not at all.

It is filled under a hidden name beside its own, by whoever holds its lock, and then renamed. A
receipt in it lists what was written, and nothing that is not on a receipt is ever deleted.
"""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from shardstream.errors import BadFileError, MissingFileError, StaleManifestError, UsageError
from shardstream.indexer.indexing import open_manifest
from shardstream.indexer.placing import Folder, check_apart, local_folder, warn_if_among
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.paths import MANIFEST_NAME
from shardstream.storage.writing import alone, writing

_RECEIPT = ".shardstream-receipt.json"


def publish(
    folder: Folder,
    fill: Callable[[Path], None],
    *,
    stamp: str,
    agrees: Callable[[Manifest], bool] = lambda manifest: True,
    sources: Sequence[Manifest],
    names: Sequence[str],
    replace: bool,
) -> Manifest:
    """Has `fill` put files and a manifest in a new folder, which becomes `folder`.

    An earlier result with the same `stamp` is kept if it `agrees`. One with another stamp is
    refused, unless `replace`. `names` are those of the files, or of the first of a series.
    """
    final = local_folder(folder)
    if os.path.ismount(final) or final == Path.cwd():
        raise UsageError(f"{final} cannot be renamed into place. Name a new folder inside it.")
    for source in sources:
        check_apart(final, names, source)
    draft, old, lock = (
        final.with_name(f".{final.name}.{end}") for end in ("partial", "old", "lock")
    )
    with writing(str(final), "Free some space, or choose another folder."), alone(lock):
        _remove(draft, old)
        earlier = _stamp_of(final)
        if earlier == stamp and (manifest := _reopened(final)) is not None and agrees(manifest):
            return manifest
        if earlier not in (None, stamp) and not replace:
            raise UsageError(f"{final} holds another corpus. Delete it, or choose another folder.")
        for source in sources:
            warn_if_among(final, source)
        try:
            draft.mkdir()
            fill(draft)
            _seal(draft, stamp)
            if _stamp_of(final) is not None:  # Looked at again, since writing may take hours.
                final.rename(old)
            draft.rename(final)
        finally:
            _remove(draft, old)
        return open_manifest(final / MANIFEST_NAME)


def _remove(*folders: Path) -> None:
    for folder in folders:
        if folder.exists():
            shutil.rmtree(folder)


def _sizes(folder: Path) -> dict[str, int]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {str(path.relative_to(folder)): path.lstat().st_size for path in paths}


def _seal(draft: Path, stamp: str) -> None:
    sizes = _sizes(draft)
    (draft / _RECEIPT).write_text(json.dumps({"version": 1, "stamp": stamp, "files": sizes}))
    for name in (*sizes, _RECEIPT):  # Else a power cut could keep the rename and lose the bytes.
        with open(draft / name, "rb") as file:
            os.fsync(file.fileno())


def _stamp_of(folder: Path) -> str | None:
    """That of the result which the folder holds, or None if it is missing or empty."""
    if not folder.exists() or not (entries := os.listdir(folder)):
        return None
    try:
        receipt = json.loads((folder / _RECEIPT).read_bytes())
        stamp, written = str(receipt["stamp"]), dict(receipt["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        foreign = entries
    else:
        ours = (_RECEIPT, MANIFEST_NAME)  # Indexing the folder again may have changed the manifest.
        sizes = _sizes(folder).items()
        foreign = [name for name, size in sizes if name not in ours and written.get(name) != size]
    if foreign:
        raise UsageError(
            f"{folder} holds {min(foreign)!r}, which shardstream did not write or which has "
            "changed since. Name a new or empty folder."
        )
    return stamp


def _reopened(folder: Path) -> Manifest | None:
    receipt = json.loads((folder / _RECEIPT).read_bytes())
    if not all((folder / name).exists() for name in receipt["files"]):
        return None
    try:
        return open_manifest(folder / MANIFEST_NAME)
    except (BadFileError, MissingFileError, StaleManifestError):
        return None
