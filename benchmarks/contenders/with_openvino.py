"""OpenVINO, told its precision: left alone it takes bfloat16 where the CPU has it."""

import openvino

from benchmarks.contenders import Call, Case, onnx_graph, threads


def infer(case: Case, bfloat16: bool = False) -> Call:
    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = core.read_model(onnx_graph.source(case))
    model.reshape([case.batch, *case.network.input_shape])
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    request.get_input_tensor().data[:] = case.x()  # once: passing it doubles a small call's time
    return lambda: request.infer(share_outputs=True)[0]
