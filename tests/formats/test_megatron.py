import os
import shutil
import struct
import tracemalloc
from itertools import islice

import numpy as np
import pytest

import shardstream as ss
from shardstream.export import copies
from shardstream.formats import interface, megatron, megatron_index
from shardstream.indexer.build import open_manifest
from shardstream.indexer.verify import verify
from tests.support import servers, token_files
from tests.support.corpora import overwrite_unnoticed, rewrite
from tests.support.token_files import GOLDEN, expected, write_megatron

s3, web = servers.s3, servers.web


@pytest.fixture
def small_sections(monkeypatch):
    monkeypatch.setattr(interface, "SHARD_BYTES", 256)
    monkeypatch.setattr(megatron, "MAX_SECTION_RECORDS", 50)
    monkeypatch.setattr(megatron_index, "_AT_ONCE", 16)


def documents(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 20, rng.integers(0, 4)).tolist() for _ in range(count)]


def tokens(ds):
    return [row.tolist() for row in ds]


@pytest.mark.parametrize("name", sorted(path.stem for path in GOLDEN.glob("megatron/*.bin")))
@pytest.mark.parametrize("ending", [".bin", ".idx", ""])
def test_equals_megatrons_reader(name, ending):
    ds, wanted = ss.open(GOLDEN / "megatron" / f"{name}{ending}"), expected(f"megatron/{name}")
    assert tokens(ds) == wanted
    assert ds[1].dtype == ds.spec.dtype == name.replace("multimodal", "int32")
    lengths = ds.spec.lengths
    assert (lengths.shortest, lengths.longest, lengths.total) == (0, 9, 20)
    assert lengths.histogram == (4, 0, 2, 1, 1)


def test_naming_both_files_reads_them_once(tmp_path):
    wanted = write_megatron(tmp_path / "a", [[2], [3]])
    assert tokens(ss.open([tmp_path / "a.bin", tmp_path / "a.idx"])) == wanted
    assert tokens(ss.open(tmp_path / "a.bin", dtype="uint16", length=5)) == [[0, 1, 2, 3, 4]]


def test_a_folder_of_unlike_dtypes_and_empty_files(tmp_path, small_sections):
    wanted = write_megatron(tmp_path / "a.v1", documents(300))
    wanted += write_megatron(tmp_path / "b", [])
    wanted += write_megatron(tmp_path / "c", [[], [0]])
    wanted += write_megatron(tmp_path / "d", [*documents(50), [70_000]], "int32")
    ds = ss.open(tmp_path)
    assert (tokens(ds), ds[0].dtype) == (wanted, "int32")
    order = np.random.default_rng(0).permutation(len(wanted))
    assert tokens(ds[order]) == [wanted[n] for n in order]
    write_megatron(tmp_path / "e", [[1]], "float32")
    with pytest.raises(ss.BadFileError, match="unlike values"):
        ss.open(tmp_path)


def test_ranks_with_workers_resume(tmp_path, small_sections):
    wanted, found = write_megatron(tmp_path / "a", documents(400)), []
    ds = ss.open(tmp_path / "a").shuffle(seed=1).batch(10, ragged=True)
    for rank in range(2):
        with ss.Loader(ds, workers=0, rank=rank, world_size=2) as loader:
            found += islice(loader, 3)
            state = loader.state_dict()
        with ss.Loader(ds, workers=2, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state)
            found += loader
    assert sorted(row for batch in found for row in batch.tolist()) == sorted(wanted)


@pytest.mark.parametrize("store", ["web", "s3"])
def test_stores(request, small_sections, store):
    site = request.getfixturevalue(store)
    wanted = write_megatron(site.folder / "a", [*documents(60), [1], [2]])
    options = {"storage_options": site.storage_options}
    for name in ("a", "a.idx", "a.bin"):
        with ss.Loader(ds := ss.open(f"{site.url}/{name}", **options), workers=0) as loader:
            assert tokens(loader) == wanted
    site.requests.clear()
    assert tokens(ds) == wanted
    assert not [path for method, path, _ in site.requests if method == "GET"]
    index = site.folder / "a.idx"
    index.write_bytes(token_files.megatron_index([*documents(60), [2], [1]]))
    os.utime(index, (1e9, 1e9))
    assert len(ss.open(f"{site.url}/a", **options)[-1]) == 1


