"""A corpus is a pure function of its description, and is made the first time that it is needed."""

import shutil
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.environments import WORK, note
from benchmarks.processes import call

SPELLINGS = ("first", "second")
DOCUMENT_BYTES = 3000
"""The mean length of a document's text."""


@dataclass(frozen=True)
class Corpus:
    kind: str
    """The name of a function in `generating`."""
    records: int
    suffix: str = ""
    files: int = 8
    spelling: str = "first"

    @property
    def name(self):
        return f"{self.kind}-{self.records}-in-{self.files}-{self.spelling}{self.suffix}"

    @property
    def folder(self):
        return WORK / "corpora" / self.name

    @property
    def paths(self):
        return [f"{self.folder}/{number:05}{self.suffix}" for number in range(self.files)]

    @property
    def ids(self):
        """The range of records that each file holds."""
        bounds = [self.records * number // self.files for number in range(self.files + 1)]
        return [range(start, stop) for start, stop in pairwise(bounds)]

    def derived(self, name):
        """Where to keep something made from this corpus. Its own folder holds only its files."""
        return WORK / "derived" / self.name / name

    def make(self):
        if self.files and not self.folder.exists():
            note(f"Making {self.name}.")
            call("benchmarks.generating:write", self, peer=True)
        return self

    def delete(self):
        for folder in self.folder, self.derived(""):
            shutil.rmtree(folder, ignore_errors=True)


def warm(*folders):
    """Brings every file below these folders into the page cache."""
    buffer = bytearray(1 << 20)
    for folder in folders:
        for path in folder.rglob("*"):
            if path.is_file():
                with path.open("rb", buffering=0) as file:
                    while file.readinto(buffer):
                        pass
