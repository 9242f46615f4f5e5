"""Works out from a config alone how a vision tower orders its patches, and which layers attend in windows."""

import copy
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import nn

from rope_export.backbones.calling import takes
from rope_export.backbones.vision_towers import GRID, PIXELS, Tower
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Grid
from rope_export.onnx_files.interface.patch_layout import SEVERAL_WINDOWS, PatchLayout
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.upstream.skeleton import Skeleton
from rope_export.sources.variant import Upstream

REMEMBERED_GRIDS = 16


def tower_layouts(upstream: Upstream) -> "TowerLayouts | None":
    """Return the layouts of a tower that takes grid_thw. They are None unless its own code bears them out."""
    if upstream.family.axial is None or upstream.family.axis_count != 2:
        return None
    try:
        with quiet_transformers(), torch.no_grad():
            skeleton = Skeleton(copy.deepcopy(upstream.config))
            if not takes(skeleton.model, GRID):
                return None
            layouts = TowerLayouts(Tower(skeleton.model))
            return layouts if layouts.learn_from(skeleton.fresh_rotaries()[0]) else None
    except Exception:  # A model raises whatever its code does. The file's order then counts as not known.
        return None


class TowerLayouts:
    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self.merge: int = tower.merge
        self._windowed = set[str]()
        self._of_grid = lru_cache(REMEMBERED_GRIDS)(self._make)

    def at(self, step: Step) -> PatchLayout:
        return self._of_grid(step.size.grid or (self.merge, self.merge), step.images)

    def is_windowed(self, layer: str) -> bool:
        return layer in self._windowed

    def learn_from(self, rotary: nn.Module) -> bool:
        """Run the tower to see which layers have windows. Tell whether all get the layout's tables."""
        arrays = self._tower.inputs.make(SEVERAL_WINDOWS)
        layout = self._make(tuple(arrays[GRID][0, 1:].tolist()), images=1)
        given: dict[str, Any] = {}
        with ExitStack() as stack:
            for name, module in self._tower.model.named_modules():
                if type(module).__name__.endswith("Attention"):
                    hook = module.register_forward_pre_hook(
                        lambda _module, _args, kwargs, name=name: given.update({name: kwargs}),
                        with_kwargs=True,
                    )
                    stack.enter_context(hook)
            self._tower(torch.tensor(arrays[PIXELS]), torch.tensor(arrays[GRID]))

        tables = rotary(torch.zeros(1), torch.from_numpy(layout.positions.T))
        for name, arguments in given.items():
            segments = _segments(arguments["cu_seqlens"].numpy())
            if not np.array_equal(segments, layout.images):
                self._windowed.add(name)
            has_segments = np.array_equal(
                segments, layout.windows if self.is_windowed(name) else layout.images
            )
            if not has_segments or not all(map(torch.equal, arguments["position_embeddings"], tables)):
                return False
        return bool(given)

    def _make(self, grid: Grid, images: int) -> PatchLayout:
        height, width = grid
        inputs = self._tower.layout_of(torch.tensor([[1, height // images, width]] * images))
        order = np.arange(len(inputs["position_ids"]))
        if "window_index" in inputs:
            # The windows are put together from whole blocks of merged patches.
            order = order.reshape(-1, self.merge**2)[inputs["window_index"]].ravel()
        positions = inputs["position_ids"][order]
        ends = inputs["cu_seqlens"]
        return PatchLayout(
            inputs, order, positions.T, _segments(ends), _segments(inputs.get("cu_window_seqlens", ends))
        )


def _segments(ends: np.ndarray) -> np.ndarray:
    """Return the number of each patch's segment, given where the segments end."""
    return np.repeat(np.arange(len(ends) - 1), np.diff(ends))
