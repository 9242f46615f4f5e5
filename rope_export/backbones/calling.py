"""Calls a model, or a copy of it that may keep what it computes, and names every tensor that it returns."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError, summary

MAIN_OUTPUT = "last_hidden_state"


def takes(module: nn.Module, name: str) -> bool:
    """Tell whether the module's `forward` has a parameter of this name."""
    return name in inspect.signature(module.forward).parameters


def call(module: nn.Module, inputs: Mapping[str, Tensor], **more: Any) -> Any:
    """Call a module with its inputs by name if it knows every name, and otherwise in order.

    `more` is always passed by name. A transformers model keeps no cache unless `more` asks for one.
    """
    if takes(module, "use_cache") and hasattr(module, "config"):
        more.setdefault("use_cache", False)
    if all(takes(module, name) for name in inputs):
        return module(**inputs, **more)
    more.pop("use_cache", None)
    return module(*inputs.values(), **more)


def named_tensors(result: Any) -> dict[str, Tensor]:
    """Return each tensor in a model's result, named by its key or field, or in a tuple by its position.

    A lone tensor has no name, and counts as the hidden state.

    Raises:
        TypeError: The result holds no tensor.
    """
    if isinstance(result, Tensor):
        return {MAIN_OUTPUT: result}
    tensors = dict(_leaves(result, ""))
    if not tensors:
        raise TypeError("it returns no tensor")
    return tensors


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor within a value, with its dotted path. `name` is the path of the value itself."""
    if isinstance(value, Tensor):
        yield name, value
        return
    if isinstance(value, Mapping):
        items = list(value.items())
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple | list):
        positions = [index if name else f"output_{index}" for index in range(len(value))]
        items = list(zip(getattr(value, "_fields", positions), value, strict=True))
    else:
        return
    for key, item in items:
        yield from _leaves(item, f"{name}.{key}" if name else str(key))


def tensors_for(model: nn.Module, arrays: Arrays) -> dict[str, Tensor]:
    """Turn arrays into tensors on the model's device, with floats in the model's type."""
    weight = next(model.parameters(), torch.zeros(0))
    return {
        name: torch.tensor(x, dtype=weight.dtype if x.dtype.kind == "f" else None, device=weight.device)
        for name, x in arrays.items()
    }


def spare_copy(
    model: nn.Module, weight: Callable[[nn.Parameter], nn.Parameter] = lambda parameter: parameter
) -> nn.Module:
    """Return a deep copy of a model, in eval mode. It shares the weights, unless `weight` gives others.

    Raises:
        RequestError: An attribute of the model cannot be copied.
    """
    # deepcopy takes what is in its memo, by the id of the original, in place of making a copy.
    memo: dict[int, object] = {id(parameter): weight(parameter) for parameter in model.parameters()}

    # deepcopy refuses a table that was computed with gradients on.
    attributes = [list(vars(module).values()) for module in model.modules()]
    for value in tree_leaves(attributes):
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()

    try:
        return copy.deepcopy(model, memo).eval()
    except Exception as error:  # whatever an attribute raises when it is copied
        raise RequestError(
            f"The model cannot be copied. {summary(error)}",
            "Remove the attribute on which copy.deepcopy(model) fails.",
        ) from error
