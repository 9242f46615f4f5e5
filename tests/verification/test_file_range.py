"""The range is the model's. A file's own limit counts only where the file is shown to stop there."""

import numpy as np
import onnx
import pytest
import torch
from decoders import decoder_export
from net_reference import Net, in_float64, spec_file
from nets import feeds_for, net_file
from small_models import folder_of, model_of, stock_export, text_export
from support import codes_of, finding_of, run
from vits import IMAGE, ViT, vit_export

import rope_export
from rope_export import check, fix
from rope_export.runtimes.fp16_emulation import Fp16Device

HOME = {"target": "onnxruntime"}
# As model cards add it: max_position_embeddings stays at the original length.
YARN = {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 512}}


# These nets have a Llama's RoPE, and not its heads.
ROPE_ALONE = HOME | {"ignore": "attention-unreadable"}


def claiming(file, last):
    model = onnx.load(file)
    model.metadata_props.add(key="rope_export.valid_range", value=f'{{"max_position": {last}}}')
    onnx.save(model, file)
    return file


def warning_of(report):
    found = finding_of(report, "rope-range")
    assert (report.passed, found.severity) == (True, "warning")
    return found.message


def test_yarn_reaches_its_factor_times_the_original_length(tmp_path):
    config = folder_of("llama", tmp_path, **YARN)
    net = Net(tables="stored", spelling="microsoft")
    short = net_file(net, tmp_path / "m.onnx")
    out = tmp_path / "out.onnx"
    report = fix(short, out, against=config, same_weights=True, **ROPE_ALONE)
    assert report.passed
    assert next(each for each in report.coverage if each.evidence == "rope").max_position == 2047
    far = feeds_for(net, [1, 2]) | {"position_ids": np.array([[2046, 2047]])}
    np.testing.assert_allclose(run(out, **far)[0], run(out, **feeds_for(net, [1, 2]))[0], atol=1e-4)

    model = onnx.load(out)
    for tensor in (each for each in model.graph.initializer if each.dims[:1] == [2048]):
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)[:512], tensor.name))
    del model.graph.value_info[:]
    onnx.save(model, short)
    assert codes_of(check(short, against=config, rope_only=True, **ROPE_ALONE)) == {"rope-range"}


@pytest.mark.parametrize("rope_only", [False, True])
@pytest.mark.parametrize("positions", ["ids", "past"])
def test_a_recorded_range_counts_only_where_the_file_stops(positions, rope_only, tmp_path):
    net = Net(positions=positions, layers=1)
    options = {"against": spec_file(net, tmp_path / "rope.toml"), "rope_only": rope_only, **HOME}
    for fault in ({"wrap": 256}, {"clamp": 255}):
        goes_on = claiming(net_file(net, tmp_path / "m.onnx", **fault), 255)
        assert codes_of(check(goes_on, **options)) == {"rope-positions"}
    stops = claiming(net_file(net, tmp_path / "m.onnx", tables="stored", rows=256), 255)
    assert warning_of(check(stops, **options)) == (
        "The file stops after position 255, and the model's range goes to 511."
    )
    right = check(claiming(net_file(net, tmp_path / "m.onnx"), 255), **options)
    assert next(each for each in right.coverage if each.evidence == "rope").max_position == 511


def test_fix_looks_past_a_recorded_range(tmp_path):
    net = Net(layers=1)
    ids = np.arange(300) % 11
    file = claiming(net_file(net, tmp_path / "m.onnx", wrap=256), 255)
    fix(file, tmp_path / "out.onnx", against=spec_file(net, tmp_path / "rope.toml")).raise_for_failure()
    hidden = run(tmp_path / "out.onnx", **feeds_for(net, ids))[0]
    np.testing.assert_allclose(hidden[0], in_float64(net, ids), atol=1e-3)


def test_a_recorded_range_does_not_shorten_the_outputs_either(tmp_path):
    wraps = ViT(positions=lambda rows, columns, pixels: (rows % 100, columns % 100))
    file = claiming(vit_export(wraps, tmp_path / "m.onnx"), 99)
    assert codes_of(check(file, against=(ViT(), IMAGE))) == {"mismatch"}


