"""Qwen2-VL's vision tower and its relatives, which take the patches of all images as one sequence.

They work out positions and windows from grid_thw in Python loops. transformers can do that ahead of the call,
and its results are then constants of a graph, or its inputs.
"""

import inspect
import itertools
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.backbones.inputs import Custom
from rope_export.core.dtypes import Arrays
from rope_export.core.sizes import Size

PIXELS = "pixel_values"
GRID = "grid_thw"
# With "flash" in its name, an attention function is given all images at once, and where each begins.
BY_MASK = "flash_by_mask"
AXES = {
    GRID: "images",
    "cu_seqlens": "frames_plus_1",
    "cu_window_seqlens": "windows_plus_1",
    "window_index": "merged_patches",
}


@dataclass(frozen=True)
class Patches(Custom):
    """A batch is that many images: every other one transposed, and from 3 on with a clip of two frames."""

    merge: int = 1

    def axis_name(self, name: str, axis: int, found: int | str) -> int | str:
        return AXES.get(name, "patches") if axis == 0 and isinstance(found, str) else found

    def needs(self, name: str, taken: set[str | None], static: bool) -> bool:
        return name == PIXELS or (name == GRID and not static and "position_ids" not in taken)


class Tower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        config = model.config
        self.merge = getattr(model, "spatial_merge_size", None) or getattr(config, "spatial_merge_size", 1)
        layers = getattr(model, "patch_embed", model).modules()
        first = next(layer for layer in layers if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear))
        patch = first.weight[0]
        # Some take each patch unflattened, and some take a clip only frame by frame.
        for self._shape, self._frames in itertools.product(((patch.numel(),), patch.shape), (2, 1)):
            with suppress(Exception), torch.no_grad():  # if none runs, the first real run says why
                self(*map(torch.tensor, self._arrays(Size(4, (2, 2), 3)).values()))
                break
        self.inputs = Patches(self._arrays, grid=True, merge=self.merge)

    def forward(self, pixel_values: Tensor, grid_thw: Tensor, *_: Tensor) -> Any:
        """As the reference: the model works out for itself what a graph is given."""
        return self.model(pixel_values, grid_thw=grid_thw, **self._merge_sizes(grid_thw))

    def laid_out(self, pixel_values: Tensor, grid_thw: Tensor, **layout: Tensor) -> Any:
        from transformers import AttentionInterface

        AttentionInterface.register(BY_MASK, _attend_within_segments)
        for config in (module.config for module in self.model.modules() if hasattr(module, "config")):
            config._attn_implementation_internal = BY_MASK
        longest = {name.replace("cu_", "max_").removesuffix("s"): 0 for name in layout if "seqlens" in name}
        return self.model(pixel_values, grid_thw=grid_thw, **self._merge_sizes(grid_thw), **layout, **longest)

    def _merge_sizes(self, grid: Tensor) -> dict[str, Tensor]:
        takes = "merge_sizes" in inspect.signature(self.model.forward).parameters
        return {"merge_sizes": torch.full(grid.shape[:1], self.merge)} if takes else {}

    def _arrays(self, size: Size) -> Arrays:
        from transformers.exporters.utils import precompute_export_inputs

        assert size.grid is not None
        sides = [-(-side // self.merge) * self.merge for side in size.grid]
        frames = [*[1] * (size.batch - 2), self._frames] if size.batch > 2 else [1] * size.batch
        grid = torch.tensor([[count, *sides[:: (-1) ** index]] for index, count in enumerate(frames)])
        layout = {GRID: grid} | self._merge_sizes(grid)
        precompute_export_inputs(self.model, layout)
        layout.pop("merge_sizes", None)
        tensors = {name: tensor for name, tensor in layout.items() if isinstance(tensor, Tensor)}
        pixels = torch.randn(int(grid.prod(1).sum()), *self._shape)
        arrays = {PIXELS: pixels.numpy()} | {name: tensor.numpy() for name, tensor in tensors.items()}
        return {name: x.astype(np.int64) if x.dtype.kind == "i" else x for name, x in arrays.items()}


def _attend_within_segments(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *_: Any,
    cu_seq_lens_q: Tensor,
    scaling: float,
    **__: Any,
) -> tuple[Tensor, None]:
    segments = (torch.arange(q.shape[2])[:, None] >= cu_seq_lens_q[1:]).sum(-1)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.transpose(2, 3) * scaling
    if not isinstance(cu_seq_lens_q.shape[0], int) or len(cu_seq_lens_q) > 2:
        scores = scores + torch.where(segments[:, None] == segments, 0, torch.finfo(q.dtype).min).to(q.dtype)
    return (scores.softmax(-1) @ v).transpose(1, 2), None
