"""Traces the gated delta rule of Qwen3.5 and its relatives as onnxruntime's LinearAttention.

The model's own code loops over chunks of tokens, which would fix the length.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rope_export.backbones.spellings.mending import Spellings
from rope_export.core.errors import UnsupportedError
from rope_export.core.targets import Target
from rope_export.onnx_files.operator_groups import RUNTIME_DOMAIN

# transformers' names for the rules that loop. A trace would take minutes to find the same.
LOOPING_RULE = re.compile(r"(torch_)?chunk_\w*delta_\w+")
GATED_DELTA_RULE = "torch_chunk_gated_delta_rule"


def require_no_loop(spellings: Spellings, target: Target) -> None:
    """Raise UnsupportedError if the model has a delta rule that takes only fixed lengths on this target."""
    rules = set(filter(LOOPING_RULE.fullmatch, spellings.functions))
    is_gated = rules == {GATED_DELTA_RULE}
    if rules and not (is_gated and target.runtime_operators):
        raise UnsupportedError(
            f"Its delta-rule layers loop over chunks of tokens, and a graph for {target.name} has no Loop.",
            "Use --target onnxruntime, or fix the length with --length N."
            if is_gated
            else "Fix the length with --length N.",
        )


@contextmanager
def delta_rule_as_operator(spellings: Spellings, target: Target) -> Iterator[None]:
    """Make a trace in this block hold one node for each gated delta rule, if the target has the operator."""
    with ExitStack() as stack:
        for name in spellings.running if target.runtime_operators else ():
            if original := vars(sys.modules[name]).get(GATED_DELTA_RULE):
                replacement = partial(_while_exporting, original, sys.modules[name])
                stack.enter_context(mock.patch.object(sys.modules[name], GATED_DELTA_RULE, replacement))
        yield


def _while_exporting(
    original: Any, code: Any, query: Tensor, key: Tensor, value: Tensor, **settings: Any
) -> Any:
    """Stand in for the rule, whose tensors are `[batch, tokens, heads, channels]`. `code` is its module."""
    if not torch.compiler.is_exporting():
        return original(query, key, value, **settings)

    batch, _, heads, value_width = value.shape
    operands = [query.float(), key.float()]
    if settings.get("use_qk_l2norm_in_kernel"):
        operands = [code.l2norm(x) for x in operands]
    operands = [x.repeat_interleave(heads // x.shape[2], dim=2) for x in operands]
    packed = [x.flatten(2) for x in (*operands, value.float())]
    state = settings.get("initial_state")
    if state is None:
        state = value.new_zeros(batch, heads, key.shape[3], value_width)

    result, next_state = torch.onnx.ops.symbolic_multi_out(
        f"{RUNTIME_DOMAIN}::LinearAttention",
        [*packed, state.float(), settings["g"].float(), settings["beta"].float()],
        {
            "q_num_heads": heads,
            "kv_num_heads": heads,
            "update_rule": "gated_delta",
            "scale": key.shape[3] ** -0.5,
        },
        dtypes=[torch.float32, torch.float32],
        shapes=[packed[2].shape, state.shape],
        version=1,
    )
    return result.view(value.shape).to(value.dtype), next_state
