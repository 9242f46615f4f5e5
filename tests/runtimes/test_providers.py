import json
import os
import time
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper
from support import cli, codes_of, graph_of, needs, parse_graph, plan_of, verified

import rope_export
from rope_export.core.errors import FallbackError, RunError
from rope_export.core.sizes import Size
from rope_export.runtimes.ort import CpuSession, float_nodes_off, without_shape_arithmetic
from rope_export.runtimes.providers import PROVIDERS

HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()


@pytest.mark.skipif(not HAS_CUDA, reason="no CUDA provider")
@pytest.mark.parametrize("target", ["portable", "fused"])
def test_cuda(target):
    sources = "llama-2-dynamic", "qwen3-vl", "dinov3-vits16", "tarflow"
    rope_export.verify(*sources, provider="cuda", target=target).raise_for_failure()


@pytest.mark.skipif(HAS_CUDA, reason="there is a CUDA provider")
def test_missing_cuda_is_status_2_and_writes_nothing(tmp_path):
    result = cli("export", "llama-2", "-o", tmp_path / "g.onnx", "--provider", "cuda")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "onnxruntime-gpu" in result.stderr


def test_placement_is_read_from_a_real_profile(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    model = parse_graph("g (float[n] x) => (float[n] y, int64[1] s) { [turn] y = Neg(x) s = Shape(x) }")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    session.run(None, {"x": np.ones(2, np.float32)})
    with open(session.end_profiling()) as file:
        events = json.load(file)
    assert float_nodes_off("CUDAExecutionProvider", events) == ["turn"]
    assert float_nodes_off("CPUExecutionProvider", events) == []


def test_float_arithmetic_on_shapes_is_no_fallback():
    nodes = """s = Shape(x) [side] f = Cast<to = 1>(s) z = Sub(f, f) o = Div(f, f) r = Range(z, f, o)
        [angle] a = Sin(r) [turn] y = Mul(x, a)"""
    content = parse_graph(f"g (float[n] x) => (float[n] y) {{ {nodes} }}").SerializeToString()
    assert without_shape_arithmetic(["side", "angle", "turn", "fused"], content) == ["angle", "turn", "fused"]


def test_a_cuda_library_that_is_missing_at_the_first_run_is_status_2(monkeypatch):
    class WithoutCudnn(CpuSession):
        def run(self, feeds):
            raise RunError("libcudnn.so.9: cannot open shared object file")

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    stand_in = replace(PROVIDERS["cuda"], load=lambda content, _: WithoutCudnn(content), isolated=False)
    monkeypatch.setitem(PROVIDERS, "cuda", stand_in)
    with pytest.raises(rope_export.RequestError, match=r"libcudnn.*\[cuda,cudnn\]"):
        rope_export.verify("llama-2", provider="cuda")


@needs("openvino")
@pytest.mark.parametrize(("name", "target"), [("phi-3-longrope", "openvino"), ("dinov3-max", "fused")])
def test_openvino_passes_and_leaves_no_telemetry(name, target, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("CI", raising=False)
    rope_export.verify(name, provider="openvino", target=target, dtype="fp32").raise_for_failure()
    assert not (tmp_path / "intel").exists()


@needs("qnn")
@pytest.mark.parametrize(("name", "size"), [("qwen3-vl", {"length": 64}), ("tarflow", {"grid": "3x5"})])
def test_qnn(name, size):
    for target in ("qnn", "portable"):
        rope_export.verify(name, provider="qnn", target=target, dtype="fp32", **size).raise_for_failure()


@needs("qnn")
def test_on_the_emulator_lookups_hold_where_the_usual_formula_is_noise():
    positions = np.linspace(0, 131071, 512).astype(np.int32)[None]
    frequencies = 1e4 ** (-np.arange(64) / 64)
    angles = positions[..., None] * frequencies
    with PROVIDERS["qnn"].open(graph_of("llama-2", "qnn", "tables", fixed=Size(512))) as session:
        ours = session.run({"position_ids": positions})
    assert np.abs(ours["cos"][..., :64] - np.cos(angles)).max() < 2e-3
    assert np.abs(ours["sin"][..., :64] - np.sin(angles)).max() < 2e-3
    usual = parse_graph("g (float[1,512,1] p) => (float[1,512,64] c) { a = Mul(p, w) c = Cos(a) }")
    usual.graph.initializer.append(numpy_helper.from_array(frequencies.astype(np.float32), "w"))
    with PROVIDERS["qnn"].open(usual.SerializeToString()) as session:
        error = np.abs(session.run({"p": positions[..., None].astype(np.float32)})["c"] - np.cos(angles))
    assert error[0, 0].max() < 2e-3
    assert error[positions < 10000].max() > 1


@needs("qnn")
def test_qnn_names_a_node_that_it_leaves_to_the_cpu():
    model = parse_graph("g (float[4] x) => (float[4] y) { n = Neg(x) [stray] y = Sinh(n) }")
    with pytest.raises(FallbackError, match="stray"), PROVIDERS["qnn"].open(model.SerializeToString()):
        pass


@pytest.mark.parametrize(
    ("load", "fate"), [(lambda *_: os._exit(9), "crashed"), (lambda *_: time.sleep(60), "hung")]
)
def test_a_lost_runtime_is_a_finding(load, fate):
    provider = replace(PROVIDERS["openvino"], load=load, timeout_seconds=60 if fate == "crashed" else 3)
    report = verified(plan_of("llama-2"), graph_of("llama-2"), provider)
    assert "runtime-crash" in codes_of(report)
    assert fate in report.findings[0].message
    assert {case.status for case in report.cases} == {"not_run"}
