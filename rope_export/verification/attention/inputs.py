"""Feeds an excerpt its positions, tables, mask and cache, and says which positions the model then gets."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import NotRunError, RequestError
from rope_export.core.float64 import angles_of, phasors_of
from rope_export.core.rope import Rope
from rope_export.core.scenarios import Step, grid_indices
from rope_export.onnx_files.interface.cache import Cache
from rope_export.onnx_files.interface.feeding import Feeder, as_table
from rope_export.onnx_files.interface.signature import Role, TensorInfo
from rope_export.onnx_files.operator_groups import HALF_TYPES
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.verification.attention.excerpt import BYTES, Excerpt, Key
from rope_export.verification.rope_graphs.expected import coordinates

Given = dict[Key, np.ndarray]


@dataclass(frozen=True)
class LayerInputs:
    feeder: Feeder
    # None for a layer that does not rotate.
    rope: Rope | None
    # Whether tables that are inputs repeat all their columns, rather than follow the channels of each pair.
    tiles_tables: bool = False

    @cached_property
    def _fp32_feeder(self) -> Feeder:
        """A feeder for the excerpt's cache, which holds floats of full width whatever the file's does."""

        def widened(info: TensorInfo) -> TensorInfo:
            is_narrow = ir.DataType.from_numpy(info.dtype) in (*HALF_TYPES, *BYTES)
            return replace(info, dtype=np.dtype(np.float32)) if info.role == Role.PAST and is_narrow else info

        signature = self.feeder.signature
        inputs = tuple(map(widened, signature.inputs))
        return replace(self.feeder, signature=replace(signature, inputs=inputs))

    def given(self, excerpt: Excerpt, evaluation: Evaluation, cache: Cache | None = None) -> Given:
        """Return the graph inputs and the shapes that the excerpt reads, at the evaluation's step.

        Raises:
            NotRunError: The inputs would be too large.
        """
        step = evaluation.step
        given = Given()
        try:
            for value in excerpt.graph_inputs:
                given[value] = self._input(str(value.name), step, cache)
        except RequestError as error:
            raise NotRunError(error.cause.rstrip(".")) from error
        for value in excerpt.outside_shapes:
            given[value] = evaluation.value(value)
        return given

    def _input(self, name: str, step: Step, cache: Cache | None) -> np.ndarray:
        info = next(candidate for candidate in self.feeder.signature.inputs if candidate.name == name)
        if info.role in (Role.COS, Role.SIN):
            return self._table(info, step)
        return self._fp32_feeder.input(name, step, cache)

    def positions(self, step: Step, axes: int) -> np.ndarray:
        """Return `[axes, batch, tokens]` as the file was given them. Prefix tokens on a grid are at -1."""
        size = step.size
        signature = self.feeder.signature
        if size.grid and self.feeder.layouts:
            return self.feeder.layouts.at(step).positions[:, None]
        if size.grid and step.positions is None:
            patch_indices = grid_indices(size.grid)[:, 0]
            indices = np.pad(patch_indices, ((0, 0), (size.prefix, 0)), constant_values=-1)
            return indices[:, None].repeat(size.batch, axis=1)

        positions = step.positions_on(axes)
        position_inputs = signature.having(Role.POSITIONS, Role.COS)
        if not position_inputs:
            return positions

        # An input that lacks an axis gets only the first entry along it.
        info = position_inputs[0]
        if info.role == Role.POSITIONS and "axes" not in info.axes:
            positions = positions[:1].repeat(axes, axis=0)
        if "batch" not in info.axes or info.length("batch") == 1:
            positions = positions[:, :1].repeat(size.batch, axis=1)
        return positions

    def segments(self, step: Step, layer: str) -> np.ndarray | None:
        """Return for each patch of a tower the number of the image or window that `layer` attends within."""
        layouts = self.feeder.layouts
        if layouts is None or not step.size.grid:
            return None
        layout = layouts.at(step)
        return layout.windows if layouts.is_windowed(layer) else layout.images

    def phasors(self, step: Step) -> np.ndarray:
        """Return `[batch or 1, tokens, pairs]` of the model's RoPE, in float64."""
        assert self.rope is not None
        return phasors_of(self.rope, angles_of(self.rope, self.coordinates(step), step.length))

    def coordinates(self, step: Step) -> np.ndarray:
        """Return the positions that the model's RoPE turns into angles."""
        assert self.rope is not None
        if step.size.grid and step.positions is None:
            return coordinates(self.rope, step)
        return self.positions(step, self.rope.axis_count).astype(np.float64)

    def _table(self, info: TensorInfo, step: Step) -> np.ndarray:
        """Return the model's cos or sin, for a file that takes it as an input."""
        if self.rope is None:
            raise NotRunError(f"it reads {info.name}, and the model's layer has no RoPE")
        layout = self.rope.layout
        phasors = self.phasors(step)
        table = phasors.real if info.role == Role.COS else phasors.imag
        if info.shape[-1] not in (layout.pairs, layout.width, None):
            raise NotRunError(
                f"{info.name} has {info.shape[-1]} columns, and the model rotates {layout.width}"
            )
        if info.shape[-1] != layout.pairs:
            table = np.tile(table, 2) if self.tiles_tables else table[..., layout.column_pairs]
        return as_table(table, info)
