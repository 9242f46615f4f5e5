"""Copies of a model. A model may keep what it computes, and a copy keeps that from the user's own."""

import copy
from collections.abc import Callable

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rope_export.core.errors import RequestError, summary


def spare_copy(
    model: nn.Module, weight: Callable[[nn.Parameter], nn.Parameter] = lambda own: own
) -> nn.Module:
    """In eval mode. It shares the weights, unless `weight` gives others."""
    given: dict[int, object] = {id(each): weight(each) for each in model.parameters()}
    # deepcopy refuses a table that was computed with gradients on.
    for each in tree_leaves([list(vars(module).values()) for module in model.modules()]):
        if isinstance(each, Tensor) and not each.is_leaf:
            given[id(each)] = each.detach().clone()
    try:
        return copy.deepcopy(model, given).eval()
    except Exception as error:  # whatever an attribute raises when it is copied
        raise RequestError(
            f"The model cannot be copied. {summary(error)}", "Remove the attribute that holds this."
        ) from error
