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
        """DINOv3's transformer calls this by name, after it leaves the meta device."""
        periods = dinov3_periods(self.D_head // 4, self.base, self.min_period, self.max_period)
        self.periods.copy_(torch.from_numpy(periods))

    def forward(self, *, H: int, W: int) -> tuple[Tensor, Tensor]:
        """`(sin, cos)`, each `[H * W, D_head]`."""
        if self.normalize_coords not in ("min", "max", "separate"):
            raise ValueError(f"normalize_coords = {self.normalize_coords!r} must be min, max or separate.")
        result_type = torch.promote_types(self.dtype or torch.get_default_dtype(), self.periods.dtype)
        angle_type = torch.promote_types(result_type, torch.float32)
        scale = GridScale(self.normalize_coords)
        rows, columns = side_positions(scale, H, W, angle_type, self.periods.device)
        if self.training and not (torch.onnx.is_in_onnx_export() or torch.compiler.is_exporting()):
            rows, columns = self._augment(rows, columns)
        frequencies = 2 * math.pi / self.periods.to(angle_type)
        down = rows[:, None] * frequencies
        across = columns[:, None] * frequencies
        sin = raster(down.sin(), across.sin()).to(result_type)
        cos = raster(down.cos(), across.cos()).to(result_type)
        return torch.cat([sin, sin], dim=-1), torch.cat([cos, cos], dim=-1)

    def _augment(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        def uniform(count: int, bound: float) -> Tensor:
            return rows.new_empty(count).uniform_(-bound, bound)

        if self.shift_coords is not None:
            shift = uniform(2, self.shift_coords)
            rows = rows + shift[0]
            columns = columns + shift[1]
        for count, bound in ((2, self.jitter_coords), (1, self.rescale_coords)):
            if bound is not None:
                factors = uniform(count, math.log(bound)).exp()
                rows = rows * factors[0]
                columns = columns * factors[-1]
        return rows, columns
