"""Frequency schedules, in float64: radians per unit of position, one for each pair.

A schedule's `at(length)` gives the frequencies for a sequence of that length. They change only past its
`threshold`, if it has one.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Fixed:
    """The same frequencies at every length."""

    frequencies: tuple[float, ...]
    # YaRN and Llama 3 blend in a ladder this many times faster, which magnifies upstream's fp32 error.
    blend_factor: float = 1.0
    threshold: ClassVar[None] = None

    def at(self, length: int) -> Floats:
        return np.array(self.frequencies)


@dataclass(frozen=True)
class Switched:
    """LongRoPE: a second set of frequencies once the length passes the threshold."""

    frequencies: tuple[float, ...]
    long_frequencies: tuple[float, ...]
    threshold: int

    def at(self, length: int) -> Floats:
        return np.array(self.long_frequencies if length > self.threshold else self.frequencies)


@dataclass(frozen=True)
class Dynamic:
    """Dynamic NTK: theta grows with the length once that passes the threshold."""

    theta: float
    pairs: int
    factor: float
    threshold: int

    def at(self, length: int) -> Floats:
        growth = self.factor * max(length, self.threshold) / self.threshold - self.factor + 1
        return ladder(self.theta * growth ** (self.pairs / (self.pairs - 1)), self.pairs)


Schedule = Fixed | Switched | Dynamic


def frozen(values: Floats) -> tuple[float, ...]:
    return tuple(values.tolist())


def ladder(theta: float, pairs: int) -> Floats:
    """Return plain RoPE's frequencies, which fall in equal ratios from 1 towards 1 / theta."""
    return theta ** (-np.arange(pairs) / pairs)


def yarn(
    theta: float, pairs: int, factor: float, original: int, beta_fast: float, beta_slow: float, truncate: bool
) -> Floats:
    """Return YaRN's frequencies: the fast pairs keep theirs, and the slow ones are divided by `factor`.

    Args:
        theta: The base of the ladder.
        pairs: The number of rotated pairs.
        factor: How many times longer the context is made.
        original: The length that the model was first trained at.
        beta_fast: A pair that turns more often than this over that length is fast.
        beta_slow: One that turns less often than this is slow. Those in between are blended.
        truncate: Whether the ends of the blend are rounded to whole pairs.
    """

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / math.log(theta)

    low = pair_that_turns(beta_fast)
    high = pair_that_turns(beta_slow)
    if truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * pairs - 1)

    # A blend of no width would divide by zero.
    ramp_width = (high - low) or 0.001
    ramp = np.clip((np.arange(pairs) - low) / ramp_width, 0, 1)
    return ladder(theta, pairs) * (1 - ramp + ramp / factor)


def yarn_amplitude(factor: float, mscale: float | None, mscale_all_dim: float | None) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    return gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1)


def longrope_amplitude(factor: float, original: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))


def llama3(theta: float, pairs: int, factor: float, original: int, low: float, high: float) -> Floats:
    """Return Llama 3's frequencies.

    A pair that turns more than `high` times over the `original` length keeps its frequency. One that turns
    fewer than `low` times is slowed by `factor`. Those in between are blended.
    """
    base = ladder(theta, pairs)
    turns = original * base / (2 * math.pi)
    # Llama 4 Scout sets both factors to 1, which leaves no band to blend.
    has_band = high > low
    kept = np.clip((turns - low) / (high - low), 0, 1) if has_band else np.where(turns > low, 1.0, 0.0)
    return base * (kept + (1 - kept) / factor)


def proportional(theta: float, pairs: int, factor: float, proportion: float) -> Floats:
    """Return a ladder slowed by `factor`, in which only the first `proportion` of the pairs turn."""
    is_turning = np.arange(pairs) < int(proportion * pairs)
    return ladder(theta, pairs) / factor * np.where(is_turning, 1.0, 0.0)


def dinov3_periods(count: int, base: float | None, low: float | None, high: float | None) -> Floats:
    """Return DINOv3's periods, from either `base` or both ends. Anything else raises ValueError."""
    if base is not None and (low is None or high is None):
        return 1 / ladder(base, count)
    if base is None and low is not None and high is not None:
        return np.geomspace(low, high, count)
    raise ValueError("Give either `base`, or `base=None` with both `min_period` and `max_period`.")
