"""A corpus follows from its description and the machine's text, and is made when first needed."""

import os
import shutil
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.environments import PEERS, TOKENIZER, VISION, WORK, checkout_name, locked, note
from benchmarks.processes import call

VERSION = 2
"""Raise it when a description comes to mean other contents, so that they are made again."""
SPELLINGS = ("first", "second")
DOCUMENT_BYTES = 3000
"""The mean length of a document's text."""


@dataclass(frozen=True)
class Corpus:
    kind: str
    """The name of a function in `generating`, or "photographs"."""
    records: int
    suffix: str = ""
    files: int = 8
    spelling: str = "first"

    @property
    def name(self):
        return f"v{VERSION}-{self.kind}-{self.records}-in-{self.files}-{self.spelling}{self.suffix}"

    @property
    def folder(self):
        return WORK / "corpora" / self.name

    @property
    def paths(self):
        folder = self.folder
        return [f"{folder}/{number:05}{self.suffix}" for number in range(self.files)]

    @property
    def ids(self):
        """The range of records that each file holds."""
        bounds = [self.records * number // self.files for number in range(self.files + 1)]
        return [range(start, stop) for start, stop in pairwise(bounds)]

    def derived(self, name):
        """Where to keep something made from this corpus. Its own folder holds only its files."""
        return WORK / "derived" / self.name / name

    def kept_by(self, module):
        """A contestant's own folder for this corpus. Each checkout of shardstream has another."""
        return self.derived(f"{module}-{checkout_name()}" if module == "shardstream" else module)

    def make(self):
        with locked(self.folder):
            if self.files and not self.folder.exists():
                self._write()
        return self

    def _write(self):
        note(f"Making {self.name}.")
        if not TOKENIZER.exists():
            call("benchmarks.real_text:download_tokenizer", environment=PEERS)
        unfinished = self.folder.with_name(f"{self.name}.unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        if self.kind == "photographs":
            call("benchmarks.photographs:write", self, unfinished, environment=VISION)
        else:
            call("benchmarks.generating:write", self, unfinished, environment=PEERS)
        unfinished.rename(self.folder)
        os.sync()  # Or the writing would go on beside the first measurement.

    def delete(self):
        for folder in self.folder, self.derived(""):
            shutil.rmtree(folder, ignore_errors=True)


def warm(*folders):
    """Brings every file below these folders into the page cache."""
    buffer = bytearray(1 << 20)
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                with open(f"{parent}/{name}", "rb", buffering=0) as file:
                    while file.readinto(buffer):
                        pass
