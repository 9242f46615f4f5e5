"""DINOv3's rotary embedding, as a drop-in that exports correctly at every grid size."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from rope_export.core.rope import GridScale
from rope_export.core.schedules import dinov3_periods
from rope_export.variants.grids import raster, side_positions

__all__ = ["RopePositionEmbedding"]


class RopePositionEmbedding(nn.Module):
    """Axial RoPE over patch centres, with the arguments and the state dict of DINOv3's class.

    Angles are formed in fp32 or wider whatever `dtype` is. The random shift, jitter and rescale
    apply in training mode only, and never during an export.
    """

    periods: Tensor

    def __init__(
        self,
        embed_dim: int,
        *,
        num_heads: int,
        base: float | None = 100.0,
        min_period: float | None = None,
        max_period: float | None = None,
        normalize_coords: Literal["min", "max", "separate"] = "separate",
        shift_coords: float | None = None,
        jitter_coords: float | None = None,
        rescale_coords: float | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        if embed_dim % (4 * num_heads):
            raise AssertionError(f"embed_dim = {embed_dim} must be a multiple of 4 * {num_heads} heads.")
        self.D_head = embed_dim // num_heads
        self.base = base
        self.min_period = min_period
        self.max_period = max_period
        self.normalize_coords = normalize_coords
        self.shift_coords = shift_coords
        self.jitter_coords = jitter_coords
        self.rescale_coords = rescale_coords
        self.dtype = dtype
        self.register_buffer("periods", torch.empty(self.D_head // 4, dtype=dtype, device=device))
        self._init_weights()

    def _init_weights(self) -> None:
        """Fill in the periods. DINOv3's transformer calls this by name, after it leaves the meta device."""
        periods = dinov3_periods(self.D_head // 4, self.base, self.min_period, self.max_period)
        self.periods.copy_(torch.from_numpy(periods))

    def forward(self, *, H: int, W: int) -> tuple[Tensor, Tensor]:
        """Return `(sin, cos)` for a grid of `H` by `W` patches, each `[H * W, D_head]`."""
        if self.normalize_coords not in ("min", "max", "separate"):
            raise ValueError(f"normalize_coords = {self.normalize_coords!r} must be min, max or separate.")

        result_type = torch.promote_types(self.dtype or torch.get_default_dtype(), self.periods.dtype)
        angle_type = torch.promote_types(result_type, torch.float32)
        scale = GridScale(self.normalize_coords)
        rows, columns = side_positions(scale, H, W, angle_type, self.periods.device)
        if self.training and not (torch.onnx.is_in_onnx_export() or torch.compiler.is_exporting()):
            rows, columns = self._augment(rows, columns)

        frequencies = 2 * math.pi / self.periods.to(angle_type)
        row_angles = rows[:, None] * frequencies
        column_angles = columns[:, None] * frequencies
        sin = raster(row_angles.sin(), column_angles.sin()).to(result_type)
        cos = raster(row_angles.cos(), column_angles.cos()).to(result_type)
        return torch.cat([sin, sin], dim=-1), torch.cat([cos, cos], dim=-1)

    def _augment(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Shift, jitter and rescale the positions at random, as DINOv3 does in training."""

        def uniform(count: int, bound: float) -> Tensor:
            return rows.new_empty(count).uniform_(-bound, bound)

        if self.shift_coords is not None:
            shift = uniform(2, self.shift_coords)
            rows = rows + shift[0]
            columns = columns + shift[1]
        if self.jitter_coords is not None:
            jitter = uniform(2, math.log(self.jitter_coords)).exp()
            rows = rows * jitter[0]
            columns = columns * jitter[1]
        if self.rescale_coords is not None:
            rescale = uniform(1, math.log(self.rescale_coords)).exp()
            rows = rows * rescale[0]
            columns = columns * rescale[0]
        return rows, columns
