"""Runs a skeleton's attention layers at chosen positions.

A language model runs whole, since it may decide layer by layer whether to rotate. Other models derive
their positions from pixels or audio, so their rotary module and attention layers are called directly.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.core.sizes import Grid
from rope_export.sources.config_spec import sam3_side
from rope_export.sources.upstream.skeleton import Skeleton, is_rotary

CROSS_ATTENTION = re.compile("cross|encoder_attn")
TABLE_ARGUMENTS = ("position_embeddings", "freqs_ci")
# The other states that a layer attends to, and the fewest tokens that it takes of them.
CONTEXTS = {"encoder_hidden_states": 1, "context_hidden_states": 0}


class Driver:
    """For models whose rotary module takes `position_ids`. Positions are `[axes, batch, tokens]`."""

    runs_whole = True

    def __init__(self, config: Any, model_class: type[nn.Module] | None = None) -> None:
        self.config = config
        self.skeleton = Skeleton(config, model_class)
        self.model = self.skeleton.model

    def reaches(self, positions: np.ndarray) -> np.ndarray:
        """`[tokens]`: which of them upstream has an answer for."""
        return np.ones(positions.shape[-1], bool)

    def run(self, positions: np.ndarray, grid: Grid | None = None) -> None:
        rotary = max(self.skeleton.fresh_rotaries(), key=self._is_own)
        batch, tokens = positions.shape[1:]
        ids = self._position_ids(torch.from_numpy(positions))
        if (
            self.runs_whole
            and len(positions) != 2
            and {"input_ids", "position_ids"} <= set(_parameters(self.model))
        ):
            words = torch.ones(batch, tokens, dtype=torch.int64)
            # With no mask, transformers takes a jump in the positions for the start of another sequence.
            self.model(input_ids=words, attention_mask=words, position_ids=ids, use_cache=False)
            return
        layer_types = getattr(self.config, "layer_types", None)
        by_type = "layer_type" in _parameters(rotary)
        for name, layer in self.model.named_modules():
            if _is_self_attention(name, layer) and self._is_own(layer):
                extra = [layer_types[layer_index(name)]] if by_type and layer_types else []
                self._attend(layer, self._tables(rotary, ids, grid, *extra), ids, batch, tokens)

    def _is_own(self, module: nn.Module) -> bool:
        """Otherwise it belongs to an encoder inside the model, which is a part with its own config."""
        return type(getattr(module, "config", self.config)) is type(self.config)

    def _attend(self, layer: nn.Module, tables: Any, ids: Tensor, batch: int, tokens: int) -> None:
        wanted = _parameters(layer)
        width = next(child for child in layer.modules() if isinstance(child, nn.Linear)).in_features
        hidden = torch.zeros((tokens, width) if "cu_seqlens" in wanted else self._shape(batch, tokens, width))
        _, *others = wanted
        # Masks are left out.
        offered: dict[str, Any] = {name: None for name in others if _is_required(wanted[name])}
        offered |= dict.fromkeys(TABLE_ARGUMENTS, tables) | {"key": hidden, "value": hidden}
        offered |= {"position_ids": ids, "cu_seqlens": torch.tensor([0, tokens])}
        offered |= {name: hidden[:, :count] for name, count in CONTEXTS.items() if name in offered}
        layer(hidden, **{name: value for name, value in offered.items() if name in others})

    def _shape(self, batch: int, tokens: int, width: int) -> tuple[int, ...]:
        return batch, tokens, width

    def _position_ids(self, positions: Tensor) -> Tensor:
        return {1: positions[0], 2: positions[:, 0].T, 3: positions}[len(positions)]

    def _tables(self, rotary: nn.Module, ids: Tensor, grid: Grid | None, *layer_type: str) -> Any:
        return rotary(torch.zeros(1), ids, *layer_type)


class LayerDriver(Driver):
    """For models that take audio codes, patches or another model's states beside their positions."""

    runs_whole = False


class TwoAxisDriver(Driver):
    """NeoMME takes rows and columns, and no third axis."""

    def _position_ids(self, positions: Tensor) -> Tensor:
        return positions[:2]


