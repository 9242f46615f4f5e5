"""How a tower that takes all patches as one sequence orders them, and which of them attend to each other."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size

# This grid is several windows high and wide, and ends inside a window.
SEVERAL_WINDOWS = Size(12 * 20, (12, 20))


@dataclass(frozen=True)
class PatchLayout:
    """The layout of one step. Its patches are in the order in which the attention layers get them."""

    # grid_thw and the inputs that follow from it, by name.
    inputs: Arrays
    # `[patches]`: the row of the tower's input that each patch comes from.
    order: np.ndarray
    # `[2, patches]`: the row and the column of each patch, within its image.
    positions: np.ndarray
    # `[patches]`: the number of each patch's image, and that of its window.
    images: np.ndarray
    windows: np.ndarray


class PatchLayouts(Protocol):
    def at(self, step: Step) -> PatchLayout: ...

    def is_windowed(self, layer: str) -> bool:
        """Tell whether the model's attention module of this name attends within windows."""
