"""Faults that the stock exporters really make."""

import numpy as np
import onnx
import pytest
import torch
from small_models import AreaRope, Outputs, folder_of, image_export, model_of, stock_export, text_export, vit
from support import codes_of, graph_of, parse_graph, without

from rope_export import Custom, RequestError, check, patch
from rope_export.core.sizes import Size
from rope_export.verification.outputs.budget import Expected


def message_of(report, code):
    return next(found for found in report.findings if found.code == code)


def test_dinov3s_tile_and_if(tmp_path):
    model = model_of("dinov3", tmp_path)
    assert codes_of(check(image_export(model, tmp_path / "old.onnx", dynamo=False))) == {
        "tile",
        "control-flow",
    }
    report = check(image_export(model, tmp_path / "new.onnx"))
    assert codes_of(report) == {"tile"}
    tile = message_of(report, "tile")
    assert tile.node
    assert "modeling_dinov3_vit.py:" in tile.location
    [rope] = report.ropes
    assert (rope.pairing, rope.theta, rope.axes, rope.prefix_tokens) == ("half", 100, [0] * 4 + [1] * 4, True)
    forgiven = check(tmp_path / "new.onnx", against=tmp_path / "dinov3", ignore="tile")
    assert (forgiven.passed, forgiven.ignored, forgiven.findings[0].severity) == (True, ["tile"], "ignored")


def test_a_frozen_threshold(tmp_path):
    model = model_of("dynamic", tmp_path)
    file = text_export(model, tmp_path / "m.onnx", dynamo=False)
    assert check(file).passed
    found = message_of(check(file, against=model), "mismatch")
    assert "The smallest size that fails is 49 tokens" in found.message
    assert "Mend the RoPE first" in found.remedy
    assert codes_of(check(file, against=model, length=8)) == {"mismatch", "rope-threshold"}


def test_a_fixed_length_is_not_run_at_a_threshold(tmp_path):
    def inputs(size):
        ids = torch.arange(size.batch * size.tokens).reshape(size.batch, -1) % 50
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    model = model_of("dynamic", tmp_path)
    example = inputs(Size(9, batch=2))
    file = stock_export(model, tmp_path / "m.onnx", example, dict.fromkeys(example, (0,)), dynamo=False)
    report = check(file, against=(model, Custom(inputs)), length=9)
    assert {(case.size[:8], case.status) for case in report.cases} == {("9 tokens", "passed")}


@pytest.mark.parametrize(
    ("settings", "dynamo"), [({"normalize_coords": "max"}, False), ({"rope_class": AreaRope}, True)]
)
def test_a_baked_size(settings, dynamo, tmp_path):
    file = image_export(vit(**settings)[0], tmp_path / "m.onnx", dynamo=dynamo)
    assert codes_of(check(file, against=vit(**settings), ignore=["tile", "control-flow"])) == {"mismatch"}


def test_a_right_export_of_the_same_vit_passes(tmp_path):
    file = image_export(vit()[0], tmp_path / "m.onnx", dynamo=False)
    check(file, against=vit(), ignore=["tile", "control-flow"]).raise_for_failure()


def test_a_dropped_input(tmp_path):
    inputs = {"hidden_states": torch.zeros(24, 24), "grid_thw": torch.tensor([[1, 4, 6]])}
    model = model_of("qwen2-vl-vision", tmp_path)
    file = stock_export(model, tmp_path / "m.onnx", inputs, {"hidden_states": (0,)}, dynamo=False)
    assert "grid_thw" in message_of(check(file, against=model), "dropped-input").message


def test_the_ill_typed_arange(tmp_path):
    assert "invalid" in codes_of(check(image_export(vit(typed=False)[0], tmp_path / "m.onnx")))


def test_the_batch_2_crash(tmp_path):
    found = message_of(
        check(text_export(model_of("llama", tmp_path), tmp_path / "m.onnx", opset=23)), "run-failed"
    )
    assert "batch 2" in found.message
    assert "rope-export fix" in found.remedy
    assert found.node


def test_a_wrong_theta(tmp_path):
    model = model_of("llama", tmp_path, logits=True)
    file = text_export(model, tmp_path / "m.onnx", position_axes=1, output="logits")
    report = check(file, against=tmp_path / "llama")
    report.raise_for_failure()
    assert [found.code for found in report.findings] == ["fp16-angles"]
    assert report.ropes[0].theta == 10000
    assert codes_of(check(file, against=folder_of("llama", tmp_path, rope_theta=10100))) == {
        "rope-frequencies"
    }


class WithCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, *past):
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer in range(2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(ids, mask, positions, cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def test_an_export_with_a_cache_as_optimum_writes_it(tmp_path):
    past = [f"past_key_values.{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in ("input_ids", "position_ids")}
    axes["attention_mask"] = {0: "batch_size", 1: "past_sequence_length + sequence_length"}
    axes |= {name: {0: "batch_size", 2: "past_sequence_length"} for name in past}
    ids = torch.ones(2, 5, dtype=torch.int64)
    model = model_of("llama", tmp_path, logits=True)
    torch.onnx.export(
        WithCache(model),
        (ids, torch.ones(2, 8, dtype=torch.int64), ids.clone(), *torch.zeros(4, 2, 2, 3, 16)),
        tmp_path / "m.onnx",
        input_names=["input_ids", "attention_mask", "position_ids", *past],
        output_names=["logits", *(name.replace("past_key_values", "present") for name in past)],
        dynamic_axes=axes,
        dynamo=False,
    )
    report = check(tmp_path / "m.onnx", against=model)
    report.raise_for_failure()
    assert report.coverage[-1].cached_steps


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("source", "pairing"), [("glm-4", "adjacent"), ("pixtral", "half"), ("starflow", "adjacent")]
)
def test_our_own_graphs_pass_without_torch(source, pairing, tmp_path):
    (tmp_path / "g.onnx").write_bytes(graph_of(source))
    result = without("torch", "check", tmp_path / "g.onnx")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "No numbers were compared" in result.stdout
    assert f"2 rotations with {pairing} pairing" in result.stdout


def with_external_data(folder):
    model = parse_graph("g (float[n, 300] x) => (float[n, 300] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(300, np.float32), "w"))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def moved_outside(file):
    model = onnx.load(file, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../m.data"
    file.write_bytes(model.SerializeToString())


DAMAGE = {
    "truncated or damaged": lambda file: file.write_bytes(file.read_bytes()[:40]),
    "not ONNX": lambda file: torch.save({}, file),
    "empty": lambda file: file.write_bytes(b""),
    "Git LFS pointer, not": lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "is missing": lambda file: file.with_suffix(".data").unlink(),
    "'m.data' is truncated": lambda file: file.with_suffix(".data").write_bytes(b"short"),
    "outside its folder": moved_outside,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_with_its_cause(cause, tmp_path):
    file = with_external_data(tmp_path)
    assert check(file).passed
    DAMAGE[cause](file)
    with pytest.raises(RequestError, match=cause):
        check(file)


def test_a_mismatch_cannot_be_ignored(tmp_path):
    with pytest.raises(RequestError, match="cannot be ignored"):
        check(with_external_data(tmp_path), ignore="mismatch")


@pytest.mark.slow
def test_a_threshold_out_of_reach_does_not_pass_unnoticed(tmp_path):
    model = model_of("dynamic", tmp_path, max_position_embeddings=2**19)
    report = check(text_export(model, tmp_path / "m.onnx", dynamo=False), against=model)
    assert codes_of(report) == {"rope-threshold"}


def test_a_report_never_replaces_weights(tmp_path):
    file = with_external_data(tmp_path)
    assert without("torch", "check", file, "--json", tmp_path / "m.data").returncode == 2
    assert check(file).passed


def test_a_masks_fill_does_not_widen_the_budget():
    values = np.array([1, np.finfo(np.float32).min], np.float32)
    expected = Expected("", "y", values, 2**-24)
    no_noise = [np.zeros(2)]
    assert expected.margin(values, no_noise).passed
    assert not expected.margin(values + np.float32([1e-3, 0]), no_noise).passed


class Altered(torch.nn.Module):
    def __init__(self, model, name, change):
        super().__init__()
        self.model = model
        self.name = name
        self.change = change
        self.config = model.config

    def forward(self, **inputs):
        return self.model(**inputs | {self.name: self.change(inputs[self.name])})


@pytest.mark.parametrize(
    ("name", "change", "size"),
    [
        ("position_ids", lambda p: p * 0 + torch.arange(p.shape[1]), "uneven positions"),
        ("position_ids", lambda p: p[:1], "uneven positions"),
        ("attention_mask", lambda mask: mask * 0 + 1, "padded on the left"),
    ],
    ids=["positions ignored", "one row of positions for all", "mask ignored"],
)
def test_an_input_that_is_read_and_not_heeded(tmp_path, name, change, size):
    model = model_of("llama", tmp_path)
    file = text_export(Altered(model, name, change), tmp_path / "m.onnx", position_axes=1, dynamo=False)
    assert size in message_of(check(file, against=model), "mismatch").message


def test_wrong_mrope_sections(tmp_path):
    wrong = model_of("qwen2-vl", tmp_path, rope_scaling={"type": "mrope", "mrope_section": [4, 2, 2]})
    file = text_export(wrong, tmp_path / "m.onnx", position_axes=3, dynamo=False)
    assert check(file, against=wrong).passed
    assert codes_of(check(file, against=model_of("qwen2-vl", tmp_path))) == {"mismatch", "rope-positions"}


def test_unnamed_inputs_and_logits_and_a_patched_reference(tmp_path):
    model = model_of("llama", tmp_path, logits=True, max_position_embeddings=32768)
    names = ["input_ids", "attention_mask"]
    ids = torch.ones(2, 9, dtype=torch.int64)
    torch.onnx.export(
        Outputs(model, names, "logits"), (ids, ids.clone()), tmp_path / "bare.onnx", dynamo=False
    )
    check(tmp_path / "bare.onnx", against=model).raise_for_failure()
    file = text_export(model, tmp_path / "m.onnx", position_axes=1, dynamo=False, output="logits")
    assert patch(model).swapped
    check(file, against=model).raise_for_failure()
    with pytest.raises(RequestError, match="the file was exported from"):
        check(file, against=vit())
