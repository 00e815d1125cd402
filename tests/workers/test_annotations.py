"""A script's annotations reach workers, and do not keep a pass from being stored and reused."""

import subprocess
import sys

import pytest

ANY_PYTHON = """
import abc, dataclasses, functools, socket, sys, typing
import shardstream as ss

UNUSED = socket.socket()

class Schema:
    a: int
    b: str

class Row(typing.TypedDict):
    c: int

class Doubler(abc.ABC):
    factor: int = 2

    @functools.cache
    def __call__(self, n: int) -> int:
        return self.factor * n

double = Doubler()

def fn(n):
    return double(n), Schema.__annotations__, Row.__annotations__

def expected(n):
    return 2 * n, {"a": int, "b": str}, {"c": int}
"""

UNDEFINED_NAMES = """
import annotationlib, dataclasses, functools, socket, sys, typing
import shardstream as ss

if typing.TYPE_CHECKING:
    from torch import Tensor

UNUSED = socket.socket()

class Schema:
    a: Tensor

@dataclasses.dataclass
class Box:
    value: Tensor

class Point(typing.NamedTuple):
    x: Tensor

@functools.cache
def double(n: Tensor, *, step=2) -> Tensor:
    return n and double(n - 1) + step

def fn(n: Tensor):
    names = annotationlib.get_annotations(Schema, format=annotationlib.Format.STRING)
    return double(n), Box(n).value, Point(n).x, names

def expected(n):
    return 2 * n, n, n, {"a": "Tensor"}
"""

MAIN = """
ds = ss.from_items(range(6)).map(fn).map(lambda result: repr(result))
with UNUSED, ss.Loader(ds, workers=1) as loader:
    assert list(loader) == [repr(expected(n)) for n in range(6)]
    for _ in range(2):
        assert len(ds.filter(lambda text: text.startswith("(4")).counted("counts", workers=0)) == 1
"""

deferred = pytest.mark.skipif(sys.version_info < (3, 14), reason="it needs Python 3.14")


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(ANY_PYTHON, id="defined"),
        pytest.param(UNDEFINED_NAMES, id="undefined", marks=deferred),
    ],
)
def test_annotated_code_runs_in_workers_and_passes(tmp_path, script):
    (tmp_path / "train.py").write_text(script + MAIN)
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True)
    assert (done.stderr.decode(), done.returncode) == ("", 0)
