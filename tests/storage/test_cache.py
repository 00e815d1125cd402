import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardstream.errors import StorageError, UsageError
from shardstream.storage.cache import Cache, hashed_name
from tests.support.corpora import flipped

ENTRY = 8192


def put(cache, number):
    return cache.put(hashed_name(number), [memoryview(bytes([number]) * (ENTRY - 4))])


def kept(cache):
    return [number for number in range(256) if cache.get(hashed_name(number)) is not None]


def test_what_was_requested_last_is_evicted_last(cache):
    shards = Cache(str(cache), 5 * ENTRY)
    for number in range(30):
        put(shards, number)
        shards.touch(hashed_name(0))
        assert shards.contents().shard_bytes <= shards.limit
    assert {0, 28, 29} <= set(kept(shards)) <= {0, 26, 27, 28, 29}


def test_the_limit_holds_for_several_writers(cache):
    with ThreadPoolExecutor(8) as threads:
        views = list(threads.map(lambda n: put(Cache(str(cache), 20 * ENTRY), n), range(200)))
    assert 15 <= len(kept(Cache(str(cache), 0))) <= 20
    assert [set(view) for view in views] == [{number} for number in range(200)]


def test_large_parts_are_stored_whole(cache):
    shards, parts = Cache(str(cache), 1 << 30), [os.urandom(n) for n in (1 << 20, 0, 700_001)]
    shards.put(hashed_name(0), map(memoryview, parts))
    assert shards.get(hashed_name(0)) == b"".join(parts)


def test_an_entry_over_the_limit_is_given_but_not_kept(cache):
    shards = Cache(str(cache), ENTRY - 1)
    assert put(shards, 7) == b"\7" * (ENTRY - 4)
    assert shards.contents().shards == 0


@pytest.mark.parametrize(
    "harm", [lambda data: b"", lambda data: bytes(len(data)), lambda data: flipped(data, 99)]
)
def test_an_entry_that_a_crash_spoilt_is_a_miss(cache, harm):
    shards = Cache(str(cache), 10**6)
    put(shards, 1)
    path = Path(shards.path("shards", hashed_name(1)))
    path.write_bytes(harm(path.read_bytes()))
    assert kept(shards) == []
    put(shards, 1)
    assert kept(shards) == [1]


def test_a_lost_ledger_is_made_again(cache):
    shards = Cache(str(cache), 3 * ENTRY)
    for number in range(10):
        put(shards, number)
        Path(shards.path("shards", "ledger")).write_bytes(b"\0")
    assert len(kept(shards)) <= 3


def test_it_is_private_and_clears_only_its_own(cache):
    shards = Cache(str(cache), 10**6)
    put(shards, 1)
    assert stat.S_IMODE(os.stat(shards.path("shards")).st_mode) == 0o700
    others = [cache / "notes.txt", Path(shards.path("shards", "notes.txt"))]
    for path in others:
        path.write_text("mine")
    assert shards.contents() == (1, ENTRY, 0, 0)
    shards.clear()
    assert shards.contents() == (0, 0, 0, 0)
    assert [path.read_text() for path in others] == ["mine", "mine"]


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"file/cache cannot be written.*SHARDSTREAM_CACHE"):
        put(Cache(str(tmp_path / "file" / "cache"), 10**6), 1)


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("1000", 1000), ("2.5GB", 25 * 10**8), ("2.5 g", 25 * 10**8), ("3MiB", 3 << 20)],
)
def test_sizes_as_people_write_them(monkeypatch, text, size):
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", text)
    assert Cache.configured().limit == size


def test_a_size_that_is_none_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", "lots")
    with pytest.raises(UsageError, match="SHARDSTREAM_CACHE_SIZE is 'lots'"):
        Cache.configured()
