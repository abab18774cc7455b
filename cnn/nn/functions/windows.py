"""Pools. The 1-D and 2-D functions are the same, but for the input that they take."""

from functools import partial
from typing import Any

from cnn.core.arguments import per_axis
from cnn.graph.tensor import Tensor

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d",
]  # fmt: skip


def check_no_indices(return_indices: bool) -> None:
    if return_indices:
        raise ValueError("return_indices=True is not supported: a pool has one output")


def _pool(op: str, axes: int, input: Tensor, sizes: dict[str, Any], **others: Any) -> Tensor:
    x = Tensor.of(input)
    if x.ndim != axes + 2 or not x.batched:
        raise ValueError(f"a {axes}-D pool takes batches of {axes + 2} axes, not {x!r}")
    if "stride" in sizes and (sizes["stride"] is None or sizes["stride"] in ([], ())):
        sizes["stride"] = sizes["kernel_size"]
    return x.emit(
        op, **{name: per_axis(name, size, axes) for name, size in sizes.items()}, **others
    )


def _max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    check_no_indices(return_indices)
    sizes = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
    return _pool("max_pool", axes, input, sizes, ceil_mode=ceil_mode)


def _avg_pool(
    axes: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    sizes = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    divisor = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _pool("avg_pool", axes, input, sizes, ceil_mode=ceil_mode, **divisor)


def _adaptive_pool(
    op: str, axes: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor:
    check_no_indices(return_indices)
    return _pool(op, axes, input, {"output_size": output_size})


max_pool1d, max_pool2d = partial(_max_pool, 1), partial(_max_pool, 2)
avg_pool1d, avg_pool2d = partial(_avg_pool, 1), partial(_avg_pool, 2)
adaptive_avg_pool1d = partial(_adaptive_pool, "adaptive_avg_pool", 1)
adaptive_avg_pool2d = partial(_adaptive_pool, "adaptive_avg_pool", 2)
adaptive_max_pool1d = partial(_adaptive_pool, "adaptive_max_pool", 1)
adaptive_max_pool2d = partial(_adaptive_pool, "adaptive_max_pool", 2)
