import json
import subprocess
import sys

import pytest

from tests.support.corpora import write_jsonl


class Shell:
    """Runs shardstream in a process of its own."""

    command = (sys.executable, "-m", "shardstream")

    def __call__(self, *arguments, status=0, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        done = subprocess.run([*self.command, *arguments], encoding="utf-8", **options)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        assert "Exception ignored" not in done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def start(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*self.command, *arguments], encoding="utf-8", **pipes, **options)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    return Shell()


@pytest.fixture
def records(tmp_path):
    """Those of the folder `corpus`."""
    records = [
        {"id": n, "user": f"u{n % 23}", "label": n % 3, "tokens": [n] * (n % 20)}
        for n in range(300)
    ]
    write_jsonl(tmp_path / "corpus" / "a.jsonl", records[:200])
    write_jsonl(tmp_path / "corpus" / "b.jsonl.gz", records[200:])
    return records
