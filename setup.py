"""Compiles the engine once, and the kernels once for each target. See docs/building.md."""

import fcntl
import filecmp
import hashlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import Cython
from Cython.Build.Dependencies import create_dependency_tree
from Cython.Build.SharedModule import generate_shared_module
from Cython.Compiler.Main import CompilationOptions
from Cython.Compiler.Main import compile as cython
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]
TUNING = [  # GCC's, then Clang's. Without it, some sums live in memory instead of registers.
    ["--param=max-completely-peeled-insns=800", "-fno-schedule-insns"],
    ["-mllvm", "-unroll-threshold=1500"],
]
TARGETS = {  # the slowest to compile come first
    "avx512": ["-DCNN_VECTOR_BYTES=64", "-mavx512f", "-mavx512dq", "-mfma", "-mprfchw"],
    "avx2": ["-DCNN_VECTOR_BYTES=32", "-mavx2", "-mfma", "-mprfchw"],
    "baseline": ["-DCNN_VECTOR_BYTES=16"],
    "float64": ["-DCNN_VECTOR_BYTES=32", "-DCNN_FLOAT64", "-O1"],
}
if not sysconfig.get_platform().endswith("x86_64"):
    del TARGETS["avx512"], TARGETS["avx2"]

SANITIZE = os.environ.get("CNN_SANITIZE") == "1"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if SANITIZE else []
if SANITIZE:
    FLAGS += ["-O1", "-g1", "-fno-wrapv", *SANITIZERS]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": SANITIZE,
    "initializedcheck": SANITIZE,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    "binding": False,
    "allow_none_for_extension_args": False,
    "show_performance_hints": not SANITIZE,
}
SHARED = "cnn_ext._memoryviews"  # Cython's support for them takes longer to compile than a kernel
# pip builds in a new temporary folder each time, so what is worth keeping goes here.
CACHE = Path("build", sysconfig.get_config_var("SOABI") + "-sanitize" * SANITIZE)


def chosen_targets():
    names = os.environ.get("CNN_TARGETS", "").lower().replace(",", " ").split() or [*TARGETS]
    if not set(names) <= set(TARGETS) or set(names) == {"float64"}:
        choices = ", ".join(TARGETS)
        sys.exit(f"error: CNN_TARGETS={','.join(names)} must list kernel sets from {choices}")
    if "avx512" in names:
        names.append("avx2")  # it runs that set's narrow networks
    return [name for name in TARGETS if name in names]


def kernels(target):
    """A module for each kernel file, in the target's folder."""
    flags = [*TARGETS[target]]
    if not SANITIZE:
        # A tile keeps its sums in registers only where its sizes are constants.
        flags.append("-DCYTHON_INLINE=inline __attribute__((always_inline))")
        flags.append("-Wno-unused-function")  # else Clang lists Cython's spare helpers
    return [
        Extension(f"cnn_ext._{target}.{file.stem}", [str(file)], extra_compile_args=[*flags])
        for file in sorted(Path("cnn_ext").glob("*/*.pyx"))
    ]


def make(product, sources, settings, action):
    """Calls `action`, unless `product` was made from these very contents and settings."""
    contents = sorted(Path(source).read_bytes() for source in sources)
    fingerprint = hashlib.sha256(repr((contents, settings)).encode()).hexdigest()
    record = product.with_name(product.name + ".inputs")
    if not (product.exists() and record.exists() and record.read_text() == fingerprint):
        record.unlink(missing_ok=True)
        sys.stderr.write(f"building {product.name}\n")
        action()
        record.write_text(fingerprint)


def translate(module):
    """The C file for a module. A kernel file is translated once, and copied for each target."""
    if module.name == SHARED:
        product = CACHE / "_memoryviews.c"
        options = CompilationOptions(shared_c_file_path=str(product), module_name=SHARED)
        make(product, [], (Cython.__version__, SHARED), lambda: generate_shared_module(options))
        return product
    source = module.sources[0]
    product = CACHE / Path(source).with_suffix(".c").name
    options = {"compiler_directives": DIRECTIVES, "shared_utility_qualified_name": SHARED}

    def build():
        if cython(source, output_file=str(product), **options).num_errors:
            sys.exit(f"error: {source} did not compile")

    sources = create_dependency_tree().all_dependencies(source)
    make(product, sources, (Cython.__version__, options), build)
    # What it cimports from other kernel files must come from its own target's modules.
    package, copy = module.name.rpartition(".")[0], CACHE / f"{module.name}.c"
    cimport = r'(?<=PyImport_ImportModule\(")cnn_ext\.\w+(?=\.)'
    copy.write_text(re.sub(cimport, package, product.read_text()))
    return copy


