"""Makes an eager mixture of experts break its routing ties as the file did.

Where two experts score within rounding of each other, either choice is right, and the outputs differ by far
more than rounding. So the model takes the file's choice, and what that cost in score is judged instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# As a share of the range of a token's scores. A choice that loses more is no tie, and is not taken.
MAX_SHORTFALL = 0.1
# The functions that choose, and their arguments after the scores.
ARGUMENTS = {"topk": ("k", "dim", "largest"), "argmax": ("dim",), "max": ("dim",)}


@dataclass(frozen=True)
class Route:
    """One choice among scores."""

    scores: Tensor
    experts: Tensor
    # The most by which an expert that was taken scores below one that was left.
    shortfall: float = 0.0


class Routing(TorchFunctionMode):
    def __init__(
        self, offered: Sequence[np.ndarray] = (), real: np.ndarray | None = None, pinned: Sequence[Route] = ()
    ) -> None:
        """`offered` holds the file's choices in order, which count for `real` tokens and not for padding.

        `pinned` routes are taken whatever they score.
        """
        super().__init__()
        self._real = real
        self._offered = list(offered)
        self._pinned = pinned
        self.routes = list[Route]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name not in ARGUMENTS or not args or not args[0].is_floating_point():
            return result
        given = dict(zip(ARGUMENTS[name], args[1:], strict=False)) | (kwargs or {})
        scores = args[0]
        axis = given.get("dim", -1 if name == "topk" else None)
        if not isinstance(axis, int) or axis not in (-1, scores.dim() - 1) or not given.get("largest", True):
            return result
        chosen = result if name == "argmax" else result.indices
        own = chosen if chosen.dim() == scores.dim() else chosen[..., None]
        if len(self.routes) < len(self._pinned) and self._pinned[len(self.routes)].experts.shape == own.shape:
            route = Route(scores.clone(), self._pinned[len(self.routes)].experts)
        else:
            route = self._followed(scores.clone(), own)
        self.routes.append(route)
        values, indices = (
            each.reshape(chosen.shape) for each in (scores.gather(-1, route.experts), route.experts)
        )
        return indices.clone() if name == "argmax" else type(result)((values, indices.clone()))

    def _followed(self, scores: Tensor, own: Tensor) -> Route:
        alike = (
            i
            for i, array in enumerate(self._offered)
            if array.size == own.numel() and array.shape[-1] == own.shape[-1]
        )
        if (
            (index := next(alike, None)) is None
            or not own.numel()
            or self._offered[index].max() >= scores.shape[-1]
        ):
            return Route(scores, own)
        theirs = torch.tensor(self._offered[index]).long().reshape(own.shape)
        if self._real is not None and self._real.size == own[..., 0].numel():
            theirs = torch.where(torch.tensor(self._real.copy()).reshape(own[..., :1].shape), theirs, own)
        shortfall = scores.gather(-1, own).amin(-1) - scores.gather(-1, theirs).amin(-1)
        finite = scores.nan_to_num(neginf=0)
        if (shortfall > MAX_SHORTFALL * (finite.amax(-1) - finite.amin(-1))).any():
            return Route(scores, own)
        del self._offered[index]
        same = (theirs.sort(-1).values == own.sort(-1).values).all(-1, keepdim=True)
        return Route(scores, torch.where(same, own, theirs), float(shortfall.max()))
