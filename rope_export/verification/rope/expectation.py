"""The cos and sin that the model's RoPE gives, with the pairs of channels in the file's own order.

A phasor is cos + i sin. A budget is the largest error that honest rounding explains.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rope_export.core.float64 import Angles
from rope_export.core.rope import Rope
from rope_export.core.scenarios import Step
from rope_export.core.schedules import Floats
from rope_export.detect.tables.fitting import Allowance
from rope_export.verification.rope_graphs.expected import coordinates

# This index stands for a pair of channels that the model passes through unrotated.
STILL = -1
# An entry is a stray if it is this many times further from an honest one than its storage explains.
STRAY = 8
# Strays can be picked out of this many rows, if this share of them is honest in the same way.
FEWEST_ROWS = 64
HONEST_SHARE = 0.9
# About this many rows give the proportion between the file's angles and the exact ones.
RATIO_ROWS = 16


@dataclass(frozen=True, eq=False)
class Expectation:
    """What a file's tables should hold, and how far from that they may be."""

    rope: Rope
    allowance: Allowance
    # The model's pair behind each of the file's, or STILL for channels that the model passes through.
    pairs: np.ndarray
    # The rest are differences that were found and reported already, so that those behind them can show.
    signs: Floats | float = 1.0
    file_amplitude: float | None = None
    shift: int = 0

    @property
    def axes(self) -> np.ndarray:
        """The axis of the position that each pair turns by."""
        return np.array(self.rope.axes)[self.pairs]

    @property
    def amplitudes(self) -> Floats | float:
        if STILL in self.pairs:
            return np.where(self.pairs == STILL, 1.0, self.rope.amplitude)
        return self.rope.amplitude

    def frequencies(self, length: int) -> Floats:
        """Return each pair's frequency in a sequence of this length."""
        return np.where(self.pairs == STILL, 0.0, self.rope.schedule.at(length)[self.pairs]) * self.signs

    def coordinates(self, step: Step) -> Floats:
        """Return the positions of the step's tokens, as `[axes, batch or 1, tokens]`."""
        if step.size.grid and step.positions is None:
            return coordinates(self.rope, step)
        return step.positions_on(self.rope.axis_count).astype(np.float64) + self.shift

    def errors(self, phasors: np.ndarray, coordinates: Floats, frequencies: Floats) -> tuple[Floats, Floats]:
        """Return the phasors' errors and their budgets, each `[batch or 1, tokens, pairs]`.

        NaN is infinitely wrong.
        """
        by_axis = np.moveaxis(coordinates, 0, -1)
        angles = Angles(by_axis[..., self.axes] if len(coordinates) > 1 else by_axis, frequencies)
        amplitudes = np.abs(phasors) if self.file_amplitude else self.amplitudes
        radians = angles.radians
        cos = np.cos(radians)
        sin = np.sin(radians)

        errors = np.hypot(phasors.real - amplitudes * cos, phasors.imag - amplitudes * sin)
        errors = np.nan_to_num(errors, nan=np.inf, copy=False)
        budgets = np.nan_to_num(self.allowance.budget(angles, amplitudes, self.rope), nan=1.0)
        budgets = np.broadcast_to(budgets, errors.shape)

        floor = self.allowance.floor(amplitudes)
        # The budget for the rounding of an angle must not hide an entry that no such rounding gives.
        if (errors > STRAY * floor).any() and (errors <= budgets).all():
            turned_back = phasors * (cos - 1j * sin) / amplitudes
            budgets = np.where(_strays(turned_back, radians, floor / amplitudes), STRAY * floor, budgets)
        return errors, budgets

    def holds(self, phasors: np.ndarray, coordinates: Floats, frequencies: Floats) -> bool:
        """Tell whether every phasor is within its budget."""
        errors, budgets = self.errors(phasors, coordinates, frequencies)
        return bool((errors <= budgets).all())

    def reordered(self, order: np.ndarray, signs: Floats) -> Self:
        return replace(self, pairs=self.pairs[order], signs=signs)


def _strays(turned_back: np.ndarray, radians: Floats, floor: float | Floats) -> np.ndarray:
    """Find the entries that are no cos and sin of a rounded angle. `turned_back` is 1 where one is exact.

    Any angle gives an entry of length 1. And in a pair's column, the angles are either all numbers of fp32,
    or all in one proportion to the exact ones.
    """
    strays = np.abs(np.abs(turned_back) - 1) > STRAY * floor
    if turned_back.shape[1] < FEWEST_ROWS:
        return strays

    shifts = np.angle(turned_back)
    file_angles = radians + shifts
    distances_from_fp32 = np.abs(file_angles - file_angles.astype(np.float32))

    stride = turned_back.shape[1] // RATIO_ROWS
    relative_shifts = shifts / np.where(radians, radians, 1)
    ratios = np.median(relative_shifts[:, ::stride], axis=1)
    distances_from_proportion = np.abs(shifts - ratios[:, None] * radians)

    for distances in (distances_from_fp32, distances_from_proportion):
        column_has_this_form = (distances <= floor).mean(axis=1, keepdims=True) >= HONEST_SHARE
        strays |= column_has_this_form & (distances > STRAY * floor)
    return strays
