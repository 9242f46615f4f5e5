"""Wraps an image model so that it normalises its own pixels, or gives chosen layers as feature maps."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.calling import call
from rope_export.backbones.inputs import Image, RawImage
from rope_export.backbones.loading.timm_models import Features
from rope_export.backbones.reference.backbone import Backbone
from rope_export.core.errors import RequestError, UnsupportedError
from rope_export.core.images import ImageEnds, Normalization

WRAP_IT = "Do that in a wrapper of your own, and pass file.py:function."
# timm's models have the first, and those of Meta's DINOv2 and DINOv3 the second.
METHODS = ("forward_intermediates", "get_intermediate_layers")


def with_image_ends(backbone: Backbone, ends: ImageEnds) -> Backbone:
    """Return the model with these ends. Raises RequestError if it cannot have them."""
    if not ends:
        return backbone
    inputs = backbone.inputs
    if not isinstance(inputs, Image):
        raise RequestError("--layers and --normalize are for a model that takes an image.", "Leave them out.")
    if ends.layers:
        maps = _FeatureMaps(backbone.module, ends.layers)
        backbone = replace(backbone, module=maps, exported_output=None, dropped_head=None)
    normalization = ends.normalization
    if normalization is None:
        return backbone

    if len(normalization.mean) != inputs.channels:
        raise RequestError(
            f"The model takes {inputs.channels} channels, and --normalize is for {len(normalization.mean)}.",
            "Give a mean and a deviation for each.",
        )
    raw = RawImage(inputs.patch_size, inputs.channels, batched=inputs.batched, normalization=normalization)
    return replace(backbone, module=_Normalizing(backbone.module, inputs.name, normalization), inputs=raw)


class _Normalizing(nn.Module):
    offset: Tensor
    scale: Tensor

    def __init__(self, model: nn.Module, input_name: str, normalization: Normalization) -> None:
        super().__init__()
        self.model = model
        self.input_name = input_name
        for name, numbers in zip(("offset", "scale"), normalization.offset_and_scale(), strict=True):
            self.register_buffer(name, torch.from_numpy(numbers))

    def forward(self, image: Tensor) -> Any:
        pixels = (image - self.offset.to(image.dtype)) * self.scale.to(image.dtype)
        return call(self.model, {self.input_name: pixels})


class _FeatureMaps(nn.Module):
    """Gives the patches of some layers as `[batch, channels, rows, columns]`, after the model's last norm.

    Only a model's own library knows where its patches lie among its tokens, so that is asked for them.
    """

    def __init__(self, model: Any, layers: Sequence[int]) -> None:
        super().__init__()
        self.model = model.model if isinstance(model, Features) else model
        self.is_transformers = type(model).__module__.startswith("transformers.")
        has_method = any(hasattr(self.model, name) for name in METHODS)
        if self.is_transformers:
            self.layers = _from_the_start(layers, model.config.num_hidden_layers)
            self.model = _transformers_backbone(model, self.layers)
        elif has_method and hasattr(self.model, "blocks"):
            self.layers = _from_the_start(layers, len(self.model.blocks))
        else:
            raise UnsupportedError("The model has no method that gives its layers' features.", WRAP_IT)

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        if self.is_transformers:
            maps = self.model(pixel_values).feature_maps
        elif hasattr(self.model, "forward_intermediates"):
            maps = self.model.forward_intermediates(
                pixel_values, self.layers, norm=True, intermediates_only=True
            )
        else:
            maps = self.model.get_intermediate_layers(pixel_values, n=self.layers, reshape=True, norm=True)
        return {f"feature_map_{layer}": features for layer, features in zip(self.layers, maps, strict=True)}


def _from_the_start(layers: Sequence[int], count: int) -> list[int]:
    """Return the layers in ascending order, each counted from the first."""
    for layer in layers:
        if not -count <= layer < count:
            raise RequestError(f"The model has no layer {layer}.", f"Give --layers from 0 to {count - 1}.")
    return sorted({layer % count for layer in layers})


def _transformers_backbone(model: Any, layers: Sequence[int]) -> nn.Module:
    """Return transformers' class for feature maps, with the model's tensors and no layer past the last."""
    from transformers import MODEL_FOR_BACKBONE_MAPPING

    if type(model.config) not in MODEL_FOR_BACKBONE_MAPPING:
        raise UnsupportedError(f"transformers gives no feature maps of a {model.config.model_type}.", WRAP_IT)
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = layers[-1] + 1
    config.stage_names = config.stage_names[: config.num_hidden_layers + 1]
    # Its stage 0 is the embeddings.
    config.set_output_features_output_indices(None, [layer + 1 for layer in layers])
    config.apply_layernorm = True
    config.reshape_hidden_states = True
    with torch.device("meta"):
        result = MODEL_FOR_BACKBONE_MAPPING[type(config)](config)

    # A state dict would leave out the RoPE's frequencies.
    tensors: dict[str, Tensor] = {}
    for source in (model.base_model, model):
        tensors |= dict(source.named_parameters()) | dict(source.named_buffers())
    for name, _ in [*result.named_parameters(), *result.named_buffers()]:
        if name not in tensors:
            raise UnsupportedError(f"The checkpoint has no {name}, which its feature maps need.", WRAP_IT)
        path, _, attribute = name.rpartition(".")
        setattr(result.get_submodule(path), attribute, tensors[name])
    return result
