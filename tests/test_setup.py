"""What setup.py rebuilds, ships and says, on tiny sources and a compiler that only copies."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    "engine.pyx": "",
    "prepared.pyx": "",
    "tile/tile.pxd": "",
    "conv/direct.pyx": "cimport cnn_ext.tile.tile\n",
    "ops/pool.pyx": "",
    "vectors/simd.h": "",
}
COMPILER = """#!/bin/sh
case "$*" in *"$UNKNOWN_FLAG"*) exit 1; esac
echo "$*" > "$(echo "$*" | sed 's/.* -o \\([^ ]*\\).*/\\1/')"
"""


@pytest.fixture
def project(tmp_path):
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("cnn", "cnn_ext", "mnist", "sh"):
        ignore = shutil.ignore_patterns("*.so", "__pycache__", "*.pyx", "engine.pxd")
        shutil.copytree(ROOT / name, tmp_path / name, ignore=ignore)
    for name, text in {**SOURCES, "prepared.pxd": ""}.items():
        (tmp_path / "cnn_ext" / name).write_text(text)
    (tmp_path / "cc").write_text(COMPILER)
    (tmp_path / "cc").chmod(0o755)
    return tmp_path


def setup(project, command="build_ext --inplace", **variables):
    defaults = {"CC": "./cc", "UNKNOWN_FLAG": "-nothing", "CNN_TARGETS": "baseline"}
    return subprocess.run(
        [sys.executable, "setup.py", "--quiet", *command.split()],
        cwd=project,
        env={**os.environ, "LDSHARED": "./cc", **defaults, **variables},
        capture_output=True,
        text=True,
    )


def rebuilt(project, **variables):
    result = setup(project, **variables)
    assert result.returncode == 0, result.stderr
    return set(re.findall(r"building cnn_ext\.([\w.]+)\.so", result.stderr))


def test_a_change_rebuilds_what_uses_it(project):
    folder = project / "cnn_ext"
    everything = {"_memoryviews", "engine", "prepared", "_baseline.direct", "_baseline.pool"}
    doubles = {"_float64.direct", "_float64.pool"}
    assert rebuilt(project, CNN_TARGETS="baseline,float64") == everything | doubles
    assert rebuilt(project) == set()
    assert not list(folder.glob("_float64/*"))
    (folder / "ops/pool.pyx").write_text("size = 1\n")
    assert rebuilt(project) == {"_baseline.pool"}
    (folder / "tile/tile.pxd").write_text("cdef struct Tile:\n    int height\n")
    assert rebuilt(project) == {"_baseline.direct"}
    (folder / "vectors/simd.h").write_text("/* changed */")
    assert rebuilt(project) == everything
    with next(folder.glob("engine.*.so")).open() as loaded:
        assert rebuilt(project, LDFLAGS="-Wl,--strip-all") == everything
        assert "--strip-all" in Path(loaded.name).read_text()
        assert "--strip-all" not in loaded.read()


def test_a_serial_build_says_so_and_ships_everything(project):
    result = setup(project, "build --build-lib out", UNKNOWN_FLAG="-fopenmp")
    assert result.returncode == 0
    assert "this build is serial" in result.stderr
    shipped = [
        "cnn/mnist/README.md", "cnn/mnist/train-images-idx3-ubyte.gz", "cnn/py.typed",
        "cnn/app/presets/default.yaml", "cnn_ext/py.typed", "cnn_ext/kernels.pyi",
        "cnn_ext/prepared.pxd", "cnn_ext/_baseline/pool.*.so",
    ]  # fmt: skip
    assert [name for name in shipped if not list(project.glob(f"out/{name}"))] == []


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CC": "no-such-compiler"}, "no working C compiler"),
        ({"CNN_TARGETS": "avx3"}, "must list kernel sets"),
        ({"CNN_SANITIZE": "1"}, "would replace the normal kernels"),
    ],
)
def test_a_build_that_cannot_work_says_why_in_one_line(project, variables, message):
    result = setup(project, **variables)
    assert result.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", result.stderr)
