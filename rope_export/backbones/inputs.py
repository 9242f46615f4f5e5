"""How a model is fed. A `file.py:function` returns one of these beside its model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from rope_export.core.dtypes import Arrays, Dims
from rope_export.core.errors import RequestError, summary
from rope_export.core.sizes import Size
from rope_export.onnx_files.example_inputs import Examples
from rope_export.system.protection import watching_reads


@dataclass(frozen=True)
class Tokens:
    """Token ids `[batch, tokens]`, and unless `mask` is None a mask of the same shape."""

    vocab_size: int
    name: str = "input_ids"
    mask: str | None = "attention_mask"
    # It starts a prompt, and often has by far the largest activations.
    bos_token_id: int | None = None
    grid: ClassVar[bool] = False
    batched: ClassVar[bool] = True

    def make(self, size: Size, seed: int = 0) -> Arrays:
        ids = _random(size, seed).integers(0, self.vocab_size, (size.batch, size.tokens))
        if self.bos_token_id is not None and 0 <= self.bos_token_id < self.vocab_size and size.tokens > 1:
            ids[0, 0] = self.bos_token_id
        return {self.name: ids, self.mask: np.ones_like(ids)} if self.mask else {self.name: ids}


@dataclass(frozen=True)
class Image:
    """Pixels `[batch, channels, H * patch_size, W * patch_size]`."""

    patch_size: int
    channels: int = 3
    name: str = "pixel_values"
    # False for a model that takes one image at a time.
    batched: bool = True
    grid: ClassVar[bool] = True

    def make(self, size: Size, seed: int = 0) -> Arrays:
        assert size.grid is not None
        sides = np.multiply(size.grid, self.patch_size) + size.remainder
        return {
            self.name: _random(size, seed).standard_normal((size.batch, self.channels, *sides), np.float32)
        }


@dataclass(frozen=True)
class Custom:
    """`function(size)` gives tensors by name, from `size.batch` and `size.tokens` or `size.grid`."""

    function: Callable[[Size], Mapping[str, Any]]
    grid: bool = False
    batched: bool = True

    def make(self, size: Size, seed: int = 0) -> Arrays:
        import torch

        from rope_export.backbones.seeding import PrivateRandomness

        with watching_reads(), PrivateRandomness(int(_random(size, seed).integers(2**31))), torch.no_grad():
            try:
                return {name: np.asarray(value) for name, value in self.function(size).items()}
            except Exception as error:  # a user's function raises whatever its code does
                raise InputsError(
                    f"At {size}, the inputs' function raised {summary(error)}", "Mend it."
                ) from error

    def axis_name(self, name: str, axis: int, found: int | str) -> int | str:
        """That of a graph's input. `found` is the parts of the size that it follows, or its fixed length."""
        return found

    def needs(self, name: str, taken: set[str | None], static: bool) -> bool:
        """Whether a file that has the inputs in `taken` is wrong to lack this one."""
        return True


@dataclass(frozen=True)
class OnlyExamples(Custom):
    """Nothing is known of the inputs but one example of each."""

    @classmethod
    def of(cls, examples: Examples) -> "OnlyExamples":
        return cls(lambda _: examples.arrays, batched=False)


@dataclass(frozen=True)
class Latents(Custom):
    """They have lengths besides the grid, of a prompt or a clip. Those vary with it, to try several."""

    names: Mapping[str, Dims] = field(default_factory=dict)

    def axis_name(self, name: str, axis: int, found: int | str) -> int | str:
        own = self.names.get(name, ())
        return own[axis] if axis < len(own) and own[axis] else found


class InputsError(RequestError):
    """A user's function gives no inputs at some size."""


Inputs = Tokens | Image | Custom


def _random(size: Size, seed: int) -> np.random.Generator:
    return np.random.default_rng([size.tokens, size.batch, seed])
