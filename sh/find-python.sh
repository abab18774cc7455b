# Sourced by the other scripts. Sets `python` to $PYTHON, or else to the active Python.
python=${PYTHON:-$(command -v python || echo python3)}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "error: cnn needs Python 3.11 or newer, which $python is not: name one in PYTHON" >&2
    exit 1
fi
