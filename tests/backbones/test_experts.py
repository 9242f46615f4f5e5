"""Experts that run in blocks give what transformers' own loop does, however the tokens are routed."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from rope_export.backbones.tracing.experts import experts_in_blocks


@pytest.mark.quick
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(2, 9), st.integers(1, 2), st.sampled_from([0, 3, 99]), st.booleans())
def test_any_routing(tokens, count, per_token, skew, has_bias):
    torch.manual_seed(tokens)
    if has_bias:
        experts = GptOssExperts(GptOssConfig(hidden_size=8, intermediate_size=4, num_local_experts=count))
    else:
        experts = Qwen3MoeExperts(Qwen3MoeConfig(hidden_size=8, moe_intermediate_size=4, num_experts=count))
    experts.config._experts_implementation = "eager"
    for weight in experts.double().parameters():
        torch.nn.init.normal_(weight)
    hidden = torch.randn(tokens, 8).double()
    weights, chosen = (torch.randn(tokens, count) + skew * torch.randn(count)).double().topk(per_token)
    torch.testing.assert_close(
        experts_in_blocks(experts, hidden, chosen, weights), experts(hidden, chosen, weights)
    )
