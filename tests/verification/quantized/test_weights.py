"""A quantized file's weights are the model's to within their quantizer, and so is its graph."""

import copy

import numpy as np
import onnx
import pytest
import torch
from decoders import decoder_export, grouped_query_export
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from small_models import model_of, text_export
from support import Samples, codes_of, edited, finding_of, run

from rope_export import RequestError, check
from rope_export.onnx_files.quantized_tensors import dequantized, dequantized_blocks
from rope_export.verification.quantized.model_weights import ModelWeights

pytestmark = pytest.mark.quick

OPTIONS = {"target": "onnxruntime", "length": 9}


def blockwise(file, out, **settings):
    quantizer = nbits.MatMulNBitsQuantizer(str(file), **{"block_size": 32} | settings)
    quantizer.process()
    onnx.save(quantizer.model.model, out)


def calibrated(file, out, **settings):
    ids = np.random.default_rng(0).integers(0, 101, (8, 2, 30))
    samples = Samples([{"input_ids": each, "attention_mask": np.ones_like(each)} for each in ids])
    names = [node.name for node in onnx.load(file).graph.node if "_proj/" in node.name]
    quantization.quantize_static(file, out, samples, nodes_to_quantize=names, **settings)


QUANTIZERS = {
    "int4": lambda file, out: blockwise(file, out, is_symmetric=True, accuracy_level=4),
    "int4, embeddings too": lambda file, out: blockwise(file, out, op_types_to_quantize=("MatMul", "Gather")),
    "int4, QDQ": lambda file, out: blockwise(file, out, quant_format=quantization.QuantFormat.QDQ),
    "int4, HQQ": lambda file, out: blockwise(file, out, algo_config=nbits.HQQWeightOnlyQuantConfig(32)),
    "int8, dynamic": quantization.quantize_dynamic,
    "int8, QDQ": lambda file, out: calibrated(file, out, per_channel=True),
    "int8, weights quantized on loading": lambda file, out: calibrated(
        file, out, extra_options={"AddQDQPairToWeight": True}
    ),
    "int8, QOperator": lambda file, out: calibrated(
        file,
        out,
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_of("llama", tmp_path_factory.mktemp("llama"), logits=True)


def exported(model, path, opset=18):
    return text_export(model, path, dynamo=False, output="logits", opset=opset)


def changed(model, change):
    with torch.no_grad():
        change(other := copy.deepcopy(model))
    return other


def exchange_layers(model):
    first, second = (layer.mlp for layer in model.model.layers)
    first.down_proj, second.down_proj = second.down_proj, first.down_proj


def fine_tune(model):
    weight = model.model.layers[1].self_attn.v_proj.weight
    weight += 0.05 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_right_file_passes_and_one_with_two_layers_exchanged_fails(name, model, tmp_path):
    file = tmp_path / "q.onnx"
    QUANTIZERS[name](exported(model, tmp_path / "m.onnx"), file)
    report = check(file, against=model, **OPTIONS)
    report.raise_for_failure()
    assert {case.subject.dtype for case in report.cases} == {name[:4]}
    assert "outputs" not in report.checked
    assert "mismatch" in codes_of(check(file, against=changed(model, exchange_layers), **OPTIONS))


@pytest.fixture(scope="module")
def int4(model, tmp_path_factory):
    return grouped_query_export(model, tmp_path_factory.mktemp("int4") / "m.onnx", int4=True)


def test_another_checkpoint_fails_whatever_the_ratio(int4, model):
    other = changed(model, lambda each: [weight.copy_(weight.flip(-1)) for weight in each.parameters()])
    assert codes_of(check(int4, against=other, min_snr=-100, **OPTIONS)) == {"weights", "low-snr"}


def test_weights_that_are_only_near_pass_only_by_a_ratio_that_was_asked_for(int4, model):
    other = changed(model, fine_tune)
    assert (
        "further off than the quantizer"
        in finding_of(check(int4, against=other, **OPTIONS), "weights").message
    )
    report = check(int4, against=other, min_snr=3, **OPTIONS)
    assert (report.passed, "outputs" in report.checked) == (True, False)


def test_min_snr(int4, model):
    ids = np.random.default_rng(0).integers(0, 101, (4, 9))
    pasts = {each.name: np.zeros((4, 2, 0, 16), np.float32) for each in onnx.load(int4).graph.input[2:]}
    logits = run(int4, input_ids=ids, attention_mask=np.ones_like(ids), **pasts)[0]
    wanted = model(torch.tensor(ids)).logits.detach().numpy()
    ratio = 10 * np.log10(np.square(wanted).sum() / np.square(logits - wanted).sum())
    # The limit holds for the worst case, which lies below this average.
    report = check(int4, against=model, min_snr=float(ratio - 4), require="outputs", **OPTIONS)
    assert (report.passed, report.checked[-1]) == (True, "outputs")
    assert codes_of(check(int4, against=model, min_snr=float(ratio + 2), **OPTIONS)) == {"low-snr"}
    assert codes_of(check(int4, against=model, require="outputs", **OPTIONS)) == {"not-checked"}
    with pytest.raises(RequestError, match="needs the model's weights"):
        check(int4, against="llama-2", min_snr=10)


@pytest.mark.parametrize(
    ("factor", "scales", "code"),
    [
        (1.0, (2e-4, 2e-4), None),
        (1.01, (2e-4, 2e-4), "mismatch"),
        (1.0, (2e-4, 4e-4), "weights"),
        (1.0, (1e-7, 1e-7), "low-snr"),
    ],
    ids=["right", "scaled", "undone wrongly", "clipped"],
)
def test_one_quantizer_does_not_turn_the_comparison_off(factor, scales, code, model, tmp_path):
    nodes = "a = Mul(before, factor) b = QuantizeLinear(a, down, zero) logits = DequantizeLinear(b, up, zero)"
    numbers = zip(("factor", "down", "up"), np.float32([factor, *scales]), strict=True)
    constants = [*((name, np.array(each)) for name, each in numbers), ("zero", np.array(0, np.int16))]
    file = edited(exported(model, tmp_path / "m.onnx", 21), nodes, initializers=constants, rename="logits")
    assert codes_of(check(file, against=model, **OPTIONS)) == {code} - {None}


def test_a_weight_that_is_rounded_to_zero_on_loading(model, tmp_path):
    QUANTIZERS["int8, weights quantized on loading"](
        exported(model, tmp_path / "m.onnx"), file := tmp_path / "q.onnx"
    )
    proto = onnx.load(file)
    constants = {each.name: each for each in proto.graph.initializer}
    node = next(n for n in proto.graph.node if n.op_type == "QuantizeLinear" and n.input[0] in constants)
    constants[node.input[1]].CopyFrom(numpy_helper.from_array(np.float32(10), node.input[1]))
    onnx.save(proto, file)
    assert codes_of(check(file, against=model, **OPTIONS)) == {"weights"}


def decoder_feeds(ids, positions):
    pasts = (f"past_key_values.{layer}.{kind}" for layer in (0, 1) for kind in ("key", "value"))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}
    return feeds | dict.fromkeys(pasts, np.zeros((1, 2, 0, 16), np.float32))


def test_scores_whose_range_the_mask_has_set_are_blind_to_positions(model, tmp_path):
    source = decoder_export(model, tmp_path / "m.onnx")
    file = tmp_path / "q.onnx"
    ids = np.random.default_rng(0).integers(0, 101, (1, 64))
    positions = np.arange(64)[None]
    samples = Samples([decoder_feeds(ids, positions)])
    quantization.quantize_static(source, file, samples, op_types_to_quantize=["MatMul", "Softmax"])
    near, far = (run(file, **decoder_feeds(ids, positions * stretch))[0] for stretch in (1, 7))
    np.testing.assert_array_equal(near, far)
    assert "2 of its" in finding_of(check(file, against=model, **OPTIONS), "low-snr").message


def test_attention_whose_own_products_are_quantized(model, tmp_path):
    source = decoder_export(model, tmp_path / "m.onnx")
    file = tmp_path / "q.onnx"
    quantization.quantize_dynamic(source, file, extra_options={"MatMulConstBOnly": False})
    check(file, against=model, require="rope", **OPTIONS).raise_for_failure()


def test_the_ratio_is_that_of_the_worst_case_and_not_of_short_ones(tmp_path):
    settings = {"model_type": "mistral", "logits": True}
    model, unbounded = (model_of("llama", tmp_path, sliding_window=size, **settings) for size in (200, None))
    blockwise(exported(unbounded, tmp_path / "m.onnx"), file := tmp_path / "q.onnx", bits=8)
    options = {"min_snr": 20, "target": "onnxruntime"}
    assert check(file, against=changed(unbounded, fine_tune), **options)
    assert "low-snr" in codes_of(check(file, against=changed(model, fine_tune), **options))


@given(st.integers(0, 999), st.sampled_from([0.002, 0.01, 0.03]), st.integers(0, 1))
def test_a_layer_is_told_from_the_one_that_it_began_as_a_copy_of(seed, difference, shift):
    random = np.random.default_rng(seed)
    first = random.normal(size=(96, 64)).astype(np.float32)
    weights = [first, first + difference * random.normal(size=first.shape).astype(np.float32)]
    for exact in (np.roll(each, shift, axis=0) for each in weights):
        scales = np.abs(exact).max(axis=1) / 7
        quantized = dequantized(np.rint(exact / scales[:, None]).astype(np.int8), scales, None, 0)
        np.testing.assert_array_equal(ModelWeights(weights).match(quantized).values[shift:], exact[shift:])


@given(st.sampled_from([2, 4, 8]), st.sampled_from([16, 32]), st.integers(1, 70), st.booleans())
def test_packed_weights_are_read_as_onnxruntime_reads_them(bits, block_size, width, has_zero_points):
    random = np.random.default_rng(width)
    blocks = -(-width // block_size)
    arrays = {
        "b": random.integers(0, 256, (3, blocks, block_size * bits // 8), np.uint8),
        "scales": random.normal(size=(3, blocks)).astype(np.float32),
    }
    if has_zero_points:
        arrays["zeros"] = random.integers(0, 256, (3, -(-blocks * bits // 8)), np.uint8)
    sizes = {"K": width, "N": 3, "bits": bits, "block_size": block_size}
    node = helper.make_node("MatMulNBits", ["a", *arrays], ["y"], domain="com.microsoft", **sizes)
    values = [[helper.make_tensor_value_info(name, 1, None)] for name in "ay"]
    graph = helper.make_graph(
        [node], "g", *values, [numpy_helper.from_array(x, n) for n, x in arrays.items()]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    content = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    read = dequantized_blocks(arrays["b"], arrays["scales"], arrays.get("zeros"), width, bits, block_size)
    np.testing.assert_allclose(read.values.T, run(content, a=np.eye(width, dtype=np.float32))[0], atol=1e-4)


@given(st.integers(0, 999), st.booleans(), st.booleans())
def test_weights_are_found_however_they_are_joined_reordered_and_transposed(seed, shuffled, transposed):
    random = np.random.default_rng(seed)
    weights = [random.normal(size=(rows, 48)).astype(np.float32) for rows in (40, 24, 24, 40)]
    exact = np.concatenate([weights[3], weights[1][:10], weights[2]])
    exact = random.permutation(exact) if shuffled else exact
    scales = np.abs(exact).max(axis=1) / 7
    stored = np.rint(exact / scales[:, None]).astype(np.int8)
    quantized = dequantized(stored.T if transposed else stored, scales, None, int(transposed))
    np.testing.assert_array_equal(
        ModelWeights(weights).match(quantized).values, exact.T if transposed else exact
    )
    stored[random.integers(len(stored)), random.integers(48)] += 6
    assert ModelWeights(weights).match(dequantized(stored, scales, None, 0)).values is None
