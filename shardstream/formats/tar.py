"""WebDataset archives: a record is a run of adjacent files whose names agree up to the first dot.

Folders, hidden files (such as the `._x` that macOS adds) and `__x__/` metadata belong to no record.
An archive must reach its end marker, since a cut between two members would not show otherwise.
"""

import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardstream.blocks.columns import ABSENT, Block, Nullable, Objects, Strings, Struct, offsets_of
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError, ShardstreamWarning
from shardstream.formats.base import Bad, Context, Header, RecordFormat, Records, Scan, Survey

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
END_MARKER = 2 * _ZEROS

_KEY = "__key__"
_MAX_FIELDS = 1024
_PAX_ENTRY = re.compile(rb"(\d{1,9}) ([^=]+)=")
_NOT_DATA = re.compile(rb"^(?:\./)?__[^/]*__(?:/|$)|(?:^|/)\.[^/]*$")

# Type flags. The last two are ours.
_FILES, _LINKS, _SPARSE, _EXTENSIONS = b"07\0", b"12", ord("S"), b"xXL"
_END, _DAMAGED = -1, -2


class _Member(NamedTuple):
    kind: int
    path: bytes
    start: int
    """Of the first header that describes it."""
    body: int
    size: int

    @property
    def stop(self) -> int:
        return self.body + -(-self.size // _BLOCK) * _BLOCK


@dataclass
class _Sample:
    start: int
    key: bytes | None
    """None after a damaged header, whose member may belong with the files on either side."""
    files: dict[str, _Member] = field(default_factory=dict)
    fault: str | None = None


@dataclass(frozen=True)
class Tar(RecordFormat):
    """The survey counts the records that have each field, and the files that no record holds.

    Past `_MAX_FIELDS`, the names are taken to be data, and the elements are left as Python dicts.
    """

    name = "tar"

    @staticmethod
    def recognises(head: bytes) -> bool:
        return _size_in(head[:_BLOCK]) is not None

    def header(self, head: bytes, name: str) -> Header:
        if head and not head.startswith(_ZEROS) and not self.recognises(head):
            raise BadFileError("it does not begin as a tar archive does. Check format=.")
        return Header()

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        members = list(_members(data, 0, len(data)))
        samples = list(_samples(iter(members)))
        last = members[-1] if members else _Member(_DAMAGED, b"", 0, 0, 0)
        ended = last.kind == _END and not any(data[last.stop :])
        if not final:
            # Hold back what may go on, or at least the member that tells how the archive ends.
            unfinished = samples and (not ended or samples[-1].key is None)
            consumed = samples.pop().start if unfinished else last.start
        else:
            consumed = len(data)
            if consumed and not ended:
                cut = samples.pop().start if samples and last.kind != _END else last.stop
                fault = "the archive is cut short: it has no end marker. Copy it again."
                samples.append(_Sample(min(cut, consumed - 1), None, fault=fault))
        good = [sample for sample in samples if not sample.fault]
        strays = [member.path for member in members if member.start < consumed and _stray(member)]
        survey = {
            "records": len(good),
            "fields": Counter(name for sample in good for name in sample.files),
            "strays": len(strays),
            "stray": strays[0] if strays else None,
        }
        starts = np.array([sample.start for sample in good], np.int64)
        bad = [Bad(sample.start, sample.fault) for sample in samples if sample.fault]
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
        }

    def spec(self, survey: Survey) -> Spec:
        if survey["strays"]:
            warnings.warn(
                f"{survey['strays']:,} members of the tar archives, first {survey['stray']!r}, are "
                "links or have no extension, so they are in no sample. Name files KEY.EXTENSION, "
                "and pack them with tar --dereference --hard-dereference.",
                ShardstreamWarning,
                stacklevel=2,
            )
        if survey["fields"] is None:
            return Field(object)
        counts, records = survey["fields"], survey["records"]
        fields = {name: Field(bytes, nullable=count < records) for name, count in counts.items()}
        return {_KEY: Field(str), **fields}

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        places = zip(*(part.tolist() for part in records[2:]), strict=True)
        samples = [_read(records.buffers[which], start, stop) for which, start, stop in places]
        if not isinstance(spec, dict):
            whole = [{name: _value(name, body) for name, body in one.items()} for one in samples]
            return Objects(whole, opaque=True)
        columns = {name: _column(samples, name, field) for name, field in spec.items()}
        return Struct(columns, len(samples))


