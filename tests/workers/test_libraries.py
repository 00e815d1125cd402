"""Which jobs get a fork server. The oracle is what a fresh interpreter imports to load the job."""

import importlib
import subprocess
import sys

import pytest

from shardstream.workers import libraries
from shardstream.workers.pickling import pickle_task

FILES = {
    "slow/__init__.py": "def work(): ...\nclass Thing: ...",
    "mine/__init__.py": "",
    "mine/plain.py": "import json, numpy\ndef step(): ...",
    "mine/direct.py": "import slow\ndef step(): ...",
    "mine/by_name.py": "from slow import Thing\ndef step(): ...",
    "mine/indirect.py": "from mine import direct\ndef step(): ...",
    "theirs/__init__.py": "from theirs.model import build",
    "theirs/model.py": "from slow import work\ndef build(): ...",
    "theirs/plain.py": "def step(): ...",
}


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """All of `FILES`, loaded as a trainer would have them."""
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "_SHARED", {"slow"})
    names = [name[:-3].removesuffix("/__init__").replace("/", ".") for name in FILES]
    yield {name: importlib.import_module(name) for name in names}
    for name in names:
        del sys.modules[name]


def test_a_library_is_found_where_loading_the_job_imports_it(modules, tmp_path):
    slow = modules["slow"]
    jobs = [module.step for module in modules.values() if hasattr(module, "step")]
    jobs += [lambda: slow.work(), slow.Thing(), lambda: 1]
    load = (
        "import pickle, sys; pickle.load(sys.stdin.buffer); sys.exit(7 * ('slow' in sys.modules))"
    )
    found, imported = [], []
    for job in jobs:
        data, _ = pickle_task(job, modules=(names := set()))
        found.append(libraries.shared_libraries(names))
        code = subprocess.run([sys.executable, "-c", load], input=data, cwd=tmp_path).returncode
        imported.append({0: [], 7: ["slow"]}[code])
    assert found == imported
    assert found.count([]) == 2
