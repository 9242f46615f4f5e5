"""Makes an `if` or a loop on a buffer's values go the same way in a trace as in PyTorch.

A trace does not know the values. So each traced tensor that follows from buffers alone gets a recipe: a
function that computes its real value, and is run if the model asks for that as a Python number.
"""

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
from rope_export.backbones.spellings.sizes import SYMBOLIC, ReportMend

# Switches and schedules are short.
MAX_ELEMENTS = 256
RANDOM = ("rand", "bernoulli", "dropout", "normal", "multinomial")
# `as_fixed` marks a tensor with this attribute.
FIXED = "rope_export_is_fixed"
# These methods turn a tensor into Python values.
TO_PYTHON = ("__bool__", "__index__", "__int__", "item", "tolist")


def as_fixed(constant: Tensor) -> Tensor:
    """Mark an int64 tensor as fixed, and return it.

    What follows from fixed tensors alone is computed, not traced. A vision tower's grid needs that, since it
    decides shapes.
    """
    setattr(constant, FIXED, constant.dtype == torch.int64)
    return constant


def short_buffers(model: nn.Module) -> dict[str, np.ndarray]:
    return {name: x.detach().numpy() for name, x in model.named_buffers() if x.numel() <= MAX_ELEMENTS}


class StoredConditions(TorchFunctionMode):
    """Answers a traced model's questions about its buffers from `values`, which holds them by name."""

    def __init__(self, model: nn.Module, values: Mapping[str, np.ndarray], report: ReportMend) -> None:
        super().__init__()
        self._report = report
        # How to compute each traced tensor that follows from buffers alone. Tensors hash by identity.
        self._recipes: dict[Tensor, Callable[[], Any]] = {
            traced: partial(torch.tensor, values[name])
            for name, traced in model.named_buffers()
            if name in values
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, (Tensor, *SYMBOLIC))]
        is_fixed = [getattr(operand, FIXED, False) for operand in operands]
        is_pure = _is_pure(func, name) and "out" not in kwargs
        if operands and all(is_fixed) and is_pure and name != "__get__":
            return tree_map_only(Tensor, as_fixed, _untraced(partial(func, *args, **kwargs)))

        has_recipe = [isinstance(operand, Tensor) and operand in self._recipes for operand in operands]
        if "out" in kwargs or (writes_in_place(name) and any(has_recipe[:1])):
            # A write may reach any view of the tensor, so no recipe can be trusted any more.
            self._recipes.clear()
        elif operands and all(has_recipe) and is_pure:
            return self._call_with_recipe(func, name, args, kwargs)
        return func(*args, **kwargs)

    def _call_with_recipe(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function whose operands all have recipes, and keep a recipe for its result."""
        recipe = partial(_computed, func, tree_map_only(Tensor, self._recipes.get, (args, kwargs)))
        if name in TO_PYTHON:
            self._report("a buffer's values became constants")
            return _untraced(recipe)

        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._recipes.setdefault(result, recipe)
        return result


def _is_pure(func: Any, name: str) -> bool:
    """Tell whether a function's result follows from its arguments alone, and it changes none of them."""
    # A custom operator may be a placeholder, as torch.onnx.ops.symbolic is.
    is_custom = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return not is_custom and not writes_in_place(name) and not any(word in name for word in RANDOM)


def _untraced(compute: Callable[[], Any]) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return compute()


def _computed(func: Any, arguments: Any) -> Any:
    """Run the recipes among the arguments, and call `func` with their results."""
    args, kwargs = tree_map_only(partial, lambda recipe: recipe(), arguments)
    return func(*args, **kwargs)
