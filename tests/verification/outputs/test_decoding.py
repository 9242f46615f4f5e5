"""Each layout of a decoder passes when it is right, and fails when it is not."""

import numpy as np
import onnx
import pytest
import torch
from decoders import assert_steps_give_the_logits, decoder_export, grouped_query_export, prompt_logits
from small_models import Outputs, model_of
from support import codes_of, finding_of

from rope_export import RequestError, Tokens, check, fix

FIXED = {"tokens": 4, "past": 20, "mask_axes": 4}
# The layout, a fault that only its own kind of step shows, and how the report says that it was fed.
LAYOUTS = {
    "growing": ({}, "positions restart", "growing"),
    "no position_ids": ({"positions": "past"}, "positions restart", "growing"),
    "present": ({"positions": "past"}, "unrotated present", "growing"),
    "chunked prompt": ({}, "chunks are not offset", "growing"),
    "only new keys": ({"only_new": True}, "positions restart", "growing, only new keys returned"),
    "one token": ({"tokens": 1}, "positions restart", "growing"),
    "last token": ({"last_token": True}, "first token", "growing"),
    "embeddings": ({"embeddings": True}, "positions restart", "growing"),
    "4-D mask": ({"mask_axes": 4}, "positions restart", "growing"),
    "fixed past": ({"tokens": 1, "past": 9}, "unrotated present", "left-padded"),
    "tables": (
        FIXED | {"positions": "tables", "only_new": True},
        "pairing",
        "left-padded, only new keys returned",
    ),
    "in place": (FIXED | {"in_place": True}, "positions restart", "written in place"),
    "padding inside": ({}, "holes are filled", "growing"),
    "far positions": ({}, "positions wrap", "growing"),
}


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout(name, llama, tmp_path):
    layout, fault, cache = LAYOUTS[name]
    right = check(decoder_export(llama, tmp_path / "m.onnx", **layout), against=llama, target="onnxruntime")
    right.raise_for_failure()
    assert right.signatures[0].cache == cache
    assert all(each.cached_steps for each in right.coverage if each.evidence == "outputs")
    file = decoder_export(llama, tmp_path / "m.onnx", **layout, fault=fault)
    assert "mismatch" in codes_of(check(file, against=llama, target="onnxruntime"))


def test_a_fault_of_the_cache_is_told_from_one_of_the_settings(llama, tmp_path):
    for fault, blamed in (
        ("unrotated present", "Mend the attention first"),
        ("pairing", "Mend the RoPE first"),
    ):
        report = check(decoder_export(llama, tmp_path / "m.onnx", fault=fault), against=llama)
        assert blamed in finding_of(report, "mismatch").remedy


@pytest.mark.parametrize("positions", ["ids", "past"])
def test_cached_steps_cross_a_threshold(positions, tmp_path):
    model = model_of("longrope", tmp_path, logits=True)
    assert check(
        decoder_export(model, tmp_path / "m.onnx", positions=positions), against=model, target="onnxruntime"
    )
    fault = "threshold by the step's own tokens"
    report = check(
        decoder_export(model, tmp_path / "m.onnx", positions=positions, fault=fault), against=model
    )
    assert codes_of(report) - {"tile"} == {"mismatch", "rope-threshold"}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("tokens", [None, 1])
def test_steps_go_well_past_a_sliding_window(tokens, tmp_path):
    model = model_of(
        "llama", tmp_path, logits=True, model_type="mistral", sliding_window=700, max_position_embeddings=4096
    )
    check(
        decoder_export(model, tmp_path / "m.onnx", tokens=tokens), against=model, target="onnxruntime"
    ).raise_for_failure()
    report = check(
        decoder_export(model, tmp_path / "m.onnx", tokens=tokens, fault="twice the window"), against=model
    )
    assert "mismatch" in codes_of(report)
    assert "a window of 700 tokens" in finding_of(report, "attention-mask").message


def test_a_step_longer_than_the_threshold_is_also_tried_below_it(tmp_path):
    model = model_of("longrope", tmp_path, logits=True)
    for fault in ("", "always long"):
        file = decoder_export(model, tmp_path / "m.onnx", tokens=64, past=64, fault=fault)
        assert ("mismatch" in codes_of(check(file, against=model, target="onnxruntime"))) == bool(fault)


def test_a_past_that_nothing_continues(llama, tmp_path):
    proto = onnx.load(decoder_export(llama, tmp_path / "m.onnx"))
    del proto.graph.output[3]
    onnx.save(proto, tmp_path / "m.onnx")
    assert "past_key_values.1.key" in finding_of(check(tmp_path / "m.onnx"), "interface").message


