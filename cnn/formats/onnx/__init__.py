"""ONNX files: `export` writes a model as one, and `load` reads one as an ordinary model."""

from cnn.core.extras import require

require("onnx", extra="onnx")


from cnn.formats.onnx.files import export, load  # noqa: E402

__all__ = ["export", "load"]
