"""The Arrow format: IPC streams and files, which Feather and `datasets`' `save_to_disk` write.

A section is one or more whole record batches. If they are uncompressed and hold their values as
the spec has them, rows are gathered straight from the file. Otherwise the section is unpacked into
the cache, as Parquet's are.

A file's context has its "schema" message, whether it has a "footer", and whether it can be read
"in_place". "dtypes" are those of its numeric leaves. "dictionaries" has the start, stop, id, delta
flag and checksum of each dictionary message, since a section needs some that lie outside it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Indices
from shardstream.blocks.spec import Spec, fields_of
from shardstream.errors import BadFileError, MissingExtraError
from shardstream.formats import ipc_messages
from shardstream.formats.interface import (
    SHARD_BYTES,
    Context,
    Section,
    SectionData,
    Survey,
    TableScan,
)
from shardstream.formats.ipc_messages import DICTIONARY, RECORD_BATCH, Contents, Message, damaged

try:
    import pyarrow as pa

    from shardstream.formats import arrow_arrays, arrow_survey
    from shardstream.formats.arrow_leaves import Leaves, MappedBatch, leaves_of
    from shardstream.formats.arrow_numbers import FieldGroups, addresses_in_columns
    from shardstream.formats.arrow_tables import ArrowTable, with_index, written_subset
except ImportError as error:
    raise MissingExtraError('Arrow needs pyarrow: pip install "shardstream[parquet]".') from error

# Every process that reads a record batch in place has to open it, so tiny ones are joined instead.
_MIN_BATCH_BYTES = 4096


@dataclass(frozen=True)
class Arrow(ArrowTable):
    """Each row is a record, and a section is one or more whole record batches."""

    name = "arrow"

    def scan_batches(self, file: BinaryIO, size: int) -> tuple[TableScan, Any]:
        """Validates every record batch, and works out whether they can be read in place."""
        found = ipc_messages.contents(file, size)
        head = arrow_arrays.hide_extensions(found.schema)
        reader = _decoder(head, (_read(file, *message[:2]) for message in found.messages))
        schema = reader.schema
        survey = arrow_survey.survey(schema, arrow_arrays.joined(_validated(reader)))
        dictionaries = [
            [*one[:2], one.dictionary, one.delta, _core.crc32c(_read(file, *one[:2]))]
            for one in found.messages
            if one.kind == DICTIONARY
        ]
        # Serialising the schema again would lose the byte order and the dictionaries' ids.
        if found.little_endian and not dictionaries:
            head = schema.remove_metadata().serialize().to_pybytes()
        context = {
            "schema": head,
            "footer": found.has_footer,
            "in_place": _suits_mapping(found, schema, size),
            "dtypes": _dtypes(arrow_survey.spec(survey)),
            "dictionaries": dictionaries,
        }
        if context["in_place"]:
            survey["in_place"] = context["dtypes"]
        return TableScan(_sections(found.messages), survey, context), schema

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        """Also keeps "in_place" if every file can be read in place, and all have its dtypes."""
        merged, dtypes = super().merge(surveys), [one.get("in_place") for one in surveys]
        if dtypes and dtypes[0] is not None and dtypes.count(dtypes[0]) == len(dtypes):
            merged["in_place"] = dtypes[0]
        return merged

    def all_in_place(self, survey: Survey) -> bool:
        return "in_place" in survey

    def is_packed(self, context: Context, spec: Spec) -> bool:
        own, wanted = context["dtypes"], _dtypes(spec)
        widened = any(own.get(path, dtype) != dtype for path, dtype in wanted.items())
        return widened or not context["in_place"]

    def mapped_batches(
        self, part: SectionData, spec: Spec, fields: FieldGroups
    ) -> Iterator[MappedBatch]:
        if self.is_packed(part.context, spec):
            yield from super().mapped_batches(part, spec, fields)
            return
        batches = _validated(_decoder(part.context["schema"], [part.data]), full=False)
        indices = None
        for batch in with_index(batches, part.context, part.section):
            indices = fields.indices_in(batch.schema) if indices is None else indices
            addresses = addresses_in_columns(batch, indices)
            yield MappedBatch(leaves_of(batch, fields.others), addresses, batch)

    def read_leaves(
        self, file: BinaryIO, section: Section, spec: dict[str, Spec], context: Context
    ) -> Iterator[Leaves]:
        """Decodes the section's messages, after the dictionaries that they rely on."""
        inside = (
            _read(file, *message[:2])
            for message in ipc_messages.messages_between(file, section.start, section.stop)
            if message.kind == RECORD_BATCH or not context["footer"]
        )
        messages = chain(_dictionaries(file, context, section), inside)
        # Columns that are left out are not decompressed. Naming none would mean all.
        names = _decoder(context["schema"], ()).schema.names
        columns = [number for number, name in enumerate(names) if name in spec] or [0][: len(names)]
        batches = arrow_arrays.joined(_validated(_decoder(context["schema"], messages, columns)))
        batches = chain.from_iterable(map(arrow_arrays.split_if_huge, batches))
        return (leaves_of(batch, spec) for batch in with_index(batches, context, section))

    def subset(self, file: BinaryIO, context: Context, rows: Indices) -> Iterator[bytes]:
        """Writes a stream for a stream and a file for a file, compressed if the source is."""
        found = ipc_messages.contents(file, file.seek(0, 2))
        head = arrow_arrays.hide_extensions(found.schema)
        compressed = any(message.compressed for message in found.messages)
        options = pa.ipc.IpcWriteOptions(compression="zstd" if compressed else None)
        new = pa.ipc.new_file if found.has_footer else pa.ipc.new_stream
        with self.naming_damage():
            reader = _decoder(head, (_read(file, *message[:2]) for message in found.messages))
            batches = with_index(_validated(reader), context, None)
            parts = written_subset(batches, rows, lambda *to: new(*to, options=options))
            # The schema is in the first message, and again in the last part if that is a footer.
            part, length_at = next(parts), 12 if found.has_footer else 4
            stop = length_at + 4 + int.from_bytes(part[length_at : length_at + 4], "little")
            part = arrow_arrays.show_extensions(part[:stop]) + part[stop:]
            for following in parts:
                yield part
                part = following
            yield arrow_arrays.show_extensions(part)


