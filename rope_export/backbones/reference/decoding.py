"""An eager model that goes through a scenario step by step, keeping what came before."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rope_export.backbones.reference.backbone import WINDOWS, Backbone
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import NotRunError, UnsupportedError
from rope_export.core.scenarios import Step


@dataclass(frozen=True)
class ModelStep:
    step: Step
    # In the order of the model's own description. A mask covers the past too.
    inputs: Arrays
    # Passed by name: position_ids, and requests for more outputs.
    more: Mapping[str, Any] = field(default_factory=dict)


class Decoder:
    def __init__(self, backbone: Backbone, keeps_cache: bool) -> None:
        self._backbone = backbone
        self._keeps_cache = keeps_cache
        self._cache: Any = None
        self._history: list[ModelStep] = []

    def run(self, given: ModelStep) -> Arrays:
        if not given.step.past:
            self._cache = None
            self._history = []
        self._history.append(given)
        more = {name: torch.tensor(v) if isinstance(v, np.ndarray) else v for name, v in given.more.items()}
        if self._keeps_cache and self._backbone.takes("cache") and hasattr(self._backbone.module, "config"):
            more |= {"cache": self._new_cache() if self._cache is None else self._cache, "use_cache": True}
            outputs, self._cache = self._backbone.run(given.inputs, more)
            return outputs
        return (
            self._from_the_start(given.step) if given.step.past else self._backbone.run(given.inputs, more)[0]
        )

    @property
    def window(self) -> np.ndarray | None:
        return np.array(min(windows)) if (windows := self._backbone.windows) else None

    def cached(self, layer: int, kind: str) -> np.ndarray | None:
        """Keys or values as `[batch, heads, tokens, head_dim]`, or another state, if the model keeps it."""
        layers = getattr(self._cache, "layers", ())
        names = (kind, f"{kind}s", f"_{kind}", f"{kind}_states") if layer < len(layers) else ()
        state = next((getattr(layers[layer], name) for name in names if hasattr(layers[layer], name)), None)
        state = state.get(0) if isinstance(state, Mapping) else state
        return np.asarray(state) if isinstance(state, torch.Tensor | int) else None

    def keys_and_values(self) -> list[tuple[int, str, np.ndarray]]:
        """Raises UnsupportedError if the model keeps anything else."""
        from transformers import DynamicLayer

        layers = getattr(self._cache, "layers", ())
        if not layers or any(type(layer) is not DynamicLayer or layer.keys is None for layer in layers):
            raise UnsupportedError(
                "The model's cache holds more than the keys and values of each layer.", "Leave out --cache."
            )
        return [
            (index, kind, getattr(layer, f"{kind}s").numpy())
            for index, layer in enumerate(layers)
            for kind in ("key", "value")
        ]

    def _new_cache(self) -> Any:
        """One that keeps every token, as most files do. A recurrent model makes its own."""
        from transformers import DynamicCache

        only_attends = set(self._backbone.layer_types or ()) <= {"full_attention", *WINDOWS}
        return DynamicCache() if only_attends else None

    def _from_the_start(self, step: Step) -> Arrays:
        """A model with no cache of its own runs the whole sequence so far."""

        def joined(arrays: list[np.ndarray], axis: int) -> np.ndarray:
            return arrays[-1] if arrays[-1].shape[axis] == step.total else np.concatenate(arrays, axis)

        last = self._history[-1]
        if not self._backbone.keeps_frequencies(self._history[0].step.length, step.length):
            raise NotRunError("the eager model keeps no cache, and would rotate its earlier keys anew")
        inputs = {name: joined([each.inputs[name] for each in self._history], 1) for name in last.inputs}
        more = dict(last.more)
        if "position_ids" in more:
            more["position_ids"] = torch.tensor(
                joined([each.more["position_ids"] for each in self._history], -1)
            )
        outputs, _ = self._backbone.run(inputs, more)
        return {
            name: y[:, step.past :] if y.shape[1:2] == (step.total,) else y for name, y in outputs.items()
        }
