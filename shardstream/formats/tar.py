"""The tar format of WebDataset.

A record (a "sample") is a group of adjacent files whose names agree up to the first dot, such as
`001.jpg` and `001.json`. Folders, hidden files (such as the `._x` that macOS adds) and `__x__/`
metadata belong to no record. An archive must reach its end marker, since a cut between two members
would not show otherwise.
"""

import heapq
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardstream.blocks.columns import ABSENT, Block, Nullable, Objects, Strings, Struct, offsets_of
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError
from shardstream.formats.interface import (
    BadRecord,
    Context,
    Header,
    RecordFormat,
    Records,
    Scan,
    Survey,
    later_option,
    warn,
)

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
END_MARKER = 2 * _ZEROS

_KEY = "__key__"
_MAX_FIELDS = 1024
_MAX_WATCHED_KEYS = 128
_MANY_STEMS = 8
_PAX_ENTRY = re.compile(rb"(\d{1,9}) ([^=]+)=")
_NOT_DATA = re.compile(rb"^(?:\./)?__[^/]*__(?:/|$)|(?:^|/)\.[^/]*$")

# Tar's type flags. _END and _DAMAGED are our own, for a block of zeros and for a bad header.
_FILES, _LINKS, _SPARSE, _EXTENSIONS = b"07\0", b"12", ord("S"), b"xXL"
_END, _DAMAGED = -1, -2


