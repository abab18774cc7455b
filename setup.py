"""Compiles the engine once, and the kernels once for each target."""

import os
import platform
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]
TARGETS = {
    "baseline": ["-DCNN_VECTOR_BYTES=16"],
    "float64": ["-DCNN_VECTOR_BYTES=32", "-DCNN_FLOAT64", "-O1"],
}
if platform.machine() == "x86_64":
    TARGETS["avx2"] = ["-DCNN_VECTOR_BYTES=32", "-mavx2", "-mfma"]
    TARGETS["avx512"] = ["-DCNN_VECTOR_BYTES=64", "-mavx512f", "-mavx512dq", "-mfma"]
if only := os.environ.get("ONLY"):
    TARGETS = {only: TARGETS[only]}
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "initializedcheck": False,
    "cdivision": True,
    "auto_pickle": False,
    "binding": False,
}

engine, kernels = cythonize(
    [Extension(f"cnn_ext.{name}", [f"cnn_ext/{name}.pyx"]) for name in ("engine", "kernels")],
    build_dir="build/c",
    compiler_directives=DIRECTIVES,
)
engine.include_dirs = ["cnn_ext"]
engine.extra_compile_args = [*FLAGS, "-fopenmp", f'-DCNN_BUILD_FLAGS="{" ".join(FLAGS)}"']
engine.extra_link_args = ["-fopenmp"]
extensions = [engine]
for target, flags in TARGETS.items():
    # A source file of its own gives each target its own object file.
    source = Path(kernels.sources[0]).with_name(f"{target}.c")
    if not source.exists():
        source.write_text(
            f"#define PyInit_kernels PyInit__{target}\n"
            "#define CYTHON_INLINE inline __attribute__((always_inline))\n"
            '#include "kernels.c"\n'
        )
    extensions.append(
        Extension(
            f"cnn_ext._{target}",
            [str(source)],
            include_dirs=["cnn_ext"],
            depends=[kernels.sources[0], "cnn_ext/simd.h"],
            extra_compile_args=FLAGS + flags,
        )
    )

setup(ext_modules=extensions, packages=["cnn", "cnn_ext"], options={"build_ext": {"parallel": 2}})
