"""cos and sin of position x frequency, without ever forming a large angle where a lookup can serve.

A position is split into digits. Each digit selects a row from a small table made in float64, and
the rows are joined by angle addition. Every value stays within the amplitude, so the result is as
good at position 131,071 as at 0, even on a device that computes in fp16.

A *phasor* is such a pair of cos and sin. A digit's *radix* is the number of rows of its table.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.core.schedules import Floats
from rope_export.core.targets import Target
from rope_export.graphs.plan import lookup_radices
from rope_export.graphs.reshaping import is_exporting

Phasor = tuple[Tensor, Tensor]

# The range guard's table has two rows, 1 and 0. Whether this index is clamped or wrapped, it picks the 0.
OUT_OF_BOUNDS_ROW = 3


def constant(values: Floats) -> nn.Buffer:
    """Return the values as an fp32 buffer that stays out of the state dict."""
    return nn.Buffer(torch.tensor(values, dtype=torch.float32), persistent=False)


class Computed(nn.Module):
    """Computes Sin and Cos outright. It serves fractional positions, whose angles are small."""

    def __init__(self, frequencies: Floats) -> None:
        super().__init__()
        self.frequencies = constant(frequencies)

    def forward(self, positions: Tensor) -> Phasor:
        angles = positions[..., None] * self.frequencies
        return angles.cos(), angles.sin()


class IntegerIndexing:
    """Selects rows with Gather. Positions stay integers, which fp16 devices keep exact."""

    def numbers(self, positions: Tensor) -> Tensor:
        """Return the positions in the type that this indexing counts in."""
        return positions

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(condition, chosen, otherwise)

    def clamp(self, values: Tensor, low: int, high: int) -> Tensor:
        # The optimizer would join Min and Max into Clip, which TensorRT lists for floats only.
        not_too_high = self.where(values > high, values.new_tensor(high), values)
        return self.where(values < low, values.new_tensor(low), not_too_high)

    def quotient(self, values: Tensor, divisor: int) -> Tensor:
        if is_exporting():
            # The exporter would divide through floats, or add Mod, which is inexact on Qualcomm's NPU.
            operands = (values, values.new_tensor(divisor))
            return torch.onnx.ops.symbolic("::Div", operands, dtype=values.dtype, shape=values.shape)
        return values // divisor

    def rows(self, table: Tensor, index: Tensor) -> Tensor:
        return nn.functional.embedding(index, table)

    def is_inside(self, positions: Tensor, count: int) -> Tensor:
        """Tell for each position whether it is from 0 to `count - 1`."""
        # Myriad X lacks Less and Greater on integers, and RKNN makes a wrong Clip of them.
        return self.quotient(positions + count, count) == 1

    def digits(self, positions: Tensor, radices: list[int]) -> Iterator[Tensor]:
        """Yield the digits of the positions, the lowest first. The last is whatever remains."""
        for radix in radices[:-1]:
            rest = self.quotient(positions, radix)
            yield positions - rest * radix
            positions = rest
        yield positions

    def guarded(self, positions: Tensor, count: int, one_zero: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positions brought into range, and `[..., 1]` flags that are 1 where they were in it.

        The flags are rows of the table `one_zero`. Outside the range the index is out of bounds, which gives
        an error, or 0 if Gather fills, clamps or wraps.
        """
        zero = positions.new_tensor(0)
        inside = self.is_inside(positions, count)
        index = self.where(inside, zero, positions.new_tensor(OUT_OF_BOUNDS_ROW))
        return self.where(inside, positions, zero), self.rows(one_zero, index)

    def any_from(self, positions: Tensor, first: int) -> Tensor:
        """Return a tensor `[1]` that is 1 if any position is `first` or later, and otherwise 0."""
        zero = positions.new_tensor([0])
        one = positions.new_tensor([1])
        # Qualcomm's compiler fails where such a condition becomes a float directly.
        flags = self.where(self.quotient(positions, first) == 0, zero, one).float()
        # Myriad X reduces only floats.
        return flags.reshape(1, -1).amax(1).to(positions.dtype)


class ArithmeticIndexing(IntegerIndexing):
    """Chooses by products, for a target whose Where does not broadcast. That is exact for finite values."""

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        flags = condition.to(chosen.dtype)
        return flags * chosen + (1 - flags) * otherwise


class OneHotIndexing(IntegerIndexing):
    """Selects rows with MatMul, for a target that has neither Gather nor comparisons."""

    def numbers(self, positions: Tensor) -> Tensor:
        return positions.float()

    def clamp(self, values: Tensor, low: int, high: int) -> Tensor:
        return values.clamp(float(low), float(high))

    def quotient(self, values: Tensor, divisor: int) -> Tensor:
        # Core ML has no Floor. The divisor is a power of two, so this is exact in fp16 too.
        return torch.ceil(values * (-1 / divisor)) * -1.0

    def rows(self, table: Tensor, index: Tensor) -> Tensor:
        one_hot = _one_at_zero(index[..., None] - torch.from_numpy(np.arange(len(table), dtype=np.float32)))
        return one_hot @ table

    def guarded(self, positions: Tensor, count: int, one_zero: Tensor) -> tuple[Tensor, Tensor]:
        clamped = self.clamp(positions, 0, count - 1)
        return clamped, _one_at_zero((positions - clamped)[..., None])

    def any_from(self, positions: Tensor, first: int) -> Tensor:
        largest = positions.reshape(-1).amax(0, keepdim=True)
        return self.clamp(largest - (first - 1), 0, 1)


