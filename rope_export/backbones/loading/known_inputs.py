"""Works out a model's inputs, where its config or its first layer says what they are."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.inputs import Image, Inputs, Latents, Tokens
from rope_export.backbones.loading.diffusers_models import diffusers_inputs
from rope_export.backbones.model_pieces import Embeddings, ImageFeatures, Seq2SeqDecoder
from rope_export.backbones.vision_towers import Tower
from rope_export.core.sizes import Size

# These join a batch of images into one sequence, in a Python loop.
ONE_IMAGE_AT_A_TIME = ("pixtral",)
CLIPS = "pixel_values_videos"


def known_inputs(module: nn.Module) -> Inputs | None:
    """Return how a model is fed, or None if that cannot be told."""
    if isinstance(module, Tower | Embeddings | ImageFeatures | Seq2SeqDecoder):
        return module.inputs

    config: Any = getattr(module, "config", module)
    parameters = inspect.signature(module.forward).parameters
    if "input_ids" in parameters and hasattr(config, "get_text_config"):
        return _token_inputs(config.get_text_config())
    return diffusers_inputs(module) or _pixel_inputs(config, module, parameters)


def _token_inputs(text_config: Any) -> Tokens | None:
    vocab_size = getattr(text_config, "vocab_size", None)
    if not vocab_size:
        return None
    return Tokens(vocab_size, bos_token_id=getattr(text_config, "bos_token_id", None))


def _pixel_inputs(
    config: Any, module: nn.Module, parameters: Mapping[str, inspect.Parameter]
) -> Inputs | None:
    """Return the inputs of a model that needs nothing but images or clips, in square patches."""
    required = [
        parameter
        for parameter in parameters.values()
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    if len(required) > 1:
        return None
    patch_size = _patch_size(config, module)
    if not patch_size:
        return None

    if CLIPS in parameters and hasattr(config, "tubelet_size"):
        return Latents(
            partial(_clips, config), grid=True, names={CLIPS: ("", "frames", "", "height", "width")}
        )
    if any(isinstance(layer, nn.Conv3d) for layer in module.modules()):
        return None

    channels = _channels(config, module)
    return Image(patch_size, channels, batched=getattr(config, "model_type", None) not in ONE_IMAGE_AT_A_TIME)


def _clips(config: Any, size: Size) -> dict[str, Tensor]:
    assert size.grid is not None
    frames = config.tubelet_size * (1 + sum(size.grid) % 3)
    sides = (config.patch_size * n for n in size.grid)
    return {CLIPS: torch.randn(size.batch, frames, config.in_chans, *sides)}


def _patch_size(config: Any, module: nn.Module) -> int | None:
    """Return the first patch size that the config, a module or the first convolution states, if square."""
    stated = [getattr(holder, "patch_size", None) for holder in (config, *module.modules())]
    convolution = _first_convolution(module)
    if convolution and convolution.stride == convolution.kernel_size:
        stated.append(convolution.stride)

    for size in stated:
        if isinstance(size, int):
            return size
        if isinstance(size, tuple | list):
            return size[0] if len(size) == 2 and size[0] == size[1] else None
    return None


def _channels(config: Any, module: nn.Module) -> int:
    """Return the number of channels that the config, a module or the first convolution states, or else 3."""
    for holder in (config, *module.modules()):
        for name in ("num_channels", "in_chans"):
            channels = getattr(holder, name, None)
            if isinstance(channels, int):
                return channels

    convolution = _first_convolution(module)
    return convolution.in_channels if convolution else 3


def _first_convolution(module: nn.Module) -> nn.Conv2d | None:
    return next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
