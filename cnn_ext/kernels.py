"""The kernels of one target, which the build puts in a folder such as _avx2."""

import importlib
import os
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES


class Kernels:
    """The classes, functions and constants of every kernel file. sh/stubs.py lists their types."""

    def __init__(self, target: str) -> None:
        for name in modules_of(target):
            members = vars(importlib.import_module(name))
            vars(self).update({key: members[key] for key in members if not key.startswith("_")})
        self.target = target


def modules_of(target: str) -> list[str]:
    """Empty if the target was not built."""
    folder, suffix = os.path.join(os.path.dirname(__file__), f"_{target}"), EXTENSION_SUFFIXES[0]
    files = os.listdir(folder) if os.path.isdir(folder) else []
    return [f"cnn_ext._{target}.{f.removesuffix(suffix)}" for f in files if f.endswith(suffix)]


@cache
def load(target: str) -> Kernels:
    return Kernels(target)
