"""Write a saved model as ONNX, with a free batch size, its classes and its preprocessing."""

from cnn.app.cli import Parser
from cnn.data.names import printable
from cnn.formats.loading import load


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="cnn export", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a model file, or a run's folder")
    parser.add_argument("out", metavar="OUT.onnx", help="the file to write")
    arguments = parser.parse_args(argv)
    out = arguments.out
    if not out.lower().endswith(".onnx"):  # such as the model itself, with the two swapped
        parser.error(f"the file to write must end in .onnx, not {out}")
    from cnn.formats import onnx

    onnx.export(load(arguments.model), out)
    print(printable(out))
