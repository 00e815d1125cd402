"""Telling the files that describe a corpus from its data, by their names and what lies beside them.

Where that is not certain, the file is passed over and `doubt_descriptions` warns of it.
"""

import json
import re
from collections import Counter
from collections.abc import Collection

from shardstream import formats
from shardstream.indexer.search import Search, name_some, series_of
from shardstream.indexer.split_names import splits_of
from shardstream.manifest.labels import Doubt
from shardstream.manifest.paths import folder_of, name_of
from shardstream.storage.compression import split_suffix

_DESCRIPTION = re.compile(
    r"""(readme|licen[cs]e|copying|notice|changelog|citation|datasheet)(\.(md|txt|rst|cff|bib))?
    | _success | _(common_)?metadata | _(started|committed)_\d+ | thumbs\.db | desktop\.ini
    | dataset_(infos?|dict)\.json | (md5|sha\d+)sums?(\.txt)?
    | .*\.(manifest|crc|md5|sha\d+|gzi)""",
    re.IGNORECASE | re.VERBOSE,
)
_BESIDE_DATASET_INFO = re.compile(r"(state|features|metadata)\.json|.*\.labels\.txt")
_PERHAPS_DESCRIPTION = re.compile(
    r"""(state | features | stats | statistics | meta | metadata | info | index | schema | summary
    | manifest | croissant | datapackage | dataset-metadata | (\w+_)?config
    | tokenizer | vocab | special_tokens_map | added_tokens)\.json""",
    re.IGNORECASE | re.VERBOSE,
)
_DESCRIPTIVE_ENDING = re.compile(
    r"""(.*[-_.])?(stats | statistics | meta | metadata | info | schema | summary | manifest
    | config | card | args | params | sizes | labels | classes | label2id | id2label)\.json$""",
    re.IGNORECASE | re.VERBOSE,
)
_ORDINARY_WORD = re.compile(r"(licen[cs]e|copying|notice|changelog|citation|datasheet)\.txt")
_UNCERTAIN_NAMES = _PERHAPS_DESCRIPTION, _DESCRIPTIVE_ENDING, _ORDINARY_WORD
# An array of objects, or a value that is followed by another at the start of a line.
_SEVERAL_RECORDS = re.compile(rb"\A(\xef\xbb\xbf)?\s*\[\s*\{|[}\]][ \t\r]*\n[\r\n]*[{\[]")
_HEAD_BYTES = 1 << 20
_MOST_SINGLE_VALUES = 16
DESCRIBES = "a description or a checksum"
_SINGLE_VALUE = "one JSON value beside files of many records"
_LABEL_TABLES = ("/metadata.csv", "/metadata.jsonl", "/metadata.parquet")


def sift_descriptions(search: Search, format: str | None) -> None:
    """Passes over the files that only their neighbours show to be descriptions."""
    if format == "files":
        _sift_label_tables(search)
    else:
        _sift_json_descriptions(search)
        _sift_by_ending(search, format)
        _sift_single_values(search)


def is_description(path: str, search: Search) -> bool:
    """Whether a file surely describes the corpus, by its name and the tool that wrote it."""
    if _BESIDE_DATASET_INFO.fullmatch(name := name_of(path)):
        return search.has_file(folder_of(path) + "dataset_info.json")
    return bool(_DESCRIPTION.fullmatch(name))


def _sift_json_descriptions(search: Search) -> None:
    """Passes over files such as stats.json, unless they are all that there is or hold records."""
    paths = (file.path for file in search.files if ".json" in file.path.lower())
    suspects = {path for path in paths if _PERHAPS_DESCRIPTION.fullmatch(name_of(path))}
    if not suspects:
        return
    names = [split_suffix(name_of(f.path))[0] for f in search.files if f.path not in suspects]
    # The formats of the other data. A file with an unknown extension, such as a script, is none.
    others = {kind for name in names if (kind := formats.by_name(name)) or "." not in name}

    def describes(path: str) -> bool:
        return not ("jsonl" in others and _SEVERAL_RECORDS.search(search.read(path, _HEAD_BYTES)))

    if others:
        search.pass_over(DESCRIBES, lambda path: path in suspects and describes(path))


