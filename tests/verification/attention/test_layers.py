"""Each attention layer is the model's, or the finding says how it differs. Only a config is given."""

import numpy as np
import onnx
import pytest
import torch
from decoders import (
    assert_gives_the_logits,
    assert_steps_give_the_logits,
    decoder_export,
    grouped_query_export,
)
from small_models import folder_of, model_of, stock_export, text_export
from support import codes_of, finding_of, parse_graph

from rope_export import check, fix

HOME = {"target": "onnxruntime"}
MISTRAL = {"model_type": "mistral", "sliding_window": 24}


def verdict(file, config, **options):
    return check(file, against=config, rope_only=True, **HOME, **options)


def with_attribute(file, **attributes):
    model = onnx.load(file)
    for node in (each for each in model.graph.node if each.op_type == "GroupQueryAttention"):
        kept = [each for each in node.attribute if each.name not in attributes]
        del node.attribute[:]
        node.attribute.extend([*kept, *(onnx.helper.make_attribute(*each) for each in attributes.items())])
    onnx.save(model, file)
    return file


# By name: the model's settings, the file's fault, and words of the finding.
FAULTS = {
    "scale": ({}, "scale", "attention-scores", "by 0.2, and the model by 0.25"),
    "soft cap": ({}, "soft cap", "attention-scores", "a soft cap of 30 on its scores"),
    "window": (MISTRAL, "twice the window", "attention-mask", "48 tokens, and the model a window of 24"),
    "no rotation": ({}, "k is not rotated", "rope-layers", "rotates only q"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_mended(name, tmp_path):
    settings, fault, code, words = FAULTS[name]
    model = model_of("llama", tmp_path, logits=True, **settings)
    config = tmp_path / "llama"
    file = decoder_export(model, tmp_path / "m.onnx", fault=fault, opset=17)
    out = tmp_path / "out.onnx"
    report = verdict(file, config)
    assert codes_of(report) == {code}
    assert "layers 0 and 1" in finding_of(report, code).message
    if name == "window":
        # A model with this window has the longer one, and then the file's own constant must change.
        assert "position 24" in finding_of(report, code).message
        wider = folder_of("llama", tmp_path / "wider", **MISTRAL | {"sliding_window": 100})
        assert fix(file, tmp_path / "wider.onnx", against=wider)
    assert words in finding_of(report, code).message
    fix(file, out, against=config).raise_for_failure()
    assert_gives_the_logits(out, model)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"local_window_size": 3000}, "a window of 3,000 tokens, and the model no window"),
        ({"softcap": 50.0}, "a soft cap of 50"),
        ({"scale": 0.2475}, "by 0.2475, and the model by 0.25"),
    ],
)
def test_an_attribute_of_a_fused_operator(attributes, words, tmp_path):
    model = model_of("llama", tmp_path, logits=True, max_position_embeddings=4096)
    file = with_attribute(grouped_query_export(model, tmp_path / "m.onnx", rows=4096), **attributes)
    [found] = (each for each in verdict(file, tmp_path / "llama").findings if each.severity == "error")
    assert words in found.message
    fix(file, tmp_path / "out.onnx", against=tmp_path / "llama", **HOME).raise_for_failure()
    assert_gives_the_logits(tmp_path / "out.onnx", model)


def test_a_boundary_past_the_range_is_no_fault(tmp_path):
    model = model_of("llama", tmp_path, logits=True)
    file = with_attribute(grouped_query_export(model, tmp_path / "m.onnx"), local_window_size=300)
    assert verdict(file, tmp_path / "llama", max_position=299)
    assert not verdict(file, tmp_path / "llama", max_position=300)


def test_a_scale_in_the_weights_passes_only_on_the_outputs(tmp_path):
    model, folded = (model_of("llama", tmp_path, logits=True) for _ in range(2))
    for layer in folded.model.layers:
        layer.self_attn.q_proj.weight.data /= 4
    file = with_attribute(grouped_query_export(folded, tmp_path / "m.onnx"), scale=1.0)
    assert codes_of(fix(file, tmp_path / "out.onnx", against=tmp_path / "llama", **HOME)) == {
        "attention-scores"
    }
    report = check(file, against=model, **HOME)
    assert (report.passed, finding_of(report, "attention-scores").severity) == (True, "warning")
    # The proof goes on past the scale.
    assert codes_of(check(with_attribute(file, local_window_size=400), against=model, **HOME)) >= {
        "attention-mask"
    }


