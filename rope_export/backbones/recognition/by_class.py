"""Recognises the RoPE modules of transformers and of DINOv3 by their classes, without running them."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from rope_export.backbones.exportable_modules import DINO_SETTINGS, ExportableImageRotary, ExportableRotary
from rope_export.sources.families import part_family
from rope_export.sources.model_config import Part, part_variants
from rope_export.sources.variant import Variant
from rope_export.variants.dinov3 import RopePositionEmbedding

LOOKS_LIKE_ROPE = re.compile(r"Rotary|Rope|RoPE")
EXPORTABLE_CLASSES = (ExportableRotary, ExportableImageRotary, RopePositionEmbedding)


def rope_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the path of each module that its class shows to be a RoPE, with the module."""
    for name, child in model.named_children():
        if _is_named_like_rope(child) or is_dinov3_class(child) or isinstance(child, EXPORTABLE_CLASSES):
            yield name, child
        else:
            for inner_path, module in rope_modules(child):
                yield f"{name}.{inner_path}", module


def _is_named_like_rope(module: nn.Module) -> bool:
    """Tell whether a module has a RoPE's name and, unlike an attention layer of such a name, no children."""
    return bool(LOOKS_LIKE_ROPE.search(type(module).__name__)) and not list(module.children())


def is_from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.") and hasattr(module, "config")


def is_as_configured(module: nn.Module) -> bool:
    """Tell whether a module is transformers' own, with the frequencies and the factor of its config."""
    if not is_from_transformers(module):
        return False
    try:
        rebuilt = type(module)(module.config)
    except (TypeError, ValueError):
        return False
    if getattr(rebuilt, "attention_scaling", 1) != getattr(module, "attention_scaling", 1):
        return False

    # Dynamic scaling changes inv_freq as it runs, and keeps the original beside it.
    rope_type = str(getattr(module, "rope_type", ""))
    rescales = "dynamic" in rope_type or "longrope" in rope_type
    buffers = dict(module.named_buffers())
    for name, expected in rebuilt.named_buffers():
        is_unchanged = name in buffers and torch.equal(expected, buffers[name])
        may_change = rescales and "original" not in name
        if not is_unchanged and not may_change:
            return False
    return True


def variants_of(module: nn.Module) -> list[Variant]:
    """Return the RoPEs of a transformers rotary module, each proven to be what its model's config means.

    Raises:
        RequestError: The model's family is unknown or refused.
    """
    config: Any = copy.deepcopy(module.config)
    return part_variants(Part((), config, {}), part_family(type(config).model_type))


def is_dinov3_class(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("periods", "D_head", *DINO_SETTINGS))
