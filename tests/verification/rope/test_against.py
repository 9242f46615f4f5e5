"""What a file's RoPE is compared with, what that needs, and how the result is shown."""

import json

import numpy as np
import onnx
import pytest
from decoders import decoder_export
from net_reference import Net, spec_file
from nets import feeds_for, net_file
from onnx import helper
from small_models import folder_of, image_export, model_of, text_export
from support import beside_stages, cli, codes_of, parse_graph, run, without

from rope_export import RequestError, check, fix

HOME = {"target": "onnxruntime"}


def test_absent_weights_and_a_spec_file_need_no_torch(tmp_path):
    net = Net()
    file = tmp_path / "m.onnx"
    onnx.save(onnx.load(net_file(net, file)), file, save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    options = "check", file, "--against", spec_file(net, tmp_path / "spec.toml"), "--target", "onnxruntime"
    result = without("torch", *options, "--rope-only")
    assert (result.returncode, beside_stages(result.stderr)) == (0, [])
    words = " ".join(result.stdout.split())
    assert "rope checked positions 0 to 511, cached steps" in words
    assert "attention not checked no config.json" in words
    assert "--rope-only" in without("torch", *options).stderr


def test_a_folder_without_weights_gives_no_outputs(tmp_path):
    model = model_of("llama", tmp_path)
    model.embed_tokens.weight.data *= -2
    report = check(text_export(model, tmp_path / "m.onnx", dynamo=False), against=tmp_path / "llama")
    assert (report.passed, report.checked) == (True, ["rules", "runs", "rope", "attention"])


def test_rope_only_needs_something_to_compare_with(tmp_path):
    with pytest.raises(RequestError, match="--rope-only needs a model"):
        check(net_file(Net(), tmp_path / "m.onnx"), rope_only=True)


def test_a_rope_that_cannot_be_read_passes_only_on_its_outputs(tmp_path):
    model = model_of("llama", tmp_path, max_position_embeddings=200)
    file = tmp_path / "m.onnx"
    proto = onnx.load(text_export(model, file, dynamo=False))
    # The cosines now depend on the tokens, by a term that is always zero.
    index, cos = next((at, node) for at, node in enumerate(proto.graph.node) if node.op_type == "Cos")
    name = cos.output[0]
    cos.output[0] = "cos"
    text = "t = Cast<to=1>(input_ids) s = ReduceSum<keepdims=0>(t) z = Sub(s, s) c = Add(cos, z)"
    nodes = parse_graph(f"g () => () {{ {text} }}").graph.node
    nodes[-1].output[0] = name
    for node in reversed(nodes):
        proto.graph.node.insert(index + 1, node)
    onnx.save(proto, file)
    assert codes_of(check(file, against=tmp_path / "llama")) == {"rope-unreadable", "attention-unreadable"}
    report = check(file, against=model)
    assert (report.passed, report.checked) == (True, ["rules", "runs", "outputs"])
    assert report.coverage[-1].max_position == 199


def test_tables_that_are_inputs_leave_the_pairing_to_judge(tmp_path):
    model = model_of("llama", tmp_path, logits=True)
    file = tmp_path / "m.onnx"
    options = {"against": tmp_path / "llama", "rope_only": True, **HOME}
    report = check(decoder_export(model, file, positions="tables"), **options)
    assert (report.passed, report.checked) == (True, ["rules", "attention"])
    assert not check(file, require="rope", **options)
    assert any("only the pairing" in note for note in report.notes)
    wrong = decoder_export(model, file, positions="tables", fault="pairing")
    assert codes_of(check(wrong, **options)) == {"rope-pairing"}


def test_a_grid_is_compared_at_every_side(tmp_path):
    file = image_export(model_of("dinov3", tmp_path), tmp_path / "m.onnx", dynamo=False)
    report = check(file, against=folder_of("dinov3", tmp_path), rope_only=True, **HOME)
    assert report.passed
    [swept] = (each for each in report.coverage if each.evidence == "rope")
    assert (swept.max_height, swept.max_width) == (256, 256)


def test_show_gives_the_settings_of_a_file(tmp_path):
    net = Net(32, 8, adjacent=True, theta=5e5, tables="stored")
    result = without("torch", "show", net_file(net, tmp_path / "m.onnx", 1, rotates=""))
    words = " ".join(result.stdout.split())
    assert result.returncode == 0
    assert all(each in words for each in ("16 of 32", "adjacent", "500,000", "511", "no RoPE in layer 1"))


def test_the_page_plots_both_sets_of_frequencies(tmp_path):
    net = Net(factor=4.0)
    file = net_file(net, tmp_path / "m.onnx", factor=1.0)
    spec = spec_file(net, tmp_path / "spec.toml")
    reports = [f"--{kind}={tmp_path / kind}" for kind in ("html", "json")]
    assert cli("check", file, "--against", spec, "--rope-only", *reports).returncode == 1
    [rope] = json.loads((tmp_path / "json").read_text())["ropes"]
    np.testing.assert_allclose(rope["frequencies"], Net().frequencies(), rtol=1e-4)
    np.testing.assert_allclose(rope["model_frequencies"], net.frequencies(), rtol=1e-6)
    assert rope["profile"][-1]["position"] == 511
    assert (tmp_path / "html").read_text().count("<polyline") == 2 * 2


def test_a_body_for_onnxruntimes_own_operator_is_not_what_runs(tmp_path):
    net = Net(spelling="microsoft", tables="stored", positions="past")
    file = tmp_path / "m.onnx"
    feeds = feeds_for(net, np.arange(9))
    before = run(net_file(net, file), **feeds)[0]
    proto = onnx.load(file)
    body = [helper.make_node("Identity", ["x"], ["y"])]
    names = ["x", "ids", "cos", "sin"]
    opsets = [helper.make_opsetid("", 23)]
    proto.functions.append(
        helper.make_function("com.microsoft", "RotaryEmbedding", names, ["y"], body, opsets)
    )
    onnx.save(proto, file)
    np.testing.assert_array_equal(run(file, **feeds)[0], before)
    assert check(file, against=spec_file(net, tmp_path / "spec.toml"), rope_only=True, **HOME)


def test_an_argument_that_a_call_leaves_out_is_not_written(tmp_path):
    proto = parse_graph("""
        g (float[b, t, 4] inputs_embeds) => (float[b, t, 4] y) <float[4] w = {1, 2, 3, 4}> {
            y = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(inputs_embeds, inputs_embeds, w)
        }
        <domain: "com.microsoft", opset_import: ["": 18]>
        SkipLayerNormalization <epsilon> (x, skip, scale, bias) => (y) {
            sum = Add(x, skip)
            y = LayerNormalization(sum, scale, bias)
        }""")
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(proto, tmp_path / "m.onnx")
    fix(tmp_path / "m.onnx", tmp_path / "out.onnx").raise_for_failure()
    assert [len(node.input) for node in onnx.load(tmp_path / "out.onnx").graph.node] == [2, 2]
