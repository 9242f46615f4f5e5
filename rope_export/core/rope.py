"""A RoPE as an immutable value:

    angle[token, pair] = position[token, axes[pair]] * frequency[pair]

Each pair of channels is rotated by its angle and scaled by the amplitude.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rope_export.core.dtypes import Dims
from rope_export.core.layouts import Layout
from rope_export.core.schedules import Schedule

Kind = Literal["sequence", "mrope", "axial", "grid"]
AXIS_COUNTS: dict[Kind, int] = {"sequence": 1, "mrope": 3, "axial": 2, "grid": 2}
# The axes of `position_ids`. A RoPE of the kind "grid" takes none.
POSITION_DIMS: dict[Kind, Dims] = {
    "sequence": ("batch", "tokens"),
    "mrope": (3, "batch", "tokens"),
    "axial": ("tokens", 2),
}


@dataclass(frozen=True)
class GridScale:
    """How index i along one side of an H x W grid becomes a position.

    index               i
    area                i * side / sqrt(H * W)
    separate, min, max  2 (i + 1/2) / d - 1, where d is that side, the shorter or the longer
    """

    mode: Literal["index", "area", "separate", "min", "max"] = "index"
    side: float = 1.0


@dataclass(frozen=True)
class Rope:
    """Everything that decides how a model rotates q and k."""

    kind: Kind
    schedule: Schedule
    # For each pair, the axis of the positions that drives it.
    axes: tuple[int, ...]
    layout: Layout
    amplitude: float = 1.0
    grid_scale: GridScale = GridScale()
    # The positions that the model is meant for, or 0 if it does not say.
    context: int = 0

    def __post_init__(self) -> None:
        frequencies = self.schedule.at(1)
        if not len(frequencies) == len(self.axes) == self.layout.pairs:
            raise ValueError("A RoPE needs one frequency and one axis for each pair")
        if not np.isfinite([*frequencies, self.amplitude]).all():
            raise ValueError("Frequencies and amplitude must be finite")
        if not set(self.axes) <= set(range(self.axis_count)):
            raise ValueError(f"A {self.kind} RoPE has {self.axis_count} axes, not {set(self.axes)}")

    @property
    def axis_count(self) -> int:
        return AXIS_COUNTS[self.kind]

    @property
    def two_dimensional(self) -> bool:
        return self.axis_count == 2

    @property
    def integer_positions(self) -> bool:
        return self.grid_scale.mode == "index"
