"""Custom formats that are given as instances. `tests/test_plugins.py` has the installed ones."""

import gzip
import pickle
import re
import struct
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest

import shardstream as ss
from shardstream.indexer import scan
from tests.support.fasta import Fasta, as_fasta, sequences
from tests.support.scripts import output
from tests.support.servers import Site, serving

RECORDS = sequences(50)


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "data").mkdir()
    (folder / "a.fa").write_bytes(as_fasta(RECORDS[:20], "; a header\n"))
    (folder / "b.FASTA.gz").write_bytes(gzip.compress(as_fasta(RECORDS[20:])))
    return folder


def variant(**members):
    return type("Variant", (Fasta,), members)()


def test_a_folder_gives_the_files_with_the_extensions(corpus):
    (corpus / "notes.txt").write_text(">1\nnot data\n")
    (corpus / "empty.fa").touch()
    assert list(ss.open(corpus, format=Fasta())) == RECORDS


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("shard_bytes", [7, 64, 500])
def test_records_are_carried_over_shards_and_segments(tmp_path, monkeypatch, shard_bytes, compress):
    monkeypatch.setattr(scan, "SHARD_BYTES", shard_bytes)
    monkeypatch.setattr(scan, "SEGMENT_BYTES", 8 * shard_bytes)
    records = sequences(300, longest=90)
    (tmp_path / "x.fa").write_bytes(compress(as_fasta(records, "; header\n" * 20)))
    assert list(ss.open("x.fa", format=Fasta())) == records


def test_a_header_and_a_record_may_be_longer_than_a_shard(tmp_path):
    records = [{"id": 0, "bases": "A" * 5_000_000}, *RECORDS]
    (tmp_path / "x.fa").write_bytes(as_fasta(records, "; header\n" * 600_000))
    assert list(ss.open("x.fa", format=Fasta())) == records
    with pytest.raises(ss.BadFileError, match=r"x\.fa: .*no record in its first.*max_record_bytes"):
        ss.open("x.fa", format=Fasta(), max_record_bytes=2_000_000)


class Counted(ss.Format):
    """Each record is a count, and that many int32s."""

    name = "counted"

    def starts(self, data):
        at = 0
        while at < len(data):
            yield at
            at += 1 + 4 * data[at]

    def decode(self, record):
        return {"tokens": np.frombuffer(record, "<i4", record[0], 1), "size": record[0]}


def test_elements_are_padded_and_outlive_their_file(tmp_path):
    rows = [list(range(n)) for n in (3, 1, 2)]
    path = tmp_path / "x.bin"
    path.write_bytes(b"".join(struct.pack(f"<B{len(r)}i", len(r), *r) for r in rows))
    for fields in None, ["tokens"], {"tokens": ss.Field(np.dtype("int16"), (None,))}:
        ds = ss.open(path, format=Counted(), fields=fields)
        assert ds.pad(3).batch(3)[0]["tokens"].tolist() == [[0, 1, 2], [0, 0, 0], [0, 1, 0]]
    elements = list(ss.open(path, format=Counted()))
    path.write_bytes(b"")
    assert [element["tokens"].tolist() for element in elements] == rows
    assert elements[0]["tokens"].flags.writeable


def test_a_decode_that_fills_one_list_again_gives_distinct_elements(corpus):
    held = []

    def decode(self, record):
        held[:] = [Fasta.decode(self, record)["id"]]
        return held

    assert list(ss.open(corpus, format=variant(decode=decode))) == [[n] for n in range(50)]


def test_a_store(corpus):
    with serving(Site(corpus)) as port:
        urls = [f"http://127.0.0.1:{port}/{name}" for name in ("a.fa", "b.FASTA.gz")]
        assert list(ss.open(urls, format=Fasta())) == RECORDS


def test_a_cut_file_is_refused(corpus):
    (corpus / "a.fa").write_bytes(as_fasta(RECORDS[:20])[:-1])
    message = r"a\.fa: record 19, .*Fasta\.decode, at line \d+, raised RuntimeError: no good"
    with pytest.raises(ss.BadRecordError, match=message):
        ss.open(corpus, format=Fasta())


def test_a_bad_record_is_named_when_read_and_can_then_be_skipped(corpus):
    bad = {0, 7, 8, 18}
    spoilt = [r | {"bases": "!"} if r["id"] in bad else r for r in RECORDS[:20]]
    (corpus / "a.fa").write_bytes(as_fasta(spoilt, "; header\n"))
    ds = ss.open(corpus, format=Fasta())
    with pytest.raises(ss.ElementError, match=r"a\.fa: record 7 .*RuntimeError: no good"):
        list(ds.skip(1))
    with pytest.warns(ss.ShardstreamWarning, match="Left out 4 bad records"):
        ds = ss.open(corpus, format=Fasta(), on_bad="skip")
    assert list(ds) == [r for r in RECORDS if r["id"] not in bad]


