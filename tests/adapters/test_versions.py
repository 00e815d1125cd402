import sys
from importlib import import_module
from types import SimpleNamespace

import pytest

import shardstream as ss
from shardstream.adapters.versions import too_old


@pytest.mark.parametrize(
    ("found", "refused"),
    [
        ("4.9.2", True),
        ("3.99", True),
        ("4.57.0.dev0", False),
        ("4.100.1", False),
        ("5.0rc1", False),
    ],
)
def test_versions_are_compared_as_numbers(monkeypatch, found, refused):
    monkeypatch.setitem(sys.modules, "framework", SimpleNamespace(__version__=found))
    assert bool(too_old("framework", "4.57")) == refused


@pytest.mark.parametrize(
    ("adapter", "package", "found", "least"),
    [("hf", "transformers", "4.56.2", "4.57"), ("keras", "keras", "2.15.0", "3.0")],
)
def test_an_old_framework_is_refused_on_import(monkeypatch, adapter, package, found, least):
    monkeypatch.setitem(sys.modules, package, SimpleNamespace(__version__=found))
    monkeypatch.delitem(sys.modules, f"shardstream.{adapter}", raising=False)
    with pytest.raises(ss.UsageError, match=f"{found} is installed.*'{package}>={least}'"):
        import_module(f"shardstream.{adapter}")
