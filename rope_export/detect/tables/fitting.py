"""Measures each pair's axis and frequency, from its phasors (cos + i sin) at known positions."""

from dataclasses import dataclass

import numpy as np

from rope_export.core.dtypes import FP32
from rope_export.core.float64 import SIN_COS_ROUNDINGS, Angles, angle_roundings
from rope_export.core.rope import Rope
from rope_export.core.schedules import Floats

# Each estimate is refined over a distance this many times longer, so that whole turns are never in doubt.
GROWTH = 4
# A fit has the errors of the two phasors that it rests on, beside those of the one that it is held to.
FIT_ERRORS = 3
# The amplitude is measured, and the axes are ranked, on this many tokens.
RANKED_TOKENS = 256
# The relative error of a frequency that is read from a table in fp32.
FINE = 1e-4


@dataclass(frozen=True)
class Allowance:
    """What the storage of a file's tables costs a phasor: relative to the amplitude, and absolute."""

    relative: float = 0.0
    absolute: float = 0.0

    def floor(self, amplitude: float | Floats) -> float | Floats:
        """Return the error that a phasor may have even if its angle is exact."""
        return amplitude * (self.relative + (SIN_COS_ROUNDINGS + 1) * FP32.roundoff) + self.absolute

    def budget(self, angles: Angles, amplitude: float | Floats, rope: Rope | None = None) -> Floats:
        """Return the error that a phasor may have, with that of angles which are computed in fp32."""
        return amplitude * FP32.roundoff * angle_roundings(angles, rope) + self.floor(amplitude)


@dataclass(frozen=True, eq=False)
class Fit:
    """The measured frequency of each pair, and the axis of the positions that it follows."""

    axes: np.ndarray
    frequencies: Floats
    amplitude: float
    # The distance over which each frequency was measured.
    spans: Floats
    allowance: Allowance

    @property
    def uncertainty(self) -> Floats:
        """How far off each frequency may be."""
        budget = self.allowance.budget(Angles(self.spans, self.frequencies), self.amplitude)
        angle_error = FIT_ERRORS * budget / self.amplitude
        return angle_error / self.spans

    def explains(self, coordinates: Floats, phasors: np.ndarray) -> np.ndarray:
        """Tell, for each token, whether the fit gives its phasors.

        `coordinates` is `[axes, tokens]`, and `phasors` is `[tokens, pairs]`.
        """
        positions = coordinates.T[:, self.axes]
        errors = np.abs(phasors - self.amplitude * np.exp(1j * positions * self.frequencies))
        budgets = self.amplitude * self.uncertainty * np.abs(positions)
        return (errors <= budgets + FIT_ERRORS * self.allowance.floor(self.amplitude)).all(axis=-1)

    def agrees_with(self, frequencies: Floats, slack: float | Floats = 0.0) -> bool:
        return bool((np.abs(self.frequencies - frequencies) <= self.uncertainty + slack).all())


def fit(
    coordinates: Floats, phasors: np.ndarray, allowance: Allowance, usual_axes: np.ndarray | None = None
) -> Fit | None:
    """Return the best fit, or None without two distinct positions and finite, non-zero phasors.

    Args:
        coordinates: The positions, `[axes, tokens]`.
        phasors: cos + i sin, `[tokens, pairs]`.
        allowance: What the storage of the tables costs.
        usual_axes: The axis that each pair gets where several would do. The default is the first.
    """
    amplitude = float(np.median(np.abs(phasors[:RANKED_TOKENS])))
    if not np.ptp(coordinates, axis=1).any() or not np.isfinite(phasors).all() or not amplitude > 0:
        return None

    # Every pair is measured along every axis, which gives `[axes, pairs]` frequencies.
    measurements = [_frequencies_along(positions, phasors) for positions in coordinates]
    frequencies = np.array([axis_frequencies for axis_frequencies, _ in measurements])
    spans = np.array([span for _, span in measurements])

    # Once it is turned back along the right axis, a pair has the same phasor at every token.
    tokens = np.linspace(0, len(phasors) - 1, min(len(phasors), RANKED_TOKENS)).astype(int)
    turned_back = phasors[tokens] * np.exp(-1j * coordinates[:, tokens, None] * frequencies[:, None])
    residuals = np.abs(turned_back - turned_back[:, :1]).max(axis=1)

    pairs = np.arange(phasors.shape[1])
    usual = np.zeros_like(pairs) if usual_axes is None else usual_axes
    good_enough = 2 * residuals.min(axis=0) + FIT_ERRORS * allowance.floor(amplitude)
    axes = np.where(residuals[usual, pairs] <= good_enough, usual, residuals.argmin(axis=0))
    return Fit(axes, frequencies[axes, pairs], amplitude, spans[axes], allowance)


def _frequencies_along(positions: Floats, phasors: np.ndarray) -> tuple[Floats, float]:
    """Return each pair's frequency along one axis, and the distance over which it was measured."""
    distinct, tokens = np.unique(positions, return_index=True)
    distances = distinct - distinct[0]
    frequencies = np.zeros(phasors.shape[1])
    index = 0
    while index < len(distinct) - 1:
        furthest_safe = int(np.searchsorted(distances, GROWTH * distances[index], "right")) - 1
        index = max(index + 1, furthest_safe)
        turn = phasors[tokens[index]].astype(np.complex128) * np.conj(phasors[tokens[0]])
        unexplained = np.angle(turn * np.exp(-1j * frequencies * distances[index]))
        frequencies += unexplained / distances[index]
    return frequencies, distances[-1] or 1.0


def theta_of(frequencies: Floats, tolerance: float = FINE) -> float | None:
    """Return the base, if the distinct frequencies form a geometric series."""
    logs = np.sort(np.log(np.abs(frequencies[frequencies != 0])))
    distinct = logs[np.diff(logs, prepend=-np.inf) > 10 * tolerance]
    steps = np.diff(distinct)
    if not steps.size or np.ptp(steps) > 4 * tolerance:
        return None

    theta = np.exp(steps.mean() * len(distinct))
    digits = 5 if tolerance <= FINE else 3
    return float(f"{theta:.{digits}g}")
