import subprocess

import pytest

import shardstream as ss
from shardstream.indexer.braces import expand
from tests.support.folders import ids, put
from tests.support.servers import web  # noqa: F401


@pytest.mark.parametrize(
    "text",
    [
        "a{008..011}b",
        "{8..11}",
        "{0..10}",
        "{3..1}",
        "{00..9..3}",
        "{1..010}",
        "{b,a}/{0..1}",
        "x{,y}",
        "{x}",
        "{1..}",
        "{}",
    ],
)
def test_braces_expand_as_in_bash(text):
    printed = subprocess.run(["bash", "-c", f"echo {text}"], capture_output=True, text=True).stdout
    assert expand(text) == printed.split()


def test_a_range_names_each_of_its_files(web):  # noqa: F811
    put(web.folder, *(f"s-{n:02}.jsonl" for n in range(12)))
    for folder in (web.folder, web.url):
        assert ids(ss.open(f"{folder}/s-{{10..08}}.jsonl")) == [10, 9, 8]
        assert ids(ss.open(f"{folder}/s-{{1,0}}[0].jsonl")) == [10, 0]
        with pytest.raises(ss.MissingFileError, match="s-12"):
            ss.open(f"{folder}/s-{{11..12}}.jsonl")
    assert ids(ss.open(f"{web.url}/s-{{01..02}}.jsonl?key={{a,b}}")) == [1, 2]


def test_a_name_with_braces_is_a_name(tmp_path):
    put(tmp_path, "{a,b}x/0.jsonl", "{a,b}x/1.jsonl", "ax/0.jsonl")
    for source in ("{a,b}x", "{a,b}x/*.jsonl", "{a,b}x/{0..1}.jsonl"):
        assert ids(ss.open(tmp_path / source)) == [0, 1]


def test_too_many_paths_are_refused():
    with pytest.raises(ss.UsageError, match="1,000,000"):
        ss.open("{0..99999}/{0..999999999999}.tar")
