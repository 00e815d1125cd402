"""Examples run and print what they show, links resolve, and every public name has an example.

The fenced blocks of a page run in order, as one script in an empty folder:

- `python` blocks are code. An `output` block shows what the code above it prints.
- In a `console` block, each line that begins with `$ ` is a command, followed by what it prints.

Only standard output is compared, and `...` in it stands for any text.
"""

import ast
import doctest
import inspect
import os
import re
import subprocess
import sys
import sysconfig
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
    "shardstream.tensorflow": ["tensorflow"],
    "shardstream.hf": ["torch", "accelerate", "transformers"],
}
# Methods that a framework calls, and users do not.
HOOKS = re.compile(r"TrainerMixin\..*|Loader\.on_epoch_begin")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
# The script prints this and a line number before each example, to tell their outputs apart.
SEPARATOR = "\x1e"


def examples_of(page):
    """The page as a script with the same line numbers, and the output shown for each example."""
    text = page.read_text("utf-8")
    script, shown, example = [""] * (text.count("\n") + 1), {}, None

    def begin(number):
        return f"print({SEPARATOR!r}, {number}, sep='', flush=True)"

    for block in FENCED.finditer(text):
        fence = text.count("\n", 0, block.start()) + 1
        kind, lines = block[1], block[2].splitlines()
        if kind == "python":
            example = fence
            script[fence - 1 : fence + len(lines)] = [begin(fence), *lines]
        elif kind == "output":
            assert example not in {None, *shown}, f"{page.name}:{fence}: output with no code"
            shown[example] = block[2]
        elif kind == "console":
            for number, line in enumerate(lines, fence + 1):
                if line.startswith("$ "):
                    example, shown[number] = number, ""
                    run = f"__import__('subprocess').run({line[2:]!r}, shell=True, check=True)"
                    script[number - 1] = f"{begin(number)}; {run}"
                else:
                    shown[example] += line + "\n"
    return "\n".join(script), shown


def stale_outputs(page, folder):
    """Runs the page, and describes each example that does not print what the page shows."""
    code, shown = examples_of(page)
    require(imports_of(code))
    script, empty = folder / f"{page.stem}_page.py", folder / "empty"
    script.write_text(code, "utf-8")
    empty.mkdir()
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    output = subprocess.check_output(
        [sys.executable, script], cwd=empty, env={**os.environ, "PATH": path}, text=True
    )
    printed = dict(part.split("\n", 1) for part in output.split(SEPARATOR)[1:])
    matches = doctest.OutputChecker().check_output
    return [
        f"{page.name}:{line} shows\n{expected}but prints\n{printed[str(line)]}"
        for line, expected in shown.items()
        if not matches(expected, printed[str(line)], doctest.ELLIPSIS)
    ]


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text("utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    """The page's relative links and images that lead to no file, or to no heading in it."""
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", page.read_text("utf-8")))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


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
    "page", [page for page in PAGES if examples_of(page)[0].strip()], ids=lambda page: page.name
)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path):
    if stale := stale_outputs(page, tmp_path):
        pytest.fail("\n".join(stale), pytrace=False)


def test_stale_output_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nprint(12)\n```\n```output\n1...\n```\n"
        "```python\nprint(2)\n```\n```output\n3\n```\n"
        "```console\n$ echo a\na\n$ echo b\nc\n```\n"
    )
    assert stale_outputs(page, tmp_path) == [
        "page.md:7 shows\n3\nbut prints\n2\n",
        "page.md:16 shows\nc\nbut prints\nb\n",
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](page.md#d) ![3](gone.svg) [4](https://a.test)\n")
    assert list(broken_links(page)) == ["page.md#d", "gone.svg"]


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


@pytest.mark.parametrize("name", ["formats.interface", "blocks.ragged", "blocks.spec"])
def test_the_examples_for_developers_run(name):
    results = doctest.testmod(import_module(f"shardstream.{name}"), extraglobs={"np": np, "ss": ss})
    assert results.attempted
    assert not results.failed


def test_every_public_name_has_an_example(module):
    callables = {n: v for n, v in public(module) if callable(v) and not HOOKS.fullmatch(n)}
    assert callables
    assert [name for name, value in callables.items() if ">>> " not in (value.__doc__ or "")] == []


def test_every_module_class_and_long_function_has_a_docstring():
    def needs_one(node):
        long = isinstance(node, ast.FunctionDef) and node.end_lineno - node.lineno >= 14
        return long or isinstance(node, ast.Module | ast.ClassDef)

    lacking = [
        f"{path.name}: {getattr(node, 'name', 'the module')}"
        for path in (ROOT / "shardstream").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if needs_one(node) and not ast.get_docstring(node)
    ]
    assert lacking == []
