"""A custom format, and files for it whose records are known. It is also installed as a package."""

import random
import re

import shardstream as ss


class Fasta(ss.Format):
    name, extensions = "fasta", (".fa", ".fasta")

    def __init__(self, lower=False):
        self.lower = lower

    def starts(self, data):
        return [match.start() for match in re.finditer(rb"^>", data, re.M)]

    def decode(self, record):
        title, *lines = record.decode().splitlines()
        if not record.endswith(b"\n") or b"!" in record:
            raise RuntimeError("no good")
        bases = "".join(lines)
        return {"id": int(title[1:]), "bases": bases.lower() if self.lower else bases}


def sequences(count, first=0, longest=30):
    rng = random.Random(first)
    return [
        {"id": first + n, "bases": rng.randbytes(rng.randrange(1, longest)).hex().upper()}
        for n in range(count)
    ]


def as_fasta(records, header=""):
    return (header + "".join(f">{r['id']}\n{r['bases']}\n" for r in records)).encode()
