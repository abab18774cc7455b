#!/bin/sh
# Put an sdist, and a wheel that is built from it and repaired, into dist/. Then try the wheel.
set -eu
cd "$(dirname "$0")/.."
. sh/find-python.sh
unset CNN_TARGETS CNN_SANITIZE PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet build auditwheel patchelf
"$work/tools/bin/python" -m build --outdir "$work/built"
# The repair puts the OpenMP library into the wheel.
PATH="$work/tools/bin:$PATH" auditwheel repair --wheel-dir "$work/repaired" "$work"/built/*.whl

"$python" -m venv "$work/user"
"$work/user/bin/pip" install --quiet --only-binary :all: "$work"/repaired/*.whl
(cd "$work" && PATH="$work/user/bin" cnn train --preset quick)

mkdir -p dist
cp "$work"/built/*.tar.gz "$work"/repaired/*.whl dist/
ls dist/*
