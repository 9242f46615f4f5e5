"""A model in eager PyTorch, with how it is fed and what its own settings say about sizes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.backbones.calling import MAIN_OUTPUT, call, named_tensors, takes
from rope_export.backbones.inputs import Custom, Inputs, Tokens
from rope_export.backbones.loading.random_weights import RANDOM_WEIGHTS
from rope_export.backbones.recognition.by_class import (
    is_as_configured,
    is_from_transformers,
    rope_modules,
    variants_of,
)
from rope_export.backbones.reference.bf16_rounding import BF16_NOTE, is_only_rounded, without_bf16
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError
from rope_export.core.sizes import Size
from rope_export.sources.parameters import context_of
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.upstream.skeleton import fresh_copy
from rope_export.sources.variant import Variant
from rope_export.system.protection import watching_reads

# The layer types that attend to a part of the sequence, and the setting that says how long it is.
WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
Output = TypeVar("Output")


@dataclass
class Backbone:
    name: str
    module: nn.Module
    inputs: Inputs
    notes: list[str] = field(default_factory=list)
    # The one output that a transformers folder or id is exported with. A user's model keeps them all.
    exported_output: str | None = None
    # The RoPEs of the config that the model was loaded from.
    from_config: Callable[[], list[Variant]] | None = None
    has_random_weights: bool = False

    def __post_init__(self) -> None:
        self.module.eval()
        if self.has_random_weights:
            self.notes = [*self.notes, RANDOM_WEIGHTS]
        self._pristine = dict(rope_modules(self.module))
        self._was_probed = False
        self._arithmetic: Callable[[], AbstractContextManager[object]] = nullcontext

    def lift_bf16(self) -> None:
        """From here on, whatever the model would round to bf16 stays in fp32."""
        if not self._was_probed and is_only_rounded(self.module, self.inputs):
            self._arithmetic, self.notes = without_bf16, [*self.notes, BF16_NOTE]
        self._was_probed = True

    @cached_property
    def variants(self) -> list[Variant]:
        found: dict[int, list[Variant]] = {}
        for module in filter(is_from_transformers, self._pristine.values()):
            # Without variants, the thresholds come from the settings, and the outputs must cover the range.
            with suppress(RequestError):
                if id(module.config) not in found:
                    found[id(module.config)] = variants_of(module)
        return [variant for variants in found.values() for variant in variants]

    def declared_variants(self) -> list[Variant]:
        """The RoPEs that the model's config vouches for. Raises RequestError for a family that is refused."""
        if self.from_config:
            return self.variants if len(self._pristine) == 1 and self.variants else self.from_config()
        # A user's own inputs, or a changed buffer, may make the RoPE another than the config says.
        if isinstance(self.inputs, Custom) or not all(map(is_as_configured, self._pristine.values())):
            return []
        own = [variant for variant in self.variants if variant.rope.two_dimensional == self.inputs.grid]
        return own if len({variant.layer_type for variant in own}) == len(own) else []

    @cached_property
    def _scalings(self) -> list[Mapping[str, Any]]:
        """From the settings, so that a family that is unknown here, or a patched model, gets its sizes."""
        tables = [
            getattr(getattr(m, "config", None), "rope_parameters", None) or {}
            for m in self._pristine.values()
        ]
        return [each for t in tables for each in [v for v in t.values() if isinstance(v, dict)] or [t]]

    @property
    def thresholds(self) -> list[int]:
        found = {variant.rope.schedule.threshold for variant in self.variants}
        if not self.variants:
            for scaling in self._scalings:
                if scaling.get("rope_type") == "longrope":
                    found.add(scaling.get("original_max_position_embeddings"))
                elif scaling.get("rope_type") == "dynamic":
                    found.add(self.setting("max_position_embeddings"))
        return sorted(filter(None, found))

    @property
    def context(self) -> int | None:
        """The number of positions that the model is meant for, if its settings say."""
        if self.inputs.grid:
            return None
        declared = self.setting("max_position_embeddings")
        scalings = [variant.spec.get("rope_parameters", {}) for variant in self.variants] or self._scalings
        return max(
            filter(None, [declared, *(context_of(declared, scaling) for scaling in scalings)]), default=None
        )

    @property
    def layer_types(self) -> list[str] | None:
        return getattr(self._config, "layer_types", None)

    @property
    def windows(self) -> list[int]:
        # A config keeps any key that it is given, whether or not its model reads it.
        known = getattr(self._config, "__dataclass_fields__", WINDOWS.values())
        kinds = self.layer_types or [kind for kind, key in WINDOWS.items() if key in known]
        return sorted({size for kind in kinds if kind in WINDOWS and (size := self.setting(WINDOWS[kind]))})

    @property
    def every_layer_slides(self) -> bool:
        kinds = self.layer_types or ["sliding_attention"]
        return set(kinds) == {"sliding_attention"}

    @cached_property
    def causal(self) -> bool:
        """Whether the first tokens' outputs are the same whatever follows them."""
        if not isinstance(self.inputs, Tokens):
            return any(getattr(module, "is_causal", False) for module in self.module.modules())
        first, second = (self.inputs.make(Size(8), seed) for seed in (0, 1))
        second[self.inputs.name][:, :4] = first[self.inputs.name][:, :4]
        a, b = (next(iter(self.run(inputs)[0].values())) for inputs in (first, second))
        return a.shape[1:2] != (8,) or bool(np.allclose(a[:, :4], b[:, :4], 1e-4, 1e-5))

    @cached_property
    def _config(self) -> Any:
        """The model's own, or that of the one transformers model inside a user's wrapper."""
        config: Any = getattr(self.module, "config", None)
        inner = {id(m.config): m.config for m in self._pristine.values() if hasattr(m, "config")}
        if not hasattr(config, "get_text_config") and len(inner) == 1:
            [config] = inner.values()
        return config.get_text_config() if hasattr(config, "get_text_config") else config

    def setting(self, name: str) -> int | None:
        try:
            value = getattr(self._config, name, None)
        except RuntimeError:  # it differs from layer to layer
            return None
        return value if isinstance(value, int) and value > 0 else None

    def keeps_frequencies(self, shorter: int, longer: int) -> bool:
        schedules = (variant.rope.schedule for variant in self.variants)
        return all(np.array_equal(schedule.at(shorter), schedule.at(longer)) for schedule in schedules)

    def takes(self, name: str) -> bool:
        return takes(self.module, name)

    def exported(self, tensors: Mapping[str, Output]) -> dict[str, Output]:
        """Those of the model's outputs that `backbone` writes."""
        if self.exported_output is None:
            return dict(tensors)
        chosen = {name: each for name, each in tensors.items() if name.split(".")[0] == self.exported_output}
        return chosen or {MAIN_OUTPUT: next(iter(tensors.values()))}

    def rotary_modules(self) -> list[nn.Module]:
        return [fresh_copy(module) for module in self._pristine.values()]

    def run(
        self, inputs: Arrays, more: Mapping[str, Any] = {}, own_outputs_only: bool = False
    ) -> tuple[Arrays, Any]:
        """Every output, and the cache. A head's own outputs come first, then those of the model under it."""
        inner: dict[str, Tensor] = {}
        with self._as_new(), ExitStack() as stack, torch.no_grad(), watching_reads(), self._arithmetic():
            if not own_outputs_only and (base := getattr(self.module, "base_model", None)) not in (
                None,
                self.module,
            ):
                stack.enter_context(
                    base.register_forward_hook(lambda _, __, y: inner.update(named_tensors(y)))
                )
            if hasattr(self._config, "model_type"):
                stack.enter_context(quiet_transformers())
            # A copy, since a model may change its inputs in place.
            result = call(self.module, {name: torch.tensor(array) for name, array in inputs.items()}, **more)
        tensors = named_tensors(result)
        if self.exported_output:
            tensors |= self.exported(tensors)
        tensors |= {name: tensor for name, tensor in inner.items() if name not in tensors}
        arrays = {
            name: (t.float() if t.is_floating_point() else t).detach().numpy() for name, t in tensors.items()
        }
        return arrays, getattr(result, "cache", None)

    @contextmanager
    def _as_new(self) -> Iterator[None]:
        try:
            for name, module in self._pristine.items():
                self.module.set_submodule(name, fresh_copy(module))
            yield
        finally:
            for name, module in self._pristine.items():
                self.module.set_submodule(name, module)
