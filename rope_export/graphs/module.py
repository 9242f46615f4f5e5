"""The torch module behind a plan: it takes and returns what the graph does."""

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.core.dtypes import BF16, DType
from rope_export.graphs.phasors import Phasor
from rope_export.graphs.plan import Plan
from rope_export.graphs.rotations import PackedRotation, rotation_for
from rope_export.graphs.tables import ConstantTables, GridTables, PositionTables


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.long_name)


def to_torch(array: np.ndarray) -> Tensor:
    """Return the array as a tensor. Unlike torch.from_numpy, this takes bf16 too."""
    # torch warns of an array that is not writable.
    array = np.require(array, requirements="W")
    if array.dtype == BF16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class RopeModule(nn.Module):
    """Returns the rotated q and k, or only cos and sin if the plan is for a graph of tables."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        rope = plan.rope
        self.input_names = list(plan.inputs)
        self.dtype = torch_dtype(plan.dtype)
        self.table_dtype = torch_dtype(plan.rotation_dtype)

        rotation = rotation_for(rope.layout, plan.target, self.table_dtype) if plan.kind == "apply" else None
        self.rotation = PackedRotation(rotation) if rotation and plan.packing else rotation

        columns = rotation.columns if rotation else "channels"
        self.tables: nn.Module
        if rope.kind != "grid":
            self.tables = PositionTables(rope, plan.target, plan.max_position, columns)
        elif plan.fixed:
            self.tables = ConstantTables(rope, plan.fixed, columns, self.table_dtype)
        else:
            self.tables = GridTables(rope, plan.max_position, columns)
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        named = dict(zip(self.input_names, inputs, strict=True))
        cos, sin = self._tables(named)
        if self.rotation is None:
            return cos.to(self.dtype), sin.to(self.dtype)
        operands = self.rotation.operands(named["q"], cos, sin)
        q = self.rotation(named["q"].to(self.table_dtype), operands).to(self.dtype)
        k = self.rotation(named["k"].to(self.table_dtype), operands).to(self.dtype)
        return q, k

    def _tables(self, named: dict[str, Tensor]) -> Phasor:
        if "position_ids" in named:
            return self.tables(named["position_ids"], self.table_dtype)
        if "grid" not in named:
            return self.tables()
        assert isinstance(self.tables, GridTables)
        tokens = named["q"].shape[-2] if "q" in named else None
        return self.tables.of_grid(named["grid"], tokens, self.table_dtype)