def test_what_lies_past_a_fixed_cache_or_a_table_is_not_passed(llama, tmp_path):
    fixed = decoder_export(llama, tmp_path / "fixed.onnx", positions="past", tokens=1, past=31)
    for asked in ({"length": 100}, {"max_position": 99}):
        assert codes_of(check(fixed, target="onnxruntime", **asked)) == {"untested-range"}
    short = grouped_query_export(llama, tmp_path / "m.onnx", rows=256)
    for last, passes in ((255, True), (256, False)):
        assert check(short, max_position=last).passed == passes
        assert fix(short, tmp_path / "out.onnx", max_position=last).passed == passes


@pytest.mark.slow
def test_a_wrapper_keeps_its_models_window_and_context(tmp_path):
    settings = {"model_type": "mistral", "sliding_window": 700, "max_position_embeddings": 2048}
    model = model_of("llama", tmp_path, logits=True, **settings)
    wrapped = Outputs(model, ["input_ids", "attention_mask"], "logits"), Tokens(101)
    for fault in ("", "twice the window"):
        file = decoder_export(model, tmp_path / "m.onnx", positions="past", fault=fault)
        assert check(file, against=wrapped, target="onnxruntime").passed == (not fault)


def test_a_model_without_a_cache_of_its_own(llama, tmp_path):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Outputs(llama, ["input_ids", "attention_mask"], "logits")

        def forward(self, input_ids, attention_mask):
            return {"logits": self.inner(input_ids, attention_mask)}

    for fault in ("", "positions restart"):
        file = decoder_export(llama, tmp_path / "m.onnx", positions="past", fault=fault)
        assert check(file, against=(Plain(), Tokens(101)), target="onnxruntime").passed == (not fault)


def test_fix_never_fixes_a_past_at_0(llama, tmp_path):
    file = decoder_export(llama, tmp_path / "m.onnx")
    out = tmp_path / "out.onnx"
    with pytest.raises(RequestError, match="Add --past N"):
        fix(file, out, length=1)
    fix(file, out, length=1, past=7, against=llama).raise_for_failure()
    shapes = {
        each.name: [d.dim_value for d in each.type.tensor_type.shape.dim]
        for each in onnx.load(out).graph.input
    }
    assert (shapes["attention_mask"], shapes["past_key_values.1.value"]) == ([1, 8], [1, 2, 7, 16])
    assert_steps_give_the_logits(out, llama, 7)


def test_fix_fixes_a_past_of_more_steps_than_it_runs(llama, tmp_path):
    fix(
        decoder_export(llama, tmp_path / "m.onnx"), tmp_path / "out.onnx", length=1, past=127
    ).raise_for_failure()
    assert_steps_give_the_logits(tmp_path / "out.onnx", llama, 127)


def test_fix_refuses_a_fixed_past_that_would_stop_the_positions(llama, tmp_path):
    file = decoder_export(llama, tmp_path / "m.onnx", positions="past")
    report = fix(file, tmp_path / "out.onnx", length=1, past=7)
    assert "position_ids" in finding_of(report, "mismatch").remedy
    assert not (tmp_path / "out.onnx").exists()


def test_onnxruntimes_own_operators(llama, tmp_path):
    file = grouped_query_export(llama, tmp_path / "m.onnx")
    report = check(file, against=llama)
    report.raise_for_failure()
    assert {found.code for found in report.findings} == {"runtime-operator"}
    assert report.signatures[0].inputs["past_key_values.0.key"] == "past [batch, 2, past, 16]"
    assert not any("left" in case.size for case in report.cases)
    assert check(file, target="onnxruntime").findings == []
    assert "target-operator" in codes_of(check(file, target="openvino"))
    assert not check(grouped_query_export(llama, tmp_path / "m.onnx", interleaved=1), against=llama)


def test_a_window_that_the_operator_keeps_itself(tmp_path):
    model = model_of("llama", tmp_path, logits=True, model_type="mistral", sliding_window=12)
    check(
        grouped_query_export(model, tmp_path / "m.onnx", window_buffer=True), against=model
    ).raise_for_failure()


@pytest.mark.parametrize("target", ["portable", "fused"])
def test_fix_holds_an_int4_file_to_itself(target, llama, tmp_path):
    file = grouped_query_export(llama, tmp_path / "m.onnx", int4=True)
    fix(file, tmp_path / "out.onnx", target=target).raise_for_failure()
    ids = np.arange(60)[None]
    np.testing.assert_allclose(prompt_logits(tmp_path / "out.onnx", ids), prompt_logits(file, ids), atol=1e-3)
