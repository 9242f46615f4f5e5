"""The rotation in float64, with complex numbers. It shares no arithmetic with the torch modules.

A phasor is amplitude * (cos + i sin) of an angle. A pair of channels is rotated by multiplying it by one.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rope_export.core.dtypes import FP32
from rope_export.core.layouts import Layout
from rope_export.core.rope import Rope
from rope_export.core.schedules import Floats

# The roundings in an angle that is formed in floats: those of its frequency, and of its product.
ANGLE_ROUNDINGS = 8
SIN_COS_ROUNDINGS = 4
# The typical relative error of such an angle in fp32, as opposed to that worst case.
ANGLE_NOISE = 3 * FP32.roundoff


@dataclass(frozen=True)
class Angles:
    """The two factors of each angle. Each array is `[batch or 1, tokens, pairs]`, or broadcasts to that."""

    positions: Floats
    frequencies: Floats

    @property
    def radians(self) -> Floats:
        return self.positions * self.frequencies


def angles_of(rope: Rope, coordinates: Floats, length: int) -> Angles:
    """Return the angles at `coordinates`, which is `[axes, batch, tokens]`, in a sequence of that length."""
    return Angles(np.moveaxis(coordinates, 0, -1)[..., rope.axes], rope.schedule.at(length))


def angle_roundings(angles: Angles, rope: Rope | None = None) -> Floats:
    """Return the absolute error of an angle that is formed in floats, in roundings."""
    frequency = np.abs(angles.frequencies)
    # A power magnifies the rounding of its exponent by the logarithm of its result.
    logarithm = np.abs(np.log(np.where(frequency > 0, frequency, 1)))
    frequency_error = frequency * (ANGLE_ROUNDINGS + 2 * logarithm)
    blend = getattr(rope.schedule, "blend_factor", 1) if rope else 1
    if blend > 1:
        frequency_error += ANGLE_ROUNDINGS * np.minimum(frequency * blend, 1)

    magnitude = np.abs(angles.positions)
    if rope is not None and rope.grid_scale.mode in ("separate", "min", "max"):
        # A centred coordinate is 2c - 1, so it has the error of c even where it is near 0.
        magnitude = magnitude + 1
    return magnitude * frequency_error


def phasors_of(rope: Rope, angles: Angles) -> NDArray[np.complex128]:
    return rope.amplitude * np.exp(1j * angles.radians)


def rotate(layout: Layout, x: np.ndarray, phasors: NDArray[np.complex128]) -> Floats:
    """Rotate `x`, which is `[batch, heads, tokens, head_dim]`, by phasors `[batch or 1, tokens, pairs]`."""
    result = x.astype(np.float64)
    turned = (result[..., layout.read[0]] + 1j * result[..., layout.read[1]]) * phasors[:, None]
    result[..., layout.write[0]] = turned.real
    result[..., layout.write[1]] = turned.imag
    return result