def _sift_by_ending(search: Search, format: str | None) -> None:
    """Passes over files such as sizes.json and requirements.txt beside data of another format.

    They would otherwise make it a folder of two formats, so this is needless once one is named.
    If they outweigh the rest, they may be the data, and are left for the user to choose.
    """

    def is_suspect(path: str) -> bool:
        if not path.endswith((".json", "/requirements.txt")):
            return False
        return path.endswith(".txt") or _describes_by_ending(path)

    if format or not (suspects := {file.path for file in search.files if is_suspect(file.path)}):
        return
    others = {_format_of(file.path) for file in search.files if file.path not in suspects} - {None}
    size = sum(file.size for file in search.files if file.path in suspects)
    if others - {"text"} and 2 * size < sum(file.size for file in search.files):
        unlike = {path for path in suspects if _format_of(path) not in others}
        search.pass_over(DESCRIBES, unlike.__contains__)


def _sift_single_values(search: Search) -> None:
    """Passes over the .json files that hold one value, where the other files hold many records.

    Such a file has a description's name, or is an indented object. The files of a numbered series
    are data, and so are more than a few such files, which are then a document each.
    """
    small = [f.path for f in search.files if f.path.endswith(".json") and f.size <= _HEAD_BYTES]
    if not small:
        return
    series = Counter(series_of(file.path) for file in search.files)

    def stands_alone(path: str) -> bool:
        return series[series_of(path)] == 1

    def holds_many(path: str) -> bool:
        if path.endswith(".json"):
            return bool(_SEVERAL_RECORDS.search(search.read(path, _HEAD_BYTES)))
        return not (split_suffix(path)[0].endswith(".json") and stands_alone(path))

    suspects = [path for path in small if stands_alone(path) or _describes_by_ending(path)]
    if len(suspects) > _MOST_SINGLE_VALUES or len(search.files) == 1:
        return
    if not (singles := {path for path in suspects if _is_single_value(path, search.read(path))}):
        return
    data = [f for f in search.files if f.path not in singles and _format_of(f.path) == "jsonl"]
    if data and holds_many(max(data, key=lambda file: file.size).path):
        search.pass_over(DESCRIBES, lambda path: path in singles and _describes_by_ending(path))
        search.pass_over(_SINGLE_VALUE, singles.__contains__)


def _describes_by_ending(path: str) -> bool:
    return bool(_DESCRIPTIVE_ENDING.match(name_of(path)))


def _is_single_value(path: str, text: bytes) -> bool:
    """Whether a file is one JSON value that its name or its indentation sets apart from records."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    if _describes_by_ending(path):
        return not _SEVERAL_RECORDS.search(text)
    in_a_split = any(splits_of([name_of(path)], ()))
    return isinstance(value, dict) and b"\n" in text.strip() and not in_a_split


def _format_of(path: str) -> str | None:
    return formats.by_name(split_suffix(name_of(path))[0])


def _sift_label_tables(search: Search) -> None:
    """Passes over the metadata.csv of a folder of images or sounds, or its like."""
    tables = {file.path for file in search.files if file.path.endswith(_LABEL_TABLES)}
    if tables and (others := {_format_of(f.path) for f in search.files if f.path not in tables}):
        search.pass_over(DESCRIBES, lambda path: path in tables and _format_of(path) not in others)


def doubt_descriptions(search: Search, named: Collection[str]) -> None:
    """Warns of what was passed over and may be data, unless it is `named` as data.

    That is a description with the data's extension, or a single JSON value with any other name.
    """
    suspects = [
        path
        for path, reason in search.passed_over.items()
        if reason == DESCRIBES
        and path not in named
        and any(rule.match(name_of(path)) for rule in _UNCERTAIN_NAMES)
        and not search.has_file(folder_of(path) + "dataset_info.json")
    ]
    extensions = {file.path.rpartition(".")[2] for file in search.files} if suspects else ()
    alike = [path for path in suspects if path.rpartition(".")[2] in extensions]
    alike += (
        path
        for path, why in search.passed_over.items()
        if why == _SINGLE_VALUE and path not in named
    )
    if alike:
        message = (
            f"Passed over {name_some(alike)}, which may be a description and not data. If it is "
            "data, name it in a list with the folder"
        )
        search.doubts.append(Doubt("descriptions", message))
