"""Quantized constants as floats, each with the step of its quantizer."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Dequantized:
    """A quantized tensor as floats. Its three arrays have one shape."""

    values: np.ndarray
    # The distance between the neighbouring values that the quantizer could have chosen.
    steps: np.ndarray
    # Whether each value is the lowest or highest that is stored, to which a larger one would be clipped.
    is_at_limit: np.ndarray

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> "Dequantized":
        """Apply a move, such as a transpose, to each of the arrays."""
        return Dequantized(move(self.values), move(self.steps), move(self.is_at_limit))


def dequantized(
    stored: np.ndarray, scale: np.ndarray, zero_point: np.ndarray | None, axis: int, block_size: int = 0
) -> Dequantized:
    """Do what DequantizeLinear does, for a scale of the whole tensor, of an axis, or of blocks along one."""

    def spread(parameter: np.ndarray) -> np.ndarray:
        """Shape a scale or a zero point so that it broadcasts against the stored numbers."""
        parameter = parameter.astype(np.float32)
        if parameter.size == 1:
            return parameter.reshape(())
        if block_size:
            return parameter.take(np.arange(stored.shape[axis]) // block_size, axis)
        return parameter.reshape([-1 if index == axis % stored.ndim else 1 for index in range(stored.ndim)])

    numbers = stored.astype(np.float32)
    centred = numbers if zero_point is None else numbers - spread(zero_point)
    scales = spread(scale)
    steps = np.abs(scales) * _spacing(numbers, stored.dtype)
    lowest = numbers.min(initial=np.inf)
    highest = numbers.max(initial=-np.inf)
    is_at_limit = np.asarray((numbers == lowest) | (numbers == highest))
    return Dequantized(np.asarray(centred * scales), np.broadcast_to(steps, stored.shape), is_at_limit)


def dequantized_blocks(
    packed: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray | None,
    width: int,
    bits: int,
    block_size: int,
) -> Dequantized:
    """Read onnxruntime's format: rows of packed numbers, with a scale for each block of a row.

    Args:
        packed: The bytes of each row.
        scales: One for each block.
        zero_points: One for each block, packed too if they are uint8. None means the middle of the range.
        width: How many numbers a row has.
        bits: The size of one number.
        block_size: How many numbers share a scale.
    """
    rows = len(packed)
    blocks = -(-width // block_size)
    if zero_points is None:
        zero_points = np.array(2 ** (bits - 1))
    elif zero_points.dtype == np.uint8:
        zero_points = _unpacked(zero_points.reshape(rows, -1), bits)[:, :blocks]
    else:
        zero_points = zero_points.reshape(rows, blocks)
    stored = _unpacked(packed.reshape(rows, -1), bits)[:, :width]
    return dequantized(stored, scales.reshape(rows, blocks), zero_points, 1, block_size)


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Split each byte into numbers of so many bits. A byte holds its first number in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    numbers = (packed[..., None] >> shifts) & np.uint8(2**bits - 1)
    return numbers.reshape(len(packed), -1)


def _spacing(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray | float:
    """Return about how far each number is from its neighbours in `dtype`."""
    if "float" not in dtype.name:
        return 1.0
    limits = ml_dtypes.finfo(dtype)
    return np.maximum(np.abs(numbers) * float(limits.eps), float(limits.smallest_subnormal))
