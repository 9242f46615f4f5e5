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
    return name in inspect.signature(module.forward).parameters


def call(module: nn.Module, inputs: Mapping[str, Tensor], **more: Any) -> Any:
    """By name where the module knows every name, else in order."""
    if takes(module, "use_cache") and hasattr(module, "config"):
        more.setdefault("use_cache", False)
    if all(takes(module, name) for name in inputs):
        return module(**inputs, **more)
    return module(*inputs.values(), **{name: value for name, value in more.items() if name != "use_cache"})


def named_tensors(result: Any) -> dict[str, Tensor]:
    """By key or field; in a tuple by position. A lone tensor has no name, and is the hidden state."""
    if isinstance(result, Tensor):
        return {MAIN_OUTPUT: result}
    tensors = dict(_leaves(result, ""))
    if not tensors:
        raise TypeError("it returns no tensor")
    return tensors


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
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
    """On the model's device, and in its type."""
    weight = next(model.parameters(), torch.zeros(0))
    return {
        name: torch.tensor(x, dtype=weight.dtype if x.dtype.kind == "f" else None, device=weight.device)
        for name, x in arrays.items()
    }


def spare_copy(
    model: nn.Module, weight: Callable[[nn.Parameter], nn.Parameter] = lambda own: own
) -> nn.Module:
    """In eval mode. It shares the weights, unless `weight` gives others."""
    given: dict[int, object] = {id(parameter): weight(parameter) for parameter in model.parameters()}
    # deepcopy refuses a table that was computed with gradients on.
    for leave in tree_leaves([list(vars(module).values()) for module in model.modules()]):
        if isinstance(leave, Tensor) and not leave.is_leaf:
            given[id(leave)] = leave.detach().clone()
    try:
        return copy.deepcopy(model, given).eval()
    except Exception as error:  # whatever an attribute raises when it is copied
        raise RequestError(
            f"The model cannot be copied. {summary(error)}", "Remove the attribute that holds this."
        ) from error
