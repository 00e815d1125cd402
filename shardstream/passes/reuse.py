"""The rule by which `write` and `counted(path)` reuse an earlier result.

A result is stored with its `Recipe`, and is reused only if all of these hold:

- The corpus and every setting of every stage are the same.
- The key is the same or, without one, the functions are.
- A sample, made again on copies of the functions, agrees with the result.

The parts of an unfinished result, or of one whose corpus has grown, are kept by the same rule.

Of several ranks, the first to arrive applies the rule. The others take the result that it kept or
made, since replacing it would change the data under that rank. If their own functions or sample
differ, as with a closure that is never the same twice, they warn. `rank_list` tells who is first.
"""

import logging
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardstream.errors import ShardstreamWarning
from shardstream.passes.cloning import cloned
from shardstream.passes.digests import Digester, functions_of
from shardstream.passes.rank_list import RankList
from shardstream.stages.base import Stage, StageFlag, walk
from shardstream.stages.corpus import Corpus
from shardstream.stages.in_memory import Items

log = logging.getLogger("shardstream")

SETTINGS_CHANGED = "the corpus or a stage's settings have changed"

_skipped_changes: dict[str, set[str]] = {}
"""Maps a function's digest to the digests that it would have had, had no pass been skipped.

A function that fills a cache in a script's first `write` comes to the second one changed. When the
script runs again the first is skipped, and the second must still recognise the function.
"""


class Recipe(NamedTuple):
    """What a result was made from. It is stored with the result, and compared on the next run."""

    settings: str
    """The digest of the corpus and the stages, without the user's functions."""
    key: str | None
    before: list[str]
    """Each function's digest before the pass. With a key there are none."""
    after: list[str]
    """Each function's digest after the pass, which may have changed the values that it holds."""

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "Recipe":
        """Rebuilds a recipe from its stored `_asdict()`. A malformed one matches no pipeline."""
        try:
            return cls(stored["settings"], stored["key"], [*stored["before"]], [*stored["after"]])
        except (KeyError, TypeError):
            return cls("", None, [], [])


