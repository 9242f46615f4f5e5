"""A backbone is a whole model in eager PyTorch, with how it is fed and what its settings say about sizes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.backbones.calling import MAIN_OUTPUT, call, named_tensors, takes
from rope_export.backbones.inputs import Custom, Image, Inputs, Tokens
from rope_export.backbones.loading.random_weights import RANDOM_WEIGHTS
from rope_export.backbones.recognition.by_class import (
    is_as_configured,
    is_dinov3_class,
    is_from_transformers,
    rope_modules,
    variants_of,
)
from rope_export.backbones.recognition.meta_code import meta_variants
from rope_export.backbones.reference.bf16_rounding import BF16_NOTE, is_only_rounded, without_bf16
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError
from rope_export.core.sizes import Size
from rope_export.sources.parameters import context_of
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.upstream.skeleton import fresh_copy
from rope_export.sources.variant import Variant, with_shared_context
from rope_export.system.protection import watching_reads

# The layer types that attend to a part of the sequence, and the setting that says how long it is.
WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# Causality is tested on two sequences of this length that share their first tokens.
CAUSAL_TEST_TOKENS = 8
CAUSAL_TEST_SHARED = 4
Output = TypeVar("Output")


@dataclass
class Backbone:
    """A loaded model, which is exported or serves as the reference for a file."""

    name: str
    module: nn.Module
    inputs: Inputs
    notes: list[str] = field(default_factory=list)
    # The one output that a transformers folder or id is exported with. A user's model keeps them all.
    exported_output: str | None = None
    # The RoPEs of the config that the model was loaded from.
    from_config: Callable[[], list[Variant]] | None = None
    # The RoPEs that its checkpoint holds, where no config gives them exactly.
    stored_variants: Sequence[Variant] = ()
    has_random_weights: bool = False
    # False for a part of a model that rightly has no RoPE, such as its embeddings.
    has_rope: bool = True
    # The class of the checkpoint, if it has a head that the module lacks.
    dropped_head: str | None = None

    def __post_init__(self) -> None:
        self.module.eval()
        if self.has_random_weights and RANDOM_WEIGHTS not in self.notes:
            self.notes = [*self.notes, RANDOM_WEIGHTS]
        # These never run, since a rotary module may change as it does. Each run gets copies of them.
        self._pristine = dict(rope_modules(self.module))
        self._was_probed_for_bf16 = False
        self._arithmetic: Callable[[], AbstractContextManager[object]] = nullcontext

    def lift_bf16(self) -> None:
        """Keep in fp32, from here on, whatever the model would round to bf16.

        Raises:
            UnsupportedError: That would change the model's RoPE, or the model turns autocast on.
        """
        if not self._was_probed_for_bf16 and is_only_rounded(self.module, self.inputs):
            self._arithmetic = without_bf16
            self.notes = [*self.notes, BF16_NOTE]
        self._was_probed_for_bf16 = True

    @cached_property
    def variants(self) -> list[Variant]:
        """Return the RoPEs of the model's transformers rotary modules, once for each config."""
        by_config: dict[int, list[Variant]] = {}
        for module in filter(is_from_transformers, self._pristine.values()):
            # Without variants, the thresholds come from the settings, and the outputs must cover the range.
            with suppress(RequestError):
                if id(module.config) not in by_config:
                    by_config[id(module.config)] = variants_of(module)
        return [variant for variants in by_config.values() for variant in variants]

    def declared_variants(self) -> list[Variant]:
        """Return the RoPEs that the model's config vouches for.

        Raises:
            RequestError: The model's family is refused.
        """
        if self.stored_variants:
            return list(self.stored_variants)
        if self.from_config:
            is_observed = len(self._pristine) == 1 and self.variants
            declared = self.variants if is_observed else self.from_config()
            # A video tower's RoPE has an axis for time, which a file that takes images does not show.
            return [each for each in declared if each.rope.two_dimensional or not self.inputs.grid]

        if self.has_metas_rope and isinstance(self.inputs, Image):
            return meta_variants(self.module, self.inputs)

        # A user's own inputs, or a changed buffer, may make the RoPE another than the config says.
        if isinstance(self.inputs, Custom) or not all(map(is_as_configured, self._pristine.values())):
            return []
        matching = [variant for variant in self.variants if variant.rope.two_dimensional == self.inputs.grid]
        has_one_per_layer_type = len({variant.layer_type for variant in matching}) == len(matching)
        return with_shared_context(matching) if has_one_per_layer_type else []

    @property
    def has_metas_rope(self) -> bool:
        """Whether the user's own code holds DINOv3's class. That code may do anything at another size."""
        return any(map(is_dinov3_class, self._pristine.values()))

    @cached_property
    def _scalings(self) -> list[Mapping[str, Any]]:
        """Return the `rope_parameters` of each rotary module, or of each of its layer types.

        They come from the settings, so that a family that is unknown here, or a patched model, gets sizes.
        """
        scalings: list[Mapping[str, Any]] = []
        for module in self._pristine.values():
            config = getattr(module, "config", None)
            parameters = getattr(config, "rope_parameters", None) or {}
            per_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
            scalings += per_layer_type or [parameters]
        return scalings

    @property
    def thresholds(self) -> list[int]:
        """Return the lengths past which a RoPE changes its frequencies."""
        lengths = {variant.rope.schedule.threshold for variant in self.variants}
        if not self.variants:
            for scaling in self._scalings:
                if scaling.get("rope_type") == "longrope":
                    lengths.add(scaling.get("original_max_position_embeddings"))
                elif scaling.get("rope_type") == "dynamic":
                    lengths.add(self.setting("max_position_embeddings"))
        return sorted(filter(None, lengths))

    @property
    def context(self) -> int | None:
        """Return the number of positions that the model is meant for, if its settings say."""
        if self.inputs.grid:
            return None
        declared = self.setting("max_position_embeddings")
        scalings = [variant.spec.get("rope_parameters", {}) for variant in self.variants] or self._scalings
        contexts = [declared, *(context_of(declared, scaling) for scaling in scalings)]
        return max(filter(None, contexts), default=None)

    @property
    def layer_types(self) -> list[str] | None:
        return getattr(self._config, "layer_types", None)

    @property
    def windows(self) -> list[int]:
        """Return the length of each sliding window or chunk that the model's layers attend to."""
        # A config keeps any key that it is given, whether or not its model reads it.
        known_settings = getattr(self._config, "__dataclass_fields__", WINDOWS.values())
        layer_types = self.layer_types or [kind for kind, key in WINDOWS.items() if key in known_settings]
        lengths = {self.setting(WINDOWS[kind]) for kind in layer_types if kind in WINDOWS}
        return sorted(filter(None, lengths))

    @property
    def every_layer_slides(self) -> bool:
        kinds = self.layer_types or ["sliding_attention"]
        return set(kinds) == {"sliding_attention"}

    @cached_property
    def causal(self) -> bool:
        """Tell whether the first tokens' outputs are the same whatever follows them."""
        if not isinstance(self.inputs, Tokens):
            return any(getattr(module, "is_causal", False) for module in self.module.modules())

        first = self.inputs.make(Size(CAUSAL_TEST_TOKENS), seed=0)
        second = self.inputs.make(Size(CAUSAL_TEST_TOKENS), seed=1)
        shared = np.s_[:, :CAUSAL_TEST_SHARED]
        second[self.inputs.name][shared] = first[self.inputs.name][shared]

        first_output = self._first_output(first)
        second_output = self._first_output(second)
        if first_output.shape[1:2] != (CAUSAL_TEST_TOKENS,):
            # The output has no axis of tokens, so nothing shows otherwise.
            return True
        return bool(np.allclose(first_output[shared], second_output[shared], rtol=1e-4, atol=1e-5))

    def _first_output(self, inputs: Arrays) -> np.ndarray:
        outputs, _ = self.run(inputs)
        return next(iter(outputs.values()))

    @cached_property
    def _config(self) -> Any:
        """Return the model's text config, or that of the one transformers model inside a user's wrapper."""
        config: Any = getattr(self.module, "config", None)
        inner_configs = {
            id(module.config): module.config
            for module in self._pristine.values()
            if hasattr(module, "config")
        }
        if not hasattr(config, "get_text_config") and len(inner_configs) == 1:
            [config] = inner_configs.values()
        return config.get_text_config() if hasattr(config, "get_text_config") else config

    def setting(self, name: str) -> int | None:
        """Return a setting of the config if it is a positive whole number, and otherwise None."""
        try:
            value = getattr(self._config, name, None)
        except RuntimeError:  # it differs from layer to layer
            return None
        return value if isinstance(value, int) and value > 0 else None

    def keeps_frequencies(self, shorter: int, longer: int) -> bool:
        """Tell whether every RoPE has the same frequencies at both lengths."""
        schedules = (variant.rope.schedule for variant in self.variants)
        return all(np.array_equal(schedule.at(shorter), schedule.at(longer)) for schedule in schedules)

    def takes(self, name: str) -> bool:
        return takes(self.module, name)

    def exported(self, tensors: Mapping[str, Output]) -> dict[str, Output]:
        """Return those of the model's outputs that `backbone` writes."""
        if self.exported_output is None:
            return dict(tensors)
        chosen = {
            name: tensor for name, tensor in tensors.items() if name.split(".")[0] == self.exported_output
        }
        return chosen or {MAIN_OUTPUT: next(iter(tensors.values()))}

    def rotary_modules(self) -> list[nn.Module]:
        return [fresh_copy(module) for module in self._pristine.values()]

    def run(
        self, inputs: Arrays, more: Mapping[str, Any] = {}, own_outputs_only: bool = False
    ) -> tuple[Arrays, Any]:
        """Run the model, and return every output and the cache.

        A head's own outputs come first, then those of the base model under it.

        Args:
            more: Further arguments of the model, by name.
            own_outputs_only: Leave out the base model's outputs.

        Raises:
            Exception: Whatever the model raises.
        """
        base_outputs: dict[str, Tensor] = {}

        def keep_base_outputs(_module: nn.Module, _inputs: Any, output: Any) -> None:
            base_outputs.update(named_tensors(output))

        with self._as_new(), ExitStack() as stack, torch.no_grad(), watching_reads(), self._arithmetic():
            base = None if own_outputs_only else getattr(self.module, "base_model", None)
            if base is not None and base is not self.module:
                stack.enter_context(base.register_forward_hook(keep_base_outputs))
            if hasattr(self._config, "model_type"):
                stack.enter_context(quiet_transformers())
            # The model gets copies, since it may change its inputs in place.
            result = call(self.module, {name: torch.tensor(array) for name, array in inputs.items()}, **more)

        tensors = named_tensors(result)
        if self.exported_output:
            tensors |= self.exported(tensors)
        tensors |= {name: tensor for name, tensor in base_outputs.items() if name not in tensors}
        arrays = {name: _to_array(tensor) for name, tensor in tensors.items()}
        return arrays, getattr(result, "cache", None)

    @contextmanager
    def _as_new(self) -> Iterator[None]:
        """Put fresh copies in place of the rotary modules, for the length of the block."""
        try:
            for name, module in self._pristine.items():
                self.module.set_submodule(name, fresh_copy(module))
            yield
        finally:
            for name, module in self._pristine.items():
                self.module.set_submodule(name, module)


def _to_array(tensor: Tensor) -> np.ndarray:
    if tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.detach().numpy()
