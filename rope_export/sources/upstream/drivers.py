"""Runs a skeleton's attention layers at chosen positions.

A language model runs whole, since it may decide layer by layer whether to rotate. Other models derive
their positions from pixels or audio, so their rotary module and attention layers are called directly.

A driver knows how one kind of model takes its positions. models/families.toml names each family's driver.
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
    """Drives a model whose rotary module takes `position_ids`. Positions are `[axes, batch, tokens]`."""

    # If this is false, the layers are called one by one even where the model takes token ids.
    runs_whole = True

    def __init__(self, config: Any, model_class: type[nn.Module] | None = None) -> None:
        self.config = config
        self.skeleton = Skeleton(config, model_class)
        self.model = self.skeleton.model

    def reaches(self, positions: np.ndarray) -> np.ndarray:
        """Tell, for each token, whether the model has a rotation for its position."""
        return np.ones(positions.shape[-1], bool)

    def run(self, positions: np.ndarray, grid: Grid | None = None) -> None:
        """Run every self-attention layer at these positions, with rotary modules that remember nothing."""
        # This takes the first that belongs to this part, or else the first of all.
        rotary = max(self.skeleton.fresh_rotaries(), key=self._belongs_to_part)
        batch, tokens = positions.shape[1:]
        ids = self._position_ids(torch.from_numpy(positions))

        if self.runs_whole and len(positions) != 2 and _takes_token_ids(self.model):
            ones = torch.ones(batch, tokens, dtype=torch.int64)
            # With no mask, transformers takes a jump in the positions for the start of another sequence.
            self.model(input_ids=ones, attention_mask=ones, position_ids=ids, use_cache=False)
            return

        layer_types = getattr(self.config, "layer_types", None)
        takes_layer_type = "layer_type" in _parameters(rotary)
        for name, layer in self.model.named_modules():
            if not (_is_self_attention(name, layer) and self._belongs_to_part(layer)):
                continue
            if takes_layer_type and layer_types:
                tables = self._tables(rotary, ids, grid, layer_types[layer_index(name)])
            else:
                tables = self._tables(rotary, ids, grid)
            self._call_layer(layer, tables, ids, batch, tokens)

    def _belongs_to_part(self, module: nn.Module) -> bool:
        """Tell this part's modules from those of an encoder inside it, which has a config of its own."""
        return type(getattr(module, "config", self.config)) is type(self.config)

    def _call_layer(self, layer: nn.Module, tables: Any, ids: Tensor, batch: int, tokens: int) -> None:
        """Call an attention layer alone, on zeros, with whichever arguments its signature asks for."""
        parameters = _parameters(layer)
        first_projection = next(child for child in layer.modules() if isinstance(child, nn.Linear))
        width = first_projection.in_features
        if "cu_seqlens" in parameters:
            hidden = torch.zeros((tokens, width))
        else:
            hidden = torch.zeros(self._hidden_shape(batch, tokens, width))

        # The first parameter takes the hidden state. Masks and other required ones with no value get None.
        _, *keywords = parameters
        offered: dict[str, Any] = {name: None for name in keywords if _is_required(parameters[name])}
        offered |= dict.fromkeys(TABLE_ARGUMENTS, tables)
        offered |= {
            "key": hidden,
            "value": hidden,
            "position_ids": ids,
            "cu_seqlens": torch.tensor([0, tokens]),
        }
        for name, context_tokens in CONTEXTS.items():
            if name in offered:
                offered[name] = hidden[:, :context_tokens]

        layer(hidden, **{name: value for name, value in offered.items() if name in keywords})

    def _hidden_shape(self, batch: int, tokens: int, width: int) -> tuple[int, ...]:
        return batch, tokens, width

    def _position_ids(self, positions: Tensor) -> Tensor:
        """Arrange the positions as the model takes them."""
        by_axis_count = {
            1: positions[0],  # [batch, tokens]
            2: positions[:, 0].T,  # [tokens, 2], for one image
            3: positions,  # [3, batch, tokens]
        }
        return by_axis_count[len(positions)]

    def _tables(self, rotary: nn.Module, ids: Tensor, grid: Grid | None, *layer_type: str) -> Any:
        """Call the rotary module, and return its tables as an attention layer takes them."""
        return rotary(torch.zeros(1), ids, *layer_type)


class LayerDriver(Driver):
    """Drives a model that takes audio codes, patches or another model's states beside its positions."""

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

    def _hidden_shape(self, batch: int, tokens: int, width: int) -> tuple[int, ...]:
        return batch, 1, tokens, width


class WindowDriver(MemoryDriver):
    """Each layer of SAM 3's ViT keeps its own positions: those of a window, or fractions across the image."""

    def reaches(self, positions: np.ndarray) -> np.ndarray:
        return np.all(positions < min(self.config.window_size, sam3_side(self.config)), axis=(0, 1))

    def run(self, positions: np.ndarray, grid: Grid | None = None) -> None:
        rows, columns = torch.from_numpy(positions[:, 0])
        layer: Any
        for layer in self.model.get_submodule("layers").children():
            layer_positions = layer.precompute_positions(self.config, layer.window_size)
            side = layer.window_size or sam3_side(self.config)
            ids = layer_positions[rows * side + columns]
            tables = layer.rotary_emb(torch.zeros(1), ids)
            self._call_layer(layer.attention, tables, ids, batch=1, tokens=len(ids))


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
        rows = ids[:, 0]
        columns = ids[:, 1]
        is_class_token = rows == 0
        table_rows = torch.where(is_class_token, -1, (rows - 1) * self.side + columns - 1)
        return rotary(torch.zeros(1))[table_rows]


class PixelDriver(Driver):
    """DINOv3 reads the grid off the image. Prefix tokens come first, with index -1."""

    def _tables(self, rotary: nn.Module, ids: Tensor, grid: Grid | None, *layer_type: str) -> Any:
        assert grid is not None
        image_size = np.multiply(grid, self.config.patch_size).tolist()
        image = torch.zeros(()).expand(1, 3, *image_size)
        patches = ids[ids[:, 0] >= 0]
        table_rows = patches[:, 0] * grid[1] + patches[:, 1]
        return tuple(table[table_rows] for table in rotary(image))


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
    """Return the first number in a module's dotted name, such as 3 for "layers.3.self_attn"."""
    number = re.search(r"\.(\d+)\.", f".{name}.")
    return int(number[1]) if number else None


def _parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters


def _takes_token_ids(model: nn.Module) -> bool:
    parameters = _parameters(model)
    return "input_ids" in parameters and "position_ids" in parameters


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD


def _is_self_attention(name: str, module: nn.Module) -> bool:
    """Tell whether this is self-attention that takes RoPE tables, or makes its own from `position_ids`."""
    if not type(module).__name__.endswith("Attention") or CROSS_ATTENTION.search(name):
        return False
    parameters = _parameters(module)
    if any(argument in parameters for argument in TABLE_ARGUMENTS):
        return True
    return any(map(is_rotary, module.children())) and "position_ids" in parameters
