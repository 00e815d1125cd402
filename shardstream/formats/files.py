"""The files format, for corpora with one image, sound or document in each file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

from shardstream.blocks.columns import Block, Indices, Objects, Struct
from shardstream.blocks.spec import Field, Spec
from shardstream.formats.interface import Section, SectionData, Survey, TableFormat, TableScan


@dataclass(frozen=True)
class Files(TableFormat):
    """Each whole file is one record: `{"path": its path, "data": its bytes}`."""

    name = "files"

    def scan(self, file: BinaryIO, size: int) -> TableScan:
        return TableScan([Section(0, size, 1)], None)

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        return None

    def spec(self, survey: Survey) -> Spec:
        return {"path": Field(str), "data": Field(bytes)}

    def decode(self, part: SectionData, rows: Indices, spec: Spec) -> Block:
        assert isinstance(spec, dict)
        record = {name: part.path if name == "path" else bytes(part.data) for name in spec}
        columns = {name: Objects([value] * len(rows)) for name, value in record.items()}
        return Struct(dict(columns), len(rows))
