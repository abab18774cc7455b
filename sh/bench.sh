#!/bin/sh
# Build cnn, install its peers and run the benchmarks. `sh/bench.sh --help` lists the suites.
set -eu
cd "$(dirname "$0")/.."
. sh/find-python.sh

sh/build.sh bench >&2
# Without its dependencies: one of them is a telemetry package that reports on import.
"$python" -m pip install --quiet --disable-pip-version-check --no-deps openvino >&2
exec "$python" -m benchmarks "$@"
