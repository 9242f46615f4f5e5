"""A QDQ file that was calibrated on a few positions is right at all of them after `fix`."""

import numpy as np
import onnx
import pytest
from formulas import ladder, text_phasors, turned
from net_reference import Net, spec_file
from nets import feeds_for, net_file
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config
from support import Samples, codes_of, finding_of, graph_of, needs, operators, parse_graph, run

from rope_export import check, fix
from rope_export.core.errors import RunError
from rope_export.core.sizes import Size
from rope_export.runtimes.providers import PROVIDERS


def w8a16(file, samples, **options):
    types = {"activation_type": quantization.QuantType.QUInt16, "weight_type": quantization.QuantType.QUInt8}
    out = file.with_stem("quantized")
    quantization.quantize(file, out, get_qnn_qdq_config(file, Samples(samples), **types, **options))
    return out


@pytest.mark.parametrize("provider", ["cpu", pytest.param("qnn", marks=needs("qnn"))])
def test_lookups_get_their_true_ranges(provider, tmp_path):
    random = np.random.default_rng(0)
    out = tmp_path / "out.onnx"
    (tmp_path / "m.onnx").write_bytes(graph_of("llama-3.1", "qnn", fixed=Size(16, heads=2, kv_heads=2)))
    x = random.normal(size=(1, 2, 16, 128)).astype(np.float32)
    positions = np.arange(16, dtype=np.int32)[None]
    file = w8a16(tmp_path / "m.onnx", [{"q": x, "k": x, "position_ids": positions}])
    assert codes_of(check(file, against="llama-3.1", rope_only=True)) == {"rope-range"}
    fix(file, out, target="qnn", provider=provider).raise_for_failure()
    check(out, against="llama-3.1", rope_only=True).raise_for_failure()
    # Llama 3.1 divides its slow frequencies by 8, and blends those between 1 and 4 turns in 8,192 tokens.
    frequencies = ladder(5e5, 64)
    blend = np.clip((8192 * frequencies / (2 * np.pi) - 1) / 3, 0, 1)
    angles = (positions[0, :, None] + 100_000) * frequencies * (blend + (1 - blend) / 8)
    expected = turned(x, np.exp(1j * angles))
    errors = []
    for path in (file, out):
        with PROVIDERS[provider].open(path) as session:
            q = session.run({"q": x, "k": x, "position_ids": positions + 100_000})["q_rot"]
        errors.append(np.abs(q - expected).max())
    assert errors[0] > 1
    assert errors[1] < 0.01
    with PROVIDERS[provider].open(out) as session, pytest.raises(RunError):
        session.run({"q": x, "k": x, "position_ids": positions + 131_060})
    assert fix(out, tmp_path / "again.onnx", target="qnn", provider="cpu").changed == []


@needs("qnn")
def test_a_quantized_file_that_the_npu_gets_wrong_fails_and_is_mended(tmp_path):
    nodes = (
        "h = Mul(x, tenth) s = Mul(h, h) m = ReduceMean(s, last) r = Sqrt(m) i = Reciprocal(r) y = Mul(h, i)"
    )
    model = parse_graph(
        f"g (float[1, 16, 64] x) => (float[1, 16, 64] y) <int64[1] last = {{-1}}, "
        f"float tenth = {{0.1}}> {{ {nodes} }}"
    )
    del model.opset_import[1]
    onnx.save(model, tmp_path / "m.onnx")
    x = np.random.default_rng(0).normal(size=(8, 1, 16, 64)).astype(np.float32)
    file = w8a16(tmp_path / "m.onnx", [{"x": each} for each in x])
    assert "against the file on the CPU" in finding_of(check(file, target="qnn"), "mismatch").message
    fix(file, tmp_path / "out.onnx", target="qnn").raise_for_failure()
    with PROVIDERS["qnn"].open(tmp_path / "out.onnx") as session:
        y = session.run({"x": x[0]})["y"]
    np.testing.assert_allclose(y, x[0] / np.sqrt((x[0] ** 2).mean(-1, keepdims=True)), atol=0.01)


@pytest.mark.slow
def test_lookups_in_int8_are_made_anew_and_fused(tmp_path):
    file, quantized, out = (tmp_path / f"{name}.onnx" for name in ("m", "q", "out"))
    file.write_bytes(graph_of("llama-2", max_position=999))
    x = np.random.default_rng(0).normal(size=(1, 2, 16, 128)).astype(np.float32)
    feeds = {"q": x, "k": x, "position_ids": np.arange(16)[None]}
    quantization.quantize_static(file, quantized, Samples([feeds]))
    fix(quantized, out, against="llama-2", target="fused").raise_for_failure()
    feeds["position_ids"] += 980
    step = np.ptp(x) / 255
    expected = turned(x, text_phasors("llama-2", feeds["position_ids"]))
    assert np.std(run(out, **feeds)[0] - expected) < step


