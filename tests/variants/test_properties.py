"""Random specs, through the torch modules that are exported."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import plan_of
from transformers import LlamaConfig
from transformers.models.gpt_neox import modeling_gpt_neox as neox

from rope_export.graphs.module import RopeModule
from rope_export.sources.spec_file import spec_variants

pytestmark = pytest.mark.quick

FACTORS = st.floats(1, 40)


@st.composite
def text_specs(draw, model_types=(None, "glm4", "deepseek_v3", "phi3")):
    pairs = draw(st.integers(2, 24))
    rest = draw(st.sampled_from([1, 2, 4]))
    original = {"original_max_position_embeddings": draw(st.integers(16, 200))}
    per_pair = st.lists(st.floats(1, 9), min_size=pairs, max_size=pairs)
    scaling = {
        "default": {},
        "linear": {"factor": FACTORS},
        "dynamic": {"factor": FACTORS},
        "proportional": {"factor": FACTORS},
        "yarn": {
            "factor": FACTORS,
            "truncate": st.booleans(),
            "beta_fast": st.floats(4, 40),
            "beta_slow": st.floats(0.5, 2),
            "mscale": st.floats(0, 2),
            "mscale_all_dim": st.floats(0, 2),
        },
        "longrope": {"short_factor": per_pair, "long_factor": per_pair},
        "llama3": {
            "factor": FACTORS,
            "low_freq_factor": st.floats(1, 2),
            "high_freq_factor": st.floats(3, 8),
        },
    }
    rope_type = draw(st.sampled_from(list(scaling)))
    parameters = draw(st.fixed_dictionaries(scaling[rope_type]))
    if rope_type in ("yarn", "longrope", "llama3"):
        parameters |= original
    parameters |= {
        "rope_type": rope_type,
        "rope_theta": draw(st.floats(50, 1e7)),
        "partial_rotary_factor": 1 / rest,
    }
    return {
        "kind": "transformers",
        "model_type": draw(st.sampled_from(model_types)),
        "head_dim": 2 * pairs * rest,
        "max_position_embeddings": 256,
        "rope_parameters": parameters,
    }


def module_of(spec):
    [variant] = spec_variants(spec)
    return RopeModule(plan_of(variant)), variant.rope


def random_heads(*shape):
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).unbind()


@given(text_specs([None]), st.integers(1, 600))
def test_every_schedule_matches_transformers(spec, tokens):
    module, _ = module_of(spec)
    config = LlamaConfig(head_dim=spec["head_dim"], max_position_embeddings=256)
    config.rope_parameters = dict(spec["rope_parameters"])
    (q, k) = random_heads(1, 2, tokens, spec["head_dim"])
    positions = torch.arange(tokens)[None]
    expected = neox.apply_rotary_pos_emb(q, k, *neox.GPTNeoXRotaryEmbedding(config)(q, positions))
    torch.testing.assert_close(module(q, k, positions), expected, atol=1e-3, rtol=0)


@given(text_specs(), st.lists(st.integers(0, 131071), min_size=1, max_size=9))
def test_rotation_keeps_the_norm(spec, positions):
    module, rope = module_of(spec)
    q, k = random_heads(1, 2, len(positions), spec["head_dim"])
    rotated = module(q, k, torch.tensor([positions]))[0]
    width = rope.layout.width
    torch.testing.assert_close(
        rotated[..., :width].norm(dim=-1), rope.amplitude * q[..., :width].norm(dim=-1)
    )
    assert torch.equal(rotated[..., width:], q[..., width:])


@given(text_specs(), st.integers(0, 200), st.integers(0, 200), st.integers(0, 130000))
def test_scores_depend_on_relative_position_only(spec, first, second, shift):
    module, _ = module_of(spec)
    # Past its threshold, dynamic RoPE forms its angles in fp32, as upstream does.
    shift %= 300 if spec["rope_parameters"]["rope_type"] == "dynamic" else 130001
    q, k = (x.expand(2, -1, -1, -1) for x in random_heads(1, 1, 2, spec["head_dim"]))
    q, k = module(q, k, torch.tensor([[first, second], [first + shift, second + shift]]))
    scores = q @ k.transpose(-1, -2)
    torch.testing.assert_close(scores[0], scores[1], atol=1e-3, rtol=0)


@given(
    st.sampled_from([{"kind": "tarflow", "dim": 8, "pt_seq_len": 7}, {"kind": "tarflow", "dim": 8}])
    | st.fixed_dictionaries(
        {"kind": st.just("dinov3"), "embed_dim": st.just(32), "num_heads": st.just(2)},
        optional={"normalize_coords": st.sampled_from(["min", "max"]), "base": st.floats(2, 1e4)},
    ),
    st.integers(3, 20),
    st.integers(3, 20),
    st.integers(0, 5),
)
def test_grid_scores_depend_on_the_offset_only(spec, height, width, prefix):
    module, _ = module_of(spec)
    q, k = (x.expand(-1, -1, prefix + height * width, -1) for x in random_heads(1, 1, 1, 16))
    q_rot, k_rot = module(q, k, torch.tensor([height, width]))
    assert torch.equal(q_rot[:, :, :prefix], q[:, :, :prefix])
    q_rot, k_rot = (x[0, 0, prefix:].reshape(height, width, -1) for x in (q_rot, k_rot))
    scores = (q_rot[2:, :-1] * k_rot[:-2, 1:]).sum(-1)
    assert np.ptp(scores.numpy()) < 2e-4
