"""Reshapes that take fewer nodes than the exporter's own."""

import torch
from torch import Tensor


def is_exporting() -> bool:
    return torch.onnx.is_in_onnx_export() and torch.compiler.is_exporting()


def _is_dynamic(x: Tensor) -> bool:
    return is_exporting() and not all(isinstance(length, int) for length in x.shape)


def with_last_axes(x: Tensor, kept: int, *lengths: int) -> Tensor:
    """Keep the first `kept` axes of `x`, and reshape the rest to `lengths`."""
    reshaped = x.reshape(*x.shape[:kept], *lengths)
    if not _is_dynamic(x):
        return reshaped
    # A 0 tells Reshape to keep a length. The exporter would read each kept length, and join them again.
    operands = x, torch.tensor([0] * kept + [*lengths])
    return torch.onnx.ops.symbolic("::Reshape", operands, dtype=x.dtype, shape=reshaped.shape)


def shaped_as(values: Tensor, x: Tensor) -> Tensor:
    """Return `values` in the shape of `x`."""
    if not _is_dynamic(x):
        return values.reshape(x.shape)
    # The exporter would read each length by itself, and join them again.
    shape = torch.onnx.ops.symbolic("::Shape", (x,), dtype=torch.int64, shape=(x.dim(),))
    return torch.onnx.ops.symbolic("::Reshape", (values, shape), dtype=x.dtype, shape=x.shape)
