"""Bounds how far each element of a right graph can be from float64, from a count of its roundings.

docs/verification.md derives the terms. They are worst cases, and none was fitted to a result.
"""

from dataclasses import dataclass

import numpy as np

from rope_export.core.dtypes import FP16, FP32, DType
from rope_export.core.float64 import SIN_COS_ROUNDINGS, Angles, angle_roundings
from rope_export.core.rope import Rope
from rope_export.core.schedules import Floats
from rope_export.graphs.plan import Plan, lookup_radices

# Joining two rows of lookup tables by angle addition costs this many roundings.
JOIN_ROUNDINGS = 4
ROTATION_ROUNDINGS = 2


@dataclass(frozen=True)
class Arithmetic:
    """How one implementation computes: the type of each stage, and where its tables come from."""

    tables: DType = FP32
    rotation: DType = FP32
    interface: DType = FP32
    # Table rows joined for each position, or 0 where Sin and Cos are computed.
    lookups: int = 0
    # Whether even an untouched value is rounded, as by an fp16 device behind an fp32 interface.
    rounds_inputs: bool = False

    @classmethod
    def of(cls, plan: Plan, length: int, fp16_device: bool = False) -> "Arithmetic":
        """Return the arithmetic of a plan's graph when the positions end at `length`."""
        lookups = len(lookup_radices(plan.max_position + 1)) if plan.has_range else 1
        if fp16_device:
            # Angles get no allowance, since in fp16 that would excuse noise.
            return cls(tables=FP16, rotation=FP16, interface=plan.dtype, lookups=lookups, rounds_inputs=True)
        if plan.computes_angles(length):
            lookups = 0
        return cls(tables=FP32, rotation=plan.rotation_dtype, interface=plan.dtype, lookups=lookups)

    @property
    def input_error(self) -> float:
        """Return the relative error of a channel that passes through unrotated."""
        return 2 * self.rotation.roundoff if self.rounds_inputs else 0.0

    @property
    def floor(self) -> float:
        """Return the absolute error that comes from a device flushing subnormal results to zero."""
        return 2 * max(self.rotation.smallest_normal, self.interface.smallest_normal)

    def table_error(self, rope: Rope, angles: Angles) -> Floats:
        """Return the error of cos and sin as the graph returns them, relative to the amplitude."""
        return self._phasor_error(rope, angles) + self._cast_error(self.tables, self.interface)

    def rotation_error(self, rope: Rope, angles: Angles) -> Floats:
        """Return the error of a rotated channel, relative to the amplitude times the length of its pair."""
        stored = self._phasor_error(rope, angles) + self._cast_error(self.tables, self.rotation)
        arithmetic = ROTATION_ROUNDINGS * self.rotation.roundoff + self.input_error
        return np.sqrt(2) * stored + arithmetic + self._cast_error(self.rotation, self.interface)

    def _phasor_error(self, rope: Rope, angles: Angles) -> Floats:
        """Return the error of cos and sin in the type of the tables, before any cast."""
        unit = self.tables.roundoff
        if self.lookups:
            return np.full(angles.positions.shape, unit * (1 + JOIN_ROUNDINGS * (self.lookups - 1)))
        return unit * (SIN_COS_ROUNDINGS + 1 + angle_roundings(angles, rope))

    @staticmethod
    def _cast_error(source: DType, target: DType) -> float:
        """Return one unit in the last place for a narrowing cast, since a runtime may truncate."""
        return 2 * target.roundoff if target.roundoff > source.roundoff else 0.0


def per_channel(rope: Rope, x: np.ndarray, rotated: Floats, passed: float, floor: float) -> Floats:
    """Return the absolute budget of each element of the rotated `x`.

    Args:
        rope: The RoPE that rotates it.
        x: The input, `[batch, heads, tokens, head_dim]`.
        rotated: The relative error of each rotated pair, which is the same for every head.
        passed: The relative error of a channel that passes through.
        floor: The absolute error that is added wherever an element is rounded at all.
    """
    layout = rope.layout
    x = x.astype(np.float64)
    budget = passed * np.abs(x) + (floor if passed else 0.0)

    pair_length = rope.amplitude * np.sqrt(x[..., layout.read[0]] ** 2 + x[..., layout.read[1]] ** 2)
    pair_budget = pair_length * rotated[:, None] + floor
    budget[..., layout.write[0]] = pair_budget
    budget[..., layout.write[1]] = pair_budget
    return budget
