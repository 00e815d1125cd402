"""Every example in the docs and the docstrings runs, and every public name has one."""

import ast
import doctest
import inspect
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss

ROOT = Path(__file__).parents[1]
ADAPTERS = {
    "shardstream.torch": ["torch"],
    "shardstream.keras": ["keras", "jax"],
    "shardstream.hf": ["torch", "accelerate", "transformers"],
}
# Methods that a framework calls, and users do not.
HOOKS = re.compile(r"TrainerMixin\..*|Loader\.on_epoch_begin")


def script_of(page):
    """The page's Python blocks, each at its own line numbers."""
    parts = re.split(r"^```python\n(.*?)^```", page.read_text("utf-8"), flags=re.M | re.S)
    return "".join(p if n % 2 else "\n" * (p.count("\n") + 1) for n, p in enumerate(parts))


def imports_of(script):
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def require(modules):
    packages = {name.split(".")[0] for m in modules for name in ADAPTERS.get(m, [m])}
    if absent := sorted(name for name in packages if not find_spec(name)):
        pytest.skip(f"not installed: {', '.join(absent)}")


def public(module):
    """Each public function, class, method and property, by name."""
    for name in module.__all__:
        value = getattr(module, name)
        yield name, value
        has_members = inspect.isclass(value) and not issubclass(value, Exception)
        for member in vars(value) if has_members else ():
            if not member.startswith("_"):
                yield f"{name}.{member}", getattr(value, member)


@pytest.fixture(autouse=True)
def keras_backend(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")


@pytest.fixture(params=["shardstream", *ADAPTERS])
def module(request):
    require([request.param])
    return import_module(request.param)


@pytest.mark.parametrize(
    "page",
    [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if script_of(p).strip()],
    ids=lambda page: page.name,
)
def test_a_page_runs(page, tmp_path):
    script, folder = tmp_path / f"{page.stem}_page.py", tmp_path / "empty"
    script.write_text(script_of(page), "utf-8")
    require(imports_of(script_of(page)))
    folder.mkdir()
    subprocess.run([sys.executable, script], cwd=folder, check=True)


@pytest.mark.filterwarnings("ignore:Left out 1 bad record")
def test_the_docstring_examples_run(module, tmp_path, monkeypatch):
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    parser = doctest.DocTestParser()
    for number, (name, value) in enumerate([(module.__name__, module), *public(module)]):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        scope = {"ss": ss, "np": np, "Path": Path, "__name__": "__main__"}
        runner.run(parser.get_doctest(value.__doc__ or "", scope, name, None, 0))
    assert runner.tries
    assert not runner.failures


def test_every_public_name_has_an_example(module):
    callables = {n: v for n, v in public(module) if callable(v) and not HOOKS.fullmatch(n)}
    assert callables
    assert [name for name, value in callables.items() if ">>> " not in (value.__doc__ or "")] == []