def test_a_file_with_no_start_is_not_silently_empty(corpus):
    (corpus / "c.fa").write_text("something else\n")
    with pytest.raises(ss.BadRecordError, match=r"c\.fa: .*Fasta\.starts finds no record"):
        ss.open(corpus, format=Fasta())
    with pytest.warns(ss.ShardstreamWarning, match=r"c\.fa"):
        assert len(ss.open(corpus, format=Fasta(), on_bad="skip")) == 50


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        (lambda data: [0, 9, 5], "gave 5 after 9"),
        (lambda data: [0, 5, 5], "gave 5 after 5"),
        (lambda data: np.array([0, 9, 5], np.uint8), "gave 5 after 9"),
        (lambda data: [-1, 0], "gave -1 for"),
        (lambda data: [0, 10**6], "gave 1,000,000 for"),
        (lambda data: [0.0, 1.5], r"gave \[0.0, 1.5\]"),
        (lambda data: [(0, 5)], r"gave \[\(0, 5\)\]"),
        (lambda data: None, "gave None"),
        (lambda data: [data.index(b"\n") + 1], "must know a header by its content"),
        (lambda data: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_mistaken_starts_are_refused(corpus, starts, message):
    format = variant(starts=staticmethod(starts))
    with pytest.raises(ss.BadFileError, match=rf"a\.fa: Variant\.starts.*{message}"):
        ss.open(corpus / "a.fa", format=format, on_bad="skip")


def test_a_start_after_the_last_line_feed_is_no_record(tmp_path):
    def starts(self, data):
        return [0, *(match.end() for match in re.finditer(b"\n", data))]

    (tmp_path / "x").write_text("a\nb\n")
    format = variant(starts=starts, decode=lambda self, record: record)
    assert list(ss.open("x", format=format)) == [b"a\n", b"b\n"]


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        (Fasta, {}, r"format=Fasta\(\)"),
        (variant(name="CSV"), {}, "'csv' is a built-in format"),
        (variant(name=None), {}, "needs a name"),
        (variant(version="2"), {}, "version must be a whole number"),
        (variant(extensions=3), {}, "extensions of fasta must be strings"),
        (Fasta(re.compile("")), {}, "'lower' of Fasta cannot be stored.*a Pattern"),
        (Fasta([np.ones(1)]), {}, "'lower' of Fasta cannot be stored.*ndarray"),
        (Fasta(), {"lower": True}, r"Give it to Fasta\(\.\.\.\)"),
        (Fasta(), {"defaults": {"id": 0}}, "defaults= needs fields="),
    ],
)
def test_a_mistaken_format_is_refused(corpus, format, options, message):
    with pytest.raises(ss.UsageError, match=message):
        ss.open(corpus, format=format, **options)


@pytest.mark.parametrize(
    "value",
    [(), (1,), [(b"\xff", None)], {"a": {2, 1}, 3: set()}, -float("inf"), 1 << 70, "inf\ud800"],
)
def test_attributes_come_back_as_they_were(corpus, value):
    @dataclass(frozen=True, slots=True)
    class Constant(ss.Format):
        name, starts = "constant", Fasta.starts
        value: object

        def decode(self, record):
            return self.value

    assert ss.open(corpus, format=Constant(value))[0] == value


def test_the_corpus_is_scanned_again_only_if_name_version_or_attributes_differ(corpus):
    scans = []

    class Watched(Fasta):
        @cached_property
        def pattern(self):
            return re.compile(rb"^>", re.M)

        def starts(self, data):
            scans.append(1)
            return [match.start() for match in self.pattern.finditer(data)]

    def scanned(format):
        format.starts(b"")
        scans.clear()
        ss.index(corpus, format=format)
        return bool(scans)

    assert [scanned(Watched(lower)) for lower in (False, False, True)] == [True, False, True]
    for change in ("version", 2), ("name", "other"):
        setattr(Watched, *change)
        assert [scanned(Watched(True)), scanned(Watched(True))] == [True, False]