def test_a_changed_index_is_a_changed_file(tmp_path):
    write_megatron(tmp_path / "a", [[2], [3]])
    manifest = ss.index(tmp_path)
    digest, earlier = open_manifest(tmp_path).digest, ss.open(manifest.path)
    rewrite(tmp_path / "a.idx", token_files.megatron_index([[3], [2]]))
    with pytest.raises(ss.StaleManifestError, match=r"a\.idx has changed"):
        earlier[0]
    changed = (str(tmp_path / "a.idx"), "its bytes have changed")
    assert verify(manifest.path).differences == [changed]
    assert tokens(ss.open(tmp_path)) == [[0, 1, 2], [3, 4]]
    assert open_manifest(tmp_path).digest != digest
    assert tokens(ss.open(ss.index(manifest.path).path)) == [[0, 1, 2], [3, 4]]
    assert not verify(tmp_path).differences

    overwrite_unnoticed(tmp_path / "a.idx", token_files.megatron_index([[1], [4]]))
    with pytest.raises(ss.StaleManifestError, match="rescan=True"):
        ss.open(tmp_path)[0]
    assert verify(tmp_path).unnoticed
    (tmp_path / "a.idx").unlink()
    with pytest.raises(ss.StaleManifestError, match=r"a\.idx has gone"):
        ss.open(manifest.path)[0]
    with pytest.raises(ss.BadFileError, match=r"a\.idx, is not beside it"):
        ss.open(tmp_path / "a.bin", format="megatron")


def test_a_copied_corpus_keeps_its_manifest(tmp_path):
    (tmp_path / "old").mkdir()
    wanted = write_megatron(tmp_path / "old" / "a", documents(9))
    ss.index(tmp_path / "old")
    new = shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    assert open_manifest(new).path == str(new / "shardstream.manifest")
    assert tokens(ss.open(new)) == wanted


def test_many_documents_need_little_manifest_and_memory(tmp_path):
    count = 4_000_000
    np.arange(count).astype("u2").tofile(tmp_path / "a.bin")
    with open(tmp_path / "a.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        for table in (np.ones(count, "i4"), np.arange(count) * 2, np.arange(count + 1)):
            table.tofile(file)
    tracemalloc.start()
    try:
        manifest = ss.index(tmp_path)
        assert ss.open(tmp_path)[-1].tolist() == [(count - 1) % 65536]
        assert tracemalloc.get_traced_memory()[1] < 40e6  # The index has 80 MB.
    finally:
        tracemalloc.stop()
        (tmp_path / "a.idx").unlink()
    assert os.path.getsize(manifest.path) < 20_000


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("ending", "start", "stop", "new", "problem"),
    [
        (".bin", 8, 99, b"", "it is cut short"),
        (".bin", 10, 10, b"ab", "that of another file"),
        (".idx", 0, 99, b"", "idx file is cut short"),
        (".idx", 60, 99, b"", "idx file is cut short"),
        (".idx", 0, 6, b"TNTIDX", "not an index of Megatron's"),
        (".idx", 9, 10, b"\2", "version 2"),
        (".idx", 17, 18, b"\x09", "dtype code 9"),
        (".idx", 17, 18, b"\4", "sequence 1"),
        (".idx", 18, 26, b"\xff" * 8, "header calls for"),
        (".idx", 38, 42, b"\xff" * 4, "sequence 1"),
        (".idx", 66, 67, b"\3", "end_document"),
        (".idx", 74, 75, b"\1", "end_document"),
    ],
)
def test_damage_is_named(tmp_path, ending, start, stop, new, problem):
    write_megatron(tmp_path / "a", [[2], [3]])
    data = (path := tmp_path / f"a{ending}").read_bytes()
    path.write_bytes(data[:start] + new + data[stop:])
    with pytest.raises(ss.BadFileError, match=rf"a\.bin: .*{problem}"):
        ss.open(tmp_path / "a.bin", format="megatron")


def test_tokens_may_look_like_a_compression(tmp_path):
    write_megatron(tmp_path / "a", [[4]], "uint8")
    (tmp_path / "a.bin").write_bytes(b"\x1f\x8b\x08\0")
    assert tokens(ss.open(tmp_path / "a")) == [[31, 139, 8, 0]]


def test_an_export_keeps_sequences_and_convert_keeps_all(tmp_path, small_sections):
    (tmp_path / "in").mkdir()
    wanted = write_megatron(tmp_path / "in" / "a", lengths := documents(200))
    whole = copies.convert(open_manifest(tmp_path / "in"), tmp_path / "whole")
    assert tokens(ss.open(tmp_path / "whole")) == wanted
    copies.export(whole, np.arange(1, 200, 3), tmp_path / "part")
    assert tokens(ss.open(tmp_path / "part")) == wanted[1::3]
    assert (tmp_path / "part" / "a.idx").read_bytes() == token_files.megatron_index(lengths[1::3])


def test_exporting_every_document_gives_megatrons_own_bytes(tmp_path):
    copies.export(open_manifest(GOLDEN / "megatron" / "multimodal"), np.arange(8), tmp_path / "out")
    for name in ("multimodal.bin", "multimodal.idx"):
        assert (tmp_path / "out" / name).read_bytes() == (GOLDEN / "megatron" / name).read_bytes()
