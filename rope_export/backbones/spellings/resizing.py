"""Resizes by a factor that follows a dynamic size, as DINOv2 does to its position embedding.

torch takes such a factor as a plain number, which bakes it in. A size in its place would give other values,
since the factor also decides where the samples lie.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The slope of torch's cubic kernel at a distance of 1.
CUBIC_SLOPE = -0.75
# A graph has its lengths in fp32, where a product that should be whole may fall just short.
WHOLE_SLACK = 1e-3
# With "nearest", the factor's last bit can decide which row is taken, and a graph has only fp32 for it.
MODES = ("linear", "bilinear", "trilinear", "bicubic")


def has_dynamic_factor(scale_factor: Any) -> bool:
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor]
    return any(isinstance(factor, torch.SymFloat | torch.SymInt) for factor in factors)


def resized(
    interpolate: Any,
    x: Tensor,
    size: None = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    """Compute what `interpolate` does with these arguments, or return None if that cannot be done here."""
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * (x.dim() - 2)
    factors = [torch.sym_float(factor) for factor in factors]
    lengths = [_length(side, factor) for side, factor in zip(x.shape[2:], factors, strict=True)]
    if recompute_scale_factor or align_corners or mode == "area":
        # The factor then decides nothing but the size.
        return interpolate(x, lengths, mode=mode, align_corners=align_corners, antialias=antialias)
    if antialias or mode not in MODES:
        return None

    for axis, (length, factor) in enumerate(zip(lengths, factors, strict=True), start=2):
        x = _resized_along(x, axis, length, factor, mode)
    return x


def _length(side: int, factor: float) -> int:
    length = math.floor(side * factor + WHOLE_SLACK)
    # This becomes an assumption of the trace, so that a size at which torch's is shorter gets compared.
    torch._check(length <= math.floor(side * factor))
    return length


def _resized_along(x: Tensor, axis: int, length: int, factor: float, mode: str) -> Tensor:
    side = x.shape[axis]
    places = torch.arange(length, dtype=torch.float32, device=x.device)
    centres = (places + 0.5) * (1 / factor) - 0.5
    if mode != "bicubic":
        # torch's linear modes copy an axis whose length stays, whatever its factor.
        centres = torch.where(places[-1:] == side - 1, places, centres)

    before = centres.floor()
    result = x.new_zeros(())
    for offset in (-1, 0, 1, 2) if mode == "bicubic" else (0, 1):
        distances = (centres - before - offset).abs()
        weights = _cubic(distances, is_near=offset in (0, 1)) if mode == "bicubic" else 1 - distances
        rows = x.index_select(axis, (before + offset).long().clamp(0, side - 1))
        result = result + rows * weights.to(x.dtype).view(-1, *[1] * (x.dim() - axis - 1))
    return result


def _cubic(distances: Tensor, is_near: bool) -> Tensor:
    """Return the weights of Keys's kernel, for distances from 0 to 1 or else from 1 to 2."""
    if is_near:
        return ((CUBIC_SLOPE + 2) * distances - (CUBIC_SLOPE + 3)) * distances * distances + 1
    return CUBIC_SLOPE * (((distances - 5) * distances + 8) * distances - 4)
