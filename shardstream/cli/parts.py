"""Storing a split. A folder never holds one name's part of an old split beside another's of a new.

A part is stored as the chain of selections that made it, so it takes room for its members only
where a key chose them.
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
from shardstream.indexer import copying
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.paths import MANIFEST_NAME
from shardstream.order.selections import Listed, Selection, Span, listed
from shardstream.stages.ordering import Part
from shardstream.storage.writing import alone, writing


def path_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.manifest"


def check_places(corpus: Manifest, folder: Path, names: Collection[str]) -> None:
    """Only an earlier split's parts may be replaced."""
    for path in (path_of(folder, name) for name in names):
        if path.resolve() == Path(corpus.path).resolve():
            raise UsageError(f"{path} is the source. Choose another folder, or another name.")
        if os.path.lexists(path) and _part_at(path) is None:
            raise UsageError(f"{path} is not a part of a split, and will not be overwritten.")


def save(corpus: Manifest, parts: Mapping[str, Dataset], folder: Path, export: bool) -> None:
    remedy = "Choose a folder that is writable and has room."
    with writing(str(folder), remedy), alone(folder / ".split.lock"):
        _replace(corpus, parts, folder, export)
    _warn_of_others(corpus, folder, parts, export)


def _replace(corpus: Manifest, parts: Mapping[str, Dataset], folder: Path, export: bool) -> None:
    # A manifest's paths are relative to its folder, so that is where it is drafted.
    drafts = {name: folder / f".{name}.manifest.partial" for name in parts}
    with ExitStack() as undo:
        for name, ds in parts.items():
            chain, members = _with_one_list(_chain_of(ds))
            undo.callback(drafts[name].unlink, missing_ok=True)
            corpus.with_selection(drafts[name], [link.stored() for link in chain], members)
            if export:
                new = not (folder / name / MANIFEST_NAME).exists()
                copying.export(corpus, _members(chain), folder / name)
                if new:
                    undo.callback(shutil.rmtree, folder / name)
        for name in parts:
            path_of(folder, name).unlink(missing_ok=True)
        for name, draft in drafts.items():
            undo.callback(draft.rename(path_of(folder, name)).unlink)
        undo.pop_all()


def _chain_of(ds: Dataset) -> list[Selection]:
    """From the corpus outwards."""
    stage, chain = stage_of(ds, "split"), []
    while isinstance(stage, Part):
        chain.append(stage.selection)
        stage = stage.input
    return chain[::-1]


def _members(chain: Sequence[Selection]) -> Indices:
    positions = np.arange(chain[-1].count, dtype=np.int64)
    for selection in reversed(chain):
        positions = selection(positions)
    return positions


def _with_one_list(chain: list[Selection]) -> tuple[list[Selection], Indices | None]:
    """An equal chain that lists members at most once, as a manifest can, and those members."""
    lists = [at for at, selection in enumerate(chain) if isinstance(selection, Listed)]
    if not lists:
        return chain, None
    first, last = lists[0], lists[-1]
    one = listed(chain[first].total, _members(chain[first : last + 1]))
    # The key of a later split depends on the chain's length.
    fillers = [Span(one.count, one.count, 0)] * (last - first)
    return [*chain[:first], one, *fillers, *chain[last + 1 :]], one.members


def _part_at(path: Path) -> Manifest | None:
    try:
        manifest = Manifest(str(path))
    except ShardstreamError:
        return None
    return manifest if manifest.selection else None


def _is_part_of(corpus: Manifest, path: Path) -> bool:
    part = _part_at(path)
    if part is None or part.selection[: len(corpus.selection)] != corpus.selection:
        return False
    return not {file.path for file in part.files}.isdisjoint(file.path for file in corpus.files)


def _warn_of_others(corpus: Manifest, folder: Path, names: Collection[str], export: bool) -> None:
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
