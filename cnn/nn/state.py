"""Reads and loads the arrays that a layer holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from cnn.core import runtime
from cnn.core.arrays import Array
from cnn.core.parameter import Parameter

if TYPE_CHECKING:
    from cnn.nn.base import Layer


def read(layer: Layer, *, stored: bool) -> dict[str, Array]:
    for _, leaf in layer._leaves():
        leaf._draw()
    return {
        key: np.array(parameter.value, order="C")
        for key, parameter in layer._named_parameters().items()
        if parameter.stored is stored
    }


def load(layer: Layer, values: Mapping[str, ArrayLike], *, stored: bool) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"the state must be a dictionary of arrays, not {type(values).__name__}")
    arrays = {key: np.asarray(value) for key, value in values.items()}
    with runtime.lock:
        adopted = []
        expected: dict[str, Parameter] = {}
        for prefix, leaf in layer._leaves():
            own = {
                name: arrays[key]
                for name in leaf._parameter_names()
                if (key := prefix + name) in arrays
            }
            parameters = leaf._candidates(own)
            adopted.append((leaf, parameters))
            expected |= {prefix + n: p for n, p in parameters.items() if p.stored is stored}
        check_match({key: parameter.value for key, parameter in expected.items()}, arrays)
        with np.errstate(all="ignore"):
            converted = {key: arrays[key].astype(p.storage.dtype) for key, p in expected.items()}
        for leaf, parameters in adopted:
            leaf._adopt(parameters)
        for key, parameter in expected.items():
            parameter.assign(converted[key])


def check_match(expected: Mapping[str, Array], given: Mapping[str, Array]) -> None:
    """Raises one error that lists every key and shape that differs."""
    problems = [
        f"{key} {array.shape} is missing" for key, array in expected.items() if key not in given
    ]
    for key, array in given.items():
        if key not in expected:
            problems.append(f"{key} {array.shape} is not expected")
        elif array.shape != expected[key].shape:
            problems.append(f"{key} has shape {array.shape} instead of {expected[key].shape}")
        elif array.dtype.kind not in "fiu":
            problems.append(f"{key} has dtype {array.dtype} instead of {expected[key].dtype}")
    if problems:
        raise ValueError("the arrays do not match the model: " + "; ".join(problems))
