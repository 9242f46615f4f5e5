"""What a RoPE graph should return, computed in float64 with complex numbers.

It shares no arithmetic with the torch modules.
"""

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.float64 import Angles, angles_of, phasors_of, rotate
from rope_export.core.rope import Rope
from rope_export.core.scenarios import Step, grid_indices
from rope_export.core.schedules import Floats
from rope_export.graphs.plan import Plan


def coordinates(rope: Rope, step: Step) -> Floats:
    """Return each token's position as `[axes, batch or 1, tokens]`.

    Prefix tokens are at 0, where nothing rotates.
    """
    if step.positions is not None:
        return step.positions.astype(np.float64)
    assert step.size.grid is not None
    indices = grid_indices(step.size.grid)
    sides = np.reshape(step.size.grid, (2, 1, 1))
    match rope.grid_scale.mode:
        case "index":
            values = indices * 1.0
        case "area":
            values = indices * rope.grid_scale.side / np.sqrt(sides.prod())
        case mode:
            # The centres of the patches are scaled so that this extent spans -1 to 1.
            extent = {"separate": sides, "min": sides.min(), "max": sides.max()}[mode]
            values = 2 * (indices + 0.5) / extent - 1
    return np.pad(values, ((0, 0), (0, 0), (step.size.prefix, 0)))


def as_table(rope: Rope, per_pair: np.ndarray) -> np.ndarray:
    """Spread a value for each pair into the shape of the `cos` and `sin` outputs."""
    columns = per_pair[..., rope.layout.column_pairs]
    return columns[0] if rope.two_dimensional else columns


def expected_outputs(plan: Plan, feeds: Arrays, angles: Angles, tokens: slice) -> dict[str, Floats]:
    """Return what the graph should return for `tokens`, whose angles are given."""
    phasors = phasors_of(plan.rope, angles)
    if plan.kind == "apply":
        return {f"{name}_rot": rotate(plan.rope.layout, feeds[name][:, :, tokens], phasors) for name in "qk"}
    columns = as_table(plan.rope, phasors)
    return {"cos": columns.real, "sin": columns.imag}


def expected_at_step(plan: Plan, feeds: Arrays, step: Step) -> dict[str, Floats]:
    """Return what the graph should return for all tokens of the step."""
    angles = angles_of(plan.rope, coordinates(plan.rope, step), step.length)
    return expected_outputs(plan, feeds, angles, slice(None))
