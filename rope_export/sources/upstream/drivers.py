"""Runs a skeleton's attention layers at chosen positions.

A language model runs whole, since it may decide layer by layer whether to rotate. Other models derive
their positions from pixels or audio, so their rotary module and attention layers are called directly.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.core.sizes import Grid
from rope_export.sources.upstream.skeleton import Skeleton

TABLE_ARGUMENTS = ("position_embeddings", "freqs_ci")


class Driver:
    """For models whose rotary module takes `position_ids`. Positions are `[axes, batch, tokens]`."""

    def __init__(self, config: Any) -> None:
        self.config, self._skeleton = config, Skeleton(config)
        self.model = self._skeleton.model

    def reaches(self, positions: np.ndarray) -> np.ndarray:
        """`[tokens]`: which of them upstream has an answer for."""
        return np.ones(positions.shape[-1], bool)

    def run(self, positions: np.ndarray, grid: Grid | None = None) -> None:
        rotary, *_ = self._skeleton.fresh_rotaries()
        batch, tokens = positions.shape[1:]
        ids = self._position_ids(torch.from_numpy(positions))
        if len(positions) != 2 and {"input_ids", "position_ids"} <= _parameters(self.model):
            words = torch.ones(batch, tokens, dtype=torch.int64)
            # With no mask, transformers takes a jump in the positions for the start of another sequence.
            self.model(input_ids=words, attention_mask=words, position_ids=ids, use_cache=False)
            return
        tables = self._tables(rotary, ids, grid)
        offered: dict[str, Any] = dict.fromkeys(TABLE_ARGUMENTS, tables)
        offered |= {"attention_mask": None, "position_ids": ids, "cu_seqlens": torch.tensor([0, tokens])}
        for layer in filter(_is_attention, self.model.modules()):
            wanted = _parameters(layer)
            width = next(child for child in layer.modules() if isinstance(child, nn.Linear)).in_features
            hidden = torch.zeros((tokens, width) if "cu_seqlens" in wanted else (batch, tokens, width))
            layer(hidden, **{name: value for name, value in offered.items() if name in wanted})

    def _position_ids(self, positions: Tensor) -> Tensor:
        return {1: positions[0], 2: positions[:, 0].T, 3: positions}[len(positions)]

    def _tables(self, rotary: nn.Module, ids: Tensor, grid: Grid | None) -> Any:
        return rotary(torch.zeros(1), ids)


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

    def _tables(self, rotary: nn.Module, ids: Tensor, grid: Grid | None) -> Any:
        rows = torch.where(ids[:, 0] == 0, -1, (ids[:, 0] - 1) * self.side + ids[:, 1] - 1)
        return rotary(torch.zeros(1))[rows]


class PixelDriver(Driver):
    """DINOv3 reads the grid off the image. Prefix tokens come first, with index -1."""

    def _tables(self, rotary: nn.Module, ids: Tensor, grid: Grid | None) -> Any:
        assert grid is not None
        image = torch.zeros(()).expand(1, 3, *(np.multiply(grid, self.config.patch_size)).tolist())
        patches = ids[ids[:, 0] >= 0]
        return tuple(table[patches[:, 0] * grid[1] + patches[:, 1]] for table in rotary(image))


DRIVERS = {
    "positions": Driver,
    "batched": BatchedAxialDriver,
    "bounded": BoundedDriver,
    "fixed-grid": FixedGridDriver,
    "pixels": PixelDriver,
}


def _parameters(module: nn.Module) -> set[str]:
    return set(inspect.signature(module.forward).parameters)


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") and not _parameters(module).isdisjoint(TABLE_ARGUMENTS)
