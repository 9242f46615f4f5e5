"""`fix --against` gives a file that computes the model's RoPE, and keeps its weights."""

import numpy as np
import onnx
import pytest
import torch
from decoders import assert_gives_the_logits, decoder_export, grouped_query_export, prompt_logits
from net_reference import Net, in_float64, spec_file, weights
from nets import feeds_for, net_file
from small_models import assert_gives_the_first_output, folder_of, image_export, model_of, text_export
from support import codes_of, finding_of, operators, run

from rope_export import check, fix

STORED = {"tables": "stored", "positions": "past"}
GROUPED = STORED | {"spelling": "grouped query"}
LONG = {"threshold": 30, "amplitude": 1.2}
CASES = {
    "theta": ({}, {"theta": 500.0}),
    "pairing, part of the head": ({"pairs": 4, "adjacent": True, "spelling": "swap"}, {"adjacent": False}),
    "no offset": ({"positions": "past", "spelling": "tokens first"}, {"offset": False}),
    "frozen, in a function": (LONG | {"spelling": "function", "positions": "start"}, {"threshold": None}),
    "wrap, in a subgraph": ({"spelling": "subgraph", "positions": "mask"}, {"wrap": 20}),
    "fp16 angles": ({"spelling": "2x2 sum", "adjacent": True}, {"narrow": True}),
    "an attribute": ({"spelling": "onnx 3-D", "adjacent": True}, {"adjacent": False}),
    "short table": (STORED | {"spelling": "microsoft"}, {"rows": 40}),
    "one fault behind another": (STORED | {"spelling": "onnx ids"}, {"factor": 2.0, "clamp": 25}),
    "frozen, fused": (STORED | LONG | {"spelling": "microsoft 3-D"}, {"threshold": None}),
    "grouped query": (GROUPED, {"adjacent": True, "factor": 4.0, "rows": 40}),
    "grouped query, frozen": (GROUPED | LONG, {"threshold": None}),
    "grouped query, no offset": (GROUPED, {"offset": False}),
    "grouped query, no RoPE": (GROUPED, {"rotates": ""}),
}


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_mended(name, tmp_path):
    net = Net(**CASES[name][0])
    out = tmp_path / "out.onnx"
    file = net_file(net, tmp_path / "m.onnx", 1, **CASES[name][1])
    spec = spec_file(net, tmp_path / "spec.toml")
    assert not check(file, against=spec, target="onnxruntime", rope_only=True)
    fix(file, out, against=spec, target="onnxruntime", same_weights=True).raise_for_failure()
    ids = np.random.default_rng(0).integers(0, 11, 500)
    for tokens in (12, 500):
        _, *present = run(out, **feeds_for(net, ids[: tokens - 3]))
        hidden = run(out, **feeds_for(net, ids[tokens - 3 : tokens], present))[0][0]
        np.testing.assert_allclose(hidden, in_float64(net, ids[:tokens])[-3:], atol=2e-4)
    kept = [tensor.raw_data for tensor in onnx.load(out).graph.initializer]
    assert all(each.tobytes() in kept for layer in weights(net)[1] for each in layer)
    assert fix(out, tmp_path / "again.onnx", against=spec, target="onnxruntime").changed == []


def test_what_cannot_be_mended_is_not_written(tmp_path):
    model = model_of("llama", tmp_path, logits=True)
    config = tmp_path / "llama"
    file = decoder_export(model, tmp_path / "m.onnx", fault="holes are filled")
    report = fix(file, tmp_path / "out.onnx", against=config)
    assert codes_of(report) == {"attention-mask"}
    assert not any("nothing to change" in note for note in report.notes)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("fault", "code"), [({"adjacent": True}, "rope-pairing"), ({"amplitude": 1.0}, "rope-amplitude")]
)
def test_what_the_weights_may_make_up_for_is_not_guessed(fault, code, tmp_path):
    net = Net(**LONG)
    file = net_file(net, tmp_path / "m.onnx", **fault)
    spec = spec_file(net, tmp_path / "spec.toml")
    report = fix(file, tmp_path / "out.onnx", against=spec, target="onnxruntime")
    assert (codes_of(report), report.written) == ({code}, [])
    assert "--same-weights" in finding_of(report, code).remedy


@pytest.mark.slow
def test_a_frozen_dynamic_threshold_is_restored(tmp_path):
    model = model_of("dynamic", tmp_path)
    out = tmp_path / "out.onnx"
    fix(text_export(model, tmp_path / "m.onnx", dynamo=False), out, against=model).raise_for_failure()
    ids = torch.randint(0, 100, (1, 150), generator=torch.Generator().manual_seed(0))
    [hidden] = run(out, input_ids=ids.numpy(), attention_mask=np.ones((1, 150), np.int64))
    np.testing.assert_allclose(hidden, model(ids)[0].detach(), atol=2e-4)


