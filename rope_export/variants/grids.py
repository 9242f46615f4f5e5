"""Grid positions in torch, written so that no exporter bakes in a size or emits Tile."""

import torch
from torch import Tensor

from rope_export.core.rope import GridScale


def side_positions(
    scale: GridScale,
    height: int,
    width: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the positions of the rows `[H]` and of the columns `[W]`, scaled as `scale` says."""
    rows = torch.arange(height, device=device).to(dtype)
    columns = torch.arange(width, device=device).to(dtype)
    if scale.mode == "index":
        return rows, columns

    # The counts are tensors, since Python's max() and math.sqrt() would keep the traced size.
    row_count = rows[-1:] + 1
    column_count = columns[-1:] + 1
    if scale.mode == "area":
        root = torch.sqrt(row_count * column_count)
        return rows * scale.side / root, columns * scale.side / root

    if scale.mode != "separate":
        pick = torch.maximum if scale.mode == "max" else torch.minimum
        row_count = pick(row_count, column_count)
        column_count = row_count
    # The centre of each patch is mapped so that the count spans -1 to 1.
    return (2 * rows + 1) / row_count - 1, (2 * columns + 1) / column_count - 1


def raster(rows: Tensor, columns: Tensor) -> Tensor:
    """Join `[H, n]` and `[W, n]` into `[H * W, 2n]` in row-major order, the row's values first."""
    per_row, per_column = torch.broadcast_tensors(rows[:, None], columns[None])
    return torch.cat([per_row, per_column], dim=-1).flatten(0, 1)
