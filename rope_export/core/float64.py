"""The rotation in float64, with complex numbers. It shares no arithmetic with the torch modules."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rope_export.core.dtypes import FP32
from rope_export.core.layouts import Layout
from rope_export.core.rope import Rope
from rope_export.core.schedules import Floats

# Of an angle that is formed in floats: those of its frequency, and of the product with the position.
ANGLE_ROUNDINGS = 8
SIN_COS_ROUNDINGS = 4
# The typical relative error of such an angle in fp32, as opposed to that worst case.
ANGLE_NOISE = 3 * FP32.roundoff


@dataclass(frozen=True)
class Angles:
    """Each array is `[batch or 1, tokens, pairs]`, or broadcasts to that."""

    positions: Floats
    frequencies: Floats

    @property
    def radians(self) -> Floats:
        return self.positions * self.frequencies


def angles_of(rope: Rope, coordinates: Floats, length: int) -> Angles:
    return Angles(np.moveaxis(coordinates, 0, -1)[..., rope.axes], rope.schedule.at(length))


def angle_roundings(angles: Angles, rope: Rope | None = None) -> Floats:
    """The absolute error of an angle that is formed in floats, in roundings."""
    frequency = np.abs(angles.frequencies)
    # A power magnifies the rounding of its exponent by the logarithm of its result.
    frequency_error = frequency * (
        ANGLE_ROUNDINGS + 2 * np.abs(np.log(np.where(frequency > 0, frequency, 1)))
    )
    if rope and (blend := getattr(rope.schedule, "blend_factor", 1)) > 1:
        frequency_error += ANGLE_ROUNDINGS * np.minimum(frequency * blend, 1)
    # A centred coordinate is 2c - 1, so it has the error of c even where it is near 0.
    centred = rope is not None and rope.grid_scale.mode in ("separate", "min", "max")
    return (np.abs(angles.positions) + centred) * frequency_error


def phasors_of(rope: Rope, angles: Angles) -> NDArray[np.complex128]:
    return rope.amplitude * np.exp(1j * angles.radians)


def rotate(layout: Layout, x: np.ndarray, phasors: NDArray[np.complex128]) -> Floats:
    """`x` is `[batch, heads, tokens, head_dim]`."""
    result = x.astype(np.float64)
    turned = (result[..., layout.read[0]] + 1j * result[..., layout.read[1]]) * phasors[:, None]
    result[..., layout.write[0]] = turned.real
    result[..., layout.write[1]] = turned.imag
    return result
