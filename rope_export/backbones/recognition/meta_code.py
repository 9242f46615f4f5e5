"""Reads the RoPE of a model that is built from Meta's own DINOv3 classes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rope_export.backbones.calling import call, spare_copy, tensors_for
from rope_export.backbones.exportable_modules import dinov3_drop_in
from rope_export.backbones.inputs import Image
from rope_export.backbones.recognition.by_class import is_dinov3_class
from rope_export.core.position_range import IMAGE_SIDE
from rope_export.core.sizes import Size
from rope_export.sources.grid_specs import dinov3_variants
from rope_export.sources.variant import Variant

ATTENTION = "scaled_dot_product_attention"
OTHER_ATTENTION = ("softmax", "multi_head_attention_forward")
GRIDS = (3, 5), (IMAGE_SIDE, 2), (2, IMAGE_SIDE)
# As a share of the largest value. It allows for tables in bf16.
TOLERANCE = 0.05


class _Watcher(TorchFunctionMode):
    """Pairs the q and k of each attention with what they were before the latest `apply_rope`."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self.has_other_attention = False
        self._unrotated: tuple[Tensor, ...] = ()
        for layer in layers:
            layer.apply_rope = self._watching(layer.apply_rope)

    def _watching(self, apply_rope: Any) -> Any:
        def watched(q: Tensor, k: Tensor, *others: Any) -> Any:
            self._unrotated = q, k
            return apply_rope(q, k, *others)

        return watched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == ATTENTION and self._unrotated:
            self.pairs += zip(self._unrotated, args[:2], strict=True)
            self._unrotated = ()
        elif name in (ATTENTION, *OTHER_ATTENTION):
            self.has_other_attention = True
        return func(*args, **kwargs or {})


def meta_variants(model: nn.Module, inputs: Image) -> list[Variant]:
    """Return the RoPE of the model's one DINOv3 class, if runs show that all attention gets just that.

    It does not where a head attends without it, a layer does more than rotate, or the image is resized.
    """
    ropes: list[Any] = [module for module in model.modules() if is_dinov3_class(module)]
    variants: list[Variant] = []
    for grid in GRIDS if len(ropes) == 1 else ():
        size = Size(grid[0] * grid[1], grid)
        pairs = _rotated_pairs(model, inputs, size)
        if not pairs or pairs[0][0].dim() != 4 or pairs[0][0].shape[2] < size.tokens:
            return []
        _, heads, tokens, _ = pairs[0][0].shape
        variants = variants or _variants(ropes[0], heads, prefix_tokens=tokens - size.tokens)
        tables = dinov3_drop_in(ropes[0]).eval()(H=grid[0], W=grid[1])
        if not all(_is_rotation(*pair, tables, variants[0].prefix_tokens) for pair in pairs):
            return []
    return variants


def _rotated_pairs(model: nn.Module, inputs: Image, size: Size) -> list[tuple[Tensor, Tensor]]:
    """Return each q and k before its rotation and in attention, or nothing if any attention has no RoPE."""
    model = spare_copy(model)
    watcher = _Watcher([module for module in model.modules() if hasattr(module, "apply_rope")])
    try:
        with torch.no_grad(), watcher:
            call(model, tensors_for(model, inputs.make(size)))
    except Exception:  # A model raises whatever its code does. Its outputs then meet the same error.
        return []
    return [] if watcher.has_other_attention else watcher.pairs


def _variants(rope: Any, heads: int, prefix_tokens: int) -> list[Variant]:
    spec = {
        "kind": "dinov3",
        "embed_dim": heads * rope.D_head,
        "num_heads": heads,
        "periods": rope.periods.tolist(),
        "normalize_coords": rope.normalize_coords,
        "prefix_tokens": prefix_tokens,
    }
    return dinov3_variants(spec)


def _is_rotation(before: Tensor, after: Tensor, tables: tuple[Tensor, Tensor], prefix: int) -> bool:
    sin, cos = tables
    if before.shape != after.shape or before.shape[2:] != (prefix + len(sin), sin.shape[1]):
        return False
    patches = before[:, :, prefix:]
    first, second = patches.chunk(2, dim=-1)
    rotated = patches * cos + torch.cat([-second, first], dim=-1) * sin
    expected = torch.cat([before[:, :, :prefix], rotated], dim=2)
    return bool((after - expected).abs().max() <= TOLERANCE * expected.abs().max())