def test_a_manifest_holds_no_code_and_needs_its_format(corpus):
    manifest = ss.index(corpus, format=Fasta(lower=True))
    lowered = [r | {"bases": r["bases"].lower()} for r in RECORDS]
    assert list(ss.open(manifest)) == list(ss.open(manifest.path, format=Fasta(True))) == lowered
    assert list(ss.open([manifest, manifest])) == lowered * 2
    for source in corpus, manifest.path:
        with pytest.raises(ss.UsageError, match="'fasta', which is not installed"):
            ss.open(source)
    with pytest.raises(ss.UsageError, match="was made with"):
        ss.open(manifest.path, format=Fasta())
    newer = variant(version=2)
    newer.lower = True
    with pytest.raises(ss.UsageError, match="version 1 of the fasta format, and this is version 2"):
        ss.open(manifest.path, format=newer)
    assert len(ss.open(corpus / "*.fa", format="text")) == 41


def test_a_dataset_keeps_its_own_format(corpus):
    ds = ss.open(corpus, format=(format := Fasta()))
    format.lower = True
    other = ss.open(corpus, format=variant(decode=lambda self, record: 0))
    assert list(ds) == list(pickle.loads(pickle.dumps(ds))) == RECORDS
    assert list(other) == [0] * 50


def test_fields_defaults_and_origin(corpus):
    def opened(**options):
        return ss.open(corpus, format=Fasta(), **options)

    assert opened().spec["id"].dtype == np.int64
    assert list(opened().select("id")) == [{"id": n} for n in range(50)]
    assert opened(fields=["id"]).batch(3)[1]["id"].tolist() == [3, 4, 5]
    assert opened(fields={"id": np.uint8}).batch(3)[0]["id"].dtype == np.uint8
    assert opened(fields=["id", "tag"], defaults={"tag": "x"})[2] == {"id": 2, "tag": "x"}
    where = {"__file__": str(corpus / "b.FASTA.gz"), "__record__": 1}
    assert opened(fields="id", origin=True)[21] == {"id": 21, **where}
    assert opened(origin=True)[21] == {"value": RECORDS[21], **where}
    with pytest.raises(ss.ElementError, match=r"record 0 .*no field 'ID'. The fields are 'id'"):
        opened(fields=["ID"])[0]


def test_ranks_splits_and_resuming(corpus):
    def loader(rank):
        train, _ = ss.open(corpus, format=Fasta()).train_test_split(0.2, seed=0)
        return ss.Loader(train.shuffle(seed=1), workers=0, rank=rank, world_size=2)

    seen = []
    for rank in 0, 1:
        with loader(rank) as first, loader(rank) as second:
            elements = iter(first)
            seen += [next(elements) for _ in range(7)]
            second.load_state_dict(first.state_dict())
            seen += second
    _, test = ss.open(corpus, format=Fasta()).train_test_split(0.2, seed=0)
    assert sorted([*seen, *test], key=lambda record: record["id"]) == RECORDS


SCRIPT = """
class Lines(ss.Format):
    name = "lines"
    def starts(self, data):
        return [match.start() for match in re.finditer(rb"^>", data, re.M)]
    def decode(self, record):
        number = int(record.split()[0][1:])
        return -1 if number == ODD else number
"""


def test_a_class_of_the_script_goes_to_workers(tmp_path):
    work = """
with ss.Loader(ss.open("data", format=Lines()), workers=2) as loader:
    print(list(loader))
"""
    assert output(tmp_path, f"ODD = 0{SCRIPT}{work}") == [str([-1, *range(1, 50)])]


def test_a_class_of_the_script_goes_to_a_dask_cluster(tmp_path):
    pytest.importorskip("distributed")
    work = """
from distributed import Client, LocalCluster
loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
with LocalCluster(n_workers=1, **loopback) as cluster, Client(cluster) as client:
    manifest = ss.index("data", format=Lines(), executor=client.get_executor())
    print(list(ss.open(manifest).filter(lambda n: n < 3).counted(executor=client.get_executor())))
"""
    assert output(tmp_path, f"ODD = 0{SCRIPT}{work}") == ["[-1, 1, 2]"]


def test_results_are_reused_until_the_class_changes(tmp_path):
    work = """
import logging
logging.basicConfig(stream=sys.stdout, format="%(message)s")
ds = ss.open("data", format=Lines())
print(sum(ds.write("out", workers=0)))
print(len(ds.filter(lambda n: n >= 0).counted("counts", workers=0)))
"""
    total = sum(range(50))
    for _ in range(2):
        assert output(tmp_path, f"ODD = 99{SCRIPT}{work}") == [str(total), "50"]
    lines = output(tmp_path, f"ODD = 37{SCRIPT}{work}")
    assert lines[1::2] == [str(total - 38), "49"]
    assert all("a function, or a value that it uses" in line for line in lines[::2])
