"""What real scripts define must work in a process that cannot import the script."""

import subprocess
import sys

import pytest

SCRIPT = """
import abc, collections, contextlib, dataclasses, enum, functools, logging, multiprocessing
import itertools, pickle, re, subprocess, sys, typing
from concurrent.futures import ProcessPoolExecutor
from random import random
from numpy.random import rand
import shardstream as ss

log = logging.getLogger(__name__)
Pair = collections.namedtuple("Pair", "a b")

class Color(enum.Enum):
    RED = 1

class Point(typing.NamedTuple):
    x: int

@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    scale: int = 2
    tags: tuple = dataclasses.field(default_factory=tuple)

@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

@functools.lru_cache(maxsize=3, typed=True)
def pattern():
    return re.compile("1")

@functools.singledispatch
def size(value):
    return -1

@size.register
def _(value: collections.abc.Sequence):
    return sum(map(size, value))

@size.register
def _(value: int):
    return value

@contextlib.contextmanager
def quietly():
    yield 1

class Base(abc.ABC):
    @abc.abstractmethod
    def encode(self, n): ...

class Tokenizer(Base):
    def __init__(self):
        self.fast = functools.lru_cache(None)(self.encode)

    @functools.cached_property
    def offset(self):
        return 100

    def encode(self, n):
        return self.offset + n

    @functools.lru_cache
    def slow(self, n):
        return self.fast(n)

    @staticmethod
    @functools.cache
    def static(n):
        return n * 3

    @classmethod
    @functools.cache
    def named(cls, n):
        return cls.__name__

    @functools.singledispatchmethod
    def kind(self, value):
        return "other"

    @kind.register
    def _(self, value: int):
        return "int"

    plus = functools.partialmethod(encode, 5)

tokenizer = Tokenizer()
FUNCTIONS = [
    fib, size, tokenizer.encode, tokenizer.slow, tokenizer.fast, tokenizer.static, tokenizer.named,
    tokenizer.kind, functools.partial(fib), functools.cache(abs), lambda n: tokenizer.plus(),
    lambda n: size([n, [1]]), lambda n: pattern().pattern, lambda n: pattern.cache_info().maxsize,
    lambda n: random(), lambda n: rand(), lambda n, odd=itertools.count(3, 2): repr(odd),
]

def everything(n):
    log.debug("at %d", n)
    with quietly():
        return [fn(n) for fn in FUNCTIONS], Pair(n, Color.RED), Point(n), Config(n)

def main():
    ds = ss.from_items(range(6)).map(everything, seed=0)
    expected = list(ds)
    assert expected[5][0][:4] == [5, 5, 105, 105]
    if sys.argv[1] == "pickle":
        child = "import pickle, sys; print(list(pickle.load(sys.stdin.buffer)))"
        text = subprocess.check_output([sys.executable, "-c", child], input=pickle.dumps(ds))
        assert text.decode().strip() == str(expected)
    elif sys.argv[1] == "executor":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            parts = ds.split({"a": 0.5, "b": 0.5}, group=lambda row: row[1].a, executor=executor)
            assert sorted(row[2].x for part in parts.values() for row in part) == list(range(6))
            from shardstream.passes.run import Pass
            assert [e for block in Pass(0, executor).blocks(ds._stage) for e in block] == expected
    else:
        with ss.Loader(ds, workers=1) as loader:
            assert list(loader) == expected
    print("same")

if __name__ == "__main__" and sys.argv[1] == "spawned rank":
    multiprocessing.get_context("spawn").Process(target=main).start()
elif __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize("way", ["workers", "spawned rank", "pickle", "executor"])
def test_a_scripts_functions_give_the_same_elsewhere(tmp_path, way):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "train.py", way], capture_output=True)
    assert (done.stderr.decode(), done.stdout) == ("", b"same\n")
