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
        if operator_name(func) in (*ELEMENTWISE, *MATRIX_PRODUCTS):
            written = operator_name(func).endswith("_")
            args = tuple(x if written and not index else self._weakened(x) for index, x in enumerate(args))
        return func(*args, **kwargs or {})

    def _weakened(self, factor: Any) -> Any:
        tables = self._tables.get(factor.shape, ()) if isinstance(factor, Tensor) else ()
        table = next((each for each in tables if is_same_tensor(factor, each.values)), None)
        return factor if table is None else factor + self._share * (table.unrotated - factor)
