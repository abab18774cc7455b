#!/bin/sh
# Compile the kernels and install this folder into the active Python (or $PYTHON), editable.
# usage: sh/build.sh [EXTRA,...]
set -eu
cd "$(dirname "$0")/.."
. sh/find-python.sh

requirements=$("$python" - "${1:-}" <<'END'
import importlib.util, os, sys, sysconfig, tomllib

remedy = "run `python3 -m venv .venv && . .venv/bin/activate`, then this again"
managed = os.path.exists(os.path.join(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED"))
if managed and sys.prefix == sys.base_prefix and not os.environ.get("PIP_BREAK_SYSTEM_PACKAGES"):
    sys.exit(f"error: {sys.executable} is externally managed and takes no packages: {remedy}")
if not importlib.util.find_spec("pip"):
    sys.exit(f"error: {sys.executable} has no pip: run `{sys.executable} -m ensurepip`")
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = project["optional-dependencies"]
print(*project["dependencies"], sep="\n")
for name in sys.argv[1].replace(",", " ").split():
    if name not in extras:
        sys.exit(f"error: {name} is not an extra: choose from {', '.join(extras)}")
    print(*extras[name], sep="\n")
END
)
# Before the build tools below are on the path, where pip would take them for installed.
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
echo "$requirements" | "$python" -m pip install --quiet --requirement /dev/stdin

# Build tools that are missing or too old go into a folder of ours, not into the environment.
tools=$PWD/build/tools-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
export PYTHONPATH="$tools${PYTHONPATH:+:$PYTHONPATH}"
missing=$("$python" - <<'END'
import importlib.metadata, re, tomllib

def numbers(version):
    return [int(number) for number in re.findall(r"\d+", version)]

with open("pyproject.toml", "rb") as file:
    for requirement in tomllib.load(file)["build-system"]["requires"]:
        name, oldest = requirement.split(">=")
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        if found is None or numbers(found.version) < numbers(oldest):
            print(requirement)
END
)
if [ -n "$missing" ]; then
    "$python" -m pip install --quiet --no-compile --no-warn-conflicts --upgrade \
        --target "$tools" $missing
fi

"$python" setup.py --quiet build_ext --inplace # apart from pip, which hides what a build says
"$python" -m pip install --quiet --no-build-isolation --no-deps --editable .
"$python" -m compileall -q cnn # as pip does for a copy; a short run feels it
echo "cnn is built and installed: try $(basename "$python") -m cnn.train" >&2
