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
OURS = (ExportableRotary, ExportableImageRotary, RopePositionEmbedding)


def rope_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in model.named_children():
        named_so = LOOKS_LIKE_ROPE.search(type(child).__name__) and next(child.children(), None) is None
        if named_so or is_dinov3_class(child) or isinstance(child, OURS):
            yield name, child
        else:
            yield from ((f"{name}.{inner}", module) for inner, module in rope_modules(child))


def is_from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.") and hasattr(module, "config")


def is_as_configured(module: nn.Module) -> bool:
    """Whether it is transformers' own, with the frequencies and the factor that its config gives."""
    if not is_from_transformers(module):
        return False
    try:
        new = type(module)(module.config)
    except (TypeError, ValueError):
        return False
    buffers = dict(module.named_buffers())
    # Dynamic scaling changes inv_freq as it runs, and keeps the original beside it.
    grows = "dynamic" in str(getattr(module, "rope_type", "")) or "longrope" in str(
        getattr(module, "rope_type", "")
    )
    return getattr(new, "attention_scaling", 1) == getattr(module, "attention_scaling", 1) and all(
        (name in buffers and torch.equal(buffer, buffers[name])) or (grows and "original" not in name)
        for name, buffer in new.named_buffers()
    )


def variants_of(module: nn.Module) -> list[Variant]:
    """The RoPEs of a transformers rotary module, each proven to be what its model's config means."""
    config: Any = copy.deepcopy(module.config)
    return part_variants(Part((), config, {}), part_family(type(config).model_type))


def is_dinov3_class(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("periods", "D_head", *DINO_SETTINGS))
