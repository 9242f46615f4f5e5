"""The budget follows from the arithmetic, and the control says what the comparison can see."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import vits
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import model_of
from support import codes_of, edited
from vits import IMAGE, ViT, vit_export

from rope_export import backbone, check
from rope_export.backbones.reference.routing import Offer, Routing
from rope_export.verification.outputs.budget import Expected

UNUSED = [("spare", np.ones(10**6, ml_dtypes.bfloat16))]
IDLE_BF16 = {
    "unused": {"nodes": "", "initializers": UNUSED},
    "read by a dead node": {"nodes": "dead = Cast<to=1>(spare)", "initializers": UNUSED},
    "added as zero": {
        "nodes": "wide = Cast<to=1>(spare) low = ReduceMin(wide) zero = Sub(low, low) "
        "last_hidden_state = Add(before, zero)",
        "initializers": UNUSED,
        "rename": "last_hidden_state",
    },
    "another output": {
        "nodes": "half = Cast<to=10>(last_hidden_state) twice = Add(half, half) extra = Cast<to=1>(twice)",
        "outputs": ["float[b, t, 32] extra"],
    },
}


@pytest.mark.parametrize("kind", IDLE_BF16)
def test_a_narrow_type_off_the_outputs_path_widens_nothing(kind, tmp_path):
    for scale, codes in ((1.0, set()), (1.0001, {"mismatch"})):
        file = edited(vit_export(ViT(scale=scale), tmp_path / "m.onnx"), **IDLE_BF16[kind])
        assert codes_of(check(file, against=(ViT(), IMAGE), ignore="unmatched-output")) == codes


def test_a_few_steps_in_fp16_get_fp16s_budget_whatever_most_weights_are(tmp_path):
    def in_half(x, cos, sin):
        return vits.halves(x.half().float(), cos, sin)

    assert check(vit_export(ViT(rotate=in_half), tmp_path / "m.onnx"), against=(ViT(), IMAGE))
    assert not check(vit_export(ViT(rotate=in_half, scale=1.1), tmp_path / "m.onnx"), against=(ViT(), IMAGE))


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from(["fp32", "fp16"]), st.floats(0.05, 0.4))
def test_any_right_export_stays_within_its_budget(tmp_path_factory, seed, dtype, spread):
    model = ViT(spread=spread)
    torch.manual_seed(seed)
    model.embed.reset_parameters()
    file = tmp_path_factory.mktemp("right") / "m.onnx"
    exported = ViT(rotate=lambda x, cos, sin: vits.halves(x, cos.to(x.dtype), sin.to(x.dtype)))
    exported.load_state_dict(model.state_dict())
    kind = torch.float16 if dtype == "fp16" else torch.float32
    vit_export(exported.to(kind), file, example=torch.zeros(2, 3, 16, 24, dtype=kind))
    check(file, against=(model, IMAGE)).raise_for_failure()


@pytest.mark.slow
def test_a_mixture_of_experts_in_fp16_with_routing_ties(tmp_path):
    model = model_of("moe", tmp_path)
    for layer in model.layers:
        # Two experts score within fp16's rounding of each other, at every token.
        gate = layer.mlp.gate.weight.data
        gate[1] = gate[0] + 2e-5 * torch.randn(64, generator=torch.Generator().manual_seed(0))
    report = backbone(model, tmp_path / "m.onnx", dtype="fp16")
    report.raise_for_failure()
    assert max(case.budget for case in report.cases if not case.size.startswith("Attention")) < 0.3
    proto = onnx.load(tmp_path / "m.onnx")
    router = next(node for node in proto.graph.node if node.op_type == "TopK")
    next(each for each in router.attribute if each.name == "largest").i = 0
    onnx.save(proto, tmp_path / "wrong.onnx")
    assert codes_of(check(tmp_path / "wrong.onnx", against=model)) == {"mismatch"}


def test_the_model_follows_a_near_choice_and_not_a_far_one():
    scores = torch.tensor([[0.0, 5.0, 5.001, 9.0]])
    for offered, taken in (([3, 1], [3, 1]), ([3, 0], [3, 2])):
        with Routing([Offer(np.array([offered]))]):
            assert scores.topk(2).indices.tolist() == [taken]
    with Routing([Offer(np.array([[1]]))] * 2):
        assert (scores[:, :3].argmax(-1).tolist(), scores[:, :3].max(-1).indices.tolist()) == ([1], [1])


@pytest.mark.parametrize(
    ("offer", "asks_for_order", "taken"),
    [
        (Offer(np.array([[3, 1, 2]])), True, [3, 1, 2]),
        (Offer(np.array([[1, 2, 3]])), True, [3, 2, 1]),
        (Offer(np.array([[1, 2, 3]]), is_ordered=False), True, [3, 2, 1]),
        (Offer(np.array([[1, 2, 3]]), is_ordered=False), False, [1, 2, 3]),
    ],
)
def test_the_model_follows_an_order_that_ties_or_that_it_leaves_open(offer, asks_for_order, taken):
    with Routing([offer]):
        assert torch.tensor([[0.0, 5.0, 5.001, 9.0]]).topk(3, sorted=asks_for_order).indices.tolist() == [
            taken
        ]


def test_large_channels_do_not_hide_the_small_ones_beside_them():
    random = np.random.default_rng(0)
    values = (random.uniform(0.5, 1, (1, 50, 6)) * [1024, 1024, 1024, 1024, 1, 1]).astype(np.float32)
    noise = [values * 2**-11 * random.standard_normal(values.shape) for _ in range(5)]
    expected = Expected("the model", "boxes", values, 2**-11)
    assert expected.margin(values + noise[4], noise[:4]).passed
    assert not expected.margin(values + np.array([0, 0, 0, 0, 0, 0.2]), noise[:4]).passed


def test_tables_in_fp16_that_are_split(tmp_path):
    def split(x, cos, sin):
        return vits.halves(x, *torch.cat([cos, sin], -1).half().split(cos.shape[-1], -1))

    check(vit_export(ViT(rotate=split), tmp_path / "m.onnx"), against=(ViT(), IMAGE)).raise_for_failure()


SPELLINGS = {
    "a function": {},
    "a method": {"tables": "method"},
    "stored": {"tables": "stored"},
    "complex": {"rotate": vits.with_complex_numbers},
    "matrices": {"rotate": vits.with_matrices},
    "fused": {"rotate": vits.with_the_fused_operator},
    "beside a sinusoid": {"sinusoid": True},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_control_finds_the_rope_however_it_is_written(name, tmp_path):
    plain = {key: value for key, value in SPELLINGS[name].items() if key != "rotate"}
    report = check(vit_export(ViT(**plain), tmp_path / "m.onnx"), against=(ViT(**SPELLINGS[name]), IMAGE))
    report.raise_for_failure()
    [change] = re.findall(r"notices a change of ([\d.]+)", " ".join(report.notes))
    assert float(change) <= 0.02


@pytest.mark.parametrize(
    "settings", [{"scale": 0.0}, {"spread": 1e-5}], ids=["no angles", "uniform attention"]
)
def test_another_sine_does_not_stand_in_for_a_rope_that_cannot_be_seen(settings, tmp_path):
    model = ViT(sinusoid=True, **settings)
    report = check(vit_export(model, tmp_path / "m.onnx"), against=(model, IMAGE))
    assert codes_of(report) == {"blind"}
    assert not any("Control" in note for note in report.notes)
