"""Frequency schedules, in float64: radians per unit of position, one for each pair."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Fixed:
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
    return theta ** (-np.arange(pairs) / pairs)


def yarn(
    theta: float, pairs: int, factor: float, original: int, beta_fast: float, beta_slow: float, truncate: bool
) -> Floats:
    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / math.log(theta)

    low = pair_that_turns(beta_fast)
    high = pair_that_turns(beta_slow)
    if truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - low) / ((high - low) or 0.001), 0, 1)
    return ladder(theta, pairs) * (1 - ramp + ramp / factor)


def yarn_amplitude(factor: float, mscale: float | None, mscale_all_dim: float | None) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    return gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1)


def longrope_amplitude(factor: float, original: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))


def llama3(theta: float, pairs: int, factor: float, original: int, low: float, high: float) -> Floats:
    base = ladder(theta, pairs)
    turns = original * base / (2 * math.pi)
    # Llama 4 Scout sets both factors to 1, which leaves no band to blend.
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > low) * 1.0
    return base * (kept + (1 - kept) / factor)


def proportional(theta: float, pairs: int, factor: float, proportion: float) -> Floats:
    return ladder(theta, pairs) / factor * (np.arange(pairs) < int(proportion * pairs))


def dinov3_periods(count: int, base: float | None, low: float | None, high: float | None) -> Floats:
    if base is not None and (low is None or high is None):
        return 1 / ladder(base, count)
    if base is None and low is not None and high is not None:
        return np.geomspace(low, high, count)
    raise ValueError("Give either `base`, or `base=None` with both `min_period` and `max_period`.")