def indexing_for(target: Target) -> IntegerIndexing:
    if not target.has("Gather"):
        return OneHotIndexing()
    return IntegerIndexing() if target.broadcast_where else ArithmeticIndexing()


def _one_at_zero(whole_numbers: Tensor) -> Tensor:
    """Return 1 where a number is 0, and 0 elsewhere, without a comparison."""
    return torch.relu(1 - whole_numbers * whole_numbers)


class RangeGuard(nn.Module):
    """Makes a position outside 0..max_position an error, or NaN where a runtime checks no bounds."""

    def __init__(self, max_position: int, indexing: IntegerIndexing, for_npu: bool = False) -> None:
        super().__init__()
        self.for_npu = for_npu
        self.max_position = max_position
        self.indexing = indexing
        self.one_zero = constant(np.array([[1.0], [0.0]]))

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positions brought into range, and a factor `[..., 1]` that is 1 or NaN."""
        positions = self.indexing.numbers(positions)
        in_range, one_or_zero = self.indexing.guarded(positions, self.max_position + 1, self.one_zero)
        # Qualcomm's compiler takes x / x for 1 if x is one number, and then drops the lookup that would fail.
        divisor = one_or_zero * one_or_zero if self.for_npu else one_or_zero
        return in_range, one_or_zero / divisor


class _Digit(nn.Module):
    """Holds one digit's table: a row of cos and sin for each of its values, in each set of frequencies."""

    def __init__(self, frequency_sets: Floats, radix: int, place_value: int, amplitude: float) -> None:
        super().__init__()
        angles = np.concatenate(
            [np.outer(np.arange(radix) * place_value, frequencies) for frequencies in frequency_sets]
        )
        # cos and sin share a table, since RKNN 2.3.2 takes two Gathers with one index for the same.
        self.table = constant(amplitude * np.concatenate([np.cos(angles), np.sin(angles)], axis=1))


class Lookup(nn.Module):
    """Looks up the phasors of integer positions below `count`, in one or more sets of frequencies."""

    def __init__(
        self, frequency_sets: Floats, amplitude: float, count: int, indexing: IntegerIndexing
    ) -> None:
        super().__init__()
        self.indexing = indexing
        self.radices = lookup_radices(count)
        self.digits = nn.ModuleList()
        for level, radix in enumerate(self.radices):
            place_value = math.prod(self.radices[:level])
            # The rows are multiplied, so only one digit may carry the amplitude.
            digit_amplitude = amplitude if level == 0 else 1.0
            self.digits.append(_Digit(frequency_sets, radix, place_value, digit_amplitude))

    @property
    def tables(self) -> list[Tensor]:
        return [digit.get_buffer("table") for digit in self.digits]

    def forward(self, positions: Tensor, chosen_set: Tensor | None = None) -> Phasor:
        parts: list[tuple[Tensor, ...]] = []
        indices = self.indexing.digits(positions, self.radices)
        for table, radix, index in zip(self.tables, self.radices, indices, strict=True):
            if chosen_set is not None:
                index = index + chosen_set * radix
            parts.append(self.indexing.rows(table, index).split(table.shape[1] // 2, dim=-1))

        # Adding two angles multiplies their phasors.
        cos, sin = parts[0]
        for digit_cos, digit_sin in parts[1:]:
            cos, sin = cos * digit_cos - sin * digit_sin, sin * digit_cos + cos * digit_sin
        return cos, sin

    def guarded_in_few_nodes(self, positions: Tensor, count: int) -> Phasor:
        """Do the work of `RangeGuard` and `forward` for two digits, in 14 nodes instead of 22.

        At one token, nodes are the whole cost. The rows are widened so that one Mul makes all four products
        of the angle addition. That is left to the runtime's constant folding, since stored wide they would
        double the file.
        """
        indexing = self.indexing
        low_radix, high_radix = self.radices
        low_table, high_table = self.tables
        pairs = low_table.shape[1] // 2

        # A low row becomes [cos, sin, sin, cos, 1], and a high row [cos, cos, -sin, sin, 1].
        cos, sin = low_table.split(pairs, dim=1)
        low_table = nn.functional.pad(torch.cat([low_table, sin, cos], dim=1), (0, 1), value=1.0)
        cos, sin = high_table.split(pairs, dim=1)
        high_table = nn.functional.pad(torch.cat([cos, cos, sin * -1.0, sin], dim=1), (0, 1), value=1.0)

        # Out of bounds is an error, or else this row of zeros: whether a runtime fills, clamps or wraps.
        high_table = nn.functional.pad(high_table, (0, 0, 0, 1))
        out_of_bounds = positions.new_tensor((2 * high_radix + 1) * low_radix)
        positions = torch.where(indexing.is_inside(positions, count), positions, out_of_bounds)

        low_digit, high_digit = indexing.digits(positions, self.radices)
        products = indexing.rows(low_table, low_digit) * indexing.rows(high_table, high_digit)
        first_terms, second_terms, one_or_zero = products.split([2 * pairs, 2 * pairs, 1], dim=-1)
        # The row of zeros gives 0 / 0, which is NaN.
        cos, sin = ((first_terms + second_terms) / one_or_zero).split(pairs, dim=-1)
        return cos, sin