def test_a_norm_after_the_rotation(tmp_path):
    """Hunyuan has Qwen3's norms, on the other side of the rotation."""
    model = model_of("llama", tmp_path, model_type="hunyuan_v1_dense", head_dim=16)
    for layer in model.layers:
        layer.self_attn.query_layernorm.weight.data.uniform_(0.5, 1.5)
    file = text_export(model, tmp_path / "m.onnx", dynamo=False)
    assert verdict(file, tmp_path / "llama")
    other = verdict(file, folder_of("llama", tmp_path / "other", model_type="qwen3", head_dim=16))
    assert "other side of the rotation" in finding_of(other, "attention-scores").message


@pytest.mark.parametrize("opset", [11, 13])
def test_an_old_opset_is_read_and_mended(opset, tmp_path):
    model = model_of("llama", tmp_path, logits=True)
    file = decoder_export(model, tmp_path / "m.onnx", opset=opset)
    other = tmp_path / "other"
    assert verdict(file, tmp_path / "llama").checked == ["rules", "rope", "attention"]
    changed = model_of("llama", other, logits=True, rope_theta=500)
    fix(file, tmp_path / "out.onnx", against=other / "llama").raise_for_failure()
    assert_gives_the_logits(tmp_path / "out.onnx", changed)


def test_positions_of_a_decoder_of_fixed_size_are_mended(tmp_path):
    model = model_of("llama", tmp_path, logits=True)
    file = decoder_export(model, tmp_path / "m.onnx", positions="past", tokens=1, past=15)
    assert "rope-positions" in codes_of(verdict(file, tmp_path / "llama"))
    report = fix(file, tmp_path / "out.onnx", against=model)
    assert (report.passed, report.checked[-1]) == (True, "outputs")
    assert_steps_give_the_logits(tmp_path / "out.onnx", model, 15)


class Listener(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.stem = torch.nn.Conv1d(1, 64, 127, 48)

    def forward(self, waveform):
        frames = self.stem(waveform[:, None]).transpose(1, 2)
        mask = torch.ones_like(frames[..., 0], dtype=torch.int64)
        return self.model(inputs_embeds=frames, attention_mask=mask, use_cache=False).last_hidden_state


def test_a_waveform_is_not_taken_for_tokens(tmp_path):
    model = Listener(model_of("llama", tmp_path)).eval()
    inputs = {"waveform": torch.ones(2, 999)}
    file = stock_export(model, tmp_path / "m.onnx", inputs, {"waveform": (0, 1)}, dynamo=False)
    report = check(file, against=tmp_path / "llama")
    assert (report.passed, report.checked) == (True, ["rules", "runs", "rope", "attention"])
    assert codes_of(verdict(file, folder_of("llama", tmp_path / "other", **MISTRAL))) == {"attention-mask"}


@pytest.mark.quick
def test_stale_declarations_of_initializers_do_not_matter(tmp_path):
    file = decoder_export(model_of("llama", tmp_path, logits=True), tmp_path / "m.onnx")
    model = onnx.load(file)
    for tensor in model.graph.initializer:
        stale = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, [*tensor.dims, 3])
        model.graph.value_info.append(stale)
    onnx.save(model, file)
    check(file, against=tmp_path / "llama", **HOME).raise_for_failure()


@pytest.mark.parametrize("case", ["tokens", "batch"])
def test_a_result_with_the_right_numbers_in_a_shape_that_fits_nothing(case, tmp_path):
    file = decoder_export(model_of("llama", tmp_path, logits=True), tmp_path / "m.onnx")
    model = onnx.load(file)
    nodes = list(model.graph.node)
    last_softmax = max(place for place, node in enumerate(nodes) if node.op_type == "Softmax")
    _, projection = [node for node in nodes[last_softmax:] if node.op_type == "MatMul"][:2]
    # Past 128 tokens or 4 samples, one axis wraps and the next takes up the rest.
    axes, limits, rest = {"tokens": (2, [2**40, 128], [-1]), "batch": (1, [4], [-1, 64])}[case]
    constants = {"limits": limits, "rest": rest}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(values), name) for name, values in constants.items()
    )
    merged = projection.input[0]
    projection.input[0] = "misshapen"
    added = [
        onnx.helper.make_node("Shape", [merged], ["sizes"], end=axes),
        onnx.helper.make_node("Mod", ["sizes", "limits"], ["wrapped"]),
        onnx.helper.make_node("Concat", ["wrapped", "rest"], ["wrong_shape"], axis=0),
        onnx.helper.make_node("Reshape", [merged, "wrong_shape"], ["misshapen"]),
    ]
    place = nodes.index(projection)
    for node in reversed(added):
        model.graph.node.insert(place, node)
    onnx.save(model, file)
    assert "does not fit what follows" in finding_of(verdict(file, tmp_path / "llama"), "run-failed").message


