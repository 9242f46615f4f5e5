"""Runs one of transformers' attention modules on probes: arrays that replace its projections' results.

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
# A run with this as its layer records the call of every layer, and computes none.
EVERY_LAYER = ""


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

    # The name of the attention module to compute, or EVERY_LAYER.
    layer: str
    # `[axes, batch, tokens]`.
    positions: np.ndarray
    # `[batch, past + tokens]`: false for padding.
    real_tokens: np.ndarray
    grid: Grid | None = None
    # For a tower: the number of the image or window that each patch attends within.
    segments: np.ndarray | None = None
    # Gives the result of a projection from its name and its input, or None if it does not matter.
    project: Callable[[str, Tensor], Tensor | None] = lambda name, x: None
    # These projections get no probe. Each column of their result repeats one of their input.
    expansions: Collection[str] = ()
    # A run with gradients finds this itself.
    output_projection: str = ""
    state: State = field(default_factory=dict)
    # The queries to attend with, if not all.
    rows: np.ndarray | None = None
    # These override the settings that the model gives its attention function.
    settings: Mapping[str, Any] = field(default_factory=dict)

    # The run fills in the fields from here on.
    calls: list[Call] = field(default_factory=list)
    # By a mask's id, the name of its creator. The mask is kept too, so that its id is not used again.
    masks: dict[int, tuple[str, Tensor]] = field(default_factory=dict)
    # The mask that the layer got.
    mask: Tensor | None = None
    # The result of the attention function.
    attended: Tensor | None = None
    # The input of the output projection.
    result: Tensor | None = None

    @property
    def past(self) -> int:
        """The number of tokens that came before this step."""
        return self.real_tokens.shape[1] - self.positions.shape[2]


class _FinishedError(Exception):
    """The layer has reached its output projection."""


class _Cache:
    """Stands in for transformers' KV cache, as far as an attention module and a mask's creator use it."""

    is_compileable = False
    is_updated: ClassVar[Mapping[int, bool]] = {}

    def __init__(self, run: Run, name: str = "") -> None:
        self._run = run
        self._name = name

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        """Append the keys and values to those in the run's state, and return them all."""
        state = self._run.state
        if self._name in state:
            past_keys, past_values = map(torch.from_numpy, state[self._name])
            key = torch.cat([past_keys, key], -2)
            value = torch.cat([past_values, value], -2)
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
    """Patches a driver's skeleton, so that its projections, masks, caches and attention serve a `Run`.

    Its methods raise whatever the model's code does.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.modules = dict(driver.model.named_modules())
        # The modules that get the run's cache: those that make the layer's keys.
        self.cached_modules: Collection[str] = ()
        self.attention_names = [name for name, module in self.modules.items() if _is_attention(module)]
        # The small weights that have been given values.
        self.replaced_weights = set[str]()
        self._module_names = {module: name for name, module in self.modules.items()}
        self._run = Run(EVERY_LAYER, np.empty(0), np.empty(0))

        for namespace in driver.skeleton.code.namespaces.values():
            namespace["ALL_ATTENTION_FUNCTIONS"] = SimpleNamespace(get_interface=self._get_interface)
            for name in filter(MASK_CREATOR.fullmatch, list(namespace)):
                namespace[name] = partial(self._create_mask, namespace[name])

        for name, module in self.modules.items():
            skeleton_forward = vars(module).get("forward")
            if isinstance(module, nn.Linear) and skeleton_forward:
                module.forward = partial(self._project, name, module.out_features)  # type: ignore[method-assign]
            elif _is_attention(module):
                self._patch_attention(name, module)

    def run(self, run: Run) -> None:
        """Run the model as far as the output projection of the run's layer, and fill in what it gave."""
        self._run = run
        with suppress(_FinishedError):
            self.driver.run(run.positions, run.grid)

    def width_of(self, projection: str) -> int:
        module = self.modules[projection]
        assert isinstance(module, nn.Linear)
        return module.out_features

    def _patch_attention(self, name: str, module: nn.Module) -> None:
        """Make the module's norms compute again, offer it the run's cache, and intercept its product."""
        for inner in module.modules():
            if type(inner).__name__.endswith("Norm"):
                vars(inner).pop("forward", None)

        parameters = inspect.signature(module.forward).parameters
        for argument in CACHE_ARGUMENTS:
            if argument in parameters:
                module.register_forward_pre_hook(partial(self._give_cache, name, argument), with_kwargs=True)
                break

        # Older layers have the product in a method of their own.
        if product := getattr(module, "_attn", None):
            vars(module)["_attn"] = partial(self._attend_heads_first, product, module)

    def _give_cache(self, name: str, argument: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """As a module's pre-hook, pass it the run's cache if it is one of `cached_modules`."""
        if name in self.cached_modules:
            return args, kwargs | {argument: _Cache(self._run, name)}
        return None

    def _project(self, name: str, width: int, x: Tensor, *_: Any) -> Tensor:
        """Stand in for a projection's `forward`. At the layer's output projection, end the run."""
        run = self._run
        # A gate may also be projected after attention, but from the hidden state and not from its result.
        if run.attended is not None and (name == run.output_projection or _depends_on(x, run.attended)):
            run.output_projection = name
            run.result = x
            raise _FinishedError

        if name in run.expansions:
            return x[..., torch.from_numpy(expansion_columns(x.shape[-1], width))]

        probe = run.project(name, x)
        if probe is None:
            return torch.zeros(()).expand(*x.shape[:-1], width).clone()
        return probe

    def _create_mask(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call one of transformers' mask creators with the run's padding and cache, and record the mask."""
        run = self._run
        arguments = inspect.signature(inspect.unwrap(create)).bind_partial(*args, **kwargs).arguments
        extra_keywords = arguments.pop("kwargs", {})
        arguments |= extra_keywords
        is_cross_attention = arguments.get("encoder_hidden_states") is not None
        if is_cross_attention:
            return None

        arguments.pop("past_key_values", None)
        arguments["attention_mask"] = torch.from_numpy(run.real_tokens.copy())
        arguments["cache"] = _Cache(run)
        mask = create(**arguments)
        run.masks[id(mask)] = create.__name__, mask
        return mask

    def _get_interface(self, _: str, eager: Callable[..., Any]) -> Callable[..., Any]:
        """Stand in for `ALL_ATTENTION_FUNCTIONS.get_interface`, which returns the attention function."""
        return partial(self._attend, eager)

    def _attend_heads_first(self, product: Callable[..., Any], module: nn.Module, *args: Any) -> Any:
        """Stand in for an older layer's `_attn`, whose result has its heads before its tokens."""

        def eager(_: nn.Module, *operands: Any) -> Any:
            return product(*operands)[0].transpose(1, 2), None

        attended, _ = self._attend(eager, module, *args)
        return attended.transpose(1, 2), None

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
        """Stand in for the attention function. The run's layer attends with `eager`, and others get zeros."""
        run = self._run
        name = self._module_names[module]
        if run.masks:
            mask_creator, _ = run.masks.get(id(attention_mask), ("", None))
        else:
            mask_creator, attention_mask = self._mask_from_settings(module, query, settings)

        # Its shape is `[batch, tokens, heads, channels]`.
        result = value.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3])
        if run.layer in (name, EVERY_LAYER):
            run.calls.append(Call(name, query, key, value, settings, mask_creator))
        if run.layer != name:
            return result, None

        run.mask = attention_mask
        rows = slice(None) if run.rows is None else torch.from_numpy(run.rows)
        if attention_mask is not None and attention_mask.shape[-2] > 1:
            attention_mask = attention_mask[..., rows, :]
        settings = settings | dict(run.settings)
        result[:, rows] = eager(module, query[:, :, rows], key, value, attention_mask, **settings)[0]
        run.attended = result
        return result, None

    def _mask_from_settings(
        self, module: nn.Module, query: Tensor, settings: Mapping[str, Any]
    ) -> tuple[str, Tensor | None]:
        """Return the name of a mask's creator and the mask, for a layer that is called without its model.

        It is the mask that flash attention would build from the same settings.
        """
        from transformers import masking_utils

        run = self._run
        is_causal = run.grid is None and settings.get("is_causal", getattr(module, "is_causal", False))
        window = settings.get("sliding_window") or getattr(module, "sliding_window", None)
        if is_causal:
            name = "create_sliding_window_causal_mask" if window else "create_causal_mask"
        else:
            name = "create_bidirectional_sliding_window_mask" if window else "create_bidirectional_mask"
        if run.segments is not None:
            is_hidden = torch.from_numpy(run.segments[:, None] != run.segments)
            return name, (is_hidden * torch.finfo(query.dtype).min).to(query.dtype)[None, None]
        if run.grid is not None or len(query) != len(run.real_tokens):
            return name, None

        create = getattr(masking_utils, name)
        config = SimpleNamespace(_attn_implementation="eager", sliding_window=window)
        real_tokens = torch.from_numpy(run.real_tokens.copy())
        return name, create(config, query[:, 0], real_tokens, cache=_Cache(run))


def _is_attention(module: nn.Module) -> bool:
    class_name = type(module).__name__
    return bool(re.search("Attention|Attn|MLA", class_name)) and "Layer" not in class_name


def _depends_on(x: Tensor, source: Tensor) -> bool:
    """Tell whether gradients show that `x` is computed from `source`. A run without them shows nothing."""
    if not (x.requires_grad and source.requires_grad):
        return False
    [gradient] = torch.autograd.grad(x.sum(), source, retain_graph=True, allow_unused=True)
    return gradient is not None
