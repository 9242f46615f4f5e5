"""What a sweep shows beyond pass and fail: error against position, error over a grid, the safe range."""

import math

import numpy as np

from rope_export.core.scenarios import Step
from rope_export.verdict.results import ProfilePoint
from rope_export.verification.rope_graphs.comparison import Comparison

HEATMAP_SIDE = 32


class PositionProfile:
    """The worst error at each position that was tried."""

    def __init__(self, threshold: int | None) -> None:
        self._threshold = threshold
        # Each step adds `[4, tokens]`: the position, error, budget and share of budget of each token.
        self._samples: list[np.ndarray] = []

    def add(self, step: Step, comparison: Comparison) -> None:
        if step.positions is None:
            return
        positions = np.broadcast_to(step.positions.max(axis=0), comparison.shares.shape)
        if self._threshold and step.length > self._threshold:
            # Early tokens only meet the second set of frequencies in an input that is this long.
            positions = np.maximum(positions, self._threshold)
        fields = (positions, comparison.errors, comparison.budgets, comparison.shares)
        self._samples.append(np.stack([field.ravel() for field in fields]))

    def safe_position(self) -> int | None:
        """Return the largest position tried below the first that failed."""
        if not self._samples:
            return None
        positions, _, _, used = np.concatenate(self._samples, axis=1)
        first_failed = positions[used > 1].min(initial=math.inf)
        safe = positions[positions < first_failed]
        return int(safe.max()) if safe.size else None

    def points(self) -> list[ProfilePoint]:
        """Return the worst error and budget at two points for each doubling of the position."""
        if not self._samples:
            return []
        positions, errors, budgets, _ = np.concatenate(self._samples, axis=1)
        bins = np.ceil(2 * np.log2(positions + 1))

        points = []
        for number in np.unique(bins):
            in_bin = bins == number
            position = int(positions[in_bin].max())
            points.append(ProfilePoint(position, float(errors[in_bin].max()), float(budgets[in_bin].max())))
        return points


def heatmap(step: Step, comparison: Comparison) -> list[list[float]]:
    """Return the share of the budget used in each patch, pooled to at most HEATMAP_SIDE cells a side."""
    assert step.size.grid is not None
    used = comparison.shares.max(axis=0)[step.size.prefix :].reshape(step.size.grid)
    for axis, side in enumerate(step.size.grid):
        cell_starts = np.arange(0, side, math.ceil(side / HEATMAP_SIDE))
        used = np.maximum.reduceat(used, cell_starts, axis)
    return used.round(3).tolist()
