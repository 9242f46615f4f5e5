"""Quantized constants as floats, each with the step of its quantizer."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Dequantized:
    """Its arrays have one shape."""

    values: np.ndarray
    # The distance between the neighbouring values that the quantizer could have chosen.
    steps: np.ndarray
    # Whether each value is the lowest or highest that is stored, to which a larger one would be clipped.
    is_at_limit: np.ndarray

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> "Dequantized":
        return Dequantized(move(self.values), move(self.steps), move(self.is_at_limit))


def dequantized(
    stored: np.ndarray, scale: np.ndarray, zero_point: np.ndarray | None, axis: int, block_size: int = 0
) -> Dequantized:
    """Do what DequantizeLinear does, for a scale of the whole tensor, of an axis, or of blocks along one."""

    def spread(parameter: np.ndarray) -> np.ndarray:
        parameter = parameter.astype(np.float32)
        if parameter.size == 1:
            return parameter.reshape(())
        if block_size:
            return parameter.take(np.arange(stored.shape[axis]) // block_size, axis)
        return parameter.reshape([-1 if at == axis % stored.ndim else 1 for at in range(stored.ndim)])

    numbers = stored.astype(np.float32)
    centred = numbers if zero_point is None else numbers - spread(zero_point)
    scales = spread(scale)
    steps = np.abs(scales) * _spacing(numbers, stored.dtype)
    is_at_limit = np.asarray(
        (numbers == numbers.min(initial=np.inf)) | (numbers == numbers.max(initial=-np.inf))
    )
    return Dequantized(np.asarray(centred * scales), np.broadcast_to(steps, stored.shape), is_at_limit)


def dequantized_blocks(
    packed: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray | None,
    width: int,
    bits: int,
    block_size: int,
) -> Dequantized:
    """Read onnxruntime's format: rows of `width` packed numbers, with a scale for each block of a row."""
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
    """Each byte holds its first number in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (packed[..., None] >> shifts & np.uint8(2**bits - 1)).reshape(len(packed), -1)


def _spacing(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray | float:
    if "float" not in dtype.name:
        return 1.0
    limits = ml_dtypes.finfo(dtype)
    return np.maximum(np.abs(numbers) * float(limits.eps), float(limits.smallest_subnormal))
