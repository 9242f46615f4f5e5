"""Judges a whole model's outputs against the spread that rounding alone gives them.

An element's *budget* is the error that it may have. A *draw* is one run of the reference with rounding noise
added, and the *spread* is the largest change that the draws make. A *channel* is an index of the last axis.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rope_export.core.dtypes import roundoff
from rope_export.core.margins import Margin, shares, worst_element

# Two runs differ by the noise of both.
NOISE_MULTIPLE = 6
# One draw of noise may be a small one, so the spread is the largest of this many.
DRAWS = 4
# An output may be off by this many roundings, even if the draws show no noise.
FINAL_ROUNDINGS = 4
# From here on a value is taken for a mask's fill, which must not widen the budget of the others.
SENTINEL = 1e4
# Boxes in pixels must not hide the scores beside them. One channel's noise is a rougher estimate.
CHANNEL_SLACK = 4
# A channel needs this many values to get a budget of its own.
MIN_ROWS = 8
# A channel's own budget is at most this many times tighter than the shared one.
MAX_CHANNEL_RATIO = 1024


@dataclass(frozen=True)
class Expected:
    """The expected values of one output, and the unit roundoff of the arithmetic behind them."""

    # The reference's name, as messages give it.
    against: str
    name: str
    values: np.ndarray
    unit: float
    # `[batch, tokens]`: which tokens count, if not all. What a model returns for padding is its own affair.
    counted: np.ndarray | None = None
    # Whether a channel may get a budget of its own. A quantizer's step is the same for all, so it gets none.
    by_channel: bool = True

    def margin(self, actual: np.ndarray, noise: Iterable[np.ndarray]) -> Margin:
        """Return the element of `actual` that uses the largest share of its budget.

        Args:
            actual: The file's output. Integers and booleans must match exactly.
            noise: What each draw changes in the output. It is read only until the margin passes.
        """
        errors = self._zero_padding(self._errors(actual))
        margin = Margin(self.against, share=0.0, where=self.name)
        if not errors.size:
            return margin
        if actual.dtype.kind in "iub":
            return self._worst(errors, np.zeros((), np.float32))

        magnitudes = np.nan_to_num(np.abs(self.values.astype(np.float32)), posinf=0)
        rounding = FINAL_ROUNDINGS * max(self.unit, roundoff(actual.dtype))
        row_axes = tuple(range(errors.ndim - 1))
        channel_peaks = magnitudes.max(row_axes, initial=0, where=magnitudes < SENTINEL)

        has_own_budget: np.ndarray | np.bool_ | bool = False
        if row_axes and self.by_channel:
            has_enough_rows = magnitudes.size >= MIN_ROWS * channel_peaks.size
            # A channel that is cut off at 0 can show no noise where the file has some.
            is_never_zero = magnitudes.all(row_axes)
            has_own_budget = is_never_zero & has_enough_rows

        spread = np.zeros((), np.float32)
        for change in noise:
            # Adding zeros broadcasts a scalar change to the output's shape.
            change = self._zero_padding(np.abs(change + np.zeros_like(errors, np.float32)))
            spread = np.maximum(spread, change.max(row_axes, initial=0, where=np.isfinite(change)))

            shared_budget = rounding * channel_peaks.max() + NOISE_MULTIPLE * spread.max()
            channel_budgets = CHANNEL_SLACK * (rounding * channel_peaks + NOISE_MULTIPLE * spread)
            channel_budgets = np.clip(channel_budgets, shared_budget / MAX_CHANNEL_RATIO, shared_budget)
            budgets = np.where(has_own_budget, channel_budgets, shared_budget)

            margin = self._worst(errors, np.maximum(budgets, rounding * magnitudes))
            if margin.passed:
                break
        return margin

    def powers(self, actual: np.ndarray) -> np.ndarray:
        """Return two sums of squares: that of the expected values, and that of the errors of `actual`."""
        signal = self._zero_padding(np.abs(self.values.astype(np.float32)))
        noise = self._zero_padding(self._errors(actual))
        is_signal = np.abs(self.values) < SENTINEL
        return np.array([np.square(part, dtype=np.float64).sum(where=is_signal) for part in (signal, noise)])

    def _worst(self, errors: np.ndarray, budgets: np.ndarray) -> Margin:
        errors, budgets = np.atleast_1d(errors, np.broadcast_to(budgets, errors.shape))
        return worst_element(self.against, self.name, errors, budgets, shares(errors, budgets))

    def _errors(self, actual: np.ndarray) -> np.ndarray:
        """Return each element's absolute error. Equal infinities have none, and NaN is infinitely wrong."""
        wide_type = np.float64 if actual.dtype.kind in "iu" else np.float32
        with np.errstate(invalid="ignore"):
            difference = actual.astype(wide_type, copy=False) - self.values.astype(wide_type, copy=False)
            errors = np.asarray(np.abs(difference))
        if not np.isfinite(errors).all():
            errors[actual == self.values] = 0
            errors[np.isnan(errors)] = np.inf
        return errors

    def _zero_padding(self, array: np.ndarray) -> np.ndarray:
        """Set the tokens that do not count to 0, in place, and return the array."""
        counted = self.counted
        if counted is None:
            return array
        if array.ndim == 2 and counted.shape == (len(array), 1):
            # The output is that of one token, and has no axis for it.
            array[~counted[:, 0]] = 0
        elif array.ndim > 2 and array.shape[:2] == counted.shape:
            array[~counted] = 0
        return array


def decibels(signal: float, noise: float) -> float:
    """Return the ratio of two powers, in dB."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(10 * np.log10(np.float64(signal) / noise))
