"""Modules that apply cos and sin to `[batch, heads, tokens, head_dim]`."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.graphs.tables import Columns
from rope_export.targets import Target
from rope_export.variants.layouts import Layout

# Adjacent channels are swapped in runs of this many, since a MatMul's cost grows with its width.
SWAP_RUN = 16


def _permutation(sources: np.ndarray, dtype: torch.dtype) -> nn.Buffer:
    """`(x @ matrix)[..., i]` is `x[..., sources[i]]`: faster than strided slices, and on every target."""
    return nn.Buffer(torch.eye(len(sources), dtype=dtype)[:, sources].contiguous(), persistent=False)


class Rotation(nn.Module):
    """What both forms share: passing unrotated channels through, and de-interleaving."""

    columns: Columns

    def __init__(self, layout: Layout, dtype: torch.dtype) -> None:
        super().__init__()
        self.layout = layout
        if layout.pairing == "deinterleave":
            self.deinterleave = _permutation(np.concatenate(layout.read), dtype)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The tables are `[batch, tokens, columns]` or `[tokens, columns]`."""
        width, rest = self.layout.width, self.layout.head_dim - self.layout.width
        x, *passed = x.split([width, rest], dim=-1) if rest else [x]
        if self.layout.pairing == "deinterleave":
            x = x @ self.deinterleave
        x = self.rotate(x, cos, sin)
        return torch.cat([x, *passed], dim=-1) if rest else x

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        raise NotImplementedError


class PlainRotation(Rotation):
    """x * cos + partner(x) * sin, the sign being in the table."""

    columns = "signed"

    def __init__(self, layout: Layout, dtype: torch.dtype, swap_by_gather: bool) -> None:
        super().__init__(layout, dtype)
        self.swap_by_gather = swap_by_gather
        self.blocks = 2 if layout.pairing == "half-per-axis" else 1
        self.block_order = nn.Buffer(torch.arange(2 * self.blocks) ^ 1, persistent=False)
        if layout.pairing == "adjacent":
            self.run = math.gcd(layout.width, SWAP_RUN) if swap_by_gather else layout.width
            self.swap = _permutation(np.arange(self.run) ^ 1, dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if cos.dim() == 3:
            cos, sin = cos[:, None], sin[:, None]
        return self._partners(x) * sin + x * cos

    def _partners(self, x: Tensor) -> Tensor:
        if self.layout.pairing == "adjacent":
            if self.run == self.layout.width:
                return x @ self.swap
            return (x.reshape(-1, self.run) @ self.swap).reshape(x.shape)
        span = self.layout.pairs // self.blocks
        if self.swap_by_gather:
            return x.reshape(-1, 2 * self.blocks, span).index_select(1, self.block_order).reshape(x.shape)
        halves = x.split([span] * 2 * self.blocks, dim=-1)
        return torch.cat([halves[index ^ 1] for index in range(len(halves))], dim=-1)


class FusedRotation(Rotation):
    """Opset 23's RotaryEmbedding."""

    columns = "pairs"

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.layout.pairing in ("half", "adjacent"):
            return self.rotate(x, cos, sin)
        return super().forward(x, cos, sin)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.layout.pairing != "half-per-axis":
            return self._embed(x, cos, sin)
        # Each axis's block of channels becomes a token of its own, which moves no data.
        span = self.layout.pairs // 2
        cos, sin = (table.reshape(*table.shape[:-2], -1, span) for table in (cos, sin))
        return self._embed(x.reshape(*x.shape[:2], -1, 2 * span), cos, sin).reshape(x.shape)

    def _embed(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # The operator does not broadcast over the batch. Row numbers are cheaper to repeat than rows.
        batch, _, tokens, channels = x.shape
        rows = torch.arange(tokens).expand(batch, tokens) if cos.dim() == 2 else None
        width = 2 * cos.shape[-1]
        return torch.onnx.ops.rotary_embedding(
            x,
            cos,
            sin,
            rows,
            interleaved=self.layout.pairing == "adjacent",
            rotary_embedding_dim=width if width < channels else 0,
        )


def rotation_for(layout: Layout, target: Target, dtype: torch.dtype) -> Rotation:
    return (
        FusedRotation(layout, dtype) if target.fused else PlainRotation(layout, dtype, target.swap_by_gather)
    )
