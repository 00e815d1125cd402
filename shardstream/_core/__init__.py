"""The byte-level loops, in C. `native.pyi` says what each function does.

`kernels/` is plain C that takes pointers and lengths, checks every bound, and knows nothing of
Python. Start at `kernels/dialect.h` to see how a format is scanned and decoded. `bindings/` makes
the kernels callable from Python, and holds the few loops that work on Python objects.
"""

from shardstream._core.native import *  # noqa: F403