def _read(data: memoryview, start: int, stop: int) -> dict[str, memoryview]:
    sample = next(_samples(_members(data, start, stop)), None)
    if sample is None or sample.key is None or sample.fault or sample.start != start:
        raise BadFileError("a sample is not where it was when the archive was indexed.")
    # Python gives the bytes of a file name that are not UTF-8 as lone surrogates.
    key = sample.key.decode(errors="surrogateescape").encode(errors="surrogatepass")
    bodies = {name: data[file.body : file.body + file.size] for name, file in sample.files.items()}
    return {_KEY: memoryview(key), **bodies}


def _value(name: str, body: memoryview) -> str | bytes:
    return str(body, "utf-8", "surrogatepass") if name == _KEY else bytes(body)


def _column(samples: list[dict[str, memoryview]], name: str, spec: Spec) -> Block:
    bodies = [sample.get(name, b"") for sample in samples]
    offsets = offsets_of(np.fromiter(map(len, bodies), np.int64))
    strings = Strings(np.frombuffer(bytearray().join(bodies), np.uint8), offsets, name == _KEY)
    absent = np.array([name not in sample for sample in samples], np.uint8)
    if isinstance(spec, Field) and spec.nullable:
        return Nullable(strings, absent * np.uint8(ABSENT))
    if absent.any():
        raise BadFileError(f"a sample has lost its {name!r} since the archive was indexed.")
    return strings


def _samples(members: Iterator[_Member]) -> Iterator[_Sample]:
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
        elif (member.kind in _FILES or member.kind == _SPARSE) and (parts := _split(member.path)):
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


def _split(path: bytes) -> tuple[bytes, str] | None:
    """A file's key and field, if it is data."""
    dot = path.find(b".", path.rfind(b"/") + 1)
    if dot < 0 or _NOT_DATA.search(path):
        return None
    return path[:dot], path[dot + 1 :].decode(errors="backslashreplace").lower()


def _stray(member: _Member) -> bool:
    """Whether a member looks like data and yet is in no sample."""
    if member.kind < 0 or _NOT_DATA.search(member.path):
        return False
    return member.kind in _LINKS or (member.kind in _FILES and not _split(member.path))


def _members(data: memoryview, at: int, stop: int) -> Iterator[_Member]:
    """The members whose headers are whole. The last one's body may reach past `stop`."""
    start = at
    extended: dict[bytes, bytes] = {}
    while at + _BLOCK <= stop:
        block, at = bytes(data[at : at + _BLOCK]), at + _BLOCK
        size = _size_in(block)
        kind = block[156]
        if size is None:
            member = _Member(_END if block == _ZEROS else _DAMAGED, b"", start, at, 0)
        elif kind in _EXTENSIONS:
            if at + size > stop:
                return
            body = bytes(data[at : at + size])
            entries = {b"path": body.partition(b"\0")[0]} if kind == ord("L") else _pax(body)
            if entries is not None:
                extended |= entries
                at += -(-size // _BLOCK) * _BLOCK
                continue
            member = _Member(_DAMAGED, b"", start, at, size)
        else:
            if extended and any(key.startswith(b"GNU.sparse.") for key in extended):
                kind = _SPARSE
            path = extended.get(b"path") or _path_in(block)
            size = 0 if kind in b"123456" else int(extended.get(b"size", size))
            member = _Member(kind, path, start, at, size)
        yield member
        start = at = member.stop
        extended = {}


def _size_in(block: bytes) -> int | None:
    """The size that a header gives, or None if it is not a sound header."""
    try:
        checksum = int(block[148:156].strip(b" \0"), 8)
        large = block[124] == 0x80
        size = (
            int.from_bytes(block[125:136]) if large else int(b"0" + block[124:136].strip(b" \0"), 8)
        )
    except ValueError:
        return None
    # The low half of Adler-32 is a quick sum of bytes. The checksum's own field counts as spaces.
    total = (zlib.adler32(block, 0) & 0xFFFF) - sum(block[148:156]) + 8 * ord(" ")
    return size if len(block) == _BLOCK and (total - checksum) % 65521 == 0 else None


def _path_in(block: bytes) -> bytes:
    name = block[:100].partition(b"\0")[0]
    if block[345] and block[257:263] == b"ustar\0":
        return block[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _pax(body: bytes) -> dict[bytes, bytes] | None:
    """The entries `LENGTH KEY=VALUE\\n` of an extended header, or None if it is damaged."""
    entries, at = {}, 0
    while (entry := _PAX_ENTRY.match(body, at)) and entry.end() < at + int(entry[1]):
        at += int(entry[1])
        entries[entry[2]] = body[entry.end() : at - 1]
    sound = at == len(body.rstrip(b"\0")) and re.fullmatch(rb"\d{1,19}", entries.get(b"size", b"0"))
    return entries if sound else None
