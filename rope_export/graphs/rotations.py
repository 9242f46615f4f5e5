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
# What a rotation takes besides q or k: cos, sin and, for some fused ones, each token's row in those.
Operands = tuple[Tensor, ...]


class _Reordering(nn.Module):
    """Reorders channels, so that `result[..., i]` is `x[..., sources[i]]`.

    On a CPU, a MatMul does that faster than Gather or slices. With fewer sources than channels, the MatMul
    reorders each run of that many alike.
    """

    def __init__(self, sources: np.ndarray, dtype: torch.dtype, target: Target) -> None:
        super().__init__()
        self.gathers = target.gathers_channels
        matrix = torch.eye(len(sources), dtype=dtype)[:, sources]
        order = torch.tensor(sources) if self.gathers else matrix.contiguous()
        self.order = nn.Buffer(order, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.gathers:
            # RKNN 2.3.2 fails on an axis of -1 where this follows a Transpose.
            return x.index_select(x.dim() - 1, self.order)
        if x.shape[-1] == len(self.order):
            return x @ self.order
        # Qualcomm's compiler fails on this product unless the matrix has four axes too.
        runs = x.reshape(1, 1, -1, len(self.order))
        return shaped_as(runs @ self.order[None, None], x)


class Rotation(nn.Module):
    """What plain and fused rotations share: passing unrotated channels through, and de-interleaving."""

    columns: Columns

    def __init__(self, layout: Layout, dtype: torch.dtype, target: Target) -> None:
        super().__init__()
        self.layout = layout
        if layout.pairing == "deinterleave":
            passed = np.arange(layout.width, layout.head_dim)
            self.deinterleave = _Reordering(np.concatenate([*layout.read, passed]), dtype, target)

    def operands(self, x: Tensor, cos: Tensor, sin: Tensor) -> Operands:
        """Return what q and k share, from tables of `[batch, tokens, columns]` or `[tokens, columns]`."""
        raise NotImplementedError

    def forward(self, x: Tensor, operands: Operands) -> Tensor:
        if self.layout.pairing == "deinterleave":
            x = self.deinterleave(x)
        passed_width = self.layout.head_dim - self.layout.width
        if not passed_width:
            return self.rotate(x, *operands)
        to_rotate, passed = x.split([self.layout.width, passed_width], dim=-1)
        return torch.cat([self.rotate(to_rotate, *operands), passed], dim=-1)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, *rows: Tensor) -> Tensor:
        raise NotImplementedError


class PlainRotation(Rotation):
    """Computes x * cos + partner(x) * sin in ordinary operators. The sign is in the table."""

    columns = "signed"

    def __init__(self, layout: Layout, dtype: torch.dtype, target: Target) -> None:
        super().__init__(layout, dtype, target)
        self.swap_by_gather = target.swap_by_gather
        self.blocks = 2 if layout.pairing == "half-per-axis" else 1
        # `^ 1` swaps neighbours: 0, 1, 2, 3 becomes 1, 0, 3, 2.
        self.block_order = nn.Buffer(torch.arange(2 * self.blocks) ^ 1, persistent=False)
        if layout.pairing == "adjacent":
            run = math.gcd(layout.width, SWAP_RUN) if self.swap_by_gather else layout.width
            self.swap = _Reordering(np.arange(run) ^ 1, dtype, target)

    def operands(self, x: Tensor, cos: Tensor, sin: Tensor) -> Operands:
        # Tables with a batch need an axis for the heads.
        return (cos[:, None], sin[:, None]) if cos.dim() == 3 else (cos, sin)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, *rows: Tensor) -> Tensor:
        return self._partners(x) * sin + x * cos

    def _partners(self, x: Tensor) -> Tensor:
        """Return `x` with the two channels of each pair swapped."""
        if self.layout.pairing == "adjacent":
            return self.swap(x)
        half_width = self.layout.pairs // self.blocks
        if self.swap_by_gather:
            stacked_halves = x.reshape(-1, 2 * self.blocks, half_width)
            return shaped_as(stacked_halves.index_select(1, self.block_order), x)
        halves = x.split([half_width] * 2 * self.blocks, dim=-1)
        return torch.cat([halves[index ^ 1] for index in range(len(halves))], dim=-1)


class FusedRotation(Rotation):
    """Rotates with opset 23's RotaryEmbedding."""

    columns = "pairs"

    def operands(self, x: Tensor, cos: Tensor, sin: Tensor) -> Operands:
        batch, _, tokens, _ = x.shape
        if self.layout.pairing == "half-per-axis":
            # Each axis's block of channels becomes a token of its own, which moves no data.
            cos, sin = (table.reshape(*table.shape[:-2], -1, self.layout.pairs // 2) for table in (cos, sin))
            tokens = 2 * tokens
        if cos.dim() == 3:
            return cos, sin
        # The operator does not broadcast over the batch. Row numbers are cheaper to repeat than rows.
        return cos, sin, torch.arange(tokens).expand(batch, tokens)

    def forward(self, x: Tensor, operands: Operands) -> Tensor:
        if self.layout.pairing in ("half", "adjacent"):
            # The operator itself passes the other channels through.
            return self.rotate(x, *operands)
        return super().forward(x, operands)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, *rows: Tensor, heads: int = 0) -> Tensor:
        """Apply the operator. `heads` is their number if `x` is packed, and otherwise 0."""
        width = 2 * cos.shape[-1]
        per_axis = self.layout.pairing == "half-per-axis"
        blocks = with_last_axes(x, 2, -1, width) if per_axis else x
        head_dim = blocks.shape[-1] // (heads or 1)
        rotated = torch.onnx.ops.rotary_embedding(
            blocks,
            cos,
            sin,
            rows[0] if rows else None,
            interleaved=self.layout.pairing == "adjacent",
            num_heads=heads,
            # 0 stands for the whole head.
            rotary_embedding_dim=width if width < head_dim else 0,
        )
        return shaped_as(rotated, x) if per_axis else rotated


class PackedRotation(nn.Module):
    """Rotates `[batch, tokens, heads * head_dim]`, as a projection gives it."""

    def __init__(self, rotation: Rotation) -> None:
        super().__init__()
        self.rotation = rotation
        self.layout = rotation.layout

    def operands(self, x: Tensor, cos: Tensor, sin: Tensor) -> Operands:
        if isinstance(self.rotation, PlainRotation):
            return cos[..., None, :], sin[..., None, :]
        if self.layout.pairing != "half-per-axis":
            return self.rotation.operands(x[:, None], cos, sin)

        # Each token is a sample of two tokens here. See `forward`.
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
            by_head = with_last_axes(x, 2, heads, layout.head_dim)
            return with_last_axes(rotation(by_head, operands), 2, width)
        if layout.pairing == "half-per-axis":
            # Each token becomes a sample, whose two tokens are the axes' blocks. That moves no data.
            by_token = x.reshape(-1, heads, 1, layout.head_dim)
            return shaped_as(rotation(by_token, operands), x)
        if layout.pairing == "deinterleave":
            by_head = with_last_axes(x, 2, heads, layout.head_dim)
            x = with_last_axes(rotation.deinterleave(by_head), 2, width)
        return rotation.rotate(x, *operands, heads=heads)


def rotation_for(layout: Layout, target: Target, dtype: torch.dtype) -> Rotation:
    if target.fused:
        return FusedRotation(layout, dtype, target)
    return PlainRotation(layout, dtype, target)
