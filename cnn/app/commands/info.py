"""Show the version, kernel set, threads and build flags."""

from cnn.app.cli import Parser
from cnn.core import __version__
from cnn.core.runtime import describe


def main(argv: list[str] | None = None) -> None:
    Parser(prog="cnn info", description=__doc__).parse_args(argv)
    facts = {"version": __version__, **describe()}
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:<{width}}  {value}")