class Reuse:
    """Decides, for one call of `write` or `counted`, whether the result at `path` is up to date.

    Create it before any of the pipeline's functions runs, as running may change what they hold.
    """

    def __init__(
        self, root: Stage, key: Any, path: str | os.PathLike[str], ranks: RankList | None = None
    ) -> None:
        self.key = None if key is None else str(key)
        self._path = path
        self._ranks = ranks or RankList(Path(path))
        self._settings = Digester(settings_only=True)
        for stage in walk(root):  # Inputs first, so that a long pipeline does not recurse deeply.
            self._settings.digest(stage)
        self._before = self._digests(root)

    def recipe(self, stage: Stage, *options: Any, ran: bool = False) -> Recipe:
        """The recipe of `stage`, which is the whole pipeline or a part of it.

        `options` are other values that shape the result, such as the file format. Pass `ran=True`
        once the pass has ended, to have the functions hashed again for `Recipe.after`.
        """
        settings = self._settings.digest((stage, options)).hex()
        functions = self._functions(stage)
        before, after = (
            [digests[id(function)][0] for function in functions]
            for digests in (self._before, self._digests(stage) if ran else self._before)
        )
        return Recipe(settings, self.key, before, after)

    def allows(
        self, stage: Stage, now: Recipe, stored: Recipe | None, agrees: Callable[[Stage], bool]
    ) -> bool:
        """Whether a stored result may be reused. Logs the reason if not.

        It warns when ranks share a result that cannot be shown to be up to date. `stored` is None
        for a result of version 1, which has no recipe. `agrees` is given a copy of the stage, makes
        a sample with it and compares that with the result.
        """
        if stored is not None and (reason := _why_settings_differ(now, stored)):
            return self.refuse(reason)
        unsure = None if self.key is not None else self._why_not_comparable(stage, stored)
        if unsure and self._ranks.world == 1:
            return self.refuse(f"{unsure}. Give key= to have it reused")
        change = self._why_changed(stage, now, stored, agrees)
        if change and not self._ranks.taken_by_another():
            return self.refuse(change)
        if change or unsure:
            remedy = (
                "Give key=, the same on all ranks, and change it to have the result made again."
                if self.key is None
                else "Seed what is random in the functions, or change key= to have it made again."
            )
            warnings.warn(
                f"The ranks share {self._path} as it is, although {change or unsure}. {remedy}",
                ShardstreamWarning,
                stacklevel=2,
            )
        elif stored is not None:
            for before, after in zip(now.before, stored.after, strict=False):
                _skipped_changes.setdefault(before, set()).add(after)
        return True

    def why_not_keep_parts(
        self, stage: Stage, now: Recipe, stored: Recipe, agrees: Callable[[Stage], bool]
    ) -> str | None:
        """The reason why stored parts cannot be kept beside new ones, or None if they can.

        This is stricter than `allows`. Functions that cannot be compared are refused on any number
        of ranks. So is one that changed what it holds while it ran, as the new parts would be made
        without what it learnt from the old ones.
        """
        if reason := _why_settings_differ(now, stored):
            return reason
        if self.key is None and (unsure := self._why_not_comparable(stage, stored)):
            return f"{unsure}. Give key= to have its parts kept"
        if stored.before != stored.after:
            return (
                "a function changed the values that it holds while it ran. If its results do not "
                "depend on earlier elements, give key= to have the parts kept"
            )
        return self._why_changed(stage, now, stored, agrees)

    def refuse(self, reason: str) -> bool:
        """Logs why the result is being made again, and returns False."""
        log.warning("%s is being made again, because %s.", self._path, reason)
        return False

    def mark_taken(self) -> None:
        """Tells the other ranks that this one has the result. The result's lock must be held."""
        self._ranks.add_this_rank()

    def _why_changed(
        self, stage: Stage, now: Recipe, stored: Recipe | None, agrees: Callable[[Stage], bool]
    ) -> str | None:
        """The reason to think that the functions now give other elements, or None."""
        if stored is not None and not _same_functions(now, stored):
            return "a function, or a value that it uses, is not the same"
        return None if self._sample_agrees(stage, agrees) else "a sample of it came out differently"

    def _functions(self, stage: Stage) -> list[Any]:
        """The user's functions and custom formats, or none if a key is compared in their stead."""
        stages = walk(stage) if self.key is None else []
        functions = [function for inner in stages for function in functions_of(inner).values()]
        plugins = (inner.manifest.format.plugin for inner in stages if isinstance(inner, Corpus))
        return [*functions, *filter(None, plugins)]

    def _digests(self, stage: Stage) -> dict[int, tuple[str, list[str]]]:
        """Maps each function's `id` to its digest and the types in it that could not be hashed."""
        digests = {}
        for number, function in {id(f): f for f in self._functions(stage)}.items():
            digester = Digester()
            digests[number] = digester.digest(function).hex(), digester.opaque
        return digests

    def _why_not_comparable(self, stage: Stage, stored: Recipe | None) -> str | None:
        """The reason why equal digests would not prove the result up to date, or None."""
        if stored is None:
            return "an earlier shardstream stored it, without a record of its functions"
        for inner in walk(stage):
            if StageFlag.GENERATED in inner.own_flags or (
                isinstance(inner, Items) and functions_of(inner)
            ):
                return f"the elements of {inner.call} cannot be compared without making them all"
        opaque = [name for f in self._functions(stage) for name in self._before[id(f)][1]]
        if opaque := opaque + self._settings.opaque:
            return f"the pipeline holds a {opaque[0]} object, which cannot be compared"
        return None

    def _sample_agrees(self, stage: Stage, agrees: Callable[[Stage], bool]) -> bool:
        """Whether a sample, made on a copy of the pipeline, agrees with the stored result.

        If sampling could use up something that the real pass needs, such as a generator or a
        database cursor, it is skipped and the answer is True.
        """
        if StageFlag.GENERATED in stage.flags:
            return True
        copy, uncopied = cloned(stage)
        if uncopied:
            log.info("%s is not sampled, as a %s cannot be copied.", self._path, uncopied[0])
            return True
        try:
            return agrees(copy)
        except Exception:  # The real pass raises the same error, and names the record.
            log.debug("The sample for %s failed.", self._path, exc_info=True)
            return False


def _why_settings_differ(now: Recipe, stored: Recipe) -> str | None:
    if stored.settings != now.settings:
        return SETTINGS_CHANGED
    return "key= has changed" if stored.key != now.key else None


def _same_functions(now: Recipe, stored: Recipe) -> bool:
    """Whether each function is as it was either before or after the stored result's pass."""
    return len(now.before) == len(stored.before) == len(stored.after) and all(
        digest in (before, after) or before in _skipped_changes.get(digest, ())
        for digest, before, after in zip(now.before, stored.before, stored.after, strict=True)
    )
