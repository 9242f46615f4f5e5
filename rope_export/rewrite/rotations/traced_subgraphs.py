"""Traces the modules that `export` uses on their own, as pieces to splice into another model's graph.

`replacing.trace_piece` calls the functions here by name.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from rope_export.core.dtypes import Dims
from rope_export.core.layouts import Layout
from rope_export.core.rope import Rope
from rope_export.core.targets import Target
from rope_export.graphs.build import TRACED_DIMS
from rope_export.graphs.finishing import finish, renumber
from rope_export.graphs.module import to_torch
from rope_export.graphs.rotations import Rotation, rotation_for
from rope_export.graphs.tables import Columns, GridTables, PositionTables
from rope_export.graphs.tracing import export_arguments, trace


class _Rotating(nn.Module):
    def __init__(self, rotation: Rotation) -> None:
        super().__init__()
        self.rotation = rotation

    def forward(self, *inputs: Tensor) -> Tensor:
        x, cos, sin = inputs
        return self.rotation(x, self.rotation.operands(x, cos, sin))


class _LookingUp(nn.Module):
    def __init__(self, tables: PositionTables, dtype: torch.dtype) -> None:
        super().__init__()
        self.tables = tables
        self.dtype = dtype

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.tables(*inputs, self.dtype)


class _OnGrid(nn.Module):
    def __init__(self, tables: GridTables, dtype: torch.dtype) -> None:
        super().__init__()
        self.tables = tables
        self.dtype = dtype

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.tables.of_grid(inputs[0], None, self.dtype)


def rotation_piece(layout: Layout, target: Target, dtype: np.dtype) -> bytes:
    """Trace the rotation of x `[batch, heads, tokens, head_dim]` by two tables `[batch, tokens, columns]`."""
    rotation = rotation_for(layout, target, _torch_type(dtype))
    table: Dims = ("batch", "tokens", layout.pairs if target.fused else layout.width)
    dims = {"x": ("batch", "heads", "tokens", layout.head_dim), "cos": table, "sin": table}
    return _traced(_Rotating(rotation), dims, dtype, ["y"], target)


def lookup_piece(
    rope: Rope, target: Target, max_position: int, shape: Dims, index_type: np.dtype, dtype: np.dtype
) -> bytes:
    """Trace the lookup of cos and sin, from positions of that shape and `index_type`."""
    module = _LookingUp(PositionTables(rope, target, max_position, _columns(target)), _torch_type(dtype))
    return _traced(module, {"position_ids": shape}, index_type, ["cos", "sin"], target)


def grid_piece(rope: Rope, target: Target, max_position: int, dtype: np.dtype) -> bytes:
    """Trace the way from a grid's height and width to two tables `[tokens, columns]`."""
    tables = GridTables(rope, max_position, _columns(target))
    module = _OnGrid(tables, _torch_type(dtype))
    return _traced(module, {"grid": (2,)}, np.dtype(np.int64), ["cos", "sin"], target)


def _columns(target: Target) -> Columns:
    return "pairs" if target.fused else "signed"


def _torch_type(dtype: np.dtype) -> torch.dtype:
    return to_torch(np.zeros(1, dtype)).dtype


def _traced(
    module: nn.Module, dims: Mapping[str, Dims], dtype: np.dtype, outputs: list[str], target: Target
) -> bytes:
    """Return the module as a serialized model, whose inputs have the shapes `dims` and the type `dtype`."""
    examples = {}
    for name, shape in dims.items():
        lengths = [TRACED_DIMS[dim] if isinstance(dim, str) else dim for dim in shape]
        examples[name] = to_torch(np.ones(lengths, dtype))

    model = trace(module.eval(), export_arguments(examples, dims, outputs, target.opset))
    # The exporter names a Cos node's result "cos" too.
    renumber(model.graph)
    return ir.to_proto(finish(model, target, {}, {})).SerializeToString()