def test_longropes_choice_stays_exact(tmp_path):
    (tmp_path / "m.onnx").write_bytes(graph_of("phi-3-longrope", "qnn", "tables", fixed=Size(16)))
    file = w8a16(tmp_path / "m.onnx", [{"position_ids": np.arange(16, dtype=np.int32)[None]}])
    assert not check(file, against="phi-3-longrope", rope_only=True)
    fix(file, tmp_path / "out.onnx").raise_for_failure()
    check(tmp_path / "out.onnx", against="phi-3-longrope", rope_only=True).raise_for_failure()
    for length in (4096, 4097):
        positions = np.arange(length - 16, length, dtype=np.int32)[None]
        cos, sin = run(tmp_path / "out.onnx", position_ids=positions)
        expected = np.tile(text_phasors("phi-3-longrope", positions), 2)
        np.testing.assert_allclose(cos + 1j * sin, expected, atol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 16])
def test_quantized_angles_become_lookups(bits, tmp_path):
    net = Net()
    out = tmp_path / "out.onnx"
    home = {"target": "onnxruntime"}
    ids = np.arange(16) % 11
    spec = spec_file(net, tmp_path / "spec.toml")
    _, *past = run(source := net_file(net, tmp_path / "m.onnx"), **feeds_for(net, ids[:2]))
    kind = quantization.QuantType.QUInt16 if bits == 16 else quantization.QuantType.QUInt8
    file = tmp_path / "q.onnx"
    samples = Samples([feeds_for(net, ids[2:], past)])
    quantization.quantize_static(
        source, file, samples, activation_type=kind, op_types_to_quantize=["Mul", "MatMul"]
    )
    assert not check(file, against=spec, rope_only=True, **home)
    assert codes_of(check(file, **home)) == {"rope-positions"}
    refused = fix(file, out, **home)
    assert (codes_of(refused), refused.written) == ({"rope-frequencies"}, [])
    fix(file, out, against=spec, **home).raise_for_failure()
    assert not {"Sin", "Cos"} & set(operators(out))
    # Attention sees only distances, so a far sequence gives what a near one does.
    near, far = (
        run(out, **feeds_for(net, ids) | {"position_ids": np.arange(16)[None] + at})[0] for at in (0, 490)
    )
    assert np.sqrt(np.mean((near - far) ** 2)) < 0.1  # onnxruntime may run a MatMul on 8-bit activations


def test_the_range_guard_outlasts_quantization(tmp_path):
    file = tmp_path / "m.onnx"
    out = tmp_path / "out.onnx"
    file.write_bytes(graph_of("llama-2", "qnn", fixed=Size(4), max_position=999))
    x = np.random.default_rng(0).normal(size=(1, 1, 4, 128)).astype(np.float32)
    feeds = {"q": x, "k": x, "position_ids": np.int32([[0, 1, 2, 3]])}
    fix(w8a16(file, [feeds]), out, target="qnn", provider="cpu").raise_for_failure()
    # On CUDA and TensorRT a Gather checks no bounds. Here each index is brought into range for that.
    model = onnx.load(out)
    for at, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == "Gather" and not any(each.i for each in node.attribute):
            added = [
                onnx.helper.make_node("Shape", [node.input[0]], [f"rows{at}"], end=1),
                onnx.helper.make_node("CastLike", [f"rows{at}", node.input[1]], [f"count{at}"]),
                onnx.helper.make_node("Mod", [node.input[1], f"count{at}"], [f"inside{at}"]),
            ]
            node.input[1] = f"inside{at}"
            for each in reversed(added):
                model.graph.node.insert(at, each)
    content = model.SerializeToString()
    assert np.isfinite(run(content, **feeds)[0]).all()
    assert np.isnan(run(content, **feeds | {"position_ids": np.int32([[0, 1, 2, 1000]])})[0]).any()


@needs("qnn")
def test_the_range_guard_of_one_token_on_qualcomms_npu():
    x = np.ones((1, 1, 1, 128), np.float32)
    with PROVIDERS["qnn"].open(graph_of("llama-2", "qnn", fixed=Size(1), max_position=999)) as session:
        session.run({"q": x, "k": x, "position_ids": np.int32([[999]])})
        with pytest.raises(RunError):
            session.run({"q": x, "k": x, "position_ids": np.int32([[1000]])})
