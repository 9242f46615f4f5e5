"""Loads a MODEL that is a diffusers folder or id, and makes the inputs of those whose config says enough."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.inputs import Latents
from rope_export.backbones.loading.errors import require_whole_checkpoint
from rope_export.backbones.loading.random_weights import initialised, require_room
from rope_export.core.errors import UnsupportedError, brief, importing
from rope_export.core.sizes import Size

DIFFUSERS_WEIGHTS = tuple(
    f"diffusion_pytorch_model.{ending}"
    for ending in ("safetensors", "safetensors.index.json", "bin", "bin.index.json")
)
# With an image, Wan takes the last 512 tokens for the prompt.
WAN_PROMPT_TOKENS = 512
WAN_DEFAULT_IMAGE_TOKENS = 257


def is_diffusers(document: Mapping[str, Any]) -> bool:
    return "_class_name" in document and "model_type" not in document


def load_diffusers(document: Mapping[str, Any], weights: Path | None) -> nn.Module:
    """Build the model that a config.json describes, with the weights in a file, or else with random ones.

    Raises:
        UnsupportedError: diffusers has no such class, or the checkpoint is quantized.
        RequestError: The model does not fit in memory, or the checkpoint lacks weights.
    """
    diffusers = importing("diffusers", "A diffusers model", "diffusers")
    name = str(document["_class_name"])
    model_class: Any = getattr(diffusers, name, None)
    is_model_class = isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)
    if not is_model_class:
        raise UnsupportedError(
            f"diffusers has no model class {brief(name)}, and remote code is never run.",
            "Build the model in a file, and pass file.py:function.",
        )
    if weights and document.get("quantization_config"):
        raise UnsupportedError("The checkpoint is quantized.", "Give its float weights.")

    build = partial(model_class.from_config, dict(document))
    require_room(build)
    if weights is None:
        return initialised(build)

    # from_pretrained reads the config.json beside the weights, which need not be the config that was named.
    parameters = inspect.signature(model_class).parameters.values()
    settings = {parameter.name: document.get(parameter.name, parameter.default) for parameter in parameters}
    model, loading_info = model_class.from_pretrained(
        weights.parent,
        **{name: value for name, value in settings.items() if value is not inspect.Parameter.empty},
        torch_dtype=torch.float32,
        use_safetensors="safetensors" in weights.name,
        low_cpu_mem_usage=bool(model_class._keep_in_fp32_modules),
        local_files_only=True,
        output_loading_info=True,
    )
    require_whole_checkpoint(loading_info["missing_keys"])
    return model


def diffusers_inputs(module: nn.Module) -> Latents | None:
    """Return the inputs of a Flux or a Wan transformer, or None for any other module."""
    prompt = {"encoder_hidden_states": ("", "text_tokens")}
    match type(module).__name__:
        case "FluxTransformer2DModel":
            names = {"hidden_states": ("", "patches"), "img_ids": ("patches",), "txt_ids": ("text_tokens",)}
            return Latents(partial(_flux, module.config), grid=True, names=prompt | names)
        case "WanTransformer3DModel":
            names = {"hidden_states": ("", "", "frames", "height", "width")}
            return Latents(partial(_wan, module.config), grid=True, names=prompt | names)
    return None


def _lengths(size: Size) -> tuple[int, int, int]:
    """Return the height, the width, and a length of the prompt that varies with them."""
    assert size.grid is not None
    height, width = size.grid
    return height, width, 3 + (3 * height + width) % 7


def _flux(config: Any, size: Size) -> dict[str, Tensor]:
    height, width, text_tokens = _lengths(size)
    # The first axis numbers the images, of which an editing model has several.
    image_ids = torch.cartesian_prod(
        torch.tensor([size.batch // 3]), torch.arange(height), torch.arange(width)
    )
    inputs = {
        "hidden_states": torch.randn(size.batch, height * width, config.in_channels),
        "encoder_hidden_states": torch.randn(size.batch, text_tokens, config.joint_attention_dim),
        "pooled_projections": torch.randn(size.batch, config.pooled_projection_dim),
        "timestep": torch.rand(size.batch),
        "img_ids": image_ids.float(),
        "txt_ids": torch.zeros(text_tokens, 3),
    }
    if config.guidance_embeds:
        inputs["guidance"] = 5 * torch.rand(size.batch)
    return inputs


def _wan(config: Any, size: Size) -> dict[str, Tensor]:
    height, width, text_tokens = _lengths(size)
    if config.image_dim:
        text_tokens = WAN_PROMPT_TOKENS
    frames = 1 + (height + width) % 3
    sides = torch.tensor([frames, height, width]) * torch.tensor(config.patch_size)
    inputs = {
        "hidden_states": torch.randn(size.batch, config.in_channels, *sides.tolist()),
        "timestep": 1000 * torch.rand(size.batch),
        "encoder_hidden_states": torch.randn(size.batch, text_tokens, config.text_dim),
    }
    if config.image_dim:
        tokens = config.pos_embed_seq_len or WAN_DEFAULT_IMAGE_TOKENS
        inputs["encoder_hidden_states_image"] = torch.randn(size.batch, tokens, config.image_dim)
    return inputs
