"""A model in eager PyTorch, with how it is fed and what its own RoPE says about sizes."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.backbones.inputs import Inputs
from rope_export.backbones.patching import is_from_transformers, rope_modules, variants_of
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError
from rope_export.core.rope import Rope
from rope_export.sources.upstream.skeleton import fresh_copy

MAIN_OUTPUT = "last_hidden_state"


@dataclass
class Backbone:
    name: str
    module: nn.Module
    inputs: Inputs
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.module.eval()
        self._pristine = dict(rope_modules(self.module))

    @cached_property
    def ropes(self) -> list[Rope]:
        found: dict[int, list[Rope]] = {}
        for module in filter(is_from_transformers, self._pristine.values()):
            with suppress(RequestError):
                if id(module.config) not in found:
                    found[id(module.config)] = [variant.rope for variant in variants_of(module)]
        return [rope for ropes in found.values() for rope in ropes]

    @property
    def thresholds(self) -> list[int]:
        """Read from the settings too, so that a family that is unknown here still gets its sizes."""
        found = {rope.schedule.threshold for rope in self.ropes}
        for config in (getattr(module, "config", None) for module in self._pristine.values()):
            parameters = getattr(config, "rope_parameters", None) or {}
            for each in [value for value in parameters.values() if isinstance(value, dict)] or [parameters]:
                if not self.ropes and each.get("rope_type") in ("dynamic", "longrope"):
                    found |= {
                        each.get("original_max_position_embeddings"),
                        self.setting("max_position_embeddings"),
                    }
        return sorted(filter(None, found))

    def setting(self, name: str) -> int | None:
        config: Any = getattr(self.module, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        try:
            value = getattr(config, name, None)
        except RuntimeError:  # it differs from layer to layer
            return None
        return value if isinstance(value, int) else None

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.module.forward).parameters

    def run(self, feeds: Arrays) -> dict[str, np.ndarray]:
        try:
            for name, module in self._pristine.items():
                self.module.set_submodule(name, fresh_copy(module))
            with torch.no_grad():
                outputs = call(self.module, {name: torch.from_numpy(array) for name, array in feeds.items()})
        finally:
            for name, module in self._pristine.items():
                self.module.set_submodule(name, module)
        return {name: tensor.float().numpy() for name, tensor in outputs.items()}


def call(module: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By name where the module knows every name, else in order. A lone result is the hidden state."""
    known = inspect.signature(module.forward).parameters
    settings = {"use_cache": False} if "use_cache" in known and hasattr(module, "config") else {}
    result: Any = module(**inputs, **settings) if inputs.keys() <= known.keys() else module(*inputs.values())
    if isinstance(result, tuple | list):
        result = result[0]
    named = dict(result) if isinstance(result, Mapping) else {MAIN_OUTPUT: result}
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    if not tensors:
        raise TypeError("it returns no tensor")
    return tensors
