"""Whole models as a device computes them in fp16."""

import numpy as np
import onnx
import pytest
import torch
from net_reference import Net, in_float64, spec_file
from nets import feeds_for, net_file
from onnx.reference import ReferenceEvaluator
from small_models import assert_gives_the_first_output, model_of, stock_export, text_export
from support import codes_of, finding_of, needs, operators, parse_graph, run
from torch import nn
from vits import IMAGE, ViT

from rope_export import backbone, check, fix
from rope_export.core.errors import Fp16OverflowError
from rope_export.runtimes.providers import FP16_DEVICE, PROVIDERS, TRUE_FP16

NORM = """s = Mul(x, x) m = ReduceMean(s, last) e = Add(m, epsilon) r = Sqrt(e) y = Div(x, r)"""


def graph(nodes, dtype="float", name="x"):
    constants = f"<int64[1] last = {{-1}}, {dtype} epsilon = {{{17 if dtype == 'float16' else 1e-6}}}>"
    model = parse_graph(f"g ({dtype}[1, 4, 64] x) => ({dtype}[1, 4, 64] y) {constants} {{ {nodes} }}")
    del model.opset_import[1]
    return model.SerializeToString()


def on(provider, content, x):
    with provider.open(content) as session:
        return session.run({"x": x})["y"]


X = np.random.default_rng(0).normal(size=(1, 4, 64)).astype(np.float32)
# Whole numbers above 2,048 are not all there in fp16.
CANCELLING = "c = Constant<value_float = 3000.0>() big = CastLike(c, x) a = Add(x, big) y = Sub(a, big)"


def test_each_operator_is_rounded_as_numpy_does():
    half = X.astype(np.float16)
    big = np.float16(3000)
    np.testing.assert_array_equal(on(FP16_DEVICE, graph(CANCELLING), X), (half + big) - big)
    np.testing.assert_array_equal(on(TRUE_FP16, graph(CANCELLING, "float16"), half), (half + big) - big)
    np.testing.assert_array_equal(
        on(TRUE_FP16, graph(CANCELLING), X), (X + np.float32(3000)) - np.float32(3000)
    )


@pytest.mark.parametrize("name", [pytest.param(each, marks=needs(each)) for each in ("qnn", "tract")])
def test_the_emulation_is_right_and_wrong_where_a_real_runtime_is(name):
    dtype = "float16" if name == "tract" else "float"
    x = X.astype(np.float16 if name == "tract" else np.float32)
    # Not in the form that the runtimes fuse into a norm of their own.
    content = graph("s = Mul(x, x) t = Add(s, x) u = Mul(t, s) m = Mul(u, x) y = Sub(m, t)", dtype)
    real = on(PROVIDERS[name], content, x)
    exact = x.astype(np.float64)
    exact = (exact**2 + exact) * (exact**3 - 1)
    errors = [np.sqrt(np.mean((each - exact) ** 2)) for each in (real, on(FP16_DEVICE, content, x))]
    assert errors[0] / 4 < errors[1] < errors[0] * 4
    content = graph("s = Mul(x, x) e = Add(s, x) y = Div(s, e)", dtype)
    x[..., 0] = 600
    assert not np.allclose(on(PROVIDERS[name], content, x)[..., 0], 600 / 601, atol=1e-3)
    with pytest.raises(Fp16OverflowError, match=r"3\.6e\+05"):
        on(FP16_DEVICE, content, x)


@needs("qnn")
def test_a_large_divisor_gives_zero_as_on_qualcomms_npu():
    content = graph("a = Abs(x) y = Div(x, a)")
    x = X.copy()
    x[0, 0, :2] = 16000, 17000
    real = on(PROVIDERS["qnn"], content, x)
    np.testing.assert_allclose(on(FP16_DEVICE, content, x), real, atol=2e-3)
    assert real[0, 0, :2].round().tolist() == [1, 0]


def test_an_overflow_that_changes_nothing_is_no_fault():
    content = graph("o = Constant<value_float = 1.0>() e = Exp(x) d = Add(e, o) y = Div(o, d)")
    np.testing.assert_allclose(on(FP16_DEVICE, content, 9 * X), 1 / (1 + np.exp(9 * X)), atol=3e-3)
    assert (9 * X).max() > 12


def with_outlier(tmp_path):
    model = model_of("llama", tmp_path)
    model.embed_tokens.weight.data[:, 3] = 30_000
    for layer in model.layers:
        layer.input_layernorm.weight.data[:] = 3700
        layer.input_layernorm.weight.data[3] = 0
    return model


def test_a_norm_that_overflows_is_named_and_mended(tmp_path):
    model = with_outlier(tmp_path)
    out = tmp_path / "out.onnx"
    inputs = {
        "input_ids": torch.ones(2, 12, dtype=torch.int32),
        "attention_mask": torch.ones(2, 12, dtype=torch.int32),
    }
    file = stock_export(model, tmp_path / "m.onnx", inputs, {}, opset=20)
    assert check(file, against=model)
    found = finding_of(check(file, target="qnn", provider="cpu"), "fp16-overflow")
    assert ("pow" in found.node.lower(), "9e+08" in found.message) == (True, True)
    fix(file, out, target="qnn", against=model).raise_for_failure()
    assert not {"IsNaN", "GatherND", "Pow"} & set(operators(out))
    assert_gives_the_first_output(out, model, 1e-3)
    assert fix(out, tmp_path / "again.onnx", target="qnn", provider="cpu").changed == []


