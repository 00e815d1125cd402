"""Formats in a package that pip has installed, used by programs that never import it."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

import shardstream as ss
from tests.support import fasta
from tests.support.fasta import as_fasta, sequences
from tests.support.scripts import output

RECORDS = sequences(40)
OTHERS = """
class Rival(Fasta):
    name, extensions = "rival", (".fasta", ".txt")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folder into which pip has installed a wheel of the FASTA format."""
    folder = tmp_path_factory.mktemp("sound")
    info, wheel = "seqs-1.dist-info", folder / "seqs-1-py3-none-any.whl"
    files = {
        "seqs.py": Path(fasta.__file__).read_text() + OTHERS,
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: seqs\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[shardstream.formats]\nfasta = seqs:Fasta\n",
        f"{info}/RECORD": "",
    }
    with ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--disable-pip-version-check"]
    subprocess.run([*pip, "--target", folder / "site", wheel], check=True, capture_output=True)
    return folder / "site"


@pytest.fixture(scope="module")
def faulty_site(site, tmp_path_factory):
    entries = ["rival = seqs:Rival", "csv = seqs:Fasta"]
    entries += ["gone = absent_module:Gone", "function = seqs:as_fasta", "misnamed = seqs:Fasta"]
    folder = shutil.copytree(site, tmp_path_factory.mktemp("faulty") / "site")
    with open(folder / "seqs-1.dist-info/entry_points.txt", "a") as listing:
        listing.write("\n".join(entries))
    return folder


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "data").mkdir()
    (folder / "a.fa").write_bytes(as_fasta(RECORDS[:20], "; a header\n"))
    (folder / "b.fa.gz").write_bytes(gzip.compress(as_fasta(RECORDS[20:])))
    yield folder
    sys.modules.pop("seqs", None)


def shardstream(arguments):
    command = [sys.executable, "-m", "shardstream", *arguments.split()]
    return subprocess.check_output(command, text=True)


def test_index_and_two_workers(tmp_path, installed):
    facts = json.loads(shardstream("index data --json"))
    assert (facts["format"], facts["records"]) == ("fasta", 40)
    script = """
        with ss.Loader(ss.open("data"), workers=2) as loader:
            print(list(loader))
        searched = lambda _: "importlib.metadata" in sys.modules
        with ss.Loader(ss.open("data").map(searched), workers=1) as loader:
            print(any(loader))
    """
    assert output(tmp_path, script) == [str(RECORDS), "False"]


def test_the_other_commands(tmp_path, installed):
    lowered = [record | {"bases": record["bases"].lower()} for record in RECORDS]
    shardstream("index data --format FASTA -O lower=true")
    assert lowered[0]["bases"] in shardstream("head data")
    assert list(json.loads(shardstream("info data --json"))["fields"]) == ["id", "bases"]
    assert json.loads(shardstream("verify data --json"))["differences"] == []
    shardstream("convert data -o seekable")
    shardstream("split data a=0.5 b=0.5 -o parts --export")
    assert Path("parts/a/a.fa").read_text().startswith("; a header\n>")
    script = """
        print(list(ss.open("seekable")))
        print(sorted([*ss.open("parts/a"), *ss.open("parts/b")], key=lambda r: r["id"]))
    """
    assert output(tmp_path, script) == [str(lowered)] * 2


def test_files_that_were_text_get_a_format_that_is_installed_later(corpus, site, monkeypatch):
    assert len(ss.open(corpus)) == 81
    monkeypatch.syspath_prepend(site)
    assert list(ss.open(corpus)) == RECORDS


def test_options_go_to_the_constructor(corpus, site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    assert ss.open(corpus, lower=True)[0]["bases"] == RECORDS[0]["bases"].lower()
    with pytest.raises(ss.UsageError, match="unexpected keyword argument 'upper'"):
        ss.open(corpus, upper=True)
    with pytest.raises(ss.UsageError, match=r"no format 'fastq'.*, fasta\."):
        ss.open(corpus, format="fastq")


def test_built_in_formats_look_for_no_other(tmp_path, installed):
    (tmp_path / "a.txt").write_text("one\n")
    script = """
        print(len(ss.open("a.txt")), len(ss.open("a.txt")))
        print({"seqs", "importlib.metadata"} & sys.modules.keys())
    """
    assert output(tmp_path, script) == ["1 1", "set()"]


def test_faulty_formats_are_reported_and_break_no_other(corpus, faulty_site, monkeypatch):
    monkeypatch.syspath_prepend(faulty_site)
    assert list(ss.open(corpus, format="fasta")) == RECORDS
    with pytest.warns(ss.ShardstreamWarning) as caught:
        assert list(ss.open(corpus)) == RECORDS
    said = "\n".join(str(warning.message) for warning in caught)
    assert "built-in name 'csv'" in said
    assert "declares .txt, which stays with the built-in format 'text'" in said
    faults = {"gone": "No module named", "function": "not a subclass", "misnamed": "`name` must"}
    for name, fault in faults.items():
        assert fault in said
        with pytest.raises(ss.UsageError, match=fault):
            ss.open(corpus, format=name)


@pytest.mark.filterwarnings("ignore::shardstream.ShardstreamWarning")
def test_an_extension_of_two_formats_needs_a_choice(corpus, faulty_site, monkeypatch):
    monkeypatch.syspath_prepend(faulty_site)
    path = (corpus / "a.fa").rename("a.fasta")
    with pytest.raises(ss.UsageError, match="formats fasta and rival"):
        ss.open(path)
    assert list(ss.open(path, format="rival")) == RECORDS[:20]
