"""Exportable modules that take the place of a model's own RoPE modules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from rope_export.graphs.tables import PositionTables
from rope_export.variants.dinov3 import RopePositionEmbedding

DINO_SETTINGS = ("normalize_coords", "shift_coords", "jitter_coords", "rescale_coords")


@dataclass(frozen=True)
class TableForm:
    """How a rotary module hands its tables to the attention layers."""

    sin_first: bool = False
    # So many axes of length 1 go in front of each table.
    leading_axes: int = 0
    # If this is False, the tables are fp32 whatever the type of the input.
    in_input_type: bool = True


class _StaysFp32(nn.Module):
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let buffers follow a change of device only, since `model.half()` must not round frequencies."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


class ExportableRotary(_StaysFp32):
    """Replaces transformers' rotary modules that take `(x, position_ids)`, and perhaps a layer type."""

    def __init__(self, config: Any, tables: Mapping[str | None, tuple[PositionTables, TableForm]]) -> None:
        super().__init__()
        self.config = config
        self.forms = {layer_type: form for layer_type, (_, form) in tables.items()}
        self.tables = nn.ModuleDict(
            {_module_name(layer_type): module for layer_type, (module, _) in tables.items()}
        )

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, ...]:
        if position_ids.is_floating_point():
            raise TypeError("A patched RoPE takes whole positions, and these are floats.")
        form = self.forms[layer_type]
        tables = self.tables[_module_name(layer_type)]
        assert isinstance(tables, PositionTables)
        if tables.rope.kind == "mrope":
            # Plain text has one row of positions, which holds for time, height and width alike.
            position_ids = position_ids.expand(3, -1, -1)

        cos, sin = tables(position_ids, x.dtype if form.in_input_type else torch.float32)
        ordered = (sin, cos) if form.sin_first else (cos, sin)
        new_axes = (None,) * form.leading_axes
        return tuple(table[new_axes] for table in ordered)


def _module_name(layer_type: str | None) -> str:
    """Return the key of a layer type's tables. A ModuleDict takes neither None nor its own names."""
    return f"for_{layer_type}"


class ExportableImageRotary(_StaysFp32):
    """Replaces the rotary module of transformers' DINOv3, which is given the image itself."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        config = original.config
        self.config = config
        self.patch_size = (
            config.patch_size if isinstance(config.patch_size, list | tuple) else [config.patch_size] * 2
        )
        # Each frequency turns a pair of channels on each of the two axes.
        head_dim = 4 * len(original.inv_freq)
        self.rope = RopePositionEmbedding(
            head_dim,
            num_heads=1,
            shift_coords=config.pos_embed_shift,
            jitter_coords=config.pos_embed_jitter,
            rescale_coords=config.pos_embed_rescale,
        )
        self.rope.register_buffer("periods", 1 / original.inv_freq.float(), persistent=False)

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        height, width = pixel_values.shape[2:]
        # DINOv3's own code returns sin first, and transformers expects cos first.
        sin, cos = self.rope(H=height // self.patch_size[0], W=width // self.patch_size[1])
        return cos.to(pixel_values.dtype), sin.to(pixel_values.dtype)


def dinov3_drop_in(original: Any) -> RopePositionEmbedding:
    """Return an exportable module with the settings and the periods of one from DINOv3's own code."""
    settings = {name: getattr(original, name) for name in DINO_SETTINGS}
    module = RopePositionEmbedding(
        original.D_head, num_heads=1, dtype=getattr(original, "dtype", None), **settings
    )
    # The periods are copied, since a checkpoint may hold others than its settings give.
    for name in ("base", "min_period", "max_period"):
        setattr(module, name, getattr(original, name, None))
    module.periods = original.periods
    return module
