"""Real compressors at several levels, and data for them: for the tests of seek points."""

import shutil
import subprocess
from functools import cache

import numpy as np
import pytest


def program(*command):
    def compress(data):
        if not shutil.which(command[0]):
            pytest.skip(f"{command[0]} is not on PATH")
        return subprocess.run([*command, "-c"], input=data, capture_output=True, check=True).stdout

    return compress


def _library(module, *arguments):
    return lambda data: pytest.importorskip(module).compress(data, *arguments)


COMPRESSORS = {
    **{f"gzip -{level}": ("gzip", program("gzip", f"-{level}")) for level in (1, 6, 9)},
    "pigz": ("gzip", program("pigz")),
    **{f"isal {level}": ("gzip", _library("isal.igzip", level)) for level in (0, 1, 3)},
    **{f"zlib-ng {level}": ("gzip", _library("zlib_ng.gzip_ng", level)) for level in (1, 6)},
    "zlib": ("zlib", _library("zlib")),
    **{f"zstd -{level}": ("zstd", program("zstd", f"-{level}")) for level in (1, 3)},
    # The windows are small, so that a few megabytes hold several.
    "zstd -19": ("zstd", program("zstd", "-19", "--zstd=wlog=17")),
    "zstd --long": ("zstd", program("zstd", "--long=19")),
    "zstd --fast": ("zstd", program("zstd", "--fast=3", "--no-check")),
}
"""Each one's compression, and a function from plain bytes to stored ones."""


@cache
def prose(size, seed=0):
    """Lines of invented words, which are as unevenly used as those of a language."""
    rng = np.random.default_rng(seed)
    letters = np.frombuffer(b"eeettaaooiinnsshrdlcumwfgypbvk", np.uint8)
    words = [rng.choice(letters, count).tobytes() + b" " for count in rng.integers(1, 10, 3000)]
    words[5] = b".\n"
    chosen = (len(words) ** rng.random(size // 3)).astype(int).tolist()
    return b"".join(map(words.__getitem__, chosen))[: size - 1] + b"\n"


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)