@pytest.mark.parametrize(("angle", "length"), [(0.01, 1.0), (0.0, 1.002)])
def test_one_late_entry_does_not_hide_behind_the_rounding_of_angles(angle, length, tmp_path):
    rows = 2**16
    model = model_of("llama", tmp_path, logits=True, max_position_embeddings=rows)
    proto = onnx.load(grouped_query_export(model, tmp_path / "m.onnx", rows=rows))
    # As transformers makes them, with angles in fp32.
    angles = torch.outer(torch.arange(rows).float(), model.model.rotary_emb.inv_freq).double().numpy()

    def with_tables(phasors):
        for tensor, part in zip(proto.graph.initializer, (phasors.real, phasors.imag), strict=False):
            tensor.CopyFrom(onnx.numpy_helper.from_array(part.astype(np.float32), tensor.name))
        onnx.save(proto, tmp_path / "m.onnx")
        return verdict(tmp_path / "m.onnx", tmp_path / "llama")

    phasors = np.exp(1j * angles)
    assert with_tables(phasors)
    phasors[60_001, 0] *= length * np.exp(1j * angle)
    assert "60,001" in with_tables(phasors).findings[0].message


def inserted(file, after, nodes, place=-1):
    """Put `nodes`, which make y from x, behind one node of the type `after`."""
    model = onnx.load(file)
    at = [at for at, node in enumerate(model.graph.node) if node.op_type == after][place]
    name = model.graph.node[at].output[0]
    model.graph.node[at].output[0] = "x"
    added = parse_graph(f"g () => () {{ {nodes} }}").graph.node
    added[-1].output[0] = name
    for node in reversed(added):
        model.graph.node.insert(at + 1, node)
    onnx.save(model, file)
    return file


def rounded(step, undone):
    scales = f"s = Constant<value_float = {step}>() t = Constant<value_float = {undone}>()"
    return f"{scales} i = QuantizeLinear(x, s) y = DequantizeLinear(i, t)"


@pytest.mark.parametrize(
    ("nodes", "is_right"),
    [(rounded(0.004, 0.004), True), (rounded(0.004, 0.005), False), (rounded(1.0, 1.0), False)],
)
def test_a_quantizer_on_the_weights_of_the_last_layer(nodes, is_right, tmp_path):
    file = decoder_export(model_of("llama", tmp_path, logits=True), tmp_path / "m.onnx")
    report = verdict(inserted(file, "Softmax", nodes), tmp_path / "llama")
    assert codes_of(report) == (set() if is_right else {"attention-scores"})


def test_a_window_that_only_long_prompts_lack(tmp_path):
    settings = MISTRAL | {"sliding_window": 3000, "max_position_embeddings": 4096}
    model = model_of("llama", tmp_path, logits=True, **settings)
    config = tmp_path / "llama"
    assert verdict(decoder_export(model, tmp_path / "m.onnx"), config)
    report = verdict(decoder_export(model, tmp_path / "m.onnx", fault="no window in a prompt"), config)
    assert "position 3,000" in finding_of(report, "attention-mask").message


def test_a_layer_with_external_weights_is_mended(tmp_path):
    model = model_of("llama", tmp_path, logits=True)
    file = with_attribute(grouped_query_export(model, tmp_path / "m.onnx"), local_window_size=20)
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights", size_threshold=0x100)
    fix(file, tmp_path / "out.onnx", against=tmp_path / "llama", **HOME).raise_for_failure()
    assert_gives_the_logits(tmp_path / "out.onnx", model)


@pytest.mark.parametrize("context", [512, 2**17])
def test_a_further_table_with_one_wrong_row_does_not_pass(context, tmp_path):
    """No constant marks the row, so only a run at every position finds it."""
    model = model_of("llama", tmp_path, logits=True, max_position_embeddings=context)
    nodes = (
        "tokens = Shape<start = 3>(x) zero = Constant<value_ints = [0]>() "
        "gains = Slice(gain_table, zero, tokens) y = Mul(x, gains)"
    )
    file = inserted(decoder_export(model, tmp_path / "m.onnx"), "Softmax", nodes)
    gains = np.ones(context, np.float32)
    gains[context * 3 // 4] = 50
    proto = onnx.load(file)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(gains, "gain_table"))
    onnx.save(proto, file)
    found = codes_of(verdict(file, tmp_path / "llama"))
    assert found
    assert ("attention-unreadable" in found) == (context > 512)
