"""Makes an eager mixture of experts break its routing ties as the file did.

Where two experts score within rounding of each other, either choice is right, and the outputs differ by far
more than rounding. So the model takes the file's choice, and what that cost in score is judged instead.
The same holds for any choice of the highest scores, such as a detector's queries and their order. Whatever is
chosen is called an expert here.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# This is a share of the range of a token's scores. A choice that loses more is no tie, and is not taken.
MAX_SHORTFALL = 0.1
# The functions that choose, and their arguments after the scores.
ARGUMENTS = {"topk": ("k", "dim", "largest", "sorted"), "argmax": ("dim",), "max": ("dim",)}


class Offer(NamedTuple):
    """One choice that the file made."""

    indices: np.ndarray
    # Whether the file promises the best first.
    is_ordered: bool = True


@dataclass(frozen=True)
class Route:
    """One choice among scores."""

    scores: Tensor
    experts: Tensor
    # The most by which an expert that was taken scores below the one that the model has at its rank.
    shortfall: float = 0.0


class Routing(TorchFunctionMode):
    """Steers each choice among scores that the model makes, and records it in `routes`.

    Args:
        offered: The file's choices, in order. Each is taken if it ties with the model's own.
        real: A mask of the tokens for which the file's choices count. The others are padding.
        pinned: The routes of an earlier run, in order. They are taken whatever they score.
    """

    def __init__(
        self, offered: Sequence[Offer] = (), real: np.ndarray | None = None, pinned: Sequence[Route] = ()
    ) -> None:
        super().__init__()
        self._real = real
        self._offered = list(offered)
        self._pinned = pinned
        self.routes = list[Route]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name not in ARGUMENTS or not _chooses_highest(name, args, kwargs or {}):
            return result

        scores = args[0]
        chosen = result if name == "argmax" else result.indices
        model_experts = chosen if chosen.dim() == scores.dim() else chosen[..., None]
        is_ordered = bool(_arguments(name, args, kwargs or {}).get("sorted", True))
        route = self._next_route(scores.clone(), model_experts, is_ordered)
        self.routes.append(route)

        values = scores.gather(-1, route.experts).reshape(chosen.shape)
        indices = route.experts.reshape(chosen.shape).clone()
        return indices if name == "argmax" else type(result)((values, indices))

    def _next_route(self, scores: Tensor, model_experts: Tensor, is_ordered: bool) -> Route:
        index = len(self.routes)
        if index < len(self._pinned) and self._pinned[index].experts.shape == model_experts.shape:
            return Route(scores, self._pinned[index].experts)
        return self._follow_file(scores, model_experts, is_ordered)

    def _follow_file(self, scores: Tensor, model_experts: Tensor, is_ordered: bool) -> Route:
        """Return the file's choice if it ties with the model's at every token, and else the model's."""
        index = self._first_offer_like(model_experts)
        if (
            index is None
            or not model_experts.numel()
            or self._offered[index].indices.max() >= scores.shape[-1]
        ):
            return Route(scores, model_experts)

        offer = self._offered[index]
        file_experts = torch.tensor(offer.indices).long().reshape(model_experts.shape)
        if self._real is not None and self._real.size == model_experts[..., 0].numel():
            is_real = torch.tensor(self._real.copy()).reshape(model_experts[..., :1].shape)
            file_experts = torch.where(is_real, file_experts, model_experts)

        # The order is judged only where both sides promise one.
        ranked = file_experts if is_ordered and offer.is_ordered else _best_first(scores, file_experts)
        losses = scores.gather(-1, _best_first(scores, model_experts)) - scores.gather(-1, ranked)
        shortfall = losses.nan_to_num(posinf=math.inf).amax(-1)
        finite = scores.nan_to_num(neginf=0)
        if (shortfall > MAX_SHORTFALL * (finite.amax(-1) - finite.amin(-1))).any():
            return Route(scores, model_experts)

        del self._offered[index]
        return Route(scores, ranked if is_ordered else file_experts, float(shortfall.max()))

    def _first_offer_like(self, experts: Tensor) -> int | None:
        """Return the index of the first of the file's choices with as many tokens and experts as these."""
        for index, offer in enumerate(self._offered):
            if offer.indices.size == experts.numel() and offer.indices.shape[-1] == experts.shape[-1]:
                return index
        return None


def _best_first(scores: Tensor, experts: Tensor) -> Tensor:
    return experts.gather(-1, scores.gather(-1, experts).argsort(dim=-1, descending=True, stable=True))


def _arguments(name: str, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(ARGUMENTS[name], args[1:], strict=False)) | dict(kwargs)


def _chooses_highest(name: str, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Tell whether a call of topk, argmax or max picks the highest floats along the last axis."""
    if not args or not args[0].is_floating_point():
        return False
    arguments = _arguments(name, args, kwargs)
    axis = arguments.get("dim", -1 if name == "topk" else None)
    is_last_axis = isinstance(axis, int) and axis in (-1, args[0].dim() - 1)
    return is_last_axis and bool(arguments.get("largest", True))
