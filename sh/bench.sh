#!/bin/sh
# Build cnn, install its peers and run the benchmarks. `sh/bench.sh --help` lists the suites.
set -eu
cd "$(dirname "$0")/.."
. sh/find-python.sh

sh/build.sh bench >&2
# Without their dependencies: OpenVINO's include a telemetry package that reports on import, and
# torchvision's could replace a CPU build of PyTorch.
"$python" -m pip install --quiet --disable-pip-version-check --no-deps \
    openvino timm torchvision==0.28.0 >&2
exec "$python" -m benchmarks "$@"
