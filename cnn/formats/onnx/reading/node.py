"""One node of a file. It notes which attributes were read, so that none can be ignored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from cnn.core.arrays import Array
from cnn.core.size import value_of
from cnn.formats.onnx.reading.batch import Batch, Samples

Value = Batch | Array  # an array of objects holds `Size`s or `Samples` among its numbers
Operator = Callable[["Node"], Any]


@dataclass
class File:
    """What holds for all of a file's nodes."""

    opset: int
    batch: int | None  # None if it is free
    fixes_sizes: bool
    allowance: int  # the bytes of constants that its nodes may still read or make

    def sizes(self, x: Batch) -> list[Any]:
        """The shape that `x` has in the file, for its batch size."""
        batch: Any = self.batch or Samples()
        return [batch * size if axis == x.axis else size for axis, size in enumerate(x.sizes)]

    def spend(self, size: int) -> None:
        if size > self.allowance:
            raise ValueError("it needs constants that are far larger than the file")
        self.allowance -= size


def to_array(tensor: onnx.TensorProto) -> Array:
    try:
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError("only the main graph's tensors may be in another file")
        return onnx.numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its tensor {tensor.name!r} is damaged ({error})") from error


def short(number: float) -> float:
    """The decimal that a float32 was most likely typed as."""
    return float(str(np.float32(number)))


def fixed(array: Array) -> Array:
    """Plain numbers for an array's `Size`s. The model then refuses inputs that change them."""
    if array.dtype != object:
        return array
    kinds = {type(value_of(item)) for item in array.flat}
    return array.astype(np.float32 if float in kinds else bool if kinds == {bool} else np.int64)


class Node:
    def __init__(self, proto: onnx.NodeProto, inputs: list[Any], file: File) -> None:
        self.operator, self.inputs, self.file = proto.op_type, inputs, file
        self.outputs = list(proto.output)
        self.unread = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute}

    def get(self, name: str, default: Any = None) -> Any:
        if (value := self.unread.pop(name, None)) is None:
            return default
        if isinstance(value, onnx.TensorProto):
            return to_array(value)
        if isinstance(value, bytes):
            return value.decode()
        return short(value) if isinstance(value, float) else value

    def choice(self, name: str, default: Any, *others: Any) -> Any:
        """An attribute that is supported only at these values."""
        if (value := self.get(name, default)) not in (default, *others):
            raise ValueError(f"{name}={value} is not supported")
        return value

    @property
    def x(self) -> Batch:
        """The first input, where that is the only one that depends on the model's input."""
        first, *rest = self.inputs
        if not isinstance(first, Batch) or any(isinstance(other, Batch) for other in rest):
            raise ValueError("only its first input may depend on the model's input")
        return first

    def array(self, index: int, default: Any = None) -> Any:
        """A constant input, which may hold sizes."""
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, Batch):
            raise ValueError(f"its input {index} must not depend on the model's input")
        return default if value is None else value

    def weights(self, index: int) -> Any:
        """A constant input of float32 values, or None."""
        if (value := self.array(index)) is not None and (value := fixed(value)).dtype != np.float32:
            raise ValueError(f"its input {index} is {value.dtype}, and only float32 is supported")
        return value

    def argument(self, name: str, index: int, default: Any = None) -> Any:
        """A number or list that is an attribute in older opsets, and an input in newer ones."""
        if (value := self.array(index)) is None:
            return self.get(name, default)
        self.file.spend(64 * value.size)
        return value.tolist()

    def slices(self) -> dict[int, slice]:
        """What a `Slice` takes of each axis."""
        starts, ends = self.argument("starts", 1), self.argument("ends", 2)
        axes = self.argument("axes", 3, range(len(starts)))
        steps = self.argument("steps", 4, [1] * len(starts))
        return dict(zip(axes, map(slice, starts, ends, steps), strict=True))

    def parts(self, total: Any) -> list[slice]:
        """What a `Split` gives each output, of an axis of this size."""
        count = self.choice("num_outputs", len(self.outputs))
        lengths = self.argument("split", 1) or [-(-total // count)] * count
        parts, start = [], 0
        for length in lengths:
            parts.append(slice(start, start := start + length))
        return parts
