"""Telling from its path which split a file is in, as the Hugging Face hub and TFDS name them.

Every path here is relative to the folder that was opened, so the folders above it say nothing.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from urllib.parse import unquote

from shardstream.errors import UsageError
from shardstream.indexer.search import name_some
from shardstream.manifest.labels import Doubt, partition_of
from shardstream.manifest.paths import folder_of, name_of

ALL = "all"
_SYNONYMS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_MEANING = {word: meaning for meaning, words in _SYNONYMS.items() for word in words}
_ANY_WORD = "|".join(_MEANING)
_ANYWHERE = re.compile(_ANY_WORD)
_WORD = re.compile(rf"(?<![^-._ 0-9])(?:{_ANY_WORD})(?=(?:set|data)?(?![^-._ 0-9]))")
_ONLY_A_WORD = re.compile(rf"(^|/)({_ANY_WORD})([./]|[-_]?\d)", re.IGNORECASE)
_HUB_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^.]*\.")
_TFDS_SHARD = re.compile(r"\w+-([\w-]+)\.(?:tfrecord|array_record|riegeli|parquet)-\d{5}-of-\d{5}$")


def splits_of(paths: Sequence[str], dataset_dicts: Collection[str]) -> list[str | None]:
    """The name of each path's split, or None. The first of these that a path has decides:

    1. A folder that is named for a split and nothing else.
    2. A shard's name, in the manner of the hub or of TFDS, whatever the split is called.
    3. A split's word within the name of a folder or of the file.

    `dataset_dicts` are the folders that hold a saved `DatasetDict`, whose subfolders are splits.
    """
    keys = _split_keys(paths)

    @cache
    def by_folder(folder: str) -> str | None:
        if not folder:
            return None
        parent, name = folder_of(folder[:-1]), name_of(folder[:-1])
        if parent in dataset_dicts:
            return name
        key, equals, value = name.partition("=")
        if equals and key in keys:
            return unquote(value)
        return by_folder(parent) or (name.lower() if name.lower() in _MEANING else None)

    # Most corpora have no shard names or no words, and looking for those first is quicker.
    shards = _by_shard([path for path in paths if "-of-" in path])
    words = _by_word([path for path in paths if _ANYWHERE.search(path.lower())])
    return [by_folder(folder_of(path)) or shards.get(path) or words.get(path) for path in paths]


def _split_keys(paths: Sequence[str]) -> set[str]:
    """The keys of the `key=value` folders that name splits, as in `set=train` and `set=test`."""
    meanings = defaultdict(set)
    for folder in set(map(folder_of, paths)):
        for key, value in partition_of(folder).items():
            meanings[key].add(_MEANING.get((value or "").lower()))
    fitting = (key for key, its in meanings.items() if its > {"train"} and None not in its)
    return {"split"} if "split" in meanings else set(fitting)


def _by_shard(paths: Sequence[str]) -> dict[str, str]:
    """The split in each name such as `test_matched-00000-of-00002.parquet`.

    Any series of shards is named like that, so the names count only in `data/`, where the hub puts
    its splits, or in a folder where one of them begins with a split's word.
    """
    matches = (_TFDS_SHARD.match(name) or _HUB_SHARD.match(name) for name in map(name_of, paths))
    stems = [(folder_of(p), match and match[1]) for p, match in zip(paths, matches, strict=True)]
    folders = {"data/", *(folder for folder, stem in set(stems) if stem and _WORD.match(stem))}
    pairs = zip(paths, stems, strict=True)
    return {path: stem for path, (folder, stem) in pairs if stem and folder in folders}


def _by_word(paths: Sequence[str]) -> dict[str, str]:
    """The split's words in the first name along each path that has any.

    A word that all the paths have, as in `training_data/`, yields to one that tells them apart.
    """
    words_in = cache(lambda name: _WORD.findall(name.lower()))
    found = [
        [words for name in path.split("/") if "=" not in name and (words := words_in(name))]
        for path in paths
    ]
    sets = [{word for words in names for word in words} for names in found if names]
    common = set.intersection(*sets) if sets else set()

    def split(names: list[list[str]]) -> str:
        telling = ([word for word in words if word not in common] for words in names)
        return "_".join(dict.fromkeys(next(filter(None, telling), names[0])))

    return {path: split(names) for path, names in zip(paths, found, strict=True) if names}


def match_split(asked: str, splits: Iterable[str | None], source: str) -> str:
    """The one of `splits` that the user means: that of the same name, or else of the same meaning.

    Raises `UsageError` if there is none, or several. `source` names the files for that message.
    """
    names = sorted(set(filter(None, splits)))
    meaning = _MEANING.get(asked.lower())
    fitting = (
        [name for name in names if name == asked]
        or [name for name in names if name.lower() == asked.lower()]
        or [name for name in names if meaning and _MEANING.get(name.lower()) == meaning]
        or [name for name in names if _meanings(name) == {meaning}]
    )
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise UsageError(f"In {source}, split={asked!r} may be {_listed(fitting)}. Give one.")
    if names:
        raise UsageError(f"{source} has no split {asked!r}. It has {_listed(names)}.")
    raise UsageError(
        f"{source} has no split {asked!r}: nothing in it is named for a split. Leave out split=, "
        "and use Dataset.split to make some."
    )


def spellings(splits: Collection[str]) -> set[str]:
    """The names of `splits`, with the other words by which a user may have asked for them."""
    meanings = {meaning for name in splits for meaning in _meanings(name)}
    return {*splits, *(word for word, meaning in _MEANING.items() if meaning in meanings)}


def split_doubts(paths: Sequence[str], splits: Sequence[str | None], asked: bool) -> list[Doubt]:
    """The doubts about a folder of several splits, unless one was `asked` for, or several configs.

    Beside a split that is held out, the files in no split count as another.
    """
    names = sorted(set(filter(None, splits)))
    doubts = []
    if len(names) > 1 and not asked:
        example = next((name for name in names if _meanings(name) == {"train"}), names[0])
        message = (
            f"The splits {_listed(names)} are read as one corpus. Choose one, as with "
            f'split="{example}"'
        )
        doubts.append(Doubt("splits", message))
    elif names and not asked and (held_out := _held_out_among_others(paths, splits)):
        message = (
            f"The split {names[0]!r} ({name_some(held_out, str)}) is read as one corpus with "
            "files that are in no split. Leave it out with a pattern"
        )
        doubts.append(Doubt("splits", message))
    by_config = defaultdict(set)
    for folder, split in set(zip(map(folder_of, paths), splits, strict=True)):
        if split:
            by_config[_config(folder, split)].add(split)
    if len(configs := sorted(name or "." for name, its in by_config.items() if len(its) > 1)) > 1:
        message = (
            f"The folders {_listed(configs)} each have splits of their own, as the configs of a "
            "dataset do, and are read together. Open one of them"
        )
        doubts.append(Doubt("configs", message))
    return doubts


def _held_out_among_others(paths: Sequence[str], splits: Sequence[str | None]) -> list[str]:
    """The paths that are plainly named for validation or test, if others are in no split."""
    named = zip(paths, splits, strict=True) if None in splits else ()
    plain = ((path, split) for path, split in named if split and _ONLY_A_WORD.search(path))
    return [path for path, split in plain if "train" not in _meanings(split)]


def _config(folder: str, split: str) -> str:
    """The part of a folder's path above its split's own folder, without any partitions."""
    names = []
    for name in folder.split("/")[:-1]:
        if name == split or "=" in name or split in _WORD.findall(name.lower()):
            break
        names.append(name)
    return "/".join(names)


def _meanings(name: str) -> set[str | None]:
    return {_MEANING[word] for word in _WORD.findall(name.lower())}


def _listed(names: Collection[str]) -> str:
    return name_some(list(names), repr)
