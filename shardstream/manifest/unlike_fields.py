"""Noticing that a corpus's files fall into groups with no field in common."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

from shardstream.blocks.spec import Field, Spec
from shardstream.errors import ShardstreamError
from shardstream.formats.interface import BaseFormat, Survey
from shardstream.manifest.labels import UNLIKE_FIELDS, Doubt

_Names = tuple[str, ...]


def field_doubts(
    format: BaseFormat, whole: Survey, files: Iterable[tuple[str, Survey]]
) -> list[Doubt]:
    """A doubt if two files have no field in common, either directly or by way of other files.

    `files` has each file's name and survey. It is not looked at if the survey of the `whole` corpus
    has a field that every record has.
    """
    with warnings.catch_warnings(action="ignore"):  # The format gives its own when it is opened.
        fields = _fields(format, whole).values()
        if not fields or not all(isinstance(field, Field) and field.nullable for field in fields):
            return []
        examples: dict[_Names, str] = {}
        for name, survey in files:
            if survey is not None and (names := tuple(_fields(format, survey))):
                examples.setdefault(names, name)
    linked = _linked_to_first(list(examples))
    if not (other := next((names for names in examples if names not in linked), None)):
        return []
    first, second = (
        f"{examples[names]} ({', '.join(map(repr, names[:5]))}{', ...' * (len(names) > 5)})"
        for names in (next(iter(examples)), other)
    )
    message = (
        f"{first} and {second} have no field in common. If one is not data, leave it out with a "
        "pattern"
    )
    return [Doubt(UNLIKE_FIELDS, message)]


def _fields(format: BaseFormat, survey: Survey) -> dict[str, Spec]:
    try:
        spec = format.spec(survey)
    except ShardstreamError:  # An option may name a field that only other files have.
        return {}
    return spec if isinstance(spec, dict) else {}


def _linked_to_first(groups: list[_Names]) -> set[_Names]:
    """The groups of field names that share a name with the first, directly or through others."""
    having = defaultdict(list)
    for names in groups:
        for name in names:
            having[name].append(names)
    linked, queue = set(groups[:1]), groups[:1]
    for names in queue:
        reached = {other for name in names for other in having.pop(name, ())} - linked
        linked |= reached
        queue.extend(reached)
    return linked
