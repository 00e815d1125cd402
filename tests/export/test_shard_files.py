import gzip
import io
import os
import resource
import signal
import struct
import subprocess
import sys

import pytest
import zstandard

import shardstream as ss
from shardstream.errors import UsageError
from shardstream.passes import part_plans

LINES = [f"line {n} " + "x" * (n % 300) for n in range(20_000)]


def write(folder, lines=LINES, compression="zstd", format="text"):
    return ss.from_items(lines).write(folder, format=format, compression=compression)


def unzstd(data):
    return (
        zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True).read()
    )


@pytest.mark.parametrize("lines", [LINES, []], ids=["many", "none"])
@pytest.mark.parametrize(
    ("compression", "unpack"), [("zstd", unzstd), ("gzip", gzip.decompress), (None, bytes)]
)
def test_ordinary_tools_read_the_files(tmp_path, monkeypatch, compression, unpack, lines):
    monkeypatch.setattr(part_plans, "PART_BYTES", 2 << 20)
    written = write(tmp_path / "new" / "out", lines, compression)
    files = sorted((tmp_path / "new" / "out").glob("part-*"))
    assert len(files) > 1 if lines else len(files) == 1
    assert b"".join(unpack(file.read_bytes()) for file in files).decode().splitlines() == lines
    assert list(written) == lines
    assert os.listdir(tmp_path / "new") == ["out"]


def test_the_seek_table_leads_to_every_frame(tmp_path):
    write(tmp_path)
    data = (tmp_path / "part-000000.txt.zst").read_bytes()
    count, descriptor, magic = struct.unpack("<IBI", data[-9:])
    table = data[-17 - 8 * count : -9]
    assert (descriptor, magic) == (0, 0x8F92EAB1)
    assert struct.unpack("<II", table[:8]) == (0x184D2A5E, 8 * count + 9)
    at = 0
    for stored, plain in struct.iter_unpack("<II", table[8:]):
        assert len(zstandard.decompress(data[at : at + stored])) == plain <= 1 << 20
        at += stored
    assert at == len(data) - len(table) - 9


def test_an_earlier_result_that_has_lost_a_file_is_made_again(tmp_path):
    write(tmp_path, ["first"])
    (tmp_path / "part-000000.txt.zst").unlink()
    assert list(write(tmp_path, ["first"])) == ["first"]


def test_a_users_files_and_the_inputs_are_never_touched(tmp_path):
    write(tmp_path, ["ours"], compression=None)
    part = tmp_path / "part-000000.txt"
    with pytest.raises(UsageError, match="holds the input"):
        ss.open(part).write(tmp_path)
    with pytest.raises(UsageError, match="is a file"):
        write(part)
    part.write_text("edited by hand\n")
    with pytest.raises(UsageError, match=r"part-000000\.txt.*changed"):
        write(tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match=r"notes\.txt.*did not write"):
        write(tmp_path / "other")
    assert part.read_text() == "edited by hand\n"
    assert os.listdir(tmp_path / "other") == ["notes.txt"]


@pytest.mark.parametrize("options", [{"format": "npy"}, {"compression": "lz4"}], ids=str)
def test_wrong_options_are_refused_before_anything_is_made(tmp_path, options):
    with pytest.raises(UsageError, match=next(iter(options.values()))):
        write(tmp_path / "out", **options)
    assert not os.listdir(tmp_path)


WRITER = """
import sys
import shardstream as ss

def lines():
    yield from ["a" * 99] * 1000
    if not asked:
        asked.append(print("writing", flush=True))
        sys.stdin.read()

asked = []
print("asking", flush=True)
print(len(ss.from_generator(lines).write(sys.argv[1], format="text", compression=None, key=1)))
"""


def writer(folder, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(
        [sys.executable, "-c", WRITER, folder], text=True, **pipes, **options
    )
    assert process.stdout.readline() == "asking\n"
    return process


def test_of_several_ranks_one_writes_and_all_open(tmp_path):
    first = writer(tmp_path / "out")
    assert first.stdout.readline() == "writing\n"
    others = [writer(tmp_path / "out") for _ in range(2)]
    assert [process.communicate()[0] for process in (first, *others)] == ["1000\n"] * 3
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("way", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_write_leaves_the_earlier_one_whole(tmp_path, way):
    earlier = write(tmp_path / "out", ["earlier"])
    process = writer(
        tmp_path / "out", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    assert process.stdout.readline() == "writing\n"
    process.send_signal(way)
    process.wait()
    process.communicate()
    assert list(earlier) == ["earlier"]
    assert [name for name in os.listdir(tmp_path) if name[0] != "."] == ["out"]
    write(tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


def test_a_disk_that_refuses_gives_a_message_and_leaves_nothing(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    _, errors = writer(tmp_path / "out", preexec_fn=limit).communicate()
    assert f"StorageError: {tmp_path / 'out'} cannot be written: File too large" in errors
    assert not os.listdir(tmp_path)
