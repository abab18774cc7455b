"""OpenVINO, held to float32: left alone it takes bfloat16 where the CPU has it."""

import openvino

from benchmarks.contenders import Call, Case, onnx_graph, threads


def infer(case: Case) -> Call:
    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = core.compile_model(core.read_model(onnx_graph.serialize(case)), "CPU", settings)
    request = model.create_infer_request()
    request.get_input_tensor().data[:] = case.x()  # once: passing it doubles a small call's time
    return lambda: request.infer(share_outputs=True)[0]
