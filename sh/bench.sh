#!/bin/sh
# Build cnn, install its peers and run the benchmarks. `sh/bench.sh --help` lists the suites.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python}

sh/build.sh >&2
"$python" -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["bench"], sep="\n")' |
    xargs "$python" -m pip install --quiet >&2
# Without its dependencies: one of them is a telemetry package that reports on import.
"$python" -m pip install --quiet --no-deps openvino >&2
exec "$python" -m benchmarks "$@"
