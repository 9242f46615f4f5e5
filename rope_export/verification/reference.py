"""The algebra in float64, with complex numbers. It shares no arithmetic with the torch modules."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rope_export.graphs.plan import Plan
from rope_export.runtimes.session import Arrays
from rope_export.variants.layouts import Layout
from rope_export.variants.rope import Rope
from rope_export.variants.schedules import Floats
from rope_export.verification.cases import Case, grid_indices


@dataclass(frozen=True)
class Angles:
    """Each array is `[batch or 1, tokens, pairs]`, or broadcasts to that."""

    positions: Floats
    frequencies: Floats

    @property
    def radians(self) -> Floats:
        return self.positions * self.frequencies


def coordinates(rope: Rope, case: Case) -> Floats:
    """`[axes, batch or 1, tokens]`. Prefix tokens are at 0, where nothing rotates."""
    if case.positions is not None:
        return case.positions.astype(np.float64)
    assert case.size.grid is not None
    indices, sides = grid_indices(case.size.grid), np.reshape(case.size.grid, (2, 1, 1))
    match rope.grid_scale.mode:
        case "index":
            values = indices * 1.0
        case "area":
            values = indices * rope.grid_scale.side / np.sqrt(sides.prod())
        case mode:
            values = (
                2 * (indices + 0.5) / {"separate": sides, "min": sides.min(), "max": sides.max()}[mode] - 1
            )
    return np.pad(values, ((0, 0), (0, 0), (case.size.prefix, 0)))


def angles_of(rope: Rope, coordinates: Floats, length: int) -> Angles:
    return Angles(np.moveaxis(coordinates, 0, -1)[..., rope.axes], rope.schedule.at(length))


def phasors_of(rope: Rope, angles: Angles) -> NDArray[np.complex128]:
    return rope.amplitude * np.exp(1j * angles.radians)


def rotate(layout: Layout, x: np.ndarray, phasors: NDArray[np.complex128]) -> Floats:
    """`x` is `[batch, heads, tokens, head_dim]`."""
    result = x.astype(np.float64)
    turned = (result[..., layout.read[0]] + 1j * result[..., layout.read[1]]) * phasors[:, None]
    result[..., layout.write[0]], result[..., layout.write[1]] = turned.real, turned.imag
    return result


def as_table(rope: Rope, per_pair: np.ndarray) -> np.ndarray:
    """From a value for each pair to the shape of the `cos` and `sin` outputs."""
    columns = per_pair[..., rope.layout.column_pairs]
    return columns[0] if rope.two_dimensional else columns


def expected_outputs(plan: Plan, feeds: Arrays, angles: Angles, tokens: slice) -> dict[str, Floats]:
    """What the graph should return for `tokens`, whose angles are given."""
    phasors = phasors_of(plan.rope, angles)
    if plan.kind == "apply":
        return {f"{name}_rot": rotate(plan.rope.layout, feeds[name][:, :, tokens], phasors) for name in "qk"}
    columns = as_table(plan.rope, phasors)
    return {"cos": columns.real, "sin": columns.imag}
