"""A transformers model at its real size, without weights: only its RoPE and its plumbing compute.

Projections return fixed noise, and norms, experts and recurrent layers pass their input on. A model of
any size is so built in about a second and takes no memory.
"""

import copy
import importlib
import inspect
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.sources.upstream.private_code import PrivateCode

ROTARY = re.compile(r"\w*(Rotary|Rope)\w*Embedding")
PASSED_ON = re.compile(
    r"((?<!QK)(?<!Unweighted)(?<!UnweightedRMS)Norm|Experts|Mixer|MambaLayer|DeltaNet|DeltaAttention|ShortConv)$"
)
LOSS = re.compile(r"[A-Z]\w+Loss")
MAX_NOISE_ELEMENTS = 2**26
# Not 1, which would hide a learned factor on the angles.
WEIGHT = 0.75


class NoRotaryError(Exception):
    """The config turns RoPE off."""


def is_rotary(module: object) -> bool:
    return bool(ROTARY.fullmatch(type(module).__name__))


def modeling_module(config_class: type) -> ModuleType:
    """A few model types are a config alone, and borrow another family's model."""
    from transformers import MODEL_MAPPING

    name = config_class.__module__.replace(".configuration_", ".modeling_")
    return importlib.import_module(name if find_spec(name) else MODEL_MAPPING[config_class].__module__)


class Skeleton:
    """Built from the smallest model class that takes `config` and holds a rotary module."""

    def __init__(self, config: Any, only: type[nn.Module] | None = None) -> None:
        config._attn_implementation = "eager"
        for model_class in [only] if only else model_classes(type(config)):
            self.code = PrivateCode()
            self.model = _built_on_meta(model_class, config, self.code)
            self._pristine = {
                name: module for name, module in self.model.named_modules() if is_rotary(module)
            }
            if self._pristine:
                _hollow_out(self.model)
                return
        raise NoRotaryError

    def fresh_rotaries(self) -> list[nn.Module]:
        for name, module in self._pristine.items():
            self.model.set_submodule(name, fresh_copy(module))
        return [self.model.get_submodule(name) for name in self._pristine]


def fresh_copy(rotary: nn.Module) -> nn.Module:
    """Upstream's dynamic module remembers the longest input that it has seen. The copy does not."""
    config = getattr(rotary, "config", None)
    fresh = copy.deepcopy(rotary, {id(config): config})
    for name, longest in list(vars(fresh).items()):
        if name.endswith("max_seq_len_cached") and longest != getattr(fresh, "original_max_seq_len", longest):
            prefix = name.removesuffix("max_seq_len_cached")
            setattr(fresh, name, fresh.original_max_seq_len)
            setattr(fresh, f"{prefix}inv_freq", getattr(fresh, f"{prefix}original_inv_freq").clone())
    return fresh


def _built_on_meta(model_class: type[nn.Module], config: Any, code: PrivateCode) -> nn.Module:
    """Build the model from private classes. Only its rotary modules get real tensors."""
    from transformers import MODEL_MAPPING

    def build_part(part: Any, **_: Any) -> nn.Module:
        part._attn_implementation = "eager"
        return _built_on_meta(MODEL_MAPPING[type(part)], part, code)

    namespace = code.namespace_of(model_class)
    for name, value in list(namespace.items()):
        if ROTARY.fullmatch(name):
            rotary: Any = code.class_for(value)
            rotary.__init__ = _on_cpu(rotary.__init__)
            namespace[name] = rotary
        # Losses and borrowed encoders need packages that the RoPE does not.
        elif LOSS.fullmatch(name):
            namespace[name] = nn.Identity
        elif name == "AutoModelForImageClassification":
            namespace[name] = SimpleNamespace(from_config=nn.Identity)
        elif name == "AutoModel":
            namespace[name] = SimpleNamespace(from_config=build_part)
    with torch.device("meta"):
        model = code.class_for(model_class)(config).eval()
    code.adopt(model)
    return model


def _on_cpu(constructor: Callable[..., None]) -> Callable[..., None]:
    def construct(*args: Any, **kwargs: Any) -> None:
        with torch.device("cpu"):
            constructor(*args, **kwargs)

    return construct


def model_classes(config_class: type) -> Iterator[type[nn.Module]]:
    from transformers import MODEL_MAPPING

    for candidate in vars(modeling_module(config_class)).values():
        if isinstance(candidate, type) and issubclass(candidate, nn.Module):
            constructor = inspect.unwrap(candidate.__init__)
            declared = constructor.__annotations__.get("config") or getattr(candidate, "config_class", None)
            builds_rotary = any(map(ROTARY.fullmatch, constructor.__code__.co_names))
            is_layer = "layer_idx" in constructor.__annotations__ or candidate.__name__.endswith("Layer")
            # T5Gemma's encoder and decoder name no config of their own.
            is_for_it = declared is config_class or set(getattr(declared, "sub_configs", {}).values()) == {
                config_class
            }
            if is_for_it and builds_rotary and not is_layer:
                yield candidate
    # transformers maps some types to a class that it does not export.
    with suppress(KeyError, ValueError):
        yield MODEL_MAPPING[config_class]


def _hollow_out(model: nn.Module) -> None:
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and (tensor.is_meta or isinstance(tensor, nn.Parameter)):
                    filler = torch.tensor(WEIGHT if tensor.is_floating_point() else 0, dtype=tensor.dtype)
                    tensors[name] = filler.expand(tensor.shape)  # type: ignore[assignment]
        if isinstance(module, nn.Linear) and type(module).__name__.endswith("Linear"):
            module.forward = partial(_project, module.out_features)  # type: ignore[method-assign]
        elif type(module).__name__.endswith("ParallelExperts"):
            module.forward = partial(_project, module.output_size)  # type: ignore[arg-type]
        elif isinstance(module, nn.Embedding):
            module.forward = partial(_embed, module.embedding_dim)  # type: ignore[method-assign]
        elif PASSED_ON.search(type(module).__name__) and not _holds_attention(module):
            module.forward = _pass_on


def _holds_attention(module: nn.Module) -> bool:
    return any(type(child).__name__.endswith("Attention") for child in module.children())


def _project(width: int, x: Tensor, *_: Any) -> Tensor:
    return noise((*x.shape[:-1], width)).clone()


def _embed(width: int, ids: Tensor) -> Tensor:
    return noise((*ids.shape, width)).clone()


def _pass_on(*args: Tensor, **kwargs: Tensor) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


@lru_cache(maxsize=16)
def noise(shape: tuple[int, ...]) -> Tensor:
    """The same for the same shape, so that layers which rotate alike give the same bits."""
    if math.prod(shape) > MAX_NOISE_ELEMENTS:
        raise MemoryError(f"a layer would return {math.prod(shape):,} values")
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
