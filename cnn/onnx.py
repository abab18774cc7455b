"""Read and write ONNX files."""

from cnn.formats.onnx import channels_first, export, load

__all__ = ["channels_first", "export", "load"]