class VideoDriver(LayerDriver):
    """MiniMax's vision tower takes `[tokens, 3]`, and has no batch."""

    def _tables(self, rotary: nn.Module, ids: Tensor, grid: Grid | None, *layer_type: str) -> Any:
        return rotary(torch.zeros(1), ids.flatten(1).T)


class MemoryDriver(LayerDriver):
    """SAM 2's memory attention takes the column before the row, and an axis for its points."""

    def _position_ids(self, positions: Tensor) -> Tensor:
        return positions[:, 0].T.flip(-1)

    def _shape(self, batch: int, tokens: int, width: int) -> tuple[int, ...]:
        return batch, 1, tokens, width


class WindowDriver(MemoryDriver):
    """Each layer of SAM 3's ViT keeps its own positions: those of a window, or fractions across the image."""

    def reaches(self, positions: np.ndarray) -> np.ndarray:
        return np.all(positions < min(self.config.window_size, sam3_side(self.config)), axis=(0, 1))

    def run(self, positions: np.ndarray, grid: Grid | None = None) -> None:
        rows, columns = torch.from_numpy(positions[:, 0])
        for layer in self.model.get_submodule("layers").children():
            own: Any = layer
            ids = own.precompute_positions(self.config, own.window_size)[
                rows * (own.window_size or sam3_side(self.config)) + columns
            ]
            self._attend(own.attention, own.rotary_emb(torch.zeros(1), ids), ids, 1, len(ids))


class BatchedAxialDriver(Driver):
    """Gemma 4's vision tower takes `[batch, tokens, 2]`."""

    def _position_ids(self, positions: Tensor) -> Tensor:
        return positions.permute(1, 2, 0)


class BoundedDriver(Driver):
    """GPT-J's table ends with its context."""

    def reaches(self, positions: np.ndarray) -> np.ndarray:
        return (positions < self.config.max_position_embeddings).all(axis=(0, 1))


class FixedGridDriver(Driver):
    """Llama 4's vision tower has one table: its grid, counted from 1, then the class token at (0, 0)."""

    @property
    def side(self) -> int:
        return self.config.image_size // self.config.patch_size

    def reaches(self, positions: np.ndarray) -> np.ndarray:
        on_grid = ((positions >= 1) & (positions <= self.side)).all(axis=(0, 1))
        return on_grid | (positions == 0).all(axis=(0, 1))

    def _tables(self, rotary: nn.Module, ids: Tensor, grid: Grid | None, *layer_type: str) -> Any:
        rows = torch.where(ids[:, 0] == 0, -1, (ids[:, 0] - 1) * self.side + ids[:, 1] - 1)
        return rotary(torch.zeros(1))[rows]


class PixelDriver(Driver):
    """DINOv3 reads the grid off the image. Prefix tokens come first, with index -1."""

    def _tables(self, rotary: nn.Module, ids: Tensor, grid: Grid | None, *layer_type: str) -> Any:
        assert grid is not None
        image = torch.zeros(()).expand(1, 3, *(np.multiply(grid, self.config.patch_size)).tolist())
        patches = ids[ids[:, 0] >= 0]
        return tuple(table[patches[:, 0] * grid[1] + patches[:, 1]] for table in rotary(image))


DRIVERS = {
    "positions": Driver,
    "layers": LayerDriver,
    "two-axes": TwoAxisDriver,
    "video": VideoDriver,
    "memory": MemoryDriver,
    "windows": WindowDriver,
    "batched": BatchedAxialDriver,
    "bounded": BoundedDriver,
    "fixed-grid": FixedGridDriver,
    "pixels": PixelDriver,
}


def layer_index(name: str) -> int | None:
    number = re.search(r"\.(\d+)\.", f".{name}.")
    return int(number[1]) if number else None


def _parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD


def _is_self_attention(name: str, module: nn.Module) -> bool:
    if not type(module).__name__.endswith("Attention") or CROSS_ATTENTION.search(name):
        return False
    takes_tables = not set(_parameters(module)).isdisjoint(TABLE_ARGUMENTS)
    return takes_tables or (any(map(is_rotary, module.children())) and "position_ids" in _parameters(module))
