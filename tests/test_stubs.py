"""The stubs of the compiled modules say what the modules and their sources say."""

import ast
import importlib
import re
from pathlib import Path

import pytest

from cnn.core import runtime
from cnn_ext import kernels

FOLDER = Path(__file__).parents[1] / "cnn_ext"
MODULES = ("engine", "prepared")


def declared(body):
    """The public names in a stub's module or class, with their nodes."""
    kinds = ast.ClassDef | ast.FunctionDef | ast.AnnAssign
    nodes = [node for node in body if isinstance(node, kinds)]
    return {getattr(node, "name", None) or node.target.id: node for node in nodes}


def public(names):
    return {name for name in names if not name.startswith("_")}


def stub_of(name):
    return declared(ast.parse((FOLDER / f"{name}.pyi").read_text()).body)


def constructor_in_source(text, name):
    """The parameters of a cdef class's own constructor, as `name`, `name=` or `*name`."""
    body = re.search(rf"^cdef class {name}\b.*\n((?:(?:    .*)?\n)*)", text, re.MULTILINE)[1]
    found = re.search(r"def __c?init__\(self,([^)]*)\)", body)
    listed = re.sub(r"\[.*?\]| not None|(?<==)[^,]*", "", found[1]).split(",") if found else []
    return [parameter.split()[-1] for parameter in listed]


def constructor_in_stub(node):
    members = declared(node.body)
    if (method := members.get("__init__", members.get("__new__"))) is None:
        return []
    plain, rest = method.args.args[1:], method.args.vararg
    required = len(plain) - len(method.args.defaults)
    names = [parameter.arg + "=" * (i >= required) for i, parameter in enumerate(plain)]
    return names + ([f"*{rest.arg}"] if rest else [])


@pytest.mark.parametrize("name", MODULES)
def test_a_stub_lists_the_module_s_names(name):
    module = importlib.import_module(f"cnn_ext.{name}")
    imported = {key for key, value in vars(module).items() if isinstance(value, type(module))}
    assert set(stub_of(name)) == public(vars(module)) - imported


@pytest.mark.parametrize("name", MODULES)
def test_a_stub_has_each_class_s_base_members_and_constructor(name):
    module, text = importlib.import_module(f"cnn_ext.{name}"), (FOLDER / f"{name}.pyx").read_text()
    classes = {key: node for key, node in stub_of(name).items() if isinstance(node, ast.ClassDef)}
    real = {key: getattr(module, key) for key in classes}
    assert {
        key: (
            node.bases[0].id if node.bases else "object",
            public(declared(node.body)),
            constructor_in_stub(node),
        )
        for key, node in classes.items()
    } == {
        key: (kind.__base__.__name__, public(vars(kind)), constructor_in_source(text, key))
        for key, kind in real.items()
    }


def test_the_kernels_stub_lists_every_name_once():
    stub = ast.parse((Path(kernels.__file__).with_suffix(".pyi")).read_text()).body
    nodes = declared(stub)["Kernels"].body
    listed = [getattr(node, "name", None) or node.target.id for node in nodes]
    loaded = vars(kernels.load(runtime.kernel_set))
    own = {name for name, value in loaded.items() if not isinstance(value, type(kernels))}
    assert sorted(listed) == sorted({*own, "__init__"})


def test_a_kernel_takes_none_only_where_its_stub_says_so():
    with pytest.raises(TypeError, match="'dy'"):
        kernels.load(runtime.kernel_set).BiasGradient(None)
