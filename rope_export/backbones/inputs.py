"""Describes how a model is fed, so that inputs can be made for it at any size.

A `file.py:function` returns a `Tokens`, an `Image` or a `Custom` beside its model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from rope_export.core.dtypes import Arrays, Dims
from rope_export.core.errors import RequestError, summary
from rope_export.core.images import NAMED, Normalization
from rope_export.core.scenarios import source_length
from rope_export.core.sizes import Size
from rope_export.onnx_files.example_inputs import Examples
from rope_export.system.protection import watching_reads

SOUND_MASK = "attention_mask"
ENCODER_STATES = "encoder_hidden_states"
ENCODER_MASK = "encoder_attention_mask"


@dataclass(frozen=True)
class Tokens:
    """The inputs of a language model: token ids `[batch, tokens]`, and a mask of the same shape.

    Args:
        vocab_size: The ids are drawn at random from 0 up to, but not including, this number.
        name: The name of the input that takes the ids.
        mask: The name of the input that takes the attention mask, or None if the model has none.
        bos_token_id: The id that starts a prompt. It is put first, since it often has by far the largest
            activations. An id outside the vocabulary is ignored.

    The arguments are not checked here. If they do not fit the model, the error comes when the model is run.
    """

    vocab_size: int
    name: str = "input_ids"
    mask: str | None = "attention_mask"
    bos_token_id: int | None = None
    grid: ClassVar[bool] = False
    batched: ClassVar[bool] = True

    def make(self, size: Size, seed: int = 0) -> Arrays:
        """Return the inputs at `size`, by name. The same size and seed give the same values."""
        ids = _random(size, seed).integers(0, self.vocab_size, (size.batch, size.tokens))
        if self.bos_token_id is not None and 0 <= self.bos_token_id < self.vocab_size and size.tokens > 1:
            ids[0, 0] = self.bos_token_id

        arrays = {self.name: ids}
        if self.mask:
            arrays[self.mask] = np.ones_like(ids)
        return arrays


@dataclass(frozen=True)
class DecoderTokens(Tokens):
    """The inputs of an encoder-decoder's decoder: its tokens, and the encoder's states with their mask."""

    state_width: int = 0
    # Exporters disagree on whether a speech decoder's mask has the length of the waveform or of the states.
    # Only a mask of ones means the same to both.
    pads_states: bool = True

    def make(self, size: Size, seed: int = 0) -> Arrays:
        return super().make(size, seed) | self.encoded(size.batch, source_length(size.batch))

    def encoded(self, batch: int, length: int) -> Arrays:
        """Return the encoder's states and their mask, which are the same in every step."""
        states = np.random.default_rng(batch).standard_normal((batch, length, self.state_width), np.float32)
        mask = padding_mask(batch, length) if self.pads_states else np.ones((batch, length), np.int64)
        return {ENCODER_STATES: states, ENCODER_MASK: mask}


def padding_mask(batch: int, length: int) -> np.ndarray:
    """Return a mask in which the last third of every sample but the first is padding."""
    mask = np.ones((batch, length), np.int64)
    mask[1:, length - length // 3 :] = 0
    return mask


@dataclass(frozen=True)
class Image:
    """A vision model's input: pixels `[batch, channels, H * patch_size, W * patch_size]` for an HxW grid.

    Args:
        patch_size: The side of a square patch, in pixels.
        channels: The number of colour channels.
        name: The name of the input that takes the pixels.
        batched: False for a model that takes one image at a time.

    The arguments are not checked here. If they do not fit the model, the error comes when the model is run.
    """

    patch_size: int
    channels: int = 3
    name: str = "pixel_values"
    batched: bool = True
    grid: ClassVar[bool] = True

    def make(self, size: Size, seed: int = 0) -> Arrays:
        """Return the pixels at `size`, which must have a grid. The same size and seed give the same ones."""
        assert size.grid is not None
        sides = np.multiply(size.grid, self.patch_size) + size.remainder
        shape = (size.batch, self.channels, *sides)
        return {self.name: _random(size, seed).standard_normal(shape, np.float32)}


@dataclass(frozen=True)
class RawImage(Image):
    """The input of a model that normalises its pixels itself. They lie around those from 0 to 255."""

    name: str = "image"
    normalization: Normalization = NAMED["imagenet"]

    def make(self, size: Size, seed: int = 0) -> Arrays:
        offset, scale = self.normalization.offset_and_scale()
        return {name: pixels / scale + offset for name, pixels in super().make(size, seed).items()}


@dataclass(frozen=True)
class Custom:
    """The inputs of any model, made by a function of your own.

    Args:
        function: Takes a size, and returns the inputs by name as CPU tensors or arrays. It reads
            `size.batch`, and `size.tokens` or `size.grid`. It is called at many sizes, with torch's random
            numbers seeded.
        grid: True if the function reads `size.grid`, which is `(height, width)`, rather than `size.tokens`.
        batched: False for a model that takes one example at a time.

    If the function raises, `make` raises an `InputsError` that names the size. That is a `RequestError`.
    """

    function: Callable[[Size], Mapping[str, Any]]
    grid: bool = False
    batched: bool = True

    def make(self, size: Size, seed: int = 0) -> Arrays:
        """Return what the function gives at `size`, as arrays.

        Raises:
            InputsError: The function raised, or did not return tensors or arrays by name.
        """
        import torch

        from rope_export.backbones.seeding import PrivateRandomness

        torch_seed = int(_random(size, seed).integers(2**31))
        with watching_reads(), PrivateRandomness(torch_seed), torch.no_grad():
            try:
                return {name: np.asarray(value) for name, value in self.function(size).items()}
            except Exception as error:  # a user's function raises whatever its code does
                raise InputsError(
                    f"At {size}, the inputs' function raised {summary(error)}",
                    "Make it return inputs at every size.",
                ) from error

    def axis_name(self, name: str, axis: int, default: int | str) -> int | str:
        """Return what to call an axis of a graph's input.

        `default` is its usual name, after the parts of the size that it follows, or its fixed length.
        """
        return default

    def needs(self, name: str, taken: set[str | None], static: bool) -> bool:
        """Tell whether a file that has the inputs in `taken` is wrong to lack the input `name`.

        `static` says whether the file's sizes are fixed.
        """
        return True


@dataclass(frozen=True)
class OnlyExamples(Custom):
    """Inputs of which nothing is known but one example of each."""

    @classmethod
    def of(cls, examples: Examples) -> "OnlyExamples":
        return cls(lambda _: examples.arrays, batched=False)


@dataclass(frozen=True)
class Latents(Custom):
    """Inputs that have lengths besides the grid, of a prompt or a clip.

    Those lengths vary with the grid, so that several are tried. `names` gives each input's axes their names,
    where "" keeps the default.
    """

    names: Mapping[str, Dims] = field(default_factory=dict)

    def axis_name(self, name: str, axis: int, default: int | str) -> int | str:
        axis_names = self.names.get(name, ())
        if axis < len(axis_names) and axis_names[axis]:
            return axis_names[axis]
        return default


@dataclass(frozen=True)
class Sound(Custom):
    """A speech encoder's inputs. A size counts the tokens that reach attention, and not the samples."""

    # The samples or frames that give one token, and each further one.
    first_samples: int = 1
    samples_per_token: int = 1

    def needs(self, name: str, taken: set[str | None], static: bool) -> bool:
        return name != SOUND_MASK


class InputsError(RequestError):
    """A user's function gives no inputs at some size."""


Inputs = Tokens | Image | Custom


def _random(size: Size, seed: int) -> np.random.Generator:
    return np.random.default_rng([size.tokens, size.batch, seed])
