"""Each pair's axis and frequency, from its cos and sin at known positions."""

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
RANKED_TOKENS = 256


@dataclass(frozen=True)
class Allowance:
    """What the storage of a file's tables costs a phasor: relative to the amplitude, and absolute."""

    relative: float = 0.0
    absolute: float = 0.0

    def floor(self, amplitude: float | Floats) -> float | Floats:
        return amplitude * (self.relative + (SIN_COS_ROUNDINGS + 1) * FP32.roundoff) + self.absolute

    def budget(self, angles: Angles, amplitude: float | Floats, rope: Rope | None = None) -> Floats:
        """With that of honest fp32 angles."""
        return amplitude * FP32.roundoff * angle_roundings(angles, rope) + self.floor(amplitude)


@dataclass(frozen=True, eq=False)
class Fit:
    axes: np.ndarray
    frequencies: Floats
    amplitude: float
    # The distance over which each frequency was measured.
    spans: Floats
    allowance: Allowance

    @property
    def uncertainty(self) -> Floats:
        return (
            FIT_ERRORS
            * self.allowance.budget(Angles(self.spans, self.frequencies), self.amplitude)
            / self.amplitude
            / self.spans
        )

    def explains(self, coordinates: Floats, phasors: np.ndarray) -> np.ndarray:
        """For each token. `coordinates` is `[axes, tokens]`, and `phasors` is `[tokens, pairs]`."""
        positions = coordinates.T[:, self.axes]
        errors = np.abs(phasors - self.amplitude * np.exp(1j * positions * self.frequencies))
        budgets = self.amplitude * self.uncertainty * np.abs(positions)
        return (errors <= budgets + FIT_ERRORS * self.allowance.floor(self.amplitude)).all(axis=-1)

    def agrees_with(self, frequencies: Floats, slack: float | Floats = 0.0) -> bool:
        return bool((np.abs(self.frequencies - frequencies) <= self.uncertainty + slack).all())


def fit(
    coordinates: Floats, phasors: np.ndarray, allowance: Allowance, usual_axes: np.ndarray | None = None
) -> Fit | None:
    """None without two positions. Where several axes would do, a pair gets its usual one, or the first."""
    amplitude = float(np.median(np.abs(phasors[:RANKED_TOKENS])))
    if not np.ptp(coordinates, axis=1).any() or not np.isfinite(phasors).all() or not amplitude > 0:
        return None
    frequencies, spans = map(
        np.array, zip(*(_along(positions, phasors) for positions in coordinates), strict=True)
    )
    some = np.linspace(0, len(phasors) - 1, min(len(phasors), RANKED_TOKENS)).astype(int)
    turned_back = phasors[some] * np.exp(-1j * coordinates[:, some, None] * frequencies[:, None])
    residuals = np.abs(turned_back - turned_back[:, :1]).max(axis=1)
    pairs = np.arange(phasors.shape[1])
    usual = np.zeros_like(pairs) if usual_axes is None else usual_axes
    serves = residuals[usual, pairs] <= 2 * residuals.min(axis=0) + FIT_ERRORS * allowance.floor(amplitude)
    axes = np.where(serves, usual, residuals.argmin(axis=0))
    return Fit(axes, frequencies[axes, pairs], amplitude, spans[axes], allowance)


def _along(positions: Floats, phasors: np.ndarray) -> tuple[Floats, float]:
    distinct, tokens = np.unique(positions, return_index=True)
    distances = distinct - distinct[0]
    frequencies = np.zeros(phasors.shape[1])
    at = 0
    while at < len(distinct) - 1:
        at = max(at + 1, int(np.searchsorted(distances, GROWTH * distances[at], "right")) - 1)
        turn = phasors[tokens[at]].astype(np.complex128) * np.conj(phasors[tokens[0]])
        frequencies += np.angle(turn * np.exp(-1j * frequencies * distances[at])) / distances[at]
    return frequencies, distances[-1] or 1.0


def theta_of(frequencies: Floats, tolerance: float = 1e-4) -> float | None:
    """The base, if the distinct frequencies form a geometric ladder."""
    logs = np.sort(np.log(np.abs(frequencies[frequencies != 0])))
    logs = logs[np.diff(logs, prepend=-np.inf) > 10 * tolerance]
    steps = np.diff(logs)
    if not steps.size or np.ptp(steps) > 4 * tolerance:
        return None
    return float(f"{np.exp(steps.mean() * len(logs)):.{5 if tolerance <= 1e-4 else 3}g}")
