"""Read and write ONNX files."""

from cnn.formats.foreign import channels_first
from cnn.formats.onnx import export, load

__all__ = ["channels_first", "export", "load"]
