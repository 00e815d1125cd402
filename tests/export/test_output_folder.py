import glob
import os
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss
from shardstream.export import copies
from shardstream.indexer.build import open_manifest

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")

WRITERS = {
    "write": lambda source, to: ss.open(source).write(to, format="text", compression=None),
    "convert": lambda source, to: copies.convert(open_manifest(source), to),
    "export": lambda source, to: copies.export(open_manifest(source), np.arange(2), to),
}


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("corpus/en")
    for name in "ab":
        Path(f"corpus/en/{name}.txt").write_text(f"{name}\n")


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


def found_by(pattern):
    matches = map(Path, glob.glob(pattern, recursive=True))
    return {path for match in matches for path in (match, *match.rglob("*")) if path.is_file()}


@pytest.mark.parametrize("folder", ["corpus/copy", "corpus/en/deep/copy", "copy"])
@pytest.mark.parametrize(
    "pattern",
    ["corpus", "c*s/", "corpus/**", "corpus/*/*.txt", "corpus/**/*.t?t*", "**/[ab].txt", "*/en/a*"],
)
def test_a_folder_is_refused_just_if_glob_finds_it(write, pattern, folder, tmp_path_factory):
    Path("corpus/en/aa.txt").write_text("aa\n")
    before = found_by(pattern)
    try:
        write(pattern, folder)
    except ss.UsageError as error:
        refusal = str(error)
    else:
        assert found_by(pattern) == before
        return
    assert "twice" in refusal
    assert not os.path.exists(folder)
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    write(pattern, elsewhere)
    os.renames(elsewhere, folder)
    assert found_by(pattern) > before


def test_an_indexed_folder_is_refused_however_its_files_are_named(write):
    os.rename("corpus", "c[1]")
    manifest = ss.index("c[1]")
    for source in (manifest, manifest.path, ["c[1]"], ["c[1]/en/a.txt", "c[1]/en/b.txt"]):
        with pytest.raises(ss.UsageError, match="twice"):
            write(source, "c[1]/copy")
    assert len(ss.open("c[1]")) == 2


def test_a_link_in_the_corpus_is_followed(write):
    os.renames("corpus/en", "disk/en")
    os.mkdir("corpus")
    os.symlink("../disk", "corpus/more")
    for folder in ("corpus/more/copy", "disk/copy"):
        with pytest.raises(ss.UsageError, match="twice"):
            write("corpus", folder)


def test_writing_among_the_files_of_a_manifest_warns(write):
    path = ss.index("corpus", "all.manifest").path
    assert len(write(path, "copy")) == 2
    with pytest.warns(ss.ShardstreamWarning, match="corpus/en, which holds the input files"):
        write(path, "corpus/en/copy")


def test_writing_beside_one_file_or_in_the_working_directory_is_ordinary(write, monkeypatch):
    Path("corpus/c.txt").write_text("c\nd\n")
    assert len(write("corpus/c.txt", "corpus/copy")) == 2
    monkeypatch.chdir("corpus/en")
    assert len(write(["a.txt", "b.txt"], "copy")) == 2