class BuildExtensions(build_ext):
    def run(self):
        if SANITIZE and self.inplace:
            sys.exit("error: CNN_SANITIZE=1 would replace the normal kernels: use sh/sanitize.sh")
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            super().run()
        # A module left over from an earlier build may no longer fit the others.
        built = {Path(self.get_ext_fullpath(module.name)) for module in self.extensions}
        folder = Path(self.get_ext_fullpath(SHARED)).parent
        for stale in set(folder.rglob(self.get_ext_filename("*"))) - built:
            stale.unlink()
        (folder / "kernels.pyi").write_text(runpy.run_path("sh/stubs.py")["stub"](Path("cnn_ext")))

    def build_extensions(self):
        self.check_tools()
        engine = next(module for module in self.extensions if module.name == "cnn_ext.engine")
        engine.extra_compile_args = [f'-DCNN_BUILD_FLAGS="{" ".join(FLAGS)}"']
        if self.compiles("#include <omp.h>\nint f(void) { return omp_in_parallel(); }", "-fopenmp"):
            engine.extra_compile_args.append("-fopenmp")
            engine.extra_link_args = ["-fopenmp"]
        else:
            sys.stderr.write(
                "warning: the compiler has no OpenMP, so this build is serial and uses one core; "
                "for threads, use GCC or install Clang's libomp (Debian: libomp-dev)\n"
            )
        for flags in [] if SANITIZE else TUNING:
            if self.compiles("int zero;", "-Werror", *flags, linked_too=False):
                for module in self.extensions:
                    module.extra_compile_args += flags
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [
                pool.submit(self.build_module, module, translate(module))
                for module in self.extensions
            ]
        for module, job in zip(self.extensions, jobs, strict=True):
            self.copy_file(job.result(), self.get_ext_fullpath(module.name))

    def check_tools(self):
        if not self.compiles("#include <stdlib.h>"):
            sys.exit(
                f"error: no working C compiler (tried {self.compiler.compiler_so[0]}): install GCC "
                "or Clang (Debian: apt install build-essential), or name one in CC"
            )
        if not any(Path(folder, "Python.h").exists() for folder in self.include_dirs):
            sys.exit(
                f"error: {sys.executable} has no C headers (Python.h): install them "
                f"(Debian: apt install python{sysconfig.get_python_version()}-dev)"
            )

    def commands(self, source, product, compile_flags, link_flags):
        compiled = product.with_suffix(".o")
        return [
            [*self.compiler.compiler_so, *FLAGS, *compile_flags, "-c", source, "-o", compiled],
            [*self.compiler.linker_so, *SANITIZERS, compiled, *link_flags, "-o", product],
        ]

    def compiles(self, code, *flags, linked_too=True):
        source = CACHE / "probe.c"
        source.write_text(code)
        return all(
            shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode
            for command in self.commands(source, CACHE / "probe.so", flags, flags * linked_too)
        )

    def build_module(self, module, source):
        product = CACHE / f"{module.name}.so"
        flags = module.extra_compile_args, module.extra_link_args
        compiling, linking = self.commands(source, product, *flags)
        # Left out of the settings, so that every environment of one Python shares a build.
        folders = [f"-I{folder}" for folder in (".", "cnn_ext", *self.include_dirs)]

        def build():
            if subprocess.call([*compiling, *folders]) or subprocess.call(linking):
                sys.exit(f"error: {module.name} did not compile")

        make(product, [source, *Path("cnn_ext").rglob("*.h")], (compiling, linking), build)
        return product

    def copy_file(self, source, target, **_):
        """Replaces `target` in one step, so that a process that has loaded it runs on."""
        if not (os.path.exists(target) and filecmp.cmp(source, target, shallow=False)):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(shutil.copy(source, f"{target}.new"), target)


class BuildPython(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:
            self.copy_tree("mnist", os.path.join(self.build_lib, "cnn", "mnist"))


setup(
    ext_modules=[
        Extension(SHARED, []),
        Extension("cnn_ext.engine", ["cnn_ext/engine.pyx"]),
        Extension("cnn_ext.prepared", ["cnn_ext/prepared.pyx"]),
        *(module for target in chosen_targets() for module in kernels(target)),
    ],
    cmdclass={"build_ext": BuildExtensions, "build_py": BuildPython},
)
