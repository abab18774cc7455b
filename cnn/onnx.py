"""Read and write ONNX files."""

from cnn.formats.onnx import export, load

__all__ = ["export", "load"]
