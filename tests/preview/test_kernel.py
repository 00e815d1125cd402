"""What a real kernel sends to a notebook."""

import pytest

from tests.support.pictures import PHOTOGRAPH

KernelManager = pytest.importorskip("jupyter_client.manager").KernelManager
pytest.importorskip("ipykernel")

SETUP = """
import time
import shardstream as ss

def slow(n):
    time.sleep(0.01)
    return n + 1

class Slow(ss.Format):
    name = "slow"
    def starts(self, data):
        time.sleep(0.2)
        return [0]
    def decode(self, record):
        return bytes(record)

numbers = ss.from_items(range(20))
"""
PASSES = {
    "numbers.filter(slow).counted(workers=0)": "Counting",
    "numbers.map(slow).write('written', workers=0)": "Writing",
    "numbers.unique(slow, workers=0)": "Reading keys",
    "numbers.train_test_split(0.5, group=slow, workers=0)": "Reading keys",
    f"ss.open({str(PHOTOGRAPH)!r}, format=Slow())": "Indexing",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a cell, and returns the kind and the data of each of its outputs."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()

    def run(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        assert "stream" not in [message["msg_type"] for message in messages]
        return [(m["msg_type"], m["content"]["data"]) for m in messages if "data" in m["content"]]

    try:
        client.wait_for_ready()
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_a_notebook_gets_tables_and_progress(run):
    run(SETUP)
    ((_, shown),) = run(f"ss.open({str(PHOTOGRAPH)!r}, format='files').decode_image('data')")
    assert "1 elements" in shown["text/plain"]
    assert "<img" in shown["text/html"]
    ((_, shown),) = run("numbers.map(lambda n: 1 / n)")
    assert "raised ZeroDivisionError" in shown["text/html"]

    run("ss.indexer.progress._REDRAW_SECONDS = 0.02")
    for cell, title in PASSES.items():
        outputs = run(cell + ";")
        assert outputs[0][0] == "display_data"
        bars = [data["text/html"] for _, data in outputs if title in data["text/html"]]
        assert bars
        assert all("<progress value=" in bar for bar in bars)
        assert outputs[-1] == ("update_display_data", {"text/html": "", "text/plain": ""})
        if title == "Counting":
            assert len(set(bars)) > 1
    run("ss.indexer.progress._REDRAW_SECONDS = 60")
    assert run("numbers.filter(bool).counted(workers=0);") == []
