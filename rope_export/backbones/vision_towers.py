"""Wraps Qwen2-VL's vision tower and its relatives, which take the patches of all images as one sequence.

They work out positions and windows from grid_thw in Python loops. transformers can do that ahead of the call.
Its results, the layout, are then constants of a graph, or its inputs.
"""

import inspect
import itertools
import math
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
# This names the first axis of each input whose first axis does not count patches.
AXES = {
    GRID: "images",
    "cu_seqlens": "frames_plus_1",
    "cu_window_seqlens": "windows_plus_1",
    "window_index": "merged_patches",
}


@dataclass(frozen=True)
class Patches(Custom):
    """A tower's inputs, whose patches are merged in squares of side `merge`.

    A batch is that many images. Every other one is transposed, and from 3 on, two of them are the frames of
    one clip.
    """

    merge: int = 1

    def axis_name(self, name: str, axis: int, default: int | str) -> int | str:
        if axis == 0 and isinstance(default, str):
            return AXES.get(name, "patches")
        return default

    def needs(self, name: str, taken: set[str | None], static: bool) -> bool:
        if name == GRID:
            # A file may hold the layout as constants, or be given it ready-made.
            return not static and "position_ids" not in taken
        return name == PIXELS


class Tower(nn.Module):
    """Wraps a vision tower, and makes its inputs. `forward` is the reference, and `laid_out` is exported."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        config = model.config
        self.merge = getattr(model, "spatial_merge_size", None) or getattr(config, "spatial_merge_size", 1)
        self._choose_input_form()
        self.inputs = Patches(self._arrays, grid=True, merge=self.merge)

    def _choose_input_form(self) -> None:
        """Find by trial the shape of a patch, and the number of frames of a clip, that the model takes."""
        layers = getattr(self.model, "patch_embed", self.model).modules()
        first = next(layer for layer in layers if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear))
        patch = first.weight[0]

        # Some take each patch unflattened, and some take a clip only frame by frame.
        patch_shapes = ((patch.numel(),), patch.shape)
        for patch_shape, clip_frames in itertools.product(patch_shapes, (2, 1)):
            self._patch_shape = patch_shape
            self._clip_frames = clip_frames
            with suppress(Exception), torch.no_grad():  # if none runs, the first real run says why
                arrays = self._arrays(Size(tokens=4, grid=(2, 2), batch=3))
                self(*map(torch.tensor, arrays.values()))
                return

    def forward(self, pixel_values: Tensor, grid_thw: Tensor, *_: Tensor) -> Any:
        """Run the model as the reference. It works out for itself the layout that a graph is given."""
        return self.model(pixel_values, grid_thw=grid_thw, **self._merge_sizes(grid_thw))

    def laid_out(self, pixel_values: Tensor, grid_thw: Tensor, **layout: Tensor) -> Any:
        """Run the model with a ready-made layout, and with an attention function that exports."""
        from transformers import AttentionInterface

        AttentionInterface.register(BY_MASK, _attend_within_segments)
        for module in self.model.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation_internal = BY_MASK

        # Each cu_seqlens comes with a max_seqlen, which `_attend_within_segments` does not read.
        longest = {name.replace("cu_", "max_").removesuffix("s"): 0 for name in layout if "seqlens" in name}
        return self.model(pixel_values, grid_thw=grid_thw, **self._merge_sizes(grid_thw), **layout, **longest)

    def _merge_sizes(self, grid: Tensor) -> dict[str, Tensor]:
        """Return the argument `merge_sizes` by name, if the model takes it."""
        takes = "merge_sizes" in inspect.signature(self.model.forward).parameters
        return {"merge_sizes": torch.full(grid.shape[:1], self.merge)} if takes else {}

    def _arrays(self, size: Size) -> Arrays:
        """Return random pixels at `size`, with their grid and their layout."""
        grid = self._grid_thw(size)
        patches = int(grid.prod(1).sum())
        return {PIXELS: torch.randn(patches, *self._patch_shape).numpy()} | self.layout_of(grid)

    def layout_of(self, grid: Tensor) -> Arrays:
        """Return grid_thw, and all that the model works out from it."""
        from transformers.exporters.utils import precompute_export_inputs

        layout = {GRID: grid} | self._merge_sizes(grid)
        precompute_export_inputs(self.model, layout)
        layout.pop("merge_sizes", None)
        arrays = {name: value.numpy() for name, value in layout.items() if isinstance(value, Tensor)}
        return {name: x.astype(np.int64) if x.dtype.kind == "i" else x for name, x in arrays.items()}

    def _grid_thw(self, size: Size) -> Tensor:
        """Return a row of frames, height and width for each image of a batch, as `Patches` describes it."""
        assert size.grid is not None
        height, width = (math.ceil(side / self.merge) * self.merge for side in size.grid)
        frame_counts = [1] * size.batch
        if size.batch > 2:
            # The clip takes the place of two images.
            frame_counts[-2:] = [self._clip_frames]

        rows = []
        for index, frames in enumerate(frame_counts):
            is_transposed = index % 2 == 1
            rows.append([frames, width, height] if is_transposed else [frames, height, width])
        return torch.tensor(rows)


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
    """Compute attention in which a patch sees only its own image or window, by means of a mask."""
    segments = (torch.arange(q.shape[2])[:, None] >= cu_seq_lens_q[1:]).sum(-1)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.transpose(2, 3) * scaling

    is_one_segment = isinstance(cu_seq_lens_q.shape[0], int) and len(cu_seq_lens_q) <= 2
    if not is_one_segment:
        same_segment = segments[:, None] == segments
        scores = scores + torch.where(same_segment, 0, torch.finfo(q.dtype).min).to(q.dtype)
    return (scores.softmax(-1) @ v).transpose(1, 2), None
