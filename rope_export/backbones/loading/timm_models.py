"""Loads a MODEL that is a timm folder or id."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.calling import MAIN_OUTPUT
from rope_export.backbones.loading.random_weights import initialised, require_room
from rope_export.core.errors import RequestError, UnsupportedError, brief, importing, suggest

# These are in the order in which timm prefers them.
TIMM_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")
# The config's arguments go to timm's constructor, where these would name other files or downloads.
LOADER_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir")
ANY_SIZE = "dynamic_img_size"


def is_timm(document: Mapping[str, Any]) -> bool:
    return "architecture" in document and document.get("model_type") in (None, "timm_wrapper")


class Features(nn.Module):
    """Gives a timm model's features and its head's output, under transformers' names for them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        features = self.model.forward_features(pixel_values)
        head = "logits" if self.model.num_classes else "pooler_output"
        return {MAIN_OUTPUT: features, head: self.model.forward_head(features)}


def load_timm(document: Mapping[str, Any], weights: Path | None) -> nn.Module:
    """Build the model that a config.json describes, with the weights in a file, or else with random ones.

    Raises:
        UnsupportedError: timm has no such architecture.
        RequestError: The config names other weights, or the model does not fit in memory.
    """
    timm = importing("timm", "A timm model", "timm")
    build = _builder(timm, document)
    require_room(build)
    if weights is None:
        return Features(initialised(build))

    model = build()
    timm.models.load_checkpoint(model, str(weights), use_ema=False, weights_only=True)
    return Features(model)


def _builder(timm: Any, document: Mapping[str, Any]) -> Callable[[], nn.Module]:
    """Return a function that makes the config's model, for images of any size if it can take them."""
    name = str(document["architecture"])
    if not timm.is_model(name):
        raise UnsupportedError(f"timm has no architecture {brief(name)}.", suggest(name, timm.list_models()))
    model_args = document.get("model_args") or {}
    if refused := [key for key in model_args if key.startswith(LOADER_ARGUMENTS)]:
        raise RequestError(f"model_args.{refused[0]} names other weights.", "Remove it from config.json.")

    settings = {key: document[key] for key in ("num_classes", "global_pool") if key in document} | model_args
    # A tag can stand for another input size, which decides the size of a position embedding.
    pretrained_config = document.get("pretrained_cfg") or {}
    sizes = {key: value for key, value in pretrained_config.items() if key.endswith("input_size")}
    build = partial(timm.create_model, name, pretrained_cfg_overlay=sizes, **settings)

    with torch.device("meta"):
        model_class = type(build())
    # Otherwise a ViT takes only the size that it was trained at.
    if ANY_SIZE in inspect.signature(model_class).parameters and ANY_SIZE not in settings:
        return partial(build, **{ANY_SIZE: True})
    return build
