"""ONNX to a model: `interpreter` runs the file on traced tensors, `assembly` packs the trace."""