def test_an_outlier_on_the_bos_token_alone_is_found(tmp_path):
    model = model_of("llama", tmp_path, bos_token_id=7, vocab_size=5000)
    model.embed_tokens.weight.data[7, 3] = 3000
    file = text_export(model, tmp_path / "m.onnx", dynamo=False)
    assert (
        "9e+06"
        in finding_of(check(file, against=model, target="rknn", provider="cpu"), "fp16-overflow").message
    )


def test_an_outlier_does_not_hide_its_own_overflow():
    x = X.copy()
    x[..., 0] = 600
    with pytest.raises(Fp16OverflowError):
        on(
            FP16_DEVICE,
            graph(
                f"{NORM.replace('y =', 'n =')} c = Constant<value_float = 100.0>() d = Sub(x, "
                "c) big = Relu(d) twice = Add(big, big) y = Add(n, twice)"
            ),
            x,
        )


def test_an_fp16_file_with_branches_is_emulated():
    branch = "g () => (float16[1, 4, 64] z) { z = Mul(w, w) }"
    nodes = (
        f"w = Add(x, x) c = Constant<value = bool {{1}}>() i = If(c)<then_branch = {branch}, "
        f"else_branch = {branch}> y = Add(i, x)"
    )
    x = X.astype(np.float16)
    np.testing.assert_array_equal(on(TRUE_FP16, graph(nodes, "float16"), x), (x + x) * (x + x) + x)


def test_an_fp16_file_is_judged_in_fp16_for_any_target(tmp_path):
    big = "c = Constant<value_float = 300.0>() f = CastLike(c, h) x = Mul(h, f) "
    text = (
        f"g (float16[b, t, 64] h) => (float16[b, t, 64] y) <int64[1] last = {{-1}}, "
        f"float16 epsilon = {{168}}> {{ {big}{NORM} }}"
    )
    onnx.save(parse_graph(text), file := tmp_path / "m.onnx")
    assert np.abs(run(file, h=X.astype(np.float16))[0]).max() > 1
    assert codes_of(check(file)) == {"fp16-overflow"}
    fix(file, tmp_path / "out.onnx").raise_for_failure()
    # onnx's evaluator is numpy, which rounds each operator to fp16. onnxruntime would widen them.
    half = X.astype(np.float16)
    expected = X / np.sqrt(np.mean(X**2, -1, keepdims=True))
    with np.errstate(over="ignore"):
        before, after = (
            ReferenceEvaluator(str(each)).run(None, {"h": half})[0] for each in (file, tmp_path / "out.onnx")
        )
    assert not before.any()
    np.testing.assert_allclose(after, expected, atol=0.01)


@pytest.mark.slow
def test_a_mask_that_is_infinite_in_fp16_is_bounded(tmp_path):
    model = model_of("llama", tmp_path)
    out = tmp_path / "out.onnx"
    model.config._attn_implementation = "eager"
    file = text_export(model, tmp_path / "m.onnx")
    options = {"target": "rknn", "provider": "cpu", "against": model}
    assert any(
        "On fp16-device" in each.message and "left" in each.message
        for each in check(file, **options).findings
    )
    report = fix(file, out, length=12, batch=2, **options)
    report.raise_for_failure()
    assert any("-30000" in line for line in report.changed)
    assert_gives_the_first_output(out, model)


@needs("qnn")
def test_a_split_layer_norm_survives_an_outlier_on_the_emulator():
    model = ViT()
    model.embed.bias.data[5] = 600
    for layer in model.layers:
        layer.weight.data *= 30
        layer.weight.data -= layer.weight.data.mean(1, keepdim=True)
        layer.weight.data[:, 5] = 0
    model.returns = lambda maps: maps[-1][..., 6:]
    report = backbone((model, IMAGE), target="rvc4", grid="3x4")
    report.raise_for_failure()
    assert "qnn" in {case.subject.provider for case in report.cases if case.worst}


@pytest.mark.parametrize(
    "form",
    ["a = Mul(x, p) y = Mul(a, half)", "a = Mul(x, half) y = Mul(a, p)", "a = Mul(half, p) y = Mul(x, a)"],
)
def test_erf_becomes_gelu(form, tmp_path):
    constants = "<float root = {1.4142135}, float one = {1}, float half = {0.5}>"
    nodes = f"d = Div(x, root) e = Erf(d) p = Add(e, one) {form}"
    onnx.save(
        parse_graph(f"g (float[1, 4, 64] x) => (float[1, 4, 64] y) {constants} {{ {nodes} }}"),
        tmp_path / "m.onnx",
    )
    fix(tmp_path / "m.onnx", tmp_path / "out.onnx", target="qnn", provider="cpu").raise_for_failure()
    assert "Erf" not in operators(tmp_path / "out.onnx")
    np.testing.assert_allclose(
        run(tmp_path / "out.onnx", x=X)[0], nn.functional.gelu(torch.tensor(X)), atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
def test_longrope_gets_lookups_on_both_sides_of_its_threshold(named, tmp_path):
    net = Net(threshold=30, amplitude=1.2)
    out = tmp_path / "out.onnx"
    file = net_file(net, tmp_path / "m.onnx")
    spec = spec_file(net, tmp_path / "spec.toml")
    fix(file, out, target="openvino", provider="cpu", against=spec if named else None).raise_for_failure()
    assert not {"Sin", "Cos"} & set(operators(out))
    for tokens in (30, 31, 400):
        ids = np.arange(tokens) % 11
        np.testing.assert_allclose(run(out, **feeds_for(net, ids))[0][0], in_float64(net, ids), atol=5e-4)
    report = fix(
        file, out, target="qnn", length=4, past=60, against=spec if named else None, ignore="wide-index"
    )
    report.raise_for_failure()
    assert not {"Sin", "Cos"} & set(operators(out))
