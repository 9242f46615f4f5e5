"""`fix` makes one node of each attention layer, however it is spelt, and never changes what it computes."""

import onnx
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from small_models import assert_gives_the_first_output, image_export, model_of
from spelled_attention import Block, Spelling, assert_gives_the_block, block_export
from support import operators

from rope_export import check, fix

SPELLINGS = st.builds(
    Spelling,
    key_heads=st.sampled_from([1, 2, 4]),
    projections=st.sampled_from(["separate", "joined", "by head"]),
    repeat=st.sampled_from(["expand", "tile", "broadcast"]),
    scale=st.sampled_from(["q", "both", "scores", "sdpa"]),
    mask=st.sampled_from(["none", "padding", "causal", "both", "window"]),
    masking=st.sampled_from(["add", "fill"]),
    cap=st.sampled_from([None, 2.0]),
    norm=st.sampled_from(["rms", "divided", "layer"]),
)


def fixed(spelling, folder, target, opset=17):
    block = Block(spelling)
    file = block_export(block, folder / "m.onnx", opset)
    report = fix(file, folder / "out.onnx", target=target)
    report.raise_for_failure()
    return block, folder / "out.onnx", report


def attention_node(file):
    [node] = [node for node in onnx.load(file).graph.node if node.op_type.endswith("Attention")]
    return node


@pytest.mark.quick
@settings(max_examples=12, derandomize=True, deadline=None, phases=[Phase.generate])
@given(SPELLINGS, st.sampled_from(["fused", "onnxruntime"]))
def test_any_spelling_becomes_one_node(tmp_path_factory, spelling, target):
    folder = tmp_path_factory.mktemp("spelling")
    block, out, _ = fixed(spelling, folder, target)
    assert not {"Softmax", "Transpose", "Tanh", "ReduceMean"} & set(operators(out))
    assert attention_node(out).op_type == "Attention" or target == "onnxruntime"
    assert_gives_the_block(out, block)
    assert fix(out, folder / "again.onnx", target=target).changed == []


@pytest.mark.parametrize("target", ["fused", "onnxruntime"])
@pytest.mark.parametrize(
    "trap",
    [
        "heads are tiled",
        "a far window",
        "a curved window",
        "a switch at one length",
        "keys are cut",
        "the scale grows",
        "blocks",
    ],
)
def test_what_short_runs_cannot_tell_apart_is_kept(trap, target, tmp_path):
    key_heads = 2 if trap == "heads are tiled" else 4
    block, out, _ = fixed(Spelling(key_heads, trap=trap), tmp_path, target)
    assert_gives_the_block(out, block, tokens=700)


@pytest.mark.quick
def test_a_layer_that_cannot_be_fused_stays_with_the_reason(tmp_path):
    block, out, report = fixed(Spelling(trap="weights are squared"), tmp_path, "fused")
    assert "Softmax" in operators(out)
    assert report.left_alone == [
        "layer 0: attention was not fused, since a Mul node acts on its attention weights"
    ]
    assert_gives_the_block(out, block)


@pytest.mark.parametrize(
    ("mask", "target"), [("causal", "fused"), ("padding", "onnxruntime"), ("both", "onnxruntime")]
)
def test_no_mask_is_made_where_the_kernel_needs_none(mask, target, tmp_path):
    block, out, _ = fixed(Spelling(mask=mask), tmp_path, target)
    assert not {"Range", "Where", "Expand"} & set(operators(out))
    assert_gives_the_block(out, block)


def test_attention_stays_where_an_output_depends_on_queries_with_no_keys(tmp_path):
    block, out, report = fixed(
        Spelling(mask="both", masking="fill", trap="padding is pooled"), tmp_path, "onnxruntime"
    )
    assert report.left_alone == ["attention was not fused, since the result then failed its comparison"]
    assert_gives_the_block(out, block)


def test_a_softmax_of_opset_11(tmp_path):
    block, out, _ = fixed(Spelling(mask="both"), tmp_path, "fused", opset=11)
    assert "Softmax" not in operators(out)
    assert_gives_the_block(out, block)


def test_the_layer_scale_and_the_bias_of_v_go_into_the_weights(tmp_path):
    block, out, _ = fixed(Spelling(), tmp_path, "fused")
    kinds = operators(out)
    # The biases of q, k and the output, and the residual sum.
    assert (kinds.count("Add"), kinds.count("Mul")) == (4, 0)
    assert_gives_the_block(out, block)


@pytest.mark.slow
def test_folded_weights_are_still_the_models_once_quantized(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    model = model_of("dinov3", tmp_path, layerscale_value=0.3)
    file = image_export(model, tmp_path / "m.onnx", dynamo=False)
    report = fix(file, tmp_path / "out.onnx", target="fused")
    assert any("scales went into the weights" in change for change in report.changed)
    assert_gives_the_first_output(tmp_path / "out.onnx", model)
    quantize_dynamic(tmp_path / "out.onnx", tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    check(tmp_path / "int8.onnx", against=model, target="onnxruntime", min_snr=10).raise_for_failure()
