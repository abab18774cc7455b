"""ONNX Runtime, with all its graph optimisations, and buffers bound once: its fastest way."""

import numpy as np
import onnxruntime

from benchmarks.contenders import Call, Case, onnx_graph, threads


def infer(case: Case) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    options.add_free_dimension_override_by_name("batch", case.batch)
    session = onnxruntime.InferenceSession(
        onnx_graph.source(case), options, providers=["CPUExecutionProvider"]
    )
    y = np.empty((case.batch, *case.network.shape), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", case.x())
    output = onnxruntime.OrtValue.ortvalue_from_numpy(y)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, output)
    return lambda: session.run_with_iobinding(binding) or y
