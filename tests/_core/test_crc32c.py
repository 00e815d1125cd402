import random

import pytest

from shardstream import _core

pytestmark = pytest.mark.usefixtures("each_kernel")


def prefix_checksums(data):
    """By the definition, a bit at a time."""
    state = 0xFFFFFFFF
    yield 0
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ (0x82F63B78 if state & 1 else 0)
        yield state ^ 0xFFFFFFFF


def test_the_published_check_value():
    assert _core.crc32c(b"123456789") == 0xE3069283


def test_every_length_and_every_cut():
    data = memoryview(random.Random(0).randbytes(7000))
    expected = list(prefix_checksums(data))
    for cut, checksum in enumerate(expected):
        assert _core.crc32c(data[:cut]) == checksum
        assert _core.crc32c(data[cut:], crc=checksum) == expected[-1]
