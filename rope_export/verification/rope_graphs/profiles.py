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
        self._rows: list[np.ndarray] = []

    def add(self, step: Step, comparison: Comparison) -> None:
        if step.positions is None:
            return
        reach = np.broadcast_to(step.positions.max(axis=0), comparison.shares.shape)
        if self._threshold and step.length > self._threshold:
            # Early tokens only meet the second set of frequencies in an input that is this long.
            reach = np.maximum(reach, self._threshold)
        columns = (reach, comparison.errors, comparison.budgets, comparison.shares)
        self._rows.append(np.stack([column.ravel() for column in columns]))

    def safe_position(self) -> int | None:
        """The largest position tried below the first that failed."""
        if not self._rows:
            return None
        reach, _, _, used = np.concatenate(self._rows, axis=1)
        safe = reach[reach < reach[used > 1].min(initial=math.inf)]
        return int(safe.max()) if safe.size else None

    def points(self) -> list[ProfilePoint]:
        """Two points for each doubling of the position."""
        if not self._rows:
            return []
        reach, errors, budgets, _ = np.concatenate(self._rows, axis=1)
        bins = np.ceil(2 * np.log2(reach + 1))
        return [
            ProfilePoint(int(reach[rows].max()), float(errors[rows].max()), float(budgets[rows].max()))
            for rows in (bins == value for value in np.unique(bins))
        ]


def heatmap(step: Step, comparison: Comparison) -> list[list[float]]:
    """The share of the budget used in each patch, pooled to at most HEATMAP_SIDE cells a side."""
    assert step.size.grid is not None
    used = comparison.shares.max(axis=0)[step.size.prefix :].reshape(step.size.grid)
    for axis, side in enumerate(step.size.grid):
        used = np.maximum.reduceat(used, np.arange(0, side, math.ceil(side / HEATMAP_SIDE)), axis)
    return used.round(3).tolist()
