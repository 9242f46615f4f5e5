"""Weakens the rotation in an eager model, to learn whether a comparison would notice a wrong RoPE."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rope_export.backbones.recognition.by_value import (
    ELEMENTWISE,
    MATRIX_PRODUCTS,
    EagerTable,
    is_same_tensor,
    operator_name,
)


class Weakened(TorchDispatchMode):
    """Moves each table a `share` of the way to no rotation at all."""

    def __init__(self, tables: list[EagerTable], share: float) -> None:
        super().__init__()
        self._share = share
        self._tables = defaultdict[torch.Size, list[EagerTable]](list)
        for table in tables:
            self._tables[table.values.shape].append(table)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func)
        if name in ELEMENTWISE or name in MATRIX_PRODUCTS:
            # An operator that works in place must write to its own first argument.
            kept = 1 if name.endswith("_") else 0
            args = (*args[:kept], *map(self._weakened, args[kept:]))
        return func(*args, **kwargs or {})

    def _weakened(self, factor: Any) -> Any:
        """Return a factor weakened if it is one of the tables, and otherwise as it is."""
        if not isinstance(factor, Tensor):
            return factor
        for table in self._tables.get(factor.shape, ()):
            if is_same_tensor(factor, table.values):
                return factor + self._share * (table.unrotated - factor)
        return factor
