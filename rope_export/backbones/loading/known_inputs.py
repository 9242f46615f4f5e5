"""A model's inputs, where its config or its first layer says what they are."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.inputs import Image, Inputs, Latents, Tokens
from rope_export.backbones.loading.diffusers_models import diffusers_inputs
from rope_export.backbones.vision_towers import Tower
from rope_export.core.sizes import Size

# These join a batch of images into one sequence, in a Python loop.
ONE_IMAGE_AT_A_TIME = ("pixtral",)
CLIPS = "pixel_values_videos"


def known_inputs(module: nn.Module) -> Inputs | None:
    if isinstance(module, Tower):
        return module.inputs
    config: Any = getattr(module, "config", module)
    wanted = inspect.signature(module.forward).parameters
    if "input_ids" in wanted and hasattr(config, "get_text_config"):
        text = config.get_text_config()
        size = getattr(text, "vocab_size", None)
        return Tokens(size, bos_token_id=getattr(text, "bos_token_id", None)) if size else None
    if latents := diffusers_inputs(module):
        return latents
    required = [
        parameter
        for parameter in wanted.values()
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    if len(required) > 1 or not (patch := _patch_size(config, module)):
        return None
    if CLIPS in wanted and hasattr(config, "tubelet_size"):
        return Latents(
            partial(_clips, config), grid=True, names={CLIPS: ("", "frames", "", "height", "width")}
        )
    if any(isinstance(each, nn.Conv3d) for each in module.modules()):
        return None
    first = next((conv2d for conv2d in module.modules() if isinstance(conv2d, nn.Conv2d)), None)
    stated = (
        getattr(each, name, None)
        for each in (config, *module.modules())
        for name in ("num_channels", "in_chans")
    )
    channels = next((each for each in stated if isinstance(each, int)), first.in_channels if first else 3)
    return Image(patch, channels, batched=getattr(config, "model_type", None) not in ONE_IMAGE_AT_A_TIME)


def _clips(config: Any, size: Size) -> dict[str, Tensor]:
    assert size.grid is not None
    frames = config.tubelet_size * (1 + sum(size.grid) % 3)
    sides = (config.patch_size * n for n in size.grid)
    return {CLIPS: torch.randn(size.batch, frames, config.in_chans, *sides)}


def _patch_size(config: Any, module: nn.Module) -> int | None:
    stated = [getattr(each, "patch_size", None) for each in (config, *module.modules())]
    first = next((conv2d for conv2d in module.modules() if isinstance(conv2d, nn.Conv2d)), None)
    if first and first.stride == first.kernel_size:
        stated.append(first.stride)
    size = next((each for each in stated if isinstance(each, int | tuple | list)), None)
    if isinstance(size, tuple | list):
        return size[0] if len(size) == 2 and size[0] == size[1] else None
    return size