class _Member(NamedTuple):
    """One entry of an archive, such as a file, folder or link. `kind` is its type flag."""

    kind: int
    path: bytes
    start: int
    """The offset of the first header that describes this member."""
    body: int
    """The offset of its contents."""
    size: int

    @property
    def stop(self) -> int:
        return self.body + -(-self.size // _BLOCK) * _BLOCK


@dataclass
class _Sample:
    """The files of one record, by field name. `fault` says why it is a bad record, if it is."""

    start: int
    key: bytes | None
    """None after a damaged header, whose member may belong with the files on either side."""
    files: dict[str, _Member] = field(default_factory=dict)
    fault: str | None = None


@dataclass(frozen=True)
class Tar(RecordFormat):
    """Each sample is a dict of its `__key__` and its files' bytes, keyed by their extensions.

    The survey counts the records that have each field. It also counts the orphans, which are files
    that belong to no record, under the stored keys "strays" and "stray" (the first one's path).
    With more than `_MAX_FIELDS` fields, the extensions are taken to be data, and the elements stay
    Python dicts instead of columns.

    "dotted" is the first path with several dots, and "scattered" the first key found whose files
    lie apart. To find those that lie far apart, the samples of a few keys of each archive are
    "watched": the keys with the lowest checksums, since every scan that meets one then keeps it.
    """

    name = "tar"
    version = 2

    dotted_keys: bool | None = later_option(None)
    """Whether a key ends at the last dot. By default it ends at the first, with a warning if that
    seems wrong.
    """
    allow_scattered: bool = later_option(False)
    """Whether files with one key that are not adjacent are meant to be separate samples."""

    @staticmethod
    def recognises(head: bytes) -> bool:
        return _header_size(head[:_BLOCK]) is not None

    def header(self, head: bytes, name: str) -> Header:
        if head and not head.startswith(_ZEROS) and not self.recognises(head):
            raise BadFileError("it does not begin as a tar archive does. Check format=.")
        return Header()

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        """Groups the members into samples, and checks at the end that the archive is complete."""
        if final and not data:  # Any other archive leaves its last member for the final scan.
            fault = "the archive is cut short: it has no bytes. Copy it again, or remove it."
            return Scan(np.empty(0, np.int64), 0, self.merge([]), [BadRecord(0, fault)])
        members = list(_members(data, 0, len(data)))
        samples = list(_samples(iter(members), self.dotted_keys))
        last = members[-1] if members else _Member(_DAMAGED, b"", 0, 0, 0)
        ended = last.kind == _END and not any(data[last.stop :])
        if not final:
            # Leave the last sample unconsumed if more of its files may follow. Otherwise leave the
            # last member, so that the final scan can tell whether the archive has its end marker.
            unfinished = samples and (not ended or samples[-1].key is None)
            consumed = samples.pop().start if unfinished else last.start
        else:
            consumed = len(data)
            if consumed and not ended:
                cut = samples.pop().start if samples and last.kind != _END else last.stop
                fault = "the archive is cut short: it has no end marker. Copy it again."
                samples.append(_Sample(min(cut, consumed - 1), None, fault=fault))
        good = [sample for sample in samples if not sample.fault]
        orphans = [
            member.path for member in members if member.start < consumed and _is_orphan(member)
        ]
        dotted = (file.path for one in good for name, file in one.files.items() if "." in name)
        keys = [[sample.key, list(sample.files)] for sample in good]
        survey = {
            "records": len(good),
            "fields": Counter(name for sample in good for name in sample.files),
            "strays": len(orphans),
            "stray": orphans[0] if orphans else None,
            "dotted": next(dotted, None),
            "scattered": _scattered_key(keys),
            "watched": keys,
        }
        starts = np.array([sample.start for sample in good], np.int64)
        bad = [BadRecord(sample.start, sample.fault) for sample in samples if sample.fault]
        return Scan(starts, consumed, self.merge([survey]), bad)

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        fields: Counter[str] = Counter()
        for survey in surveys:
            fields.update(survey["fields"])
        listed = len(fields) <= _MAX_FIELDS and all(part["fields"] is not None for part in surveys)
        return {
            "records": sum(survey["records"] for survey in surveys),
            "fields": dict(fields) if listed else None,
            "strays": sum(survey["strays"] for survey in surveys),
            "stray": next((survey["stray"] for survey in surveys if survey["strays"]), None),
            "dotted": _first(surveys, "dotted"),
            "scattered": _first(surveys, "scattered"),
            "watched": _watched([one for survey in surveys for one in survey.get("watched", ())]),
        }

    def conclude(self, survey: Survey, context: Context) -> Survey:
        """Looks for a scattered sample among the watched ones. Another archive may reuse a key."""
        scattered = survey["scattered"] or _scattered_key(survey["watched"])
        return {**survey, "scattered": scattered, "watched": []}

    def spec(self, survey: Survey) -> Spec:
        """A bytes field for each extension. Warns if files are in no sample, or the wrong one."""
        if survey["strays"]:
            warn(
                f"{survey['strays']:,} members of the tar archives, first {survey['stray']!r}, are "
                "links or have no extension, so they are in no sample. Name files KEY.EXTENSION, "
                "and pack them with tar --dereference --hard-dereference."
            )
        if survey.get("scattered") and not self.allow_scattered:
            warn(
                f"The files of the sample {survey['scattered']!r} are not adjacent in their tar "
                "archive, so they are read as separate samples. Unpack the archives, and pack them "
                "with tar --sort=name. If they are separate, give allow_scattered=True."
            )
        if (
            survey.get("dotted")
            and self.dotted_keys is None
            and _extensions_hold_keys(survey["fields"])
        ):
            warn(
                f"Names in the tar archives, such as {survey['dotted']!r}, seem to have dots in "
                "their keys. A key ends at the first dot, so the rest became fields that hardly "
                "any samples share. Give dotted_keys=True to end keys at the last dot, or "
                "dotted_keys=False to keep this."
            )
        if survey["fields"] is None:
            return Field(object)
        counts, records = survey["fields"], survey["records"]
        fields = {name: Field(bytes, nullable=count < records) for name, count in counts.items()}
        return {_KEY: Field(str), **fields}

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        spans = zip(*(part.tolist() for part in records[2:]), strict=True)
        samples = [
            _read_sample(records.buffers[which], start, stop, self.dotted_keys)
            for which, start, stop in spans
        ]
        if not isinstance(spec, dict):
            whole = [{name: _value(name, body) for name, body in one.items()} for one in samples]
            return Objects(whole, opaque=True)
        columns = {name: _column(samples, name, field) for name, field in spec.items()}
        return Struct(columns, len(samples))


def _first(surveys: Sequence[Survey], name: str) -> bytes | None:
    """The first example under `name`. Surveys of version 1 have none."""
    return next((survey[name] for survey in surveys if survey.get(name)), None)


def _watched(samples: list[Any]) -> list[Any]:
    """Those `[key, fields]` pairs whose keys have the lowest checksums."""
    return heapq.nsmallest(_MAX_WATCHED_KEYS, samples, key=lambda sample: zlib.crc32(sample[0]))


def _scattered_key(samples: Iterable[Any]) -> bytes | None:
    """The first key that comes again with wholly other fields, among `[key, fields]` pairs."""
    first: dict[bytes, list[str]] = {}
    for key, names in samples:
        if first.setdefault(key, names) is not names and set(first[key]).isdisjoint(names):
            return bytes(key)
    return None


def _extensions_hold_keys(fields: dict[str, int] | None) -> bool:
    """Whether the fields with a dot seem to hold parts of keys: many are in just one sample.

    A true field such as "seg.png" comes again in other samples.
    """
    if fields is None:
        return True
    dotted = {name: count for name, count in fields.items() if "." in name}
    lone = [name for name, count in dotted.items() if count == 1]
    stems = {name.rpartition(".")[0] for name in lone}
    return len(stems) >= _MANY_STEMS and 2 * len(lone) > sum(dotted.values())


def _read_sample(
    data: memoryview, start: int, stop: int, dotted_keys: bool | None
) -> dict[str, memoryview]:
    """The key and the files' contents of the sample that begins at `start`."""
    sample = next(_samples(_members(data, start, stop), dotted_keys), None)
    if sample is None or sample.key is None or sample.fault or sample.start != start:
        raise BadFileError("a sample is not where it was when the archive was indexed.")
    # Python gives the bytes of a file name that are not UTF-8 as lone surrogates.
    key = sample.key.decode(errors="surrogateescape").encode(errors="surrogatepass")
    bodies = {name: data[file.body : file.body + file.size] for name, file in sample.files.items()}
    return {_KEY: memoryview(key), **bodies}


def _value(name: str, body: memoryview) -> str | bytes:
    return str(body, "utf-8", "surrogatepass") if name == _KEY else bytes(body)


def _column(samples: list[dict[str, memoryview]], name: str, spec: Spec) -> Block:
    """Gathers one field of all the samples into a column."""
    bodies = [sample.get(name, b"") for sample in samples]
    offsets = offsets_of(np.fromiter(map(len, bodies), np.int64))
    strings = Strings(np.frombuffer(bytearray().join(bodies), np.uint8), offsets, name == _KEY)
    absent = np.array([name not in sample for sample in samples], np.uint8)
    if isinstance(spec, Field) and spec.nullable:
        return Nullable(strings, absent * np.uint8(ABSENT))
    if absent.any():
        raise BadFileError(f"a sample has lost its {name!r} since the archive was indexed.")
    return strings


def _samples(members: Iterator[_Member], dotted_keys: bool | None) -> Iterator[_Sample]:
    """Groups adjacent members with the same key into samples, and marks the bad ones."""
    sample = None
    for member in members:
        if member.kind == _DAMAGED:
            sample = sample or _Sample(member.start, None)
            sample.key = None
            sample.fault = "a tar header in or after this sample is damaged. Copy it again."
        elif member.kind == _END:
            if sample and sample.key is not None:
                yield sample
                sample = None
        elif (member.kind in _FILES or member.kind == _SPARSE) and (
            parts := _key_and_field(member.path, dotted_keys)
        ):
            key, name = parts
            if sample and sample.key not in (key, None):
                yield sample
                sample = None
            sample = sample or _Sample(member.start, key)
            sample.key = key
            if sample.fault:
                continue
            if name in sample.files or name == _KEY:
                sample.fault = f"the sample {key!r} has two files of type {name!r}. Rename one."
            elif member.kind == _SPARSE:
                sample.fault = f"{member.path!r} is sparse. Pack it again without --sparse."
            sample.files[name] = member
    if sample:
        yield sample


def _key_and_field(path: bytes, dotted_keys: bool | None = None) -> tuple[bytes, str] | None:
    """Splits b"a/001.seg.png" into (b"a/001", "seg.png"), or gives None if it is not data."""
    dot = (path.rfind if dotted_keys else path.find)(b".", path.rfind(b"/") + 1)
    if dot < 0 or _NOT_DATA.search(path):
        return None
    return path[:dot], path[dot + 1 :].decode(errors="backslashreplace").lower()


def _is_orphan(member: _Member) -> bool:
    """Whether a member looks like data and yet is in no sample."""
    if member.kind < 0 or _NOT_DATA.search(member.path):
        return False
    return member.kind in _LINKS or (member.kind in _FILES and not _key_and_field(member.path))


def _members(data: memoryview, at: int, stop: int) -> Iterator[_Member]:
    """Parses the members from the offset `at`, applying pax and GNU long-name headers.

    It ends at the first header that is cut off by `stop`. The last member's body may reach past it.
    """
    start = at
    extended: dict[bytes, bytes] = {}
    while at + _BLOCK <= stop:
        block, at = bytes(data[at : at + _BLOCK]), at + _BLOCK
        size = _header_size(block)
        kind = block[156]
        if size is None:
            member = _Member(_END if block == _ZEROS else _DAMAGED, b"", start, at, 0)
        elif kind in _EXTENSIONS:
            if at + size > stop:
                return
            body = bytes(data[at : at + size])
            entries = {b"path": body.partition(b"\0")[0]} if kind == ord("L") else _parse_pax(body)
            if entries is not None:
                extended |= entries
                at += -(-size // _BLOCK) * _BLOCK
                continue
            member = _Member(_DAMAGED, b"", start, at, size)
        else:
            if extended and any(key.startswith(b"GNU.sparse.") for key in extended):
                kind = _SPARSE
            path = extended.get(b"path") or _header_path(block)
            size = 0 if kind in b"123456" else int(extended.get(b"size", size))
            member = _Member(kind, path, start, at, size)
        yield member
        start = at = member.stop
        extended = {}


def _header_size(block: bytes) -> int | None:
    """The member's size that a header block gives, or None if the block is not a valid header."""
    try:
        checksum = int(block[148:156].strip(b" \0"), 8)
        if block[124] == 0x80:  # GNU tar's binary form, for sizes that octal digits cannot hold.
            size = int.from_bytes(block[125:136])
        else:
            size = int(b"0" + block[124:136].strip(b" \0"), 8)
    except ValueError:
        return None
    # The low half of Adler-32 is a quick sum of bytes. The checksum's own field counts as spaces.
    total = (zlib.adler32(block, 0) & 0xFFFF) - sum(block[148:156]) + 8 * ord(" ")
    return size if len(block) == _BLOCK and (total - checksum) % 65521 == 0 else None


def _header_path(block: bytes) -> bytes:
    """The member's path that a header block gives, with its ustar prefix if it has one."""
    name = block[:100].partition(b"\0")[0]
    if block[345] and block[257:263] == b"ustar\0":
        return block[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _parse_pax(body: bytes) -> dict[bytes, bytes] | None:
    """The entries `LENGTH KEY=VALUE\\n` of an extended header, or None if it is damaged."""
    entries, at = {}, 0
    while (entry := _PAX_ENTRY.match(body, at)) and entry.end() < at + int(entry[1]):
        at += int(entry[1])
        entries[entry[2]] = body[entry.end() : at - 1]
    sound = at == len(body.rstrip(b"\0")) and re.fullmatch(rb"\d{1,19}", entries.get(b"size", b"0"))
    return entries if sound else None
