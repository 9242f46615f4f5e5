"""TarFlow's 2-D rotary embedding (STARFlow, GenSBI) in torch."""

import torch
from torch import Tensor, nn

from rope_export.core.rope import GridScale
from rope_export.core.schedules import ladder
from rope_export.variants.grids import raster, side_positions

__all__ = ["VisionRotaryEmbedding", "apply_rope", "get_positions", "rotate_half"]


class VisionRotaryEmbedding(nn.Module):
    """Computes the angles of 2-D positions. `dim` is half the head size.

    `pt_seq_len` is only stored: hand it to `get_positions`.
    """

    def __init__(self, dim: int, pt_seq_len: int = 16, theta: float = 10000) -> None:
        super().__init__()
        if dim < 2 or dim % 2:
            raise ValueError(f"dim = {dim} must be positive and even.")
        self.pt_seq_len = pt_seq_len
        # This is not a buffer, which `module.half()` would round.
        self.freqs = torch.from_numpy(ladder(theta, dim // 2)).float()

    def forward(self, pos: Tensor) -> Tensor:
        """Turn `[..., 2]` positions into `[..., 2 * dim]` angles, in fp32 or wider."""
        angles = (pos[..., None] * self.freqs.to(pos.device)).flatten(-2)
        return torch.stack([angles, angles], dim=-1).flatten(-2)


def get_positions(h: int, w: int, pt_seq_len: int | None = None) -> Tensor:
    """Return `[h * w, 2]` positions in raster order, scaled by `pt_seq_len / sqrt(h * w)` if given."""
    scale = GridScale() if pt_seq_len is None else GridScale("area", pt_seq_len)
    rows, columns = side_positions(scale, h, w)
    return raster(rows[:, None], columns[:, None])


def rotate_half(x: Tensor) -> Tensor:
    """Turn each adjacent pair (a, b) into (-b, a)."""
    first, second = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-second, first], dim=-1).flatten(-2)


def apply_rope(t: Tensor, freqs: Tensor) -> Tensor:
    """Rotate `t` by the angles `freqs`, which broadcast to its shape."""
    return (t * freqs.cos() + rotate_half(t) * freqs.sin()).to(t.dtype)
