"""What the commands share, and the `cnn NAME` entry point."""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from cnn.core import __version__
from cnn.data.names import printable

COMMANDS = {
    "train": "train, validate and test a network",
    "evaluate": "measure a saved model on labelled data",
    "predict": "answer images or signals with a saved model",
    "check": "check a config's shapes and gradients",
    "report": "draw a run as one HTML page",
    "export": "write a saved model as ONNX",
    "info": "show the version, kernel set, threads and build flags",
}
MISTAKES = (ValueError, TypeError, OSError, ImportError, MemoryError, RecursionError)


class Parser(argparse.ArgumentParser):
    """An argument parser whose complaints are one line, like every other mistake."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)} (see {self.prog} --help)\n")


def explain(error: BaseException) -> str:
    """`error` as one line."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, RecursionError):
        return "the input nests too deeply: flatten its folders, layers or lists"
    text = " ".join(line.strip() for line in str(error).splitlines())
    if isinstance(error, MemoryError):
        return f"out of memory: try a smaller batch, network or image size. {text}".strip()
    return text


def run(main: Callable[[list[str] | None], None], argv: list[str] | None = None) -> None:
    """Call a command's `main`, turning a user's mistake into one line and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale lacks must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    atexit.register(gc.freeze)  # collecting garbage at exit would take a twentieth of a short run
    try:
        main(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again on its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except MISTAKES as error:
        sys.exit(f"error: {printable(explain(error))}")
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "interrupted", file=sys.stderr)
        sys.exit(130)


def _dispatch(argv: list[str] | None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(
        prog="cnn",
        usage="cnn COMMAND [OPTION...]",
        epilog="commands:\n" + "\n".join(f"  {name:<10}{job}" for name, job in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    importlib.import_module(f"cnn.app.commands.{command}").main(argv[1:])


def main(argv: list[str] | None = None) -> None:
    """Run `cnn NAME ...`."""
    run(_dispatch, argv)
