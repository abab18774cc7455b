#!/bin/sh
# Run the kernels' tests on a bounds-checked build under AddressSanitizer and UBSan.
# It needs GCC and the set-up that sh/test.sh does. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
[ ! -x .venv/bin/python ] || : "${PYTHON:=$PWD/.venv/bin/python}"
. sh/find-python.sh

fastest=$("$python" -c 'from cnn.core import runtime; print(runtime.kernel_set)')
export CNN_SANITIZE=1 CNN_TARGETS="${CNN_TARGETS:-$fastest float64}"
CC=gcc "$python" setup.py --quiet build_ext --build-lib build/sanitize
cp cnn_ext/*.py build/sanitize/cnn_ext/

# The sanitized cnn_ext comes first on the path, in child processes too.
export PYTHONSAFEPATH=1 PYTHONPATH="$PWD/build/sanitize:$PWD"
# ASan must load first, and needs the C++ library at that moment to follow others' exceptions.
preload="$(gcc -print-file-name=libasan.so) libstdc++.so.6"
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
# --capture=sys lets a sanitizer's report through, which is the last thing that a process says.
LD_PRELOAD=$preload exec "$python" -m pytest -m kernels --capture=sys -o pythonpath=tests "$@"
