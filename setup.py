"""Builds the C core against the stable ABI, so that one wheel serves Python 3.11 and later."""

from glob import glob

from setuptools import Extension, setup

core = Extension(
    "shardstream._core.native",
    sources=sorted(glob("shardstream/_core/*.c")),
    depends=sorted(glob("shardstream/_core/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-std=gnu11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden"],
    py_limited_api=True,
)

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}})
