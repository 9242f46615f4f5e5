"""Judges a whole model's outputs against the spread that rounding alone gives them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rope_export.core.dtypes import roundoff
from rope_export.core.margins import Margin, shares, worst_element

# Two runs differ by the noise of both.
NOISE_MULTIPLE = 6
# One draw of noise may be a small one, so the spread is the largest of these.
DRAWS = 4
FINAL_ROUNDINGS = 4
# From here on a value is taken for a mask's fill, which must not widen the budget of the others.
SENTINEL = 1e4
# Boxes in pixels must not hide the scores beside them. One channel's noise is a rougher estimate.
CHANNEL_SLACK = 4
MIN_ROWS = 8
MAX_CHANNEL_RATIO = 1024


@dataclass(frozen=True)
class Expected:
    """One output, and the unit roundoff of the arithmetic behind it."""

    against: str
    name: str
    values: np.ndarray
    unit: float
    # `[batch, tokens]`: which tokens count, if not all. What a model returns for padding is its own affair.
    counted: np.ndarray | None = None
    # Not where a quantizer rounds, whose step is the same for all channels.
    by_channel: bool = True

    def margin(self, actual: np.ndarray, noise: Iterable[np.ndarray]) -> Margin:
        """`noise` gives what each draw changes in the output. It is read only until the margin passes."""
        errors = self._counted(self._difference(actual))
        spread = np.zeros((), np.float32)
        margin = Margin(self.against, share=0.0, where=self.name)
        if not errors.size:
            return margin
        if actual.dtype.kind in "iub":
            return self._worst(errors, np.zeros((), np.float32))
        sizes = np.nan_to_num(np.abs(self.values.astype(np.float32)), posinf=0)
        rounding = FINAL_ROUNDINGS * max(self.unit, roundoff(actual.dtype))
        rows = tuple(range(errors.ndim - 1))
        largest = sizes.max(rows, initial=0, where=sizes < SENTINEL)
        # A channel that is cut off at 0 can show no noise where the file has some.
        has_own_budget = (
            sizes.all(rows) & (sizes.size >= MIN_ROWS * largest.size) if rows and self.by_channel else False
        )
        for change in noise:
            change = self._counted(np.abs(change + np.zeros_like(errors, np.float32)))
            spread = np.maximum(spread, change.max(rows, initial=0, where=np.isfinite(change)))
            shared = rounding * largest.max() + NOISE_MULTIPLE * spread.max()
            own = CHANNEL_SLACK * (rounding * largest + NOISE_MULTIPLE * spread)
            budgets = np.where(has_own_budget, np.clip(own, shared / MAX_CHANNEL_RATIO, shared), shared)
            if (margin := self._worst(errors, np.maximum(budgets, rounding * sizes))).passed:
                break
        return margin

    def powers(self, actual: np.ndarray) -> np.ndarray:
        """Of the signal and of the noise."""
        parts = (
            self._counted(array)
            for array in (np.abs(self.values.astype(np.float32)), self._difference(actual))
        )
        is_signal = np.abs(self.values) < SENTINEL
        return np.array([np.square(part, dtype=np.float64).sum(where=is_signal) for part in parts])

    def _worst(self, errors: np.ndarray, budgets: np.ndarray) -> Margin:
        errors, budgets = np.atleast_1d(errors, np.broadcast_to(budgets, errors.shape))
        return worst_element(self.against, self.name, errors, budgets, shares(errors, budgets))

    def _difference(self, actual: np.ndarray) -> np.ndarray:
        """NaN is infinitely wrong."""
        wide = np.float64 if actual.dtype.kind in "iu" else np.float32
        with np.errstate(invalid="ignore"):
            errors = np.asarray(
                np.abs(actual.astype(wide, copy=False) - self.values.astype(wide, copy=False))
            )
        if not np.isfinite(errors).all():
            errors[actual == self.values] = 0
            errors[np.isnan(errors)] = np.inf
        return errors

    def _counted(self, errors: np.ndarray) -> np.ndarray:
        counted = self.counted
        if counted is not None and errors.ndim == 2 and counted.shape == (len(errors), 1):
            errors[~counted[:, 0]] = 0
        elif counted is not None and errors.ndim > 2 and errors.shape[:2] == counted.shape:
            errors[~counted] = 0
        return errors


def decibels(signal: float, noise: float) -> float:
    """Return the ratio of two powers."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(10 * np.log10(np.float64(signal) / noise))
