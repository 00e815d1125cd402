"""The text format: one record on each line."""

from dataclasses import dataclass

from shardstream.blocks.columns import Block
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Field, Spec
from shardstream.formats import lines, trees
from shardstream.formats.interface import Context, Header, Records, Scan, Survey
from shardstream.formats.tree_columns import decode_trees


@dataclass(frozen=True)
class Text(trees.TreeFormat):
    """Each line of UTF-8 text is a record, given as a str without its line end."""

    name = "text"
    textual = True

    skip_blank: bool = False
    """Leaves out the lines that are empty, or hold only ASCII white space."""

    def header(self, head: bytes, name: str) -> Header:
        start = lines.text_start(head)
        lines.check_line_ends(head)
        return Header(start)

    def resync(self, data: memoryview, context: Context) -> int | None:
        return lines.next_line(data)

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        return self._scan("filled lines" if self.skip_blank else "lines", data, final)

    def spec(self, survey: Survey) -> Spec:
        return super().spec(survey) or Field(str)

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        return decode_trees("lines", records, spec, destination, native=True)
