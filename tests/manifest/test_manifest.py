import pickle
import shutil
import struct
from pathlib import Path
from random import Random

import numpy as np
import pytest

from shardstream.errors import BadFileError, StaleManifestError, UsageError
from shardstream.indexer.build import index, open_manifest
from shardstream.manifest.container import PAGE
from shardstream.manifest.manifest import StoredManifest
from shardstream.reading.reader import Reader
from tests.support.corpora import flipped, read_all, scans, write, write_corpus, write_lines
from tools.fuzzers import manifest as fuzzer

GOLDEN = Path(__file__).parent / "golden"


@pytest.mark.filterwarnings("ignore")
def test_a_manifest_of_version_1_is_read_for_ever(tmp_path):
    copy = shutil.copytree(GOLDEN, tmp_path / "copy", copy_function=shutil.copy)
    with scans() as scanned:
        manifest = open_manifest(copy)
    assert (scanned, manifest.path) == ([], str(copy / "shardstream.manifest"))
    assert repr(manifest.spec) == "{'id': int64, 'tokens': int64[?], 'text': str | None}"
    assert (manifest.skipped.tolist(), manifest.runs.tolist()) == ([1], [0, 2, 4])
    assert read_all(manifest) == [
        {"id": 0, "tokens": [1, 2, 3], "text": "é"},
        {"id": 1, "tokens": []},
        {"id": 2, "tokens": [4], "text": None},
        {"id": 3, "tokens": [5, 6], "text": "last"},
    ]
    part = open_manifest(copy / "part.manifest")
    assert (len(part), part.selection, part.members.tolist()) == (2, [{"count": 2}], [0, 3])
    shutil.copytree(GOLDEN, tmp_path / "new", ignore=shutil.ignore_patterns("*.manifest"))
    assert index(tmp_path / "new", on_bad="skip").digest == manifest.digest


def test_it_takes_four_bytes_a_record_and_checks_only_what_is_read(tmp_path):
    rows = [str(number) for number in range(300_000)]
    for name in "ab":
        write_lines(tmp_path / f"{name}.txt", rows)
    path = Path(index(tmp_path).path)
    data = path.read_bytes()
    assert len(data) < 4.01 * 600_000
    reader = Reader(StoredManifest(str(write(tmp_path / "damaged", flipped(data, PAGE + 99)))))
    assert reader.read([599_999]).elements() == rows[-1:]
    with pytest.raises(BadFileError, match="damaged"):
        reader.read([0])


def test_a_flip_or_a_cut_anywhere_is_refused(tmp_path):
    write_corpus(tmp_path, files=1, count=2)
    data = Path(index(tmp_path).path).read_bytes()
    for at in range(len(data)):
        for damaged in (flipped(data, at), data[:at]):
            with pytest.raises(BadFileError, match=r"bad\.manifest"):
                read_all(
                    StoredManifest(
                        str(write(tmp_path / f"{at}-{len(damaged)}bad.manifest", damaged))
                    )
                )


def test_a_newer_version_is_named(tmp_path):
    data = (GOLDEN / "shardstream.manifest").read_bytes()
    path = write(tmp_path / "new.manifest", data[:8] + struct.pack("<I", 3) + data[12:])
    with pytest.raises(BadFileError, match=r"version 3.*Upgrade"):
        open_manifest(path)


def test_forged_manifests_give_only_our_errors():
    for seed in range(400):
        fuzzer.trial(Random(seed))


def test_the_digest_is_of_content_and_of_how_it_is_read(tmp_path):
    one, same = (open_manifest(write_lines(tmp_path / name, "ab")) for name in ("a.txt", "x/b.txt"))
    other = open_manifest(write_lines(tmp_path / "c.txt", "ac"))
    assert one.digest == same.digest != other.digest
    assert one.digest != open_manifest(tmp_path / "a.txt", skip_blank=True).digest


def test_it_pickles_as_its_path_and_digest(tmp_path):
    rows = write_corpus(tmp_path, count=2000)
    pickled = pickle.dumps(index(tmp_path))
    assert len(pickled) < 600
    assert read_all(pickle.loads(pickled)) == rows
    write_lines(tmp_path / "more.txt", ["more"])
    index(tmp_path)
    with pytest.raises(StaleManifestError, match="made again"):
        pickle.loads(pickled)


def test_a_selection_stands_alone(tmp_path):
    rows = write_corpus(tmp_path / "data")
    whole, selection = index(tmp_path / "data"), [{"kind": "members", "count": 2}]
    parts = [
        whole.with_selection(tmp_path / "split" / f"{n}.manifest", selection, np.array([n, 599]))
        for n in range(2)
    ]
    assert len({whole.digest, *(part.digest for part in parts)}) == 3
    assert (whole.selection, whole.members) == ([], None)
    Path(whole.path).unlink()
    part = open_manifest(parts[1].path)
    assert (len(part), part.records, part.selection) == (2, 600, selection)
    assert Reader(part).read(part.members).elements() == [rows[1], rows[599]]
    with pytest.raises(UsageError, match=r"ss\.concat"):
        open_manifest(parts)
