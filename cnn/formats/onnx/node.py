"""One node of a graph. It notes which attributes were read, so that none can be ignored."""

from typing import Any

import numpy as np
import onnx

from cnn.core.arrays import Array
from cnn.formats.onnx.flow import Flow

BATCH = object()  # the batch size, in an array that came from a `Shape`

Value = Flow | Array


def to_array(tensor: onnx.TensorProto) -> Array:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its tensor {tensor.name!r} is damaged ({error})") from error


def short(number: float) -> float:
    """The decimal that a float32 was most likely typed as."""
    return float(str(np.float32(number)))


class Node:
    def __init__(self, proto: onnx.NodeProto, inputs: list[Value | None], opset: int) -> None:
        self.operator, self.inputs, self.opset = proto.op_type, inputs, opset
        self.unread = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute}

    def get(self, name: str, default: Any = None) -> Any:
        value = self.unread.pop(name, default)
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
    def x(self) -> Flow:
        """The first input, where that is the only one that depends on the model's input."""
        first, *rest = self.inputs
        if not isinstance(first, Flow) or any(isinstance(other, Flow) for other in rest):
            raise ValueError("only its first input may depend on the model's input")
        return first

    def array(self, index: int, default: Any = None) -> Any:
        """A constant input, which may hold `BATCH`."""
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, Flow):
            raise ValueError(f"its input {index} must not depend on the model's input")
        return default if value is None else value

    def weights(self, index: int, default: Any = None) -> Any:
        """A constant input of float32 values."""
        if (value := self.array(index)) is not None and value.dtype != np.float32:
            raise ValueError(f"its input {index} is {value.dtype}, and only float32 is supported")
        return default if value is None else value

    def argument(self, name: str, index: int, default: Any = None) -> Any:
        """A number or list that is an attribute in older opsets, and an input in newer ones."""
        value = self.array(index)
        return self.get(name, default) if value is None else value.tolist()

    def slices(self) -> dict[int, slice]:
        """What a `Slice` takes of each axis."""
        starts, ends = self.argument("starts", 1), self.argument("ends", 2)
        axes = self.argument("axes", 3, range(len(starts)))
        steps = self.argument("steps", 4, [1] * len(starts))
        return dict(zip(axes, map(slice, starts, ends, steps), strict=True))
