"""Writes cnn_ext/kernels.pyi from the kernels' sources, so that mypy checks calls to them.

The build runs it. A parameter takes None only if it says `or None`, or has that default.
"""

import re
from collections.abc import Iterator
from pathlib import Path

HEAD = """\
# Written by sh/stubs.py.
from typing import Any

from numpy.typing import NDArray

from cnn_ext.engine import Op, Tensor

def modules_of(target: str) -> list[str]: ...
def load(target: str) -> Kernels: ...

class Kernels:
    target: str
    def __init__(self, target: str) -> None: ...
"""
TYPES = {"": "Any", "object": "Any", "bint": "bool", "real": "float", "double": "float"}
TYPES |= {"Index": "int", "tuple": "tuple[Any, ...]", "list": "list[Any]"}
BODY = r"((?:(?: .*)?\n)*)"


def python_type(declared: str) -> str:
    if "[" in declared:
        return "NDArray[Any]"
    if declared in TYPES or declared == "str":
        return TYPES.get(declared, declared)
    if declared[0].islower():
        return "int"
    return declared if declared in ("Op", "Tensor") else f"Kernels.{declared}"


def parameters(listed: str) -> Iterator[str]:
    for parameter in filter(None, re.split(r", (?![^\[]*\])", " ".join(listed.split()))):
        declared, _, default = parameter.partition("=")
        kind, _, name = declared.removesuffix(" or None").rpartition(" ")
        optional = " | None" * (default == "None" or declared.endswith(" or None"))
        typed = f"{name}: {python_type(kind)}{optional}" + " = ..." * bool(default)
        yield name if name in ("self", "*") else typed


def declarations(source: str, header: str) -> Iterator[str]:
    """What Python can see of a .pyx and its .pxd."""
    code = re.sub(r'(?s:""".*?""")|#.*', "", source + header)
    for members in re.findall(rf"(?m)^cpdef enum:\n{BODY}", code):
        yield from (f"{name}: int" for name in re.findall(r"(\w+)(?: =[^,\n]*)?", members))
    yield from (f"{name}: int" for name in re.findall(r"(?m)^([a-z]\w*) = [A-Z]", code))
    for kind, name, listed in re.findall(r"(?m)^c?p?(?<!c)def (?:(\w+) )?(\w+)\(([^)]*)\):", code):
        yield "@staticmethod"
        yield f"def {name}({', '.join(parameters(listed))}) -> {python_type(kind)}: ..."
    classes: dict[str, str] = {}
    for name, body in re.findall(rf"(?m)^cdef class (.*):\s*\n{BODY}", code):
        classes[name] = classes.get(name, "") + body
    for name, body in classes.items():
        yield f"class {name}:"
        for kind, names in re.findall(r"cdef (?:readonly|public) (\w+) (.*)", body):
            yield from (f"    {each}: {python_type(kind)}" for each in re.findall(r"\w+", names))
        for method, listed in re.findall(r"(?m)^    def (\w+)\(([^)]*)\):", body):
            result = "None" if method == "__init__" else "Any"
            yield f"    def {method}({', '.join(parameters(listed))}) -> {result}: ..."
        yield "    ..."


def stub(folder: Path) -> str:
    lines: list[str] = []
    for source in sorted(folder.glob("*/*.pyx")):
        header = source.with_suffix(".pxd")
        lines += declarations(source.read_text(), header.read_text() if header.exists() else "")
    return HEAD + "".join(f"    {line}\n" for line in lines)


if __name__ == "__main__":
    kernels = Path(__file__).parents[1] / "cnn_ext"
    (kernels / "kernels.pyi").write_text(stub(kernels))
