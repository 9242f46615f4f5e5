"""Runs transformers' mixtures of experts in blocks of tokens, each of which goes to one expert.

The weights are gathered once for each block, and there are at most twice as many blocks as experts. No shape
depends on the routing, so the graph has no loop, and a GPU need not wait for the host.
"""

from typing import Any

import torch
from torch import Tensor

from rope_export.core.targets import Target

IN_BLOCKS = "rope_export_blocks"
# This is the one form of transformers' own that exports. It gathers weights for each token.
FOR_EACH_TOKEN = "batched_mm"


def experts_for(target: Target) -> str:
    """Return the form of the experts for a target. A vendor may lack the operators that fill blocks."""
    return IN_BLOCKS if target.operators is None else FOR_EACH_TOKEN


def use_experts(config: Any, form: str) -> None:
    """Make the experts of a model with this config run in that form."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(IN_BLOCKS, experts_in_blocks)
    config._experts_implementation = form


def experts_in_blocks(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Do the work of an experts module's `forward`.

    Args:
        experts: The module, with the weights of all its experts stacked.
        hidden: `[tokens, width]`.
        chosen: `[tokens, k]`, the experts of each token.
        weights: `[tokens, k]`, by which their results are mixed.
    """
    tokens, per_token = chosen.shape
    choices = chosen.reshape(-1)
    count = experts.down_proj.shape[0]
    rows = (tokens * per_token + count - 1) // count
    # An expert's tokens fill whole blocks, but for at most `rows - 1` rows of its last. So this many suffice.
    blocks = (tokens * per_token + count * (rows - 1)) // rows
    slots, block_experts = _fill_blocks(choices, count, blocks, rows)

    # An empty row gets the first token, and its result is never read.
    token_of_choice = torch.arange(tokens)[:, None].expand(-1, per_token).reshape(-1)
    token_of_slot = choices.new_zeros(blocks * rows).scatter(0, slots, token_of_choice)
    x = hidden.index_select(0, token_of_slot)

    def project(x: Tensor, name: str) -> Tensor:
        matrices = getattr(experts, name)
        if not experts.is_transposed:
            matrices = matrices.transpose(1, 2)
        y = torch.bmm(x.reshape(blocks, rows, matrices.shape[1]), matrices.index_select(0, block_experts))
        if experts.has_bias:
            y = y + getattr(experts, f"{name}_bias").index_select(0, block_experts)[:, None]
        return y.reshape(blocks * rows, matrices.shape[2])

    x = (
        experts._apply_gate(project(x, "gate_up_proj"))
        if experts.has_gate
        else experts.act_fn(project(x, "up_proj"))
    )
    results = project(x, "down_proj").index_select(0, slots)
    if getattr(experts, "has_post_expert_norm", False):
        results = experts._apply_post_expert_norm(results, choices)
    results = results.reshape(tokens, per_token, results.shape[1])
    return (results * weights[..., None]).sum(1).to(hidden.dtype)


def _fill_blocks(choices: Tensor, count: int, blocks: int, rows: int) -> tuple[Tensor, Tensor]:
    """Return each choice's row among all the blocks' rows, and each block's expert."""
    # A Range makes its tensor on the device, where a size itself would have to be copied there.
    block_rows = torch.arange(rows, rows + 1)
    is_chosen = (choices[:, None] == torch.arange(count)).long()
    places = is_chosen.cumsum(0).gather(1, choices[:, None]).reshape(-1) - 1
    needed = (is_chosen.sum(0) + block_rows - 1) // block_rows
    ends = needed.cumsum(0)
    slots = ((ends - needed) * block_rows).index_select(0, choices) + places
    block_experts = (torch.arange(blocks)[:, None] >= ends[:-1]).long().sum(1)
    return slots, block_experts
