"""Modules that apply cos and sin to `[batch, heads, tokens, head_dim]`."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.core.layouts import Layout
from rope_export.core.targets import Target
from rope_export.graphs.reshaping import shaped_as, with_last_axes
from rope_export.graphs.tables import Columns

# Adjacent channels are swapped in runs of this many, since a MatMul's cost grows with its width.
SWAP_RUN = 16
Operands = tuple[Tensor, ...]


class _Reordering(nn.Module):
    """`result[..., i]` is `x[..., sources[i]]`. On a CPU, a MatMul does that faster than Gather or slices."""

    def __init__(self, sources: np.ndarray, dtype: torch.dtype, target: Target) -> None:
        super().__init__()
        self.gathers = target.gathers_channels
        matrix = torch.eye(len(sources), dtype=dtype)[:, sources]
        self.order = nn.Buffer(
            torch.tensor(sources) if self.gathers else matrix.contiguous(), persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.gathers:
            # RKNN 2.3.2 fails on an axis of -1 where this follows a Transpose.
            return x.index_select(x.dim() - 1, self.order)
        if x.shape[-1] == len(self.order):
            return x @ self.order
        # Qualcomm's compiler fails on this product unless the matrix has four axes too.
        return shaped_as(x.reshape(1, 1, -1, len(self.order)) @ self.order[None, None], x)


class Rotation(nn.Module):
    """What both forms share: passing unrotated channels through, and de-interleaving."""

    columns: Columns

    def __init__(self, layout: Layout, dtype: torch.dtype, target: Target) -> None:
        super().__init__()
        self.layout = layout
        if layout.pairing == "deinterleave":
            passed = np.arange(layout.width, layout.head_dim)
            self.deinterleave = _Reordering(np.concatenate([*layout.read, passed]), dtype, target)

    def operands(self, x: Tensor, cos: Tensor, sin: Tensor) -> Operands:
        """What q and k share, from tables that are `[batch, tokens, columns]` or `[tokens, columns]`."""
        raise NotImplementedError

    def forward(self, x: Tensor, operands: Operands) -> Tensor:
        width = self.layout.width
        rest = self.layout.head_dim - self.layout.width
        if self.layout.pairing == "deinterleave":
            x = self.deinterleave(x)
        x, *passed = x.split([width, rest], dim=-1) if rest else [x]
        x = self.rotate(x, *operands)
        return torch.cat([x, *passed], dim=-1) if rest else x

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, *rows: Tensor) -> Tensor:
        raise NotImplementedError


class PlainRotation(Rotation):
    """x * cos + partner(x) * sin, the sign being in the table."""

    columns = "signed"

    def __init__(self, layout: Layout, dtype: torch.dtype, target: Target) -> None:
        super().__init__(layout, dtype, target)
        self.swap_by_gather = target.swap_by_gather
        self.blocks = 2 if layout.pairing == "half-per-axis" else 1
        self.block_order = nn.Buffer(torch.arange(2 * self.blocks) ^ 1, persistent=False)
        if layout.pairing == "adjacent":
            run = math.gcd(layout.width, SWAP_RUN) if self.swap_by_gather else layout.width
            self.swap = _Reordering(np.arange(run) ^ 1, dtype, target)

    def operands(self, x: Tensor, cos: Tensor, sin: Tensor) -> Operands:
        return (cos[:, None], sin[:, None]) if cos.dim() == 3 else (cos, sin)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, *rows: Tensor) -> Tensor:
        return self._partners(x) * sin + x * cos

    def _partners(self, x: Tensor) -> Tensor:
        if self.layout.pairing == "adjacent":
            return self.swap(x)
        span = self.layout.pairs // self.blocks
        if self.swap_by_gather:
            return shaped_as(x.reshape(-1, 2 * self.blocks, span).index_select(1, self.block_order), x)
        halves = x.split([span] * 2 * self.blocks, dim=-1)
        return torch.cat([halves[index ^ 1] for index in range(len(halves))], dim=-1)


class FusedRotation(Rotation):
    """Opset 23's RotaryEmbedding."""

    columns = "pairs"

    def operands(self, x: Tensor, cos: Tensor, sin: Tensor) -> Operands:
        batch, _, tokens, _ = x.shape
        if self.layout.pairing == "half-per-axis":
            # Each axis's block of channels becomes a token of its own, which moves no data.
            cos, sin = (table.reshape(*table.shape[:-2], -1, self.layout.pairs // 2) for table in (cos, sin))
            tokens = 2 * tokens
        # The operator does not broadcast over the batch. Row numbers are cheaper to repeat than rows.
        return (cos, sin) if cos.dim() == 3 else (cos, sin, torch.arange(tokens).expand(batch, tokens))

    def forward(self, x: Tensor, operands: Operands) -> Tensor:
        if self.layout.pairing in ("half", "adjacent"):
            return self.rotate(x, *operands)
        return super().forward(x, operands)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, *rows: Tensor, heads: int = 0) -> Tensor:
        width = 2 * cos.shape[-1]
        per_axis = self.layout.pairing == "half-per-axis"
        blocks = with_last_axes(x, 2, -1, width) if per_axis else x
        rotated = torch.onnx.ops.rotary_embedding(
            blocks,
            cos,
            sin,
            rows[0] if rows else None,
            interleaved=self.layout.pairing == "adjacent",
            num_heads=heads,
            rotary_embedding_dim=width if width < blocks.shape[-1] // (heads or 1) else 0,
        )
        return shaped_as(rotated, x) if per_axis else rotated


class PackedRotation(nn.Module):
    """Of `[batch, tokens, heads * head_dim]`, as a projection gives it."""

    def __init__(self, rotation: Rotation) -> None:
        super().__init__()
        self.rotation = rotation
        self.layout = rotation.layout

    def operands(self, x: Tensor, cos: Tensor, sin: Tensor) -> Operands:
        if isinstance(self.rotation, PlainRotation):
            return cos[..., None, :], sin[..., None, :]
        if self.layout.pairing != "half-per-axis":
            return self.rotation.operands(x[:, None], cos, sin)
        cos, sin, *rows = self.rotation.operands(x[:, None], cos, sin)
        if rows:
            return cos, sin, rows[0].reshape(-1, 2)
        return cos.reshape(-1, 2, cos.shape[-1]), sin.reshape(-1, 2, sin.shape[-1])

    def forward(self, x: Tensor, operands: Operands) -> Tensor:
        rotation = self.rotation
        layout = self.layout
        width = x.shape[-1]
        heads = width // layout.head_dim
        if not isinstance(rotation, FusedRotation):
            return with_last_axes(rotation(with_last_axes(x, 2, heads, layout.head_dim), operands), 2, width)
        if layout.pairing == "half-per-axis":
            # Each token becomes a sample, whose two tokens are the axes' blocks. That moves no data.
            return shaped_as(rotation(x.reshape(-1, heads, 1, layout.head_dim), operands), x)
        if layout.pairing == "deinterleave":
            x = with_last_axes(rotation.deinterleave(with_last_axes(x, 2, heads, layout.head_dim)), 2, width)
        return rotation.rotate(x, *operands, heads=heads)


def rotation_for(layout: Layout, target: Target, dtype: torch.dtype) -> Rotation:
    return (FusedRotation if target.fused else PlainRotation)(layout, dtype, target)
