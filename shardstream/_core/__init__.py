"""The byte-level loops, in C.

Kernels take pointers and lengths, check every bound, and know nothing of Python. The `py_*.c` files
bind them, and `native.pyi` says what each function does.
"""

from shardstream._core.native import *  # noqa: F403
