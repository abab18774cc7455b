"""A graph to ONNX: `freedom` says which sizes stay free, `operators` writes each node."""
