"""Runs one of transformers' attention modules on probes, in the place of its projections.

The skeleton runs as usual, so the model itself gives the layer its tables and its mask. The run ends at the
layer's output projection.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.core.layer_probes import State, expansion_columns
from rope_export.core.sizes import Grid
from rope_export.sources.upstream.drivers import Driver

MASK_CREATOR = re.compile(r"create_\w*(causal|bidirectional)\w*_mask")
CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")


@dataclass
class Call:
    """What the attention function of one module was given."""

    name: str
    query: Tensor
    key: Tensor
    value: Tensor
    settings: dict[str, Any]
    # The name of the function that made its mask, if one of transformers' did.
    mask_creator: str


@dataclass
class Run:
    """One step of one layer: what it is given, and then what it gave."""

    # With no name, every layer is only looked at.
    layer: str
    # `[axes, batch, tokens]`, and `[batch, past + tokens]`.
    positions: np.ndarray
    real_tokens: np.ndarray
    grid: Grid | None = None
    # Gives the result of a projection from its name and its input, or None if it does not matter.
    project: Callable[[str, Tensor], Tensor | None] = lambda name, x: None
    expansions: Collection[str] = ()
    # A run with gradients finds this itself.
    output_projection: str = ""
    state: State = field(default_factory=dict)
    # The queries to attend with, if not all. And other settings for the attention function.
    rows: np.ndarray | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    calls: list[Call] = field(default_factory=list)
    # The name of each mask's creator, with the mask so that its id stays its own.
    masks: dict[int, tuple[str, Tensor]] = field(default_factory=dict)
    # The mask that the layer got, and the input of its output projection.
    mask: Tensor | None = None
    attended: Tensor | None = None
    result: Tensor | None = None

    @property
    def past(self) -> int:
        return self.real_tokens.shape[1] - self.positions.shape[2]


class _FinishedError(Exception):
    """The layer has reached its output projection."""


class _Cache:
    """As much of a cache as an attention module and a mask's creator use."""

    is_compileable = False
    is_updated: ClassVar[Mapping[int, bool]] = {}

    def __init__(self, run: Run, name: str = "") -> None:
        self._run = run
        self._name = name

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        state = self._run.state
        if self._name in state:
            keys, values = map(torch.from_numpy, state[self._name])
            key = torch.cat([keys, key], -2)
            value = torch.cat([values, value], -2)
        state[self._name] = key.numpy(), value.numpy()
        return key, value

    @property
    def self_attention_cache(self) -> "_Cache":
        return self

    def get_seq_length(self, *_: Any) -> int:
        return self._run.past

    get_query_offset = get_seq_length

    def get_mask_sizes(self, tokens: int, *_: Any) -> tuple[int, int]:
        return self._run.past + tokens, 0