def test_int4_is_mended_and_then_passes(tmp_path):
    model = model_of("llama", tmp_path, logits=True)
    out = tmp_path / "out.onnx"
    file = grouped_query_export(model, tmp_path / "m.onnx", theta=100, int4=True)
    before = check(file, against=model)
    after = fix(file, out, against=model)
    assert (codes_of(before), before.checked) == ({"rope-frequencies", "mismatch"}, ["rules", "runs", "rope"])
    assert after.passed
    assert after.signal_to_noise["logits"] > before.signal_to_noise["logits"] + 3
    assert operators(out) == operators(file)
    assert check(out, against=tmp_path / "llama")
    ids = np.arange(60)[None]
    right = grouped_query_export(model, tmp_path / "right.onnx", int4=True)
    np.testing.assert_allclose(prompt_logits(out, ids), prompt_logits(right, ids), atol=1e-3)


def test_a_pairing_that_suits_the_weights_is_right_and_stays(tmp_path):
    model, reordered = (model_of("llama", tmp_path, logits=True) for _ in range(2))
    for projection in (
        each for layer in reordered.model.layers for each in (layer.self_attn.q_proj, layer.self_attn.k_proj)
    ):
        projection.weight.data = projection.weight.data.view(-1, 2, 8, 64).transpose(1, 2).reshape(-1, 64)
    file = decoder_export(reordered, tmp_path / "m.onnx", fault="pairing")
    report = check(file, against=model, target="onnxruntime")
    assert report.passed
    assert ("rope-pairing", "warning") in [(found.code, found.severity) for found in report.findings]
    assert codes_of(check(file, against=tmp_path / "llama", target="onnxruntime")) == {"rope-pairing"}
    file = grouped_query_export(reordered, tmp_path / "m.onnx", interleaved=1, theta=100)
    fix(file, tmp_path / "out.onnx", against=model).raise_for_failure()
    assert check(tmp_path / "out.onnx").ropes[0].pairing == "adjacent"
    assert_gives_the_logits(tmp_path / "out.onnx", model)


def test_a_layer_that_should_have_no_rope_loses_it(tmp_path):
    settings = {"model_type": "smollm3", "no_rope_layers": [1, 1]}
    file = text_export(model_of("llama", tmp_path, **settings), tmp_path / "m.onnx", dynamo=False)
    model = model_of("llama", tmp_path, **settings | {"no_rope_layers": [1, 0]})
    assert codes_of(check(file, against=tmp_path / "llama")) == {"rope-layers"}
    assert "outputs" in fix(file, tmp_path / "out.onnx", against=model).checked
    assert_gives_the_first_output(tmp_path / "out.onnx", model)


@pytest.mark.slow
def test_an_images_rope(tmp_path):
    file = image_export(model_of("dinov3", tmp_path, rope_theta=50), tmp_path / "m.onnx", dynamo=False)
    found = check(file, against=folder_of("dinov3", tmp_path), rope_only=True).findings[-1]
    assert "the file has base 50, and the model has base 100" in found.message
    model = model_of("dinov3", tmp_path)
    image = torch.randn(2, 3, 36, 20)
    fix(file, tmp_path / "out.onnx", against=model).raise_for_failure()
    [hidden] = run(tmp_path / "out.onnx", pixel_values=image.numpy())
    np.testing.assert_allclose(hidden, model(image)[0].detach(), atol=5e-5)


def test_positions_of_batch_1_for_onnxruntimes_operator(tmp_path):
    net = Net(spelling="microsoft", **STORED)
    proto = onnx.load(net_file(net, tmp_path / "m.onnx"))
    for node in (node for node in proto.graph.node if node.op_type == "Expand"):
        node.op_type = "Identity"
        del node.input[1]
    onnx.save(proto, tmp_path / "m.onnx")
    assert codes_of(check(tmp_path / "m.onnx")) == {"run-failed"}
    fix(tmp_path / "m.onnx", tmp_path / "out.onnx").raise_for_failure()
    ids = np.arange(18).reshape(2, 9) % 11
    rows = [feeds_for(net, row) for row in ids]
    hidden = run(
        tmp_path / "out.onnx", **{name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    )[0]
    np.testing.assert_allclose(hidden, [in_float64(net, row) for row in ids], atol=2e-4)
