import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "tools" / "demo.py"


def run(folder, *files):
    return subprocess.run(
        [sys.executable, DEMO, *files], cwd=folder, capture_output=True, text=True
    )


def test_it_learns_from_a_small_file(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"the quick brown fox\n" * 500 + b"caf\xe9\n")
    done = run(tmp_path, "a.txt")
    assert done.returncode == 0, done.stderr
    assert "Left out 1 bad record" in done.stderr
    assert "500 lines: 450 to train on and 50 to test" in done.stdout
    steps = re.findall(r"step +(\d+) of 450: learning rate ([\d.]+)", done.stdout)
    assert (steps[0], steps[-1]) == (("1", "0.1000"), ("450", "0.0100"))
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", done.stdout).groups())
    assert after < before / 2
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_a_missing_file_gets_a_message(tmp_path):
    done = run(tmp_path, "a.txt")
    assert (done.returncode, done.stderr) == (1, f"Error: {tmp_path}/a.txt does not exist.\n")