class _Concatenation:
    """A file for pyarrow that reads through buffers which each hold whole messages."""

    closed = False

    def __init__(self, buffers: Iterable[Any]) -> None:
        self._buffers, self._rest = iter(buffers), memoryview(b"")

    def read(self, count: int) -> memoryview:
        if count and not self._rest:
            self._rest = memoryview(next(self._buffers, b""))
        part, self._rest = self._rest[:count], self._rest[count:]
        return part


def _decoder(schema: bytes, messages: Iterable[Any], columns: list[int] | None = None) -> Any:
    """pyarrow's reader of these messages. Uncompressed batches refer to the messages' memory."""
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)
    source = pa.PythonFile(_Concatenation(chain([schema], messages)), "r")
    return pa.ipc.open_stream(source, options=options)


def _validated(batches: Iterable[Any], full: bool = True) -> Iterator[Any]:
    """Checks each batch before anything follows its offsets: in `full`, or only buffers' sizes."""
    for batch in batches:
        batch.validate(full=full)
        yield batch


def _read(file: BinaryIO, start: int, stop: int) -> memoryview:
    """Reads a message a part at a time, so that a huge one is in memory only once."""
    data = np.empty(stop - start, np.uint8).data
    file.seek(start)
    for at in range(0, len(data), SHARD_BYTES):
        count = min(SHARD_BYTES, len(data) - at)
        if len(part := file.read(count)) < count:
            raise damaged("it ends too soon")
        data[at : at + count] = part
    return data


def _dictionaries(file: BinaryIO, context: Context, section: Section) -> Iterator[memoryview]:
    """Reads the dictionaries in force where a section starts. Its checksum does not cover them."""
    in_force: dict[int, list[tuple[int, int, int]]] = {}
    for start, stop, number, delta, checksum in context["dictionaries"]:
        if context["footer"] or start < section.start:
            if not delta:
                in_force[number] = []
            in_force.setdefault(number, []).append((start, stop, checksum))
    for start, stop, checksum in sorted(chain.from_iterable(in_force.values())):
        if _core.crc32c(data := _read(file, start, stop)) != checksum:
            raise BadFileError("its dictionaries are not the ones that were indexed.")
        yield data


def _sections(messages: list[Message]) -> list[Section]:
    """Gathers adjacent messages into sections of at least `SHARD_BYTES` once decoded.

    Each section decodes the dictionaries again, so it is also at least as large as they are.
    """
    sections, start, stop, rows, decoded = [], 0, 0, 0, 0
    dictionary_bytes: dict[int, int] = {}
    for message in sorted(messages):
        full = rows and decoded >= max(SHARD_BYTES, sum(dictionary_bytes.values()))
        if full or message.start != stop:
            sections.append(Section(start, stop, rows))
            start, rows, decoded = message.start, 0, 0
        stop, rows, decoded = message.stop, rows + message.rows, decoded + message.decoded_bytes
        if message.kind == DICTIONARY:
            before = dictionary_bytes.get(message.dictionary, 0) if message.delta else 0
            dictionary_bytes[message.dictionary] = before + message.decoded_bytes
    return [section for section in (*sections, Section(start, stop, rows)) if section.rows]


def _suits_mapping(found: Contents, schema: Any, size: int) -> bool:
    """Whether a file's record batches can be opened cheaply, and with no copy."""
    fields = chain.from_iterable(map(arrow_arrays.fields_within, schema))
    return (
        found.little_endian
        and len(found.messages) <= 16 + size // _MIN_BATCH_BYTES
        and not any(message.compressed for message in found.messages)
        and not any(map(arrow_arrays.needs_copy, fields))
    )


def _dtypes(spec: Spec) -> dict[str, str]:
    return {repr(path): str(field.dtype) for path, field in fields_of(spec) if field.numeric}
