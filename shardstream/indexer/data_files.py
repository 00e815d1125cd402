"""Deciding which of the files in a folder, or among a pattern's matches, are data.

The rules are the table in docs/folders.md, and `sift` applies them in that order. Each file that is
passed over gets a reason, which the commands show. What remains may still be of several formats,
which is for `detect` to settle.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection

from shardstream.errors import BadFileError, MissingFileError
from shardstream.indexer import lake_tables, written_folders
from shardstream.indexer.descriptions import DESCRIBES, is_description, sift_descriptions
from shardstream.indexer.search import Search, folders_above, name_some
from shardstream.manifest.container import MALFORMED
from shardstream.manifest.labels import Doubt
from shardstream.manifest.paths import folder_of, name_of
from shardstream.storage.compression import split_suffix
from shardstream.storage.filesystem import File

_HIDDEN = re.compile(r"/(\.|__MACOSX/|__pycache__/|@eaDir/)")
_LEFTOVER = re.compile(
    r"""/(_temporary | _tmp\.[^/]* | _impala_insert_staging | _spark_metadata | _logs)/
    | \.\w+(\.(tmp|part|partial|incomplete|inprogress|crdownload|aria2|bak|lock|_COPYING_)
           | _\.gstmp | ~)$
    | _\$folder\$$ | /cache-[0-9a-f]{16}[^/]*\.arrow$
    | /cache/\w+Dataset_indices/ | _indexmap_[^/]*_(doc|sample|shuffle)_idx\.npy$""",
    re.VERBOSE,
)


def sift(search: Search, format: str | None) -> None:
    """Passes over the files of `search` that are not data. `format` is the one that the user named.

    With `format="files"` any file can be a record, so the rules about formats do not apply.
    """
    start = len(search.root) - 1
    if "/." not in f"/{search.pattern or ''}":
        search.pass_over("hidden", lambda path: _HIDDEN.search(path, start))
    search.pass_over("left over by a job or a download", lambda path: _LEFTOVER.search(path, start))
    search.pass_over(DESCRIBES, lambda path: is_description(path, search))
    if format == "files":
        search.numbers_shards = False
    else:
        lake_tables.keep_live_files(search)
        written_folders.keep_published_parts(search)
        _keep_listed_files(search, ".arrow", "state.json", _saved_dataset_files)
        _keep_listed_files(search, ".mds", "index.json", _mosaic_files, merged=True)
        indexes = set(map(_index_of, (file.path for file in search.files)))
        search.pass_over("the index of a .bin file", indexes.__contains__)
    sift_descriptions(search, format)


def _index_of(path: str) -> str | None:
    """Where the .idx of a .bin file would be, whether that is compressed or not."""
    plain = split_suffix(path)[0] if ".bin" in path else path
    return plain.removesuffix("bin") + "idx" if plain.endswith(".bin") else None


def named_indexes(named: list[File]) -> set[File]:
    """The .idx files that were named along with their .bin, as when a shell expands a pattern."""
    indexes = {_index_of(file.path) for file in named}
    return {file for file in named if file.path in indexes}


def token_format(searches: list[Search], files: list[File], options: Collection[str]) -> str:
    """The format of .bin files: "megatron" if one has its .idx, and no `dtype=` is in `options`."""
    if "dtype" in options:
        return "bin"
    indexes = [split_suffix(file.path)[0].removesuffix("bin") + "idx" for file in files]
    seen = any(not search.passed_over.keys().isdisjoint(indexes) for search in searches)
    return "megatron" if seen or searches[0].has_file(indexes[0]) else "bin"


def _keep_listed_files(
    search: Search,
    extension: str,
    list_name: str,
    parse: Callable[[bytes], list[list[str]]],
    merged: bool = False,
) -> None:
    """In each folder that has a list of its files of this `extension`, keeps those, in its order.

    `parse` gives the names under which each listed file may be stored, the best first. With
    `merged`, the uppermost list within a searched folder also speaks for the folders below it.
    """
    lists = [file.path for file in search.files if file.path.endswith(f"/{list_name}")]
    tops = set(map(folder_of, lists)) if merged and search.pattern is None else set()

    def listing_folder(path: str) -> str:
        return min(tops & folders_above([path]), key=len, default=folder_of(path))

    indices: dict[str, list[int]] = defaultdict(list)
    for index, file in enumerate(search.files):
        if extension in file.path and extension in name_of(file.path):
            indices[listing_folder(file.path)].append(index)
    for folder in sorted(tops) if indices else ():  # A folder may have lost all its files.
        indices.setdefault(listing_folder(folder + list_name), [])
    unlisted: set[str] = set()
    for folder, here in indices.items():
        if not search.has_file(listing := folder + list_name):
            continue
        try:
            entries = parse(search.read(listing))
        except BadFileError as error:
            raise BadFileError(f"{listing}: {error}") from None
        except MALFORMED:
            raise BadFileError(
                f"{listing} should list the {extension} files beside it, and is damaged or of "
                "another kind. Copy it again, or name the files."
            ) from None
        found = {search.files[at].path.removeprefix(folder): search.files[at] for at in here}
        listed = []
        for names in entries:
            if name := next((name for name in names if name in found), None):
                listed.append(found.pop(name))
            elif not any(search.has_file(folder + name) for name in names):
                message = (
                    f"{list_name} lists {search.below(folder + names[0])}, which is missing. Copy "
                    "the folder again"
                )
                search.doubts.append(Doubt("missing_shards", message))
        for index, file in zip(here, [*listed, *found.values()], strict=True):
            search.files[index] = file
        unlisted.update(file.path for file in found.values())
    search.pass_over(
        DESCRIBES, {folder + list_name for folder in {*indices, *tops} if indices}.__contains__
    )
    search.pass_over(f"a copy, or not listed in {list_name}", unlisted.__contains__)


def _saved_dataset_files(state: bytes) -> list[list[str]]:
    """The files of a folder that `save_to_disk` wrote. Other Arrow files there are its caches."""
    saved = json.loads(state)
    if saved.get("_indices_data_files"):
        raise BadFileError(
            "the dataset is a selection of its files' rows, as early versions of `datasets` saved "
            "one. In such a version, call flatten_indices() and save it again. To read every row, "
            "name the files."
        )
    return [[str(file["filename"])] for file in saved["_data_files"]]


def _mosaic_files(index: bytes) -> list[list[str]]:
    """The shards of a Mosaic folder. Its own reader leaves plain copies of compressed shards."""
    forms = ("raw_data", "zip_data")
    shards = json.loads(index)["shards"]
    names = [[str(one[form]["basename"]) for form in forms if one.get(form)] for one in shards]
    if not all(names):
        raise ValueError("a shard has no name")
    return names


def require_data(search: Search) -> None:
    """Raises if a search has found no data, and says what it did find."""
    if search.files:
        return
    what = "The pattern {} matches" if search.pattern else "The folder {} has"
    if not search.passed_over:
        raise MissingFileError(f"{what.format(search.name)} no files.")
    raise MissingFileError(
        f"{what.format(search.name)} no data files, only {name_some(sorted(search.passed_over))}. "
        "To read one of those, name it."
    )
