"""Modules that turn a graph's positions input into cos and sin."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.core.layouts import Layout
from rope_export.core.rope import Rope
from rope_export.core.schedules import Dynamic, Floats, Switched
from rope_export.core.sizes import Size
from rope_export.core.targets import Target
from rope_export.graphs.phasors import (
    Computed,
    IntegerIndexing,
    Lookup,
    Phasor,
    RangeGuard,
    constant,
    indexing_for,
)
from rope_export.graphs.reshaping import with_last_axes
from rope_export.variants.grids import side_positions

# A table has one column for each pair, or one for each rotated channel. "signed" is the latter, with the
# rotation's sign folded into sin.
Columns = Literal["pairs", "channels", "signed"]


class PositionTables(nn.Module):
    """Turns `position_ids` into tables of `[batch, tokens, columns]`, or `[tokens, columns]` for axial."""

    def __init__(self, rope: Rope, target: Target, max_position: int, columns: Columns) -> None:
        super().__init__()
        self.rope = rope
        self.columns = columns
        self.indexing = indexing_for(target)
        self.guard = RangeGuard(max_position, self.indexing, target.fp16_only)

        schedule = rope.schedule
        count = max_position + 1
        # The frequencies change from this position on. It is None if the range ends before it.
        self.threshold = schedule.threshold if schedule.threshold and schedule.threshold < count else None
        frequency_sets = [schedule.at(1)]
        if self.threshold and isinstance(schedule, Switched):
            frequency_sets.append(schedule.at(count))
        if self.threshold and isinstance(schedule, Dynamic):
            # The lookup ends at the threshold, and the angles past it are computed.
            count = self.threshold
            self.frequencies = constant(schedule.at(1))
            self.exponents = constant(-np.arange(schedule.pairs) / (schedule.pairs - 1))
        self.lookup = Lookup(np.array(frequency_sets), rope.amplitude, count, self.indexing)

        # Vendors' compilers get the plain form, which keeps a device's tables small.
        self.in_few_nodes = target.operators is None and not self.threshold and len(self.lookup.radices) == 2
        self.gathers = target.gathers_channels
        self.signs = constant(rope.layout.column_signs)
        self.column_pairs = nn.Buffer(torch.tensor(rope.layout.column_pairs), persistent=False)
        # `[axes, pairs]`: 1 where that axis of the position drives that pair.
        masks = np.equal.outer(np.arange(rope.axis_count), rope.axes) * 1.0
        self.axis_masks = constant(masks[:, None, None] if rope.kind == "mrope" else masks)

    def forward(self, position_ids: Tensor, dtype: torch.dtype) -> Phasor:
        if self.in_few_nodes:
            cos, sin = self.lookup.guarded_in_few_nodes(position_ids, self.guard.max_position + 1)
        else:
            positions, one_or_nan = self.guard(position_ids)
            cos, sin = (table * one_or_nan for table in self._phasors(positions))

        if self.rope.axis_count > 1:
            # Each pair keeps the phasor of its own axis.
            axis = 0 if self.rope.kind == "mrope" else -2
            cos, sin = ((table * self.axis_masks).sum(axis) for table in (cos, sin))
        return self._in_columns(cos, sin, dtype)

    def _in_columns(self, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Phasor:
        """Spread tables of one column for each pair into the columns that were asked for."""
        if self.columns == "pairs":
            return cos.to(dtype), sin.to(dtype)
        if self.gathers:
            cos, sin = (table.index_select(-1, self.column_pairs) for table in (cos, sin))
            cos = cos.to(dtype)
            if self.columns == "signed":
                sin = sin * self.signs
            return cos, sin.to(dtype)

        # This is a Mul rather than a Neg, which Core ML lacks.
        first_sin = sin * -1.0 if self.columns == "signed" else sin
        layout = self.rope.layout
        return _spread(cos, cos, layout).to(dtype), _spread(first_sin, sin, layout).to(dtype)

    def _phasors(self, positions: Tensor) -> Phasor:
        """Return cos and sin of each pair, at the frequencies that the largest position calls for."""
        if self.threshold is None:
            return self.lookup(positions)
        schedule = self.rope.schedule
        if not isinstance(schedule, Dynamic):
            return self.lookup(positions, self.indexing.any_from(positions, self.threshold))

        # Dynamic RoPE is both looked up and computed, and the largest position picks one of the two.
        last_looked_up = self.threshold - 1
        excess = positions.reshape(-1).amax(0, keepdim=True) - last_looked_up
        near_cos, near_sin = self.lookup(self.indexing.clamp(positions, 0, last_looked_up))
        growth = torch.relu(excess.float()) * (schedule.factor / schedule.threshold) + 1
        angles = positions.float()[..., None] * (self.frequencies * growth**self.exponents)
        is_far = excess > 0
        where = self.indexing.where
        return where(is_far, angles.cos(), near_cos), where(is_far, angles.sin(), near_sin)


def _spread(first: Tensor, second: Tensor, layout: Layout) -> Tensor:
    """Lay out two values per pair in the order of the output channels."""
    if layout.pairing == "adjacent":
        pairs = torch.stack([first, second], dim=-1)
        return with_last_axes(pairs, first.dim() - 1, layout.width)
    if layout.pairing == "half-per-axis":
        blocks = [with_last_axes(table, table.dim() - 1, 2, layout.pairs // 2) for table in (first, second)]
        return with_last_axes(torch.cat(blocks, dim=-1), first.dim() - 1, layout.width)
    return torch.cat([first, second], dim=-1)


def _side_frequencies(rope: Rope, columns: Columns) -> Floats:
    """Return `[2, columns]`: the frequencies along the height and the width, 0 where the other drives."""
    per_pair = np.equal.outer([0, 1], rope.axes) * rope.schedule.at(1)
    if columns == "pairs":
        return per_pair
    per_channel = per_pair[:, rope.layout.column_pairs]
    return per_channel * rope.layout.column_signs if columns == "signed" else per_channel


def _join_sides(down: Phasor, across: Phasor) -> Phasor:
    """Return the tables of all H * W patches, from those of the H rows and of the W columns.

    In each column of the tables one side has angle 0, so a product and a sum are the whole angle addition.
    """
    across_cos, across_sin = across
    # Broadcasting both operands would make onnxruntime work in runs of one row of the table.
    down_cos, down_sin = (table[:, None].expand(-1, *across_cos.shape) for table in down)
    cos = down_cos * across_cos
    sin = down_sin + across_sin
    return cos.flatten(0, 1), sin.flatten(0, 1)


def _with_prefix(tables: Phasor, count: int) -> Phasor:
    """Put `count` rows of angle 0 in front, for the class and register tokens."""
    cos, sin = tables
    # Pad would crop if there were too few tokens, and tract takes no ConstantOfShape whose shape is computed.
    ones = cos.new_tensor([[1]]).expand(count, cos.shape[1])
    zeros = cos.new_tensor([[0]]).expand(count, cos.shape[1])
    return torch.cat([ones, cos]), torch.cat([zeros, sin])


class GridTables(nn.Module):
    """Turns a grid's height and width into tables of `[tokens, columns]`."""

    def __init__(self, rope: Rope, max_position: int, columns: Columns) -> None:
        super().__init__()
        self.scale = rope.grid_scale
        indexing = IntegerIndexing()
        self.guard = RangeGuard(max_position, indexing) if rope.integer_positions else None
        self.sides = nn.ModuleList()
        for frequencies in _side_frequencies(rope, columns):
            if self.guard:
                self.sides.append(Lookup(frequencies[None], 1.0, max_position + 1, indexing))
            else:
                self.sides.append(Computed(frequencies))

    def forward(self, height: int, width: int, tokens: int | None, dtype: torch.dtype) -> Phasor:
        """Return the tables. If `tokens` is given, those beyond the patches are prefix tokens."""
        number_type = torch.int64 if self.guard else torch.float32
        rows, columns = side_positions(self.scale, height, width, number_type)
        tables = _join_sides(self._side(0, rows, dtype), self._side(1, columns, dtype))
        return tables if tokens is None else _with_prefix(tables, tokens - height * width)

    def of_grid(self, grid: Tensor, tokens: int | None, dtype: torch.dtype) -> Phasor:
        """Do the same for a height and a width that come in a tensor."""
        height, width = (grid[axis].item() for axis in (0, 1))
        # The exporter cannot know these of sizes that it reads from a tensor.
        torch._check(height > 0)
        torch._check(width > 0)
        if tokens is not None:
            torch._check(tokens - height * width >= 0)
        return self(height, width, tokens, dtype)

    def _side(self, axis: int, positions: Tensor, dtype: torch.dtype) -> Phasor:
        if self.guard is None:
            cos, sin = self.sides[axis](positions)
        else:
            positions, one_or_nan = self.guard(positions)
            cos, sin = (table * one_or_nan for table in self.sides[axis](positions))
        return cos.to(dtype), sin.to(dtype)


class ConstantTables(nn.Module):
    """The tables of one fixed grid, made in float64."""

    def __init__(self, rope: Rope, size: Size, columns: Columns, dtype: torch.dtype) -> None:
        super().__init__()
        assert size.grid is not None
        sides = side_positions(rope.grid_scale, *size.grid, torch.float64)
        frequencies = torch.from_numpy(_side_frequencies(rope, columns))
        down, across = (torch.outer(sides[axis], frequencies[axis]) for axis in (0, 1))
        tables = _join_sides((down.cos(), down.sin()), (across.cos(), across.sin()))
        cos, sin = _with_prefix(tables, size.prefix)
        self.cos = nn.Buffer(cos.to(dtype), persistent=False)
        self.sin = nn.Buffer(sin.to(dtype), persistent=False)

    def forward(self) -> Phasor:
        return self.cos, self.sin
