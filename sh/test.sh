#!/bin/sh
# Set up .venv, build, and run lint, types, the tests and the sanitizers.
# With arguments, set up, build and run pytest alone with those: sh/test.sh -k conv -x
set -eu
cd "$(dirname "$0")/.."

if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
    . sh/find-python.sh
    "$python" -m venv .venv
fi
export PATH="$PWD/.venv/bin:$PATH" PYTHON="$PWD/.venv/bin/python"
sh/build.sh test,plot,onnx,sklearn,mpi,heic

# On Linux, PyPI's torch brings gigabytes of CUDA. "+cpu" matches the small build or nothing.
if ! python -m pip install --quiet "torch==2.13.0+cpu" 2>build/torch.log; then
    echo "pip could not install PyTorch's CPU build (see build/torch.log), so the comparisons" \
        "with it cannot run: set PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu" >&2
    [ -z "${CI:-}" ] || exit 1
fi
# Only their networks are used, which need none of what they would bring.
python -m pip install --quiet --no-deps timm torchvision==0.28.0

if [ $# -gt 0 ]; then
    exec python -m pytest "$@"
fi
ruff check
ruff format --check
find cnn_ext examples tests -name '*.pyx' -o -name '*.pxd' | xargs cython-lint
mypy
lint-imports --no-cache
python -m pytest -n 2
sh/sanitize.sh -n 2
