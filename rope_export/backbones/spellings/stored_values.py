"""An `if` or a loop on a buffer's values goes as it does in PyTorch. A trace does not know them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from rope_export.backbones.spellings.operators import writes_in_place
from rope_export.backbones.spellings.sizes import SYMBOLIC, Told

# Switches and schedules are short.
MAX_ELEMENTS = 256
RANDOM = ("rand", "bernoulli", "dropout", "normal", "multinomial")
FIXED = "rope_export_is_fixed"
TO_PYTHON = ("__bool__", "__index__", "__int__", "item", "tolist")


def as_fixed(constant: Tensor) -> Tensor:
    """What follows from such tensors alone is computed, not traced. A tower's grid decides shapes."""
    setattr(constant, FIXED, constant.dtype == torch.int64)
    return constant


def short_buffers(model: nn.Module) -> dict[str, np.ndarray]:
    return {name: x.detach().numpy() for name, x in model.named_buffers() if x.numel() <= MAX_ELEMENTS}


class StoredConditions(TorchFunctionMode):
    def __init__(self, model: nn.Module, values: Mapping[str, np.ndarray], told: Told) -> None:
        super().__init__()
        self._told = told
        # How to compute each traced tensor that follows from buffers alone. Tensors hash by identity.
        self._recipes: dict[Tensor, Callable[[], Any]] = {
            traced: partial(torch.tensor, values[name])
            for name, traced in model.named_buffers()
            if name in values
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        given = [leave for leave in tree_leaves((args, kwargs)) if isinstance(leave, (Tensor, *SYMBOLIC))]
        is_constant = [getattr(each, FIXED, False) for each in given]
        is_pure = _is_pure(func, name) and "out" not in kwargs
        if given and all(is_constant) and is_pure and name != "__get__":
            return tree_map_only(Tensor, as_fixed, _untraced(partial(func, *args, **kwargs)))
        known = [isinstance(tensor, Tensor) and tensor in self._recipes for tensor in given]
        if "out" in kwargs or (writes_in_place(name) and any(known[:1])):
            self._recipes.clear()
        elif known and all(known) and is_pure:
            recipe = partial(_computed, func, tree_map_only(Tensor, self._recipes.get, (args, kwargs)))
            if name in TO_PYTHON:
                self._told("a buffer's values became constants")
                return _untraced(recipe)
            if isinstance(result := func(*args, **kwargs), Tensor):
                self._recipes.setdefault(result, recipe)
            return result
        return func(*args, **kwargs)


def _is_pure(func: Any, name: str) -> bool:
    """A custom operator may be a placeholder, as torch.onnx.ops.symbolic is."""
    is_custom = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return not is_custom and not writes_in_place(name) and not any(word in name for word in RANDOM)


def _untraced(compute: Callable[[], Any]) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return compute()


def _computed(func: Any, arguments: Any) -> Any:
    args, kwargs = tree_map_only(partial, lambda recipe: recipe(), arguments)
    return func(*args, **kwargs)