def test_a_spec_with_no_length_is_judged_as_far_as_the_file_goes(tmp_path):
    net = Net(layers=1)
    spec = spec_file(net, tmp_path / "rope.toml")
    spec.write_text(spec.read_text().replace("max_position_embeddings = 512\n", ""))
    options = {"against": spec, "rope_only": True, **HOME}
    assert codes_of(check(net_file(net, tmp_path / "m.onnx", wrap=2**17), **options)) == {"rope-positions"}
    assert check(net_file(net, tmp_path / "m.onnx"), **options).coverage[-1].max_position == 2**20 - 1
    stops = net_file(net, tmp_path / "m.onnx", tables="stored", rows=256)
    assert warning_of(check(stops, **options)) == (
        "The file stops after position 255, and the source states no length."
    )


class Ring(torch.nn.Module):
    """One token a step, in as many slots as the model's window has."""

    def __init__(self, model, fault):
        super().__init__()
        self.model = model
        self.fault = fault
        self.slots = 8

    def forward(self, input_ids, position_ids, *pasts):
        base = self.model.model
        slot = position_ids if self.fault == "no ring" else position_ids % self.slots
        x = base.embed_tokens(input_ids)
        presents = []
        cos, sin = base.rotary_emb(x, slot if self.fault == "rotates by slot" else position_ids)
        seen = torch.arange(self.slots) <= (slot if self.fault == "hides slots" else position_ids)
        for index, layer in enumerate(base.layers):
            attention = layer.self_attn
            h = layer.input_layernorm(x)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (each(h).view(1, -1, 1, 16) for each in projections)
            q, k = (each * cos + torch.cat([-each[..., 8:], each[..., :8]], -1) * sin for each in (q, k))
            k, v = (
                pasts[2 * index + at].scatter(2, slot.expand_as(new), new) for at, new in enumerate((k, v))
            )
            presents += k, v
            k, v = (each.repeat_interleave(2, 1) for each in (k, v))
            weights = (q @ k.transpose(2, 3) / 4 + torch.where(seen, 0.0, -1e4)).softmax(-1)
            x = x + attention.o_proj((weights @ v).view(1, 1, -1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(base.norm(x)), *presents


def ring_export(model, path, fault=None):
    names = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    torch.onnx.export(
        Ring(model, fault).eval(),
        (
            *(torch.ones(1, 1, dtype=torch.int64) for _ in range(2)),
            *(torch.zeros(1, 2, 8, 16) for _ in names),
        ),
        path,
        input_names=["input_ids", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamo=False,
    )
    return path


def test_a_ring_cache_is_judged_past_its_slots(tmp_path):
    model = model_of("llama", tmp_path, logits=True, model_type="mistral", sliding_window=8)
    file = tmp_path / "m.onnx"
    config = tmp_path / "llama"
    right = check(ring_export(model, file), against=model, **HOME)
    assert right.passed
    assert "rope-range" not in {found.code for found in right.findings}
    assert next(each for each in right.coverage if each.evidence == "rope").max_position == 511
    wrong = check(ring_export(model, file, "rotates by slot"), against=config, rope_only=True)
    assert "wrap around at 8" in finding_of(wrong, "rope-positions").message
    assert codes_of(check(ring_export(model, file, "hides slots"), against=model, **HOME)) == {
        "attention-mask",
        "mismatch",
    }
    stops = check(ring_export(model, file, "no ring"), against=model, **HOME)
    assert warning_of(stops) == "The file stops after position 7, and the model's range goes to 511."


def test_a_fixed_cache_gets_a_warning_with_both_numbers(tmp_path):
    file = decoder_export(model_of("llama", tmp_path, logits=True), tmp_path / "m.onnx", tokens=1, past=15)
    assert "position 15, and the model's range goes to 511" in warning_of(
        check(file, against=tmp_path / "llama", **HOME)
    )
    assert check(file, against=tmp_path / "llama", max_position=15, **HOME).passed


def renamed(file, **names):
    model = onnx.load(file)
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        for own in (node.input, node.output):
            own[:] = [names.get(name, name) for name in own]
    onnx.save(model, file)
    return file


@pytest.mark.parametrize("layers", [1, 32])
def test_a_whole_file_has_the_models_number_of_layers(layers, tmp_path):
    file = text_export(model_of("llama", tmp_path), tmp_path / "m.onnx", dynamo=False)
    report = check(file, against=folder_of("llama", tmp_path, num_hidden_layers=layers), rope_only=True)
    assert codes_of(report) == {"rope-layers"}
    assert f"2 attention layers, and the model {layers}" in finding_of(report, "rope-layers").message


def test_a_part_says_which_layers_it_was_taken_for(tmp_path):
    model = model_of("llama", tmp_path, logits=True)
    options = {"against": folder_of("llama", tmp_path, num_hidden_layers=32), "rope_only": True}
    first = renamed(text_export(model.model, tmp_path / "m.onnx", dynamo=False), last_hidden_state="hidden")
    report = check(first, **options)
    assert report.passed
    assert "the file is layers 0 and 1 of the model's 32" in [each.reason for each in report.not_checked]
    larger = model_of("llama", tmp_path / "larger", num_hidden_layers=3)
    assert "--rope-only" in finding_of(check(first, against=larger, length=3), "mismatch").remedy
    smaller = folder_of("llama", tmp_path / "smaller", num_hidden_layers=1)
    assert codes_of(check(first, against=smaller, rope_only=True)) == {"rope-layers"}
    last = renamed(decoder_export(model, tmp_path / "m.onnx", embeddings=True), inputs_embeds="hidden")
    assert any("taken for layers 30 and 31" in note for note in check(last, **options).notes)


def test_an_error_in_the_eager_model_waives_no_required_size(tmp_path):
    model = model_of("llama", tmp_path, model_type="mistral", sliding_window=100)
    without_window = model_of("llama", tmp_path, model_type="mistral", sliding_window=None)
    file = text_export(without_window, tmp_path / "m.onnx", dynamo=False)

    def fail_when_long(module, arguments):
        if arguments[0].shape[1] > 100:
            raise RuntimeError("a kernel is missing")

    model.embed_tokens.register_forward_pre_hook(fail_when_long)
    report = check(file, against=model)
    assert codes_of(report) == {"attention-mask", "untested-range"}
    assert "a kernel is missing" in finding_of(report, "untested-range").message


class Codec(torch.nn.Module):
    """Its input has a fixed axis of codebooks ahead of the frames, and each frame becomes two tokens."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, codes):
        frames = self.model.embed_tokens(codes).sum(1)
        tokens = torch.stack([frames, -frames], 2).flatten(1, 2)
        mask = torch.ones_like(tokens[..., 0], dtype=torch.int64)
        return self.model(inputs_embeds=tokens, attention_mask=mask, use_cache=False).last_hidden_state


def test_the_result_of_fix_runs_wherever_the_original_ran(tmp_path):
    right, wrong = (Codec(model_of("llama", tmp_path, rope_theta=theta)).eval() for theta in (1e4, 5e3))
    codes = torch.arange(30).view(1, 3, 10)
    file = stock_export(wrong, tmp_path / "m.onnx", {"codes": codes}, {"codes": (0, 2)}, dynamo=False)
    fix(file, tmp_path / "out.onnx", against=folder_of("llama", tmp_path)).raise_for_failure()
    hidden = run(tmp_path / "out.onnx", codes=codes.numpy())[0]
    np.testing.assert_allclose(hidden, right(codes).detach(), atol=1e-4)


def test_the_axis_of_the_tokens_is_found_from_attention(tmp_path):
    class Stacked(Codec):
        def forward(self, codes):
            return super().forward(codes[:, :, 0, 0])

    model = Stacked(model_of("llama", tmp_path))
    inputs = {"codes": torch.ones(1, 3, 1, 1, 5, dtype=torch.int64)}
    file = stock_export(model, tmp_path / "m.onnx", inputs, {"codes": (4,)}, dynamo=False)
    [swept] = (each for each in check(file, against=tmp_path / "llama").coverage if each.evidence == "rope")
    assert swept.max_position == 511
    other = folder_of("llama", tmp_path / "other", rope_theta=5e3)
    assert codes_of(check(file, against=other)) == {"rope-frequencies"}


def test_coreml_stops_where_fp16_does(tmp_path):
    report = rope_export.export("llama-2", tmp_path / "m.onnx", target="coreml", length=4, graph="tables")
    assert warning_of(report) == "The file stops after position 2,047, and the model's range goes to 4,095."
    positions = np.array([[1055, 2047, 2048, 3001]], np.int32)
    cos = Fp16Device(tmp_path / "m.onnx").run({"position_ids": positions})["cos"][0]
    np.testing.assert_allclose(cos[:2, 0], np.cos([1055, 2047]), atol=2e-3)
    assert np.isnan(cos[2:]).all()
    with pytest.raises(rope_export.UnsupportedError, match="fp16"):
        rope_export.export("llama-2", tmp_path / "m.onnx", target="coreml", length=4, max_position=2048)
