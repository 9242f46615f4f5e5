"""A MODEL that is a diffusers folder or id, and the inputs of those whose config says what they are."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.inputs import Latents
from rope_export.backbones.loading.random_weights import initialised, require_room
from rope_export.core.errors import RequestError, UnsupportedError, brief, importing
from rope_export.core.sizes import Size

DIFFUSERS_WEIGHTS = tuple(
    f"diffusion_pytorch_model.{ending}"
    for ending in ("safetensors", "safetensors.index.json", "bin", "bin.index.json")
)


def is_diffusers(document: Mapping[str, Any]) -> bool:
    return "_class_name" in document and "model_type" not in document


def load_diffusers(document: Mapping[str, Any], weights: Path | None) -> nn.Module:
    diffusers = importing("diffusers", "A diffusers model", "diffusers")
    name = str(document["_class_name"])
    kind: Any = getattr(diffusers, name, None)
    if not isinstance(kind, type) or not issubclass(kind, diffusers.ModelMixin):
        raise UnsupportedError(
            f"diffusers has no model class {brief(name)}, and remote code is never run.",
            "Build the model in a file, and pass file.py:function.",
        )
    model_class: Any = kind
    if weights and document.get("quantization_config"):
        raise UnsupportedError("The checkpoint is quantized.", "Give its float weights.")
    build = partial(model_class.from_config, dict(document))
    require_room(build)
    if weights is None:
        return initialised(build)
    # from_pretrained reads the config.json beside the weights, which need not be the config that was named.
    parameters = inspect.signature(model_class).parameters.values()
    settings = {parameter.name: document.get(parameter.name, parameter.default) for parameter in parameters}
    model, account = model_class.from_pretrained(
        weights.parent,
        **{name: value for name, value in settings.items() if value is not inspect.Parameter.empty},
        torch_dtype=torch.float32,
        use_safetensors="safetensors" in weights.name,
        low_cpu_mem_usage=bool(model_class._keep_in_fp32_modules),
        local_files_only=True,
        output_loading_info=True,
    )
    if missing := sorted(account["missing_keys"]):
        raise RequestError(
            f"The checkpoint lacks {brief(missing)}.", "Give a whole checkpoint of this model."
        )
    return model


def diffusers_inputs(module: nn.Module) -> Latents | None:
    prompt = {"encoder_hidden_states": ("", "text_tokens")}
    match type(module).__name__:
        case "FluxTransformer2DModel":
            names = {"hidden_states": ("", "patches"), "img_ids": ("patches",), "txt_ids": ("text_tokens",)}
            return Latents(partial(_flux, module.config), grid=True, names=prompt | names)
        case "WanTransformer3DModel":
            names = {"hidden_states": ("", "", "frames", "height", "width")}
            return Latents(partial(_wan, module.config), grid=True, names=prompt | names)
    return None


def _sides(size: Size) -> tuple[int, int, int]:
    """The height, the width, and the length of the prompt."""
    assert size.grid is not None
    return *size.grid, 3 + (3 * size.grid[0] + size.grid[1]) % 7


def _flux(config: Any, size: Size) -> dict[str, Tensor]:
    height, width, words = _sides(size)
    # The first axis numbers the images, of which an editing model has several.
    places = torch.cartesian_prod(torch.tensor([size.batch // 3]), torch.arange(height), torch.arange(width))
    inputs = {
        "hidden_states": torch.randn(size.batch, height * width, config.in_channels),
        "encoder_hidden_states": torch.randn(size.batch, words, config.joint_attention_dim),
        "pooled_projections": torch.randn(size.batch, config.pooled_projection_dim),
        "timestep": torch.rand(size.batch),
        "img_ids": places.float(),
        "txt_ids": torch.zeros(words, 3),
    }
    return inputs | {"guidance": 5 * torch.rand(size.batch)} if config.guidance_embeds else inputs


def _wan(config: Any, size: Size) -> dict[str, Tensor]:
    height, width, words = _sides(size)
    sides = torch.tensor([1 + (height + width) % 3, height, width]) * torch.tensor(config.patch_size)
    inputs = {
        "hidden_states": torch.randn(size.batch, config.in_channels, *sides.tolist()),
        "timestep": 1000 * torch.rand(size.batch),
        # With an image, the model takes the last 512 tokens for the prompt.
        "encoder_hidden_states": torch.randn(size.batch, 512 if config.image_dim else words, config.text_dim),
    }
    if config.image_dim:
        tokens = config.pos_embed_seq_len or 257
        inputs["encoder_hidden_states_image"] = torch.randn(size.batch, tokens, config.image_dim)
    return inputs
