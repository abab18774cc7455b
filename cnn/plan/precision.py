"""What a model's `precision` comes to on this CPU."""

from cnn.core import runtime

# The kinds of bfloat16 support that each precision makes use of. Emulation is slower than float32.
USES = {"float32": (), "auto": ("faster",), "bfloat16": ("faster", "native")}


def precision_used(precision: str) -> str:
    return "bfloat16" if runtime.kernels_for().bfloat16_support() in USES[precision] else "float32"
