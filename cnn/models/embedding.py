"""Prepares a layer or model for another Cython extension to run without the GIL."""

import copy
from collections.abc import Sequence

from cnn.core import runtime
from cnn.core.arguments import sample_shapes, whole_number
from cnn.nn.base import Layer
from cnn.run.sessions import Inference, largest_inference_batch
from cnn_ext.engine import PythonOp
from cnn_ext.prepared import Prepared


def prepare(
    layer: Layer, input_shape: Sequence[int] | None = None, *, batch_size: int = 64
) -> Prepared:
    """Inference on a copy of `layer` as it is now, for `cimport cnn_ext.prepared`.

    `input_shape` is that of one sample; a model knows its own. The result runs any number of
    samples, and is fastest on multiples of `batch_size`.
    """
    if not isinstance(layer, Layer):
        raise TypeError(f"layer must be a cnn.Layer, not {layer!r}")
    if input_shape is None and (input_shape := getattr(layer, "input_shape", None)) is None:
        raise ValueError("prepare needs the shape of a sample: pass input_shape=(1, 28, 28)")
    shape, *others = sample_shapes("input_shape", input_shape)
    if others:
        raise ValueError("prepare takes a model with one input and one output")
    batch_size = whole_number("batch_size", batch_size, 1)
    with runtime.lock:
        layer.graph(shape)  # settles the open sizes in the original too
        graph = copy.deepcopy(layer).graph(shape)
        if graph.several:
            raise ValueError("prepare takes a model with one input and one output")
        session = Inference(graph, min(batch_size, largest_inference_batch(graph)))
    for op in session.program.ops:
        if isinstance(op, PythonOp):
            raise TypeError(
                f"layer {op.label} is written in Python and cannot run without the GIL: "
                "prepare the layers before it and after it apart, as in model[:i]"
            )
    session.refresh()
    return Prepared(session.program, shape, session.output_shapes[0])