class Prober:
    """Takes over a driver's skeleton. Its methods raise whatever the model's code does."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.modules = dict(driver.model.named_modules())
        # The modules that get the run's cache: those that make the layer's keys.
        self.cached: Collection[str] = ()
        self.attention_names = [name for name, each in self.modules.items() if _is_attention(each)]
        # The small weights that have been given values.
        self.replaced = set[str]()
        self._names = {module: name for name, module in self.modules.items()}
        self._run = Run("", np.empty(0), np.empty(0))
        for namespace in driver.skeleton.code.namespaces.values():
            namespace["ALL_ATTENTION_FUNCTIONS"] = SimpleNamespace(get_interface=self._interface)
            for name in filter(MASK_CREATOR.fullmatch, list(namespace)):
                namespace[name] = partial(self._create_mask, namespace[name])
        for name, module in self.modules.items():
            hollow = vars(module).get("forward")
            if isinstance(module, nn.Linear) and hollow:
                module.forward = partial(self._project, name, module.out_features)  # type: ignore[method-assign]
            elif _is_attention(module):
                self._take_over(name, module)

    def run(self, run: Run) -> None:
        self._run = run
        with suppress(_FinishedError):
            self.driver.run(run.positions, run.grid)

    def width_of(self, projection: str) -> int:
        module = self.modules[projection]
        assert isinstance(module, nn.Linear)
        return module.out_features

    def _take_over(self, name: str, module: nn.Module) -> None:
        for inner in module.modules():
            if type(inner).__name__.endswith("Norm"):
                vars(inner).pop("forward", None)
        parameters = inspect.signature(module.forward).parameters
        if argument := next((each for each in CACHE_ARGUMENTS if each in parameters), None):
            module.register_forward_pre_hook(partial(self._give_cache, name, argument), with_kwargs=True)
        # Older layers have the product in a method of their own.
        if own := getattr(module, "_attn", None):
            vars(module)["_attn"] = partial(self._attend_heads_first, own, module)

    def _give_cache(self, name: str, argument: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
        if name in self.cached:
            return args, kwargs | {argument: _Cache(self._run, name)}
        return None

    def _project(self, name: str, width: int, x: Tensor, *_: Any) -> Tensor:
        run = self._run
        if run.attended is not None and (name == run.output_projection or _holds(x, run.attended)):
            run.output_projection = name
            run.result = x
            raise _FinishedError
        if name in run.expansions:
            return x[..., torch.from_numpy(expansion_columns(x.shape[-1], width))]
        probe = run.project(name, x)
        return torch.zeros(()).expand(*x.shape[:-1], width).clone() if probe is None else probe

    def _create_mask(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = self._run
        given = inspect.signature(inspect.unwrap(create)).bind_partial(*args, **kwargs).arguments
        given |= given.pop("kwargs", {})
        if given.get("encoder_hidden_states") is not None:
            return None
        given.pop("past_key_values", None)
        given |= {"attention_mask": torch.from_numpy(run.real_tokens.copy()), "cache": _Cache(run)}
        mask = create(**given)
        run.masks[id(mask)] = create.__name__, mask
        return mask

    def _interface(self, _: str, eager: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._attend, eager)

    def _attend_heads_first(self, own: Callable[..., Any], module: nn.Module, *args: Any) -> Any:
        def eager(_: nn.Module, *operands: Any) -> Any:
            return own(*operands)[0].transpose(1, 2), None

        return self._attend(eager, module, *args)[0].transpose(1, 2), None

    def _attend(
        self,
        eager: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **settings: Any,
    ) -> tuple[Tensor, None]:
        run = self._run
        name = self._names[module]
        creator, _ = run.masks.get(id(attention_mask), ("", None))
        if not run.masks:
            creator, attention_mask = self._mask_from_settings(module, query, settings)
        result = value.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3])
        if run.layer in (name, ""):
            run.calls.append(Call(name, query, key, value, settings, creator))
        if run.layer == name:
            rows = slice(None) if run.rows is None else torch.from_numpy(run.rows)
            run.mask = attention_mask
            if attention_mask is not None and attention_mask.shape[-2] > 1:
                attention_mask = attention_mask[..., rows, :]
            settings = settings | dict(run.settings)
            result[:, rows] = eager(module, query[:, :, rows], key, value, attention_mask, **settings)[0]
            run.attended = result
        return result, None

    def _mask_from_settings(
        self, module: nn.Module, query: Tensor, settings: Mapping[str, Any]
    ) -> tuple[str, Tensor | None]:
        """Where a layer is called alone, build the mask that flash attention would from the same settings."""
        from transformers import masking_utils

        run = self._run
        is_causal = run.grid is None and settings.get("is_causal", getattr(module, "is_causal", False))
        window = settings.get("sliding_window") or getattr(module, "sliding_window", None)
        if is_causal:
            name = "create_sliding_window_causal_mask" if window else "create_causal_mask"
        else:
            name = "create_bidirectional_sliding_window_mask" if window else "create_bidirectional_mask"
        if run.grid is not None or len(query) != len(run.real_tokens):
            return name, None
        config = SimpleNamespace(_attn_implementation="eager", sliding_window=window)
        real_tokens = torch.from_numpy(run.real_tokens.copy())
        return name, getattr(masking_utils, name)(config, query[:, 0], real_tokens, cache=_Cache(run))


def _is_attention(module: nn.Module) -> bool:
    return (
        bool(re.search("Attention|Attn|MLA", type(module).__name__)) and "Layer" not in type(module).__name__
    )


def _holds(x: Tensor, attended: Tensor) -> bool:
    """Tell the output projection from a gate that is projected after attention, from the hidden state."""
    if not (x.requires_grad and attended.requires_grad):
        return False
    return torch.autograd.grad(x.sum(), attended, retain_graph=True, allow_unused=True)[0] is not None
