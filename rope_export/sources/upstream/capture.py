"""Records q and k where they enter each attention product: once with RoPE, and once without.

For the second run, the model's helpers (`apply_rotary_pos_emb` and its like) return their inputs. The
difference between the two runs is what the layer does, whichever helper it calls and however it splits
its heads. A helper that is defined and never called plays no part.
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
# The last head, then the first.
OBSERVED_HEADS = [-1, 0]


@dataclass(frozen=True, eq=False)
class Observation:
    """The q and k of one attention layer, before and after RoPE.

    Each table has the keys "q" and "k". Arrays are `[batch, 2, tokens, channels]`: the `OBSERVED_HEADS`.
    """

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
        """The bits of all the arrays, which are equal for layers that rotate alike."""
        return b"".join(array.tobytes() for array in (*self.before.values(), *self.after.values()))


class _EnoughError(Exception):
    """The layers that were asked for have been seen."""


def observe(
    skeleton: Skeleton, run: Callable[[], object], layers: Collection[str] = ()
) -> dict[str, Observation]:
    """Return an observation for each attention module, by its name.

    Args:
        skeleton: The model to observe.
        run: Runs that model. It is called twice.
        layers: If any are named, only these are observed, and the run stops once they have been seen.
    """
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
            before=_observed_heads(before[layer]),
            after=_observed_heads(after[layer]),
            heads={name: x.shape[1] for name, x in after[layer].items()},
            calls=calls[layer],
        )
        for layer in layers or after
    }


def _observed_heads(operands: dict[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: x[:, OBSERVED_HEADS].numpy() for name, x in operands.items()}


def _bypass(helper: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return the helper's first arguments unrotated. It is called only to learn how many it returns."""
    result = helper(*args, **kwargs)
    arguments = [*args, *kwargs.values()]
    if isinstance(result, tuple):
        return tuple(arguments[: len(result)])
    return arguments[0]


def _heads_first(attend: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stand in for an older layer's `_attn`, whose result has its heads before its tokens."""
    return attend(module, *args, **kwargs)[0].transpose(1, 2), None


def _capture(
    skeleton: Skeleton, run: Callable[[], object], layers: Collection[str]
) -> tuple[dict[str, dict[str, Tensor]], Counter[str]]:
    """Run the model. Return the q and k of each attention module's first call, and the count of its calls."""
    module_names = {module: name for name, module in skeleton.model.named_modules()}
    operands: dict[str, dict[str, Tensor]] = {}
    calls = Counter[str]()

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        name = module_names[module]
        # Some layers append the keys of an encoder, which have no positions.
        operands.setdefault(name, {"q": q.float(), "k": k[:, :, : q.shape[2]].float()})
        calls[name] += 1
        if layers and operands.keys() >= set(layers):
            raise _EnoughError
        return v.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), None

    for namespace in skeleton.code.namespaces.values():
        namespace["ALL_ATTENTION_FUNCTIONS"] = SimpleNamespace(get_interface=lambda *_, **__: attend)
    for module in module_names:
        # Older layers have the product in a method of their own.
        if hasattr(module, "_attn"):
            vars(module)["_attn"] = partial(_heads_first, attend, module)

    with torch.no_grad(), suppress(_EnoughError):
        run()
    return operands, calls
