"""Builds the C core against the stable ABI, so that one wheel serves Python 3.11 and later."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    raise SystemExit(
        "shardstream does not support free-threaded Python. Install it in the regular build, "
        "such as python3.14 in place of python3.14t."
    )

core = Extension(
    "shardstream._core.native",
    sources=sorted(glob("shardstream/_core/*/*.c")),
    depends=sorted(glob("shardstream/_core/*/*.h")),
    include_dirs=["shardstream/_core"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-std=gnu11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden"],
    py_limited_api=True,
)

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}})
