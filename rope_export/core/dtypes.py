"""The types of a graph's inputs and outputs, and the three float types that they may have."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from rope_export.core.errors import choose

Arrays = dict[str, np.ndarray]
# A shape, in which a name stands for a dynamic axis.
Dims = tuple[int | str, ...]
Interface = dict[str, tuple[np.dtype, Dims]]


def roundoff(dtype: np.dtype | type) -> float:
    """Return the largest relative error of one rounding to nearest."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


@dataclass(frozen=True)
class DType:
    name: str
    long_name: str
    numpy: type[np.generic]

    @property
    def roundoff(self) -> float:
        return roundoff(self.numpy)

    @property
    def smallest_normal(self) -> float:
        return float(ml_dtypes.finfo(self.numpy).smallest_normal)


FP32 = DType("fp32", "float32", np.float32)
FP16 = DType("fp16", "float16", np.float16)
BF16 = DType("bf16", "bfloat16", ml_dtypes.bfloat16)
DTYPES = (FP32, FP16, BF16)


def parse_dtype(text: str) -> DType:
    """Return the type with this short or long name, or raise RequestError."""
    by_name = {}
    for dtype in DTYPES:
        by_name[dtype.name] = dtype
        by_name[dtype.long_name] = dtype
    return by_name[choose("dtype", text, by_name)]
