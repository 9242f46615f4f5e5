"""Reads the RoPE of a model that is built from Meta's own DINOv3 classes."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rope_export.backbones.calling import call, spare_copy, tensors_for
from rope_export.backbones.input_axes import traced_size
from rope_export.backbones.inputs import Image
from rope_export.backbones.recognition.by_class import is_dinov3_class
from rope_export.sources.grid_specs import dinov3_variants
from rope_export.sources.variant import Variant

ATTENDING = ("scaled_dot_product_attention", "softmax", "multi_head_attention_forward")


class _Attentions(TorchFunctionMode):
    """Counts the calls that may be attention."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += getattr(func, "__name__", "") in ATTENDING
        return func(*args, **kwargs or {})


def meta_variants(model: nn.Module, inputs: Image) -> list[Variant]:
    """Return the RoPE of the model's one DINOv3 class, or nothing if that does not speak for all attention.

    It does not where a head attends without it, or where the model resizes its image.
    """
    model = spare_copy(model)
    ropes: list[Any] = [module for module in model.modules() if is_dinov3_class(module)]
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "apply_rope")]
    if len(ropes) != 1 or not layers:
        return []

    size = traced_size(inputs)
    grids = set()
    rotated_shapes = []

    def note_grid(_module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        grids.add((kwargs.get("H"), kwargs.get("W")))

    ropes[0].register_forward_pre_hook(note_grid, with_kwargs=True)
    for layer in layers:

        def apply_rope(q: Any, *others: Any, original: Any = layer.apply_rope) -> Any:
            rotated_shapes.append(q.shape)
            return original(q, *others)

        layer.apply_rope = apply_rope

    try:
        with torch.no_grad(), _Attentions() as attentions:
            call(model, tensors_for(model, inputs.make(size)))
    except Exception:  # A model raises whatever its code does. Its outputs then meet the same error.
        return []
    if grids != {size.grid} or len(set(rotated_shapes)) != 1 or len(rotated_shapes) != attentions.count:
        return []

    _, heads, tokens, head_dim = rotated_shapes[0]
    spec = {
        "kind": "dinov3",
        "embed_dim": heads * head_dim,
        "num_heads": heads,
        "periods": ropes[0].periods.tolist(),
        "normalize_coords": ropes[0].normalize_coords,
        "prefix_tokens": tokens - size.tokens,
    }
    return dinov3_variants(spec)
