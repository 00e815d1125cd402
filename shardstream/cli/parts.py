"""Saving the parts of a split as manifests, for `shardstream split`.

A part is stored as the selections that made it, each applied to the result of the one before. So
its manifest lists its members only if a key (--by, --group or --stratify) chose them.
"""

import os
import shutil
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.dataset import Dataset, stage_of
from shardstream.errors import ShardstreamError, ShardstreamWarning, UsageError
from shardstream.export import copies
from shardstream.export.lease import hold_shared_lock
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import MANIFEST_NAME
from shardstream.order.selections import Listed, Selection, Span, listed
from shardstream.stages.ordering import Part
from shardstream.storage.atomic import writing


def path_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.manifest"


def check_overwrites(corpus: StoredManifest, folder: Path, names: Collection[str]) -> None:
    """Raises `UsageError` if saving would overwrite anything but a part of an earlier split."""
    for path in (path_of(folder, name) for name in names):
        if path.resolve() == Path(corpus.path).resolve():
            raise UsageError(f"{path} is the source. Choose another folder, or another name.")
        if os.path.lexists(path) and _open_part(path) is None:
            raise UsageError(f"{path} is not a part of a split, and will not be overwritten.")


def save(corpus: StoredManifest, parts: Mapping[str, Dataset], folder: Path, export: bool) -> None:
    """Writes each part's manifest into `folder` and, with `export`, a copy of its records.

    All the old manifests of these names are removed before any new one appears. So even after a
    crash, the folder never holds an old `train` beside a new `test`, which could share records.
    """
    remedy = "Choose a folder that is writable and has room."
    # A manifest's paths are relative to its folder, so its temporary file must be there too.
    temp_paths = {name: folder / f".{name}.manifest.partial" for name in parts}
    lock = hold_shared_lock(folder / ".split.lock")
    with writing(str(folder), remedy), lock, ExitStack() as undo:
        for name, ds in parts.items():
            selections, members = _with_one_list(_selections_of(ds))
            undo.callback(temp_paths[name].unlink, missing_ok=True)
            corpus.with_selection(temp_paths[name], [one.stored() for one in selections], members)
            if export:
                new = not (folder / name / MANIFEST_NAME).exists()
                copies.export(corpus, _members(selections), folder / name)
                if new:
                    undo.callback(shutil.rmtree, folder / name, ignore_errors=True)
        for name in parts:
            path_of(folder, name).unlink(missing_ok=True)
        for name, temp_path in temp_paths.items():
            undo.callback(temp_path.rename(path_of(folder, name)).unlink)
        undo.pop_all()
    _warn_of_old_parts(corpus, folder, parts, export)


def _selections_of(ds: Dataset) -> list[Selection]:
    """The selections that lead from the corpus to this part, in the order they were made."""
    stage, selections = stage_of(ds, "split"), []
    while isinstance(stage, Part):
        selections.append(stage.selection)
        stage = stage.input
    return selections[::-1]


def _members(selections: Sequence[Selection]) -> Indices:
    """The positions that remain after all the selections, counted in the first one's input."""
    positions = np.arange(selections[-1].count, dtype=np.int64)
    for selection in reversed(selections):
        positions = selection(positions)
    return positions


def _with_one_list(selections: list[Selection]) -> tuple[list[Selection], Indices | None]:
    """Merges the `Listed` selections into one, since a manifest can store only one list.

    Returns selections with the same result, and the members of that list if there is one.
    """
    lists = [at for at, selection in enumerate(selections) if isinstance(selection, Listed)]
    if not lists:
        return selections, None
    first, last = lists[0], lists[-1]
    one = listed(selections[first].total, _members(selections[first : last + 1]))
    # A later split's random key depends on the number of selections, so keep that the same.
    fillers = [Span(one.count, one.count, 0)] * (last - first)
    return [*selections[:first], one, *fillers, *selections[last + 1 :]], one.members


def _open_part(path: Path) -> StoredManifest | None:
    """The manifest at `path` if it is a part of a split, and otherwise None."""
    try:
        manifest = StoredManifest(str(path))
    except ShardstreamError:
        return None
    return manifest if manifest.selection else None


def _is_part_of(corpus: StoredManifest, path: Path) -> bool:
    """Whether `path` is a part that was split from the same records as `corpus`."""
    part = _open_part(path)
    if part is None or part.selection[: len(corpus.selection)] != corpus.selection:
        return False
    return not {file.path for file in part.files}.isdisjoint(file.path for file in corpus.files)


def _warn_of_old_parts(
    corpus: StoredManifest, folder: Path, names: Collection[str], export: bool
) -> None:
    """Warns of parts and exports that an earlier split of this corpus left in `folder`."""
    known = {Path(corpus.path), *(path_of(folder, name) for name in names)}
    others = [path for path in set(folder.glob("*.manifest")) - known if _is_part_of(corpus, path)]
    if not export:
        others += [folder / name for name in names if (folder / name / MANIFEST_NAME).exists()]
    if others:
        warnings.warn(
            f"{folder} also holds {', '.join(sorted(path.name for path in others))}, from an "
            "earlier split, whose records may be in any of the new parts.",
            ShardstreamWarning,
            stacklevel=2,
        )
