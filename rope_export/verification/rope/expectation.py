"""What the model's RoPE gives, for the pairs of a site in the file's own order."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rope_export.core.float64 import Angles
from rope_export.core.rope import Rope
from rope_export.core.scenarios import Step
from rope_export.core.schedules import Floats
from rope_export.detect.fitting import Allowance
from rope_export.verification.expected import coordinates

STILL = -1


@dataclass(frozen=True, eq=False)
class Expectation:
    rope: Rope
    allowance: Allowance
    # The model's pair behind each of the file's, or STILL for channels that the model passes through.
    pairs: np.ndarray
    # The rest are differences that were found and told already, so that those behind them can show.
    signs: Floats | float = 1.0
    own_amplitude: float | None = None
    shift: int = 0

    @property
    def axes(self) -> np.ndarray:
        return np.array(self.rope.axes)[self.pairs]

    @property
    def amplitudes(self) -> Floats | float:
        return (
            np.where(self.pairs == STILL, 1.0, self.rope.amplitude)
            if STILL in self.pairs
            else self.rope.amplitude
        )

    def frequencies(self, length: int) -> Floats:
        return np.where(self.pairs == STILL, 0.0, self.rope.schedule.at(length)[self.pairs]) * self.signs

    def coordinates(self, step: Step) -> Floats:
        """`[axes, batch or 1, tokens]`."""
        if step.size.grid and step.positions is None:
            return coordinates(self.rope, step)
        return step.positions_on(self.rope.axis_count).astype(np.float64) + self.shift

    def errors(self, phasors: np.ndarray, coordinates: Floats, frequencies: Floats) -> tuple[Floats, Floats]:
        """With their budgets, each `[batch or 1, tokens, pairs]`. NaN is infinitely wrong."""
        by_axis = np.moveaxis(coordinates, 0, -1)
        angles = Angles(by_axis[..., self.axes] if len(coordinates) > 1 else by_axis, frequencies)
        amplitudes = np.abs(phasors) if self.own_amplitude else self.amplitudes
        radians = angles.radians
        errors = np.hypot(
            phasors.real - amplitudes * np.cos(radians), phasors.imag - amplitudes * np.sin(radians)
        )
        budgets = self.allowance.budget(angles, amplitudes, self.rope)
        return np.nan_to_num(errors, nan=np.inf, copy=False), np.broadcast_to(
            np.nan_to_num(budgets, nan=1.0), errors.shape
        )

    def holds(self, phasors: np.ndarray, coordinates: Floats, frequencies: Floats) -> bool:
        errors, budgets = self.errors(phasors, coordinates, frequencies)
        return bool((errors <= budgets).all())

    def reordered(self, order: np.ndarray, signs: Floats) -> Self:
        return replace(self, pairs=self.pairs[order], signs=signs)
