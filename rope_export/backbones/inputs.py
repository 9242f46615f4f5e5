"""How a model is fed. A `file.py:function` returns one of these beside its model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from rope_export.core.dtypes import Arrays, Dims
from rope_export.core.sizes import Size


@dataclass(frozen=True)
class Tokens:
    """Token ids `[batch, tokens]`, and unless `mask` is None a mask of the same shape."""

    vocab_size: int
    name: str = "input_ids"
    mask: str | None = "attention_mask"
    grid: ClassVar[bool] = False
    batched: ClassVar[bool] = True

    def make(self, size: Size) -> Arrays:
        ids = _random(size).integers(0, self.vocab_size, (size.batch, size.tokens))
        return {self.name: ids} | ({self.mask: np.ones_like(ids)} if self.mask else {})


@dataclass(frozen=True)
class Image:
    """Pixels `[batch, channels, H * patch_size, W * patch_size]`."""

    patch_size: int
    channels: int = 3
    name: str = "pixel_values"
    # False for a model that takes one image at a time.
    batched: bool = True
    grid: ClassVar[bool] = True

    def make(self, size: Size) -> Arrays:
        assert size.grid is not None
        shape = (size.batch, self.channels, *(side * self.patch_size for side in size.grid))
        return {self.name: _random(size).standard_normal(shape, np.float32)}


@dataclass(frozen=True)
class Custom:
    """`function(size)` gives tensors by name, from `size.batch` and `size.tokens` or `size.grid`."""

    function: Callable[[Size], Mapping[str, Any]]
    grid: bool = False
    batched: bool = True

    def make(self, size: Size) -> Arrays:
        return {name: np.asarray(value) for name, value in self.function(size).items()}


Inputs = Tokens | Image | Custom


def _random(size: Size) -> np.random.Generator:
    return np.random.default_rng([size.tokens, size.batch])


def traced_size(inputs: Inputs) -> Size:
    """Distinct, above 1, and not among the sizes that are verified."""
    batch = 4 if inputs.batched else 1
    return Size(24, (4, 6), batch + inputs.batched) if inputs.grid else Size(13, batch=batch)


def dynamic_dims(inputs: Inputs) -> dict[str, Dims]:
    """Each axis is named after the part of the size that changes it."""
    size = traced_size(inputs)
    others = {"tokens": Size(size.tokens + 1, batch=size.batch)}
    if size.grid:
        height, width = size.grid
        others = {
            "height": Size((height + 1) * width, (height + 1, width), size.batch),
            "width": Size(height * (width + 1), (height, width + 1), size.batch),
        }
    if inputs.batched:
        others["batch"] = Size(size.tokens, size.grid, size.batch + 1)
    changed = {role: inputs.make(other) for role, other in others.items()}

    def named(name: str, axis: int, length: int) -> int | str:
        roles = [role for role, arrays in changed.items() if arrays[name].shape[axis] != length]
        return "_x_".join(roles) or length

    return {
        name: tuple(named(name, axis, length) for axis, length in enumerate(array.shape))
        for name, array in inputs.make(size).items()
    }
