"""Benchmarks of cnn against PyTorch, JAX, ONNX Runtime and OpenVINO: run `sh/bench.sh`."""
