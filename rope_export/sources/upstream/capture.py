"""Records q and k where they enter each attention product, with RoPE and with its helpers bypassed.

The difference between the two is what the layer does, whichever helper it calls and however it
splits its heads. A helper that is defined and never called plays no part.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.sources.upstream.skeleton import Skeleton

HELPER = re.compile(r"(_|vision_)?apply_rotary_\w+")


@dataclass(frozen=True, eq=False)
class Observation:
    """One attention layer. Arrays are `[batch, 2, tokens, channels]`: the last head, then the first."""

    before: dict[str, np.ndarray]
    after: dict[str, np.ndarray]
    heads: dict[str, int]
    # More than 1 for a module that the model runs again, or that several layers share.
    calls: int = 1

    @property
    def rotates(self) -> bool:
        return any(not np.array_equal(self.before[name], self.after[name]) for name in "qk")

    @property
    def fingerprint(self) -> bytes:
        return b"".join(array.tobytes() for array in (*self.before.values(), *self.after.values()))


class _EnoughError(Exception):
    """The layers that were asked for have been seen."""


def observe(
    skeleton: Skeleton, run: Callable[[], object], layers: Collection[str] = ()
) -> dict[str, Observation]:
    """By each attention module's name. With `layers`, the run stops once those have been seen."""
    after, calls = _capture(skeleton, run, layers)
    with ExitStack() as patches:
        for namespace in skeleton.code.namespaces.values():
            helpers = {name: namespace[name] for name in filter(HELPER.fullmatch, namespace)}
            bypasses = {name: partial(_bypass, helper) for name, helper in helpers.items()}
            patches.callback(namespace.update, helpers)
            namespace.update(bypasses)
        before, _ = _capture(skeleton, run, layers)
    return {
        layer: Observation(
            {name: x[:, [-1, 0]].numpy() for name, x in before[layer].items()},
            {name: x[:, [-1, 0]].numpy() for name, x in after[layer].items()},
            {name: x.shape[1] for name, x in after[layer].items()},
            calls[layer],
        )
        for layer in layers or after
    }


def _bypass(helper: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = helper(*args, **kwargs)
    given = [*args, *kwargs.values()]
    return tuple(given[: len(result)]) if isinstance(result, tuple) else given[0]


def _heads_first(attend: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return attend(module, *args, **kwargs)[0].transpose(1, 2), None


def _capture(
    skeleton: Skeleton, run: Callable[[], object], layers: Collection[str]
) -> tuple[dict[str, dict[str, Tensor]], Counter[str]]:
    names = {module: name for name, module in skeleton.model.named_modules()}
    seen: dict[str, dict[str, Tensor]] = {}
    calls = Counter[str]()

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        # Some layers append the keys of an encoder, which have no positions.
        seen.setdefault(names[module], {"q": q.float(), "k": k[:, :, : q.shape[2]].float()})
        calls[names[module]] += 1
        if layers and seen.keys() >= set(layers):
            raise _EnoughError
        return v.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), None

    for namespace in skeleton.code.namespaces.values():
        namespace["ALL_ATTENTION_FUNCTIONS"] = SimpleNamespace(get_interface=lambda *_, **__: attend)
    # Older layers have the product in a method of their own.
    for module in (name for name in names if hasattr(name, "_attn")):
        vars(module)["_attn"] = partial(_heads_first, attend, module)
    with torch.no_grad(), suppress(_EnoughError):
        run()
    return seen, calls
