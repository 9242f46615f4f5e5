"""How a tower that takes all patches as one sequence orders them, and which of them attend to each other."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.scenarios import Step


@dataclass(frozen=True)
class PatchLayout:
    """The layout of one step. Its patches are in the order in which the attention layers get them."""

    # grid_thw and the inputs that follow from it, by name.
    inputs: Arrays
    # `[2, patches]`: the row and the column of each patch, within its image.
    positions: np.ndarray
    # `[patches]`: the number of each patch's image, and that of its window.
    images: np.ndarray
    windows: np.ndarray


class PatchLayouts(Protocol):
    def at(self, step: Step) -> PatchLayout: ...

    def is_windowed(self, layer: str) -> bool:
        """Tell whether the model's attention module of this name attends within windows."""
