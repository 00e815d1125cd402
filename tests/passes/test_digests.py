"""A function's digest changes with what it would compute, and with nothing else."""

import importlib.util
import os
import sqlite3
import subprocess
import sys

import pytest

from shardstream.passes.digests import Digester
from shardstream.stages.base import Stage

# Each defines `fn`, whose behaviour depends on the number put in place of `@@`.
SOURCES = {
    "constant": "fn = lambda x: x + @@",
    "default": "def fn(x, n=@@): return x + n",
    "keyword": "def fn(x, *, n=@@): return x + n",
    "closure": "fn = (lambda n: lambda x: x + n)(@@)",
    "global": "N = @@\nfn = lambda xs: [x + N for x in xs]",
    "recursion": "def g(x): return fn(x - 1) + @@\ndef fn(x): return x and g(x)",
    "partial": "import functools\nfn = functools.partial(pow, exp=@@)",
    "cache": "import functools\n@functools.cache\ndef g(): return @@\nfn = lambda x: g()",
    "decorated": "import contextlib\n@contextlib.contextmanager\ndef fn(): yield @@",
    "object": "class F:\n def __init__(s): s.n = @@\n def __call__(s, x): return s.n\nfn = F()",
    "base": "class A:\n @property\n def n(s): return @@\nclass B(A):\n def f(s): s.n\nfn = B().f",
    "slots": "class F:\n __slots__ = 'n',\n def f(s): return s.n\no = F(); o.n = @@; fn = o.f",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass fn:\n x: int\n n: int = @@",
    "annotated": "import abc\nclass fn(abc.ABC):\n n: int = @@\n def f(s, x: int): return s.n",
    "enum": "import enum\nclass E(enum.Enum):\n A = @@\nfn = lambda x: E.A.value",
    "named tuple": "import collections as c\nP = c.namedtuple('P', 'a@@')\nfn = lambda x: P(x)",
    "set": "S = {(w, frozenset('xyz')) for w in 'abcdefg@@'}\nfn = S.__contains__",
    "set literal": "fn = lambda x: x in {'a', 'b', 'c', 'd', '@@'}",
    "array": "import numpy as np\nA = np.zeros(9999); A[5000] = @@\nfn = lambda x: np.sum(A[x])",
    "scalar": "import numpy as np\nA = [np.float32(@@), np.array([{}, None])]\nfn = A.index",
    "pattern": "import re\nfn = re.compile('a{@@}').findall",
    "getter": "import operator\nfn = operator.itemgetter(@@)",
    "inert": "import logging, sys, threading\nL = threading.Lock(), logging.getLogger(), sys.stderr"
    "\nfn = lambda x: (L, @@)",
}
if importlib.util.find_spec("tokenizers"):
    SOURCES["tokenizer"] = (
        "from tokenizers import Tokenizer, models\n"
        "T = Tokenizer(models.WordLevel({w: n for n, w in enumerate('abcdef@@')}, 'a'))\n"
        "fn = lambda x: T.encode(x).ids"
    )


def digests(folder, number, hash_seed):
    """Each source's digest in a new process, where it lies at another path and line."""
    folder.mkdir()
    for n, source in enumerate(SOURCES.values()):
        (folder / f"m{n}.py").write_text("\n" * hash_seed + source.replace("@@", str(number)))
    script = (
        "from shardstream.passes.digests import Digester\n"
        f"for n in range({len(SOURCES)}):\n"
        "    digester = Digester()\n"
        "    print(digester.digest(__import__(f'm{n}').fn).hex(), digester.opaque)"
    )
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    lines = subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=environment)
    return dict(zip(SOURCES, lines.decode().splitlines(), strict=True))


def test_a_digest_follows_the_function_and_not_the_process(tmp_path):
    first = digests(tmp_path / "a", 1, hash_seed=1)
    assert [name for name, line in first.items() if not line.endswith("[]")] == []
    assert digests(tmp_path / "b", 1, hash_seed=2) == first
    assert not digests(tmp_path / "c", 2, hash_seed=1).items() & first.items()


def test_values_that_are_equal_but_behave_differently_are_told_apart():
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, [[1]], [[], 1], {1: 2}, {2: 1}, [1, 2]]
    values += [{1: 2, 3: 4}, {3: 4, 1: 2}, range(2), range(3), len, abs, int, float, os, sys]
    assert len({Digester().digest(value) for value in values}) == len(values)


def test_sharing_plays_no_part_and_cycles_end():
    text, inner, cycle = "a b", [1.5], []
    apart = [" ".join("ab"), " ".join("ab"), [1.5], [1.5]]
    assert Digester().digest([text, text, inner, inner]) == Digester().digest(apart)
    cycle += [cycle, cycle]
    digester = Digester()
    assert digester.digest(cycle) != digester.digest([[], []])
    assert not digester.opaque


def test_renaming_a_stage_or_its_fields_keeps_its_digest():
    def digest(name, field, call, value):
        cls = type(name, (Stage,), {"__annotations__": {field: int}, "call": call})
        digester = Digester()
        return digester.digest(cls(value)), digester.opaque

    first = digest("Old", "n", "take(1)", 1)
    assert digest("New", "count", "take(1)", 1) == (first[0], [])
    assert digest("Old", "n", "skip(1)", 1) != first != digest("Old", "n", "take(1)", 2)


def test_a_model_is_known_by_its_weights():
    torch = pytest.importorskip("torch")

    def digest(seed):
        torch.manual_seed(seed)
        digester = Digester()
        return digester.digest(torch.nn.Linear(3, 2).bfloat16()), digester.opaque

    assert digest(0) == (digest(0)[0], []) != digest(1)


def test_what_cannot_be_seen_is_reported():
    digester, connection = Digester(), sqlite3.connect(":memory:")
    digester.digest(lambda x: connection.execute(x))
    connection.close()
    assert digester.opaque == ["Connection"]
