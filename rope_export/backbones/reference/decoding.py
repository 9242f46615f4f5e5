"""Takes an eager model through a scenario step by step, keeping what came before."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rope_export.backbones.inputs import DecoderTokens
from rope_export.backbones.reference.backbone import WINDOWS, Backbone
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import NotRunError, UnsupportedError
from rope_export.core.scenarios import Step
from rope_export.onnx_files.interface.signature import CROSS

# A file's names for a state, and transformers'.
SPELLINGS = {"ssm": "recurrent"}


@dataclass(frozen=True)
class ModelStep:
    """One step of a scenario, with the model's inputs for it."""

    step: Step
    # These are in the order of the model's own description. A mask covers the past too.
    inputs: Arrays
    # These are passed by name: position_ids, and requests for more outputs.
    more: Mapping[str, Any] = field(default_factory=dict)


class Decoder:
    """Runs a model's steps in order, with its KV cache if `keeps_cache` and it has one."""

    def __init__(self, backbone: Backbone, keeps_cache: bool) -> None:
        self._backbone = backbone
        self._keeps_cache = keeps_cache
        self._cache: Any = None
        self._history: list[ModelStep] = []

    def run(self, given: ModelStep) -> Arrays:
        """Return the outputs for a step's new tokens. A step with no past starts a new sequence."""
        if not given.step.past:
            self._cache = None
            self._history = []
        self._history.append(given)

        more = {
            name: torch.tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in given.more.items()
        }
        if self._keeps_cache and self._backbone.takes("cache") and hasattr(self._backbone.module, "config"):
            more["cache"] = self._new_cache() if self._cache is None else self._cache
            more["use_cache"] = True
            outputs, self._cache = self._backbone.run(given.inputs, more)
            return outputs

        if given.step.past:
            return self._from_the_start(given.step)
        outputs, _ = self._backbone.run(given.inputs, more)
        return outputs

    @property
    def window(self) -> np.ndarray | None:
        """Return the model's shortest attention window, if it has any."""
        windows = self._backbone.windows
        return np.array(min(windows)) if windows else None

    def cached(self, layer: int, kind: str) -> np.ndarray | None:
        """Return a layer's keys or values as `[batch, heads, tokens, head_dim]`, or another of its states.

        The result is None if the model keeps no state of that kind.
        """
        layers = self._layers(is_cross=kind.startswith(CROSS))
        kind = SPELLINGS.get(kind, kind.removeprefix(CROSS))
        if layer >= len(layers):
            return None

        state = None
        for name in (kind, f"{kind}s", f"_{kind}", f"{kind}_states"):
            if hasattr(layers[layer], name):
                state = getattr(layers[layer], name)
                break
        if isinstance(state, Mapping):
            state = state.get(0)
        return np.asarray(state) if isinstance(state, torch.Tensor | int) else None

    def states(self) -> list[list[tuple[str, np.ndarray]]]:
        """Return for each layer the tensors that it caches, each with its kind as `cached` takes it.

        Raises:
            UnsupportedError: The model keeps more than keys, values and a recurrent layer's two states.
        """
        from transformers import cache_utils

        known_classes = (
            cache_utils.DynamicLayer,
            cache_utils.DynamicSlidingWindowLayer,
            cache_utils.LinearAttentionLayer,
            cache_utils.LinearAttentionAndFullAttentionLayer,
            cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
        )
        layers = self._layers(is_cross=False)
        kinds = ("key", "value", f"{CROSS}key", f"{CROSS}value", "conv", "recurrent")
        states = [
            [(kind, array) for kind in kinds if (array := self.cached(index, kind)) is not None]
            for index in range(len(layers))
        ]
        is_known = all(
            type(layer) in known_classes and getattr(layer, "number_of_states", 1) == 1 for layer in layers
        )
        if not is_known or not any(states):
            raise UnsupportedError(
                "The model's cache holds more than keys, values and a recurrent layer's two states.",
                "Leave out --cache or --target genai.",
            )
        return states

    def _layers(self, is_cross: bool) -> Sequence[Any]:
        if is_cross:
            return getattr(getattr(self._cache, "cross_attention_cache", None), "layers", ())
        return getattr(getattr(self._cache, "self_attention_cache", self._cache), "layers", ())

    def _new_cache(self) -> Any:
        """Return a cache that keeps every token, as most files do. A recurrent model makes its own."""
        from transformers import DynamicCache, EncoderDecoderCache

        if isinstance(self._backbone.inputs, DecoderTokens):
            return EncoderDecoderCache(DynamicCache(), DynamicCache())
        only_attends = set(self._backbone.layer_types or ()) <= {"full_attention", *WINDOWS}
        return DynamicCache() if only_attends else None

    def _from_the_start(self, step: Step) -> Arrays:
        """Run the whole sequence so far, for a model with no cache, and return the new tokens' outputs."""

        def joined(arrays: list[np.ndarray], axis: int) -> np.ndarray:
            # The last mask covers the past already.
            if arrays[-1].shape[axis] == step.total:
                return arrays[-1]
            return np.concatenate(arrays, axis)

        if not self._backbone.keeps_frequencies(self._history[0].step.length, step.length):
            raise NotRunError("the eager model keeps no cache, and would rotate its earlier keys anew")

        last = self._history[-1]
        inputs = {
            name: joined([earlier.inputs[name] for earlier in self._history], 1) for name in last.inputs
        }
        more = dict(last.more)
        if "position_ids" in more:
            positions = joined([earlier.more["position_ids"] for earlier in self._history], -1)
            more["position_ids"] = torch.tensor(positions)

        outputs, _ = self._backbone.run(inputs, more)
        return {
            name: output[:, step.past :] if output.shape[1:2] == (step.total,) else output
            for name, output in outputs.items()
        }
