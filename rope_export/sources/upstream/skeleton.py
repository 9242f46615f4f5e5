"""Builds a skeleton: a transformers model at its real size, without weights. Only RoPE and plumbing compute.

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
# A module whose class has such a name returns its input.
PASSED_ON = re.compile(
    r"((?<!QK)(?<!Unweighted)(?<!UnweightedRMS)Norm|Experts|Mixer|MambaLayer|DeltaNet|DeltaAttention|ShortConv)$"
)
LOSS = re.compile(r"[A-Z]\w+Loss")
MAX_NOISE_ELEMENTS = 2**26
# Every float weight holds this value. It is not 1, which would hide a learned factor on the angles.
FILLER_WEIGHT = 0.75


class NoRotaryError(Exception):
    """The config turns RoPE off."""


def is_rotary(module: object) -> bool:
    return bool(ROTARY.fullmatch(type(module).__name__))


def modeling_module(config_class: type) -> ModuleType:
    """Import the transformers module that defines the model for this class of config."""
    from transformers import MODEL_MAPPING

    name = config_class.__module__.replace(".configuration_", ".modeling_")
    if not find_spec(name):
        # A few model types are a config alone, and borrow another family's model.
        name = MODEL_MAPPING[config_class].__module__
    return importlib.import_module(name)


class Skeleton:
    """A model without weights, of the smallest class that takes `config` and holds a rotary module.

    Args:
        config: transformers' config. It is set to eager attention.
        only: The one class to try, if the caller has chosen it.

    Raises:
        NoRotaryError: No class holds a rotary module with this config.
    """

    def __init__(self, config: Any, only: type[nn.Module] | None = None) -> None:
        config._attn_implementation = "eager"
        candidates = [only] if only else model_classes(type(config))
        for model_class in candidates:
            self.code = PrivateCode()
            self.model = _built_on_meta(model_class, config, self.code)
            self._pristine_rotaries = {
                name: module for name, module in self.model.named_modules() if is_rotary(module)
            }
            if self._pristine_rotaries:
                _hollow_out(self.model)
                return
        raise NoRotaryError

    def fresh_rotaries(self) -> list[nn.Module]:
        """Replace each of the model's rotary modules by a copy that has never run, and return the copies."""
        for name, module in self._pristine_rotaries.items():
            self.model.set_submodule(name, fresh_copy(module))
        return [self.model.get_submodule(name) for name in self._pristine_rotaries]


def fresh_copy(rotary: nn.Module) -> nn.Module:
    """Copy a rotary module as it was before it ran. The copy shares its config.

    Upstream's dynamic module remembers the longest input that it has seen. The copy does not.
    """
    config = getattr(rotary, "config", None)
    fresh = copy.deepcopy(rotary, {id(config): config})
    for name, longest in list(vars(fresh).items()):
        if name.endswith("max_seq_len_cached") and longest != getattr(fresh, "original_max_seq_len", longest):
            prefix = name.removesuffix("max_seq_len_cached")
            setattr(fresh, name, fresh.original_max_seq_len)
            original_frequencies = getattr(fresh, f"{prefix}original_inv_freq")
            setattr(fresh, f"{prefix}inv_freq", original_frequencies.clone())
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
    """Wrap a constructor, so that it makes real tensors even inside a model that is built on `meta`."""

    def construct(*args: Any, **kwargs: Any) -> None:
        with torch.device("cpu"):
            constructor(*args, **kwargs)

    return construct


def model_classes(config_class: type) -> Iterator[type[nn.Module]]:
    """Yield the model classes that take this config and build a rotary module, and then AutoModel's class."""
    from transformers import MODEL_MAPPING

    for candidate in vars(modeling_module(config_class)).values():
        is_module_class = isinstance(candidate, type) and issubclass(candidate, nn.Module)
        if is_module_class and _is_rotary_model(candidate, config_class):
            yield candidate
    # transformers maps some types to a class that it does not export.
    with suppress(KeyError, ValueError):
        yield MODEL_MAPPING[config_class]


def _is_rotary_model(candidate: type[nn.Module], config_class: type) -> bool:
    """Tell whether a class takes this config and builds a rotary module, and is more than one layer."""
    constructor = inspect.unwrap(candidate.__init__)
    declared_config = constructor.__annotations__.get("config") or getattr(candidate, "config_class", None)
    builds_rotary = any(map(ROTARY.fullmatch, constructor.__code__.co_names))
    is_layer = "layer_idx" in constructor.__annotations__ or candidate.__name__.endswith("Layer")

    if declared_config is config_class:
        takes_config = True
    else:
        # T5Gemma's encoder and decoder name no config of their own.
        part_configs = set(getattr(declared_config, "sub_configs", {}).values())
        takes_config = part_configs == {config_class}
    return takes_config and builds_rotary and not is_layer


def _hollow_out(model: nn.Module) -> None:
    """Make a model that was built on `meta` run without its weights."""
    for module in model.modules():
        _fill_weights(module)
        _replace_forward(module)


def _fill_weights(module: nn.Module) -> None:
    """Replace each weight by one number that is expanded to its shape, and so takes no memory."""
    for tensors in (module._parameters, module._buffers):
        for name, tensor in tensors.items():
            if tensor is not None and (tensor.is_meta or isinstance(tensor, nn.Parameter)):
                value = FILLER_WEIGHT if tensor.is_floating_point() else 0
                filler = torch.tensor(value, dtype=tensor.dtype)
                tensors[name] = filler.expand(tensor.shape)  # type: ignore[assignment]


def _replace_forward(module: nn.Module) -> None:
    """Make a projection or an embedding return noise, and one of the `PASSED_ON` modules its input."""
    class_name = type(module).__name__
    if isinstance(module, nn.Linear) and class_name.endswith("Linear"):
        module.forward = partial(_project, module.out_features)  # type: ignore[method-assign]
    elif class_name.endswith("ParallelExperts"):
        module.forward = partial(_project, module.output_size)  # type: ignore[arg-type]
    elif isinstance(module, nn.Embedding):
        module.forward = partial(_embed, module.embedding_dim)  # type: ignore[method-assign]
    elif PASSED_ON.search(class_name) and not _holds_attention(module):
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
    """Return noise that is the same for the same shape, so that layers which rotate alike give equal bits.

    The tensor is cached, so clone it for code that may write to it.
    """
    if math.prod(shape) > MAX_NOISE_ELEMENTS:
        raise MemoryError(f"a layer would return {math.prod(shape):,} values")
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
