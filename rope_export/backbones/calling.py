"""Calls a model, and names every tensor that it returns."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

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
