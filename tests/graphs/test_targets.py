import pytest
from formulas import assert_gives_tables, assert_rotates
from support import graph_of, operators

import rope_export
from rope_export.sources.spec_file import builtin_texts

LAYOUTS = ["phi-2", "glm-4", "deepseek-v3", "qwen3-vl", "gemma-4-vision", "dinov3-max", "tarflow"]


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("name", builtin_texts())
def test_every_builtin_passes(name, tmp_path):
    for variant in rope_export.load(name):
        report = rope_export.export(name, tmp_path / "g.onnx", layer_type=variant.layer_type)
        assert report.passed, report.findings
        assert all(case.status == "passed" for case in report.cases)
        assert_rotates(tmp_path / "g.onnx", name, layer_type=variant.layer_type)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("name", "dtype", "graph"),
    [
        ("llama-2-dynamic", "fp16", "apply"),
        ("phi-3-longrope", "bf16", "apply"),
        ("starflow", "fp16", "apply"),
        ("dinov3-vits16", "bf16", "tables"),
        ("qwen2-vl", "fp16", "tables"),
        ("pixtral", "fp32", "tables"),
    ],
)
def test_other_dtypes_and_tables(name, dtype, graph, tmp_path):
    rope_export.export(name, tmp_path / "g.onnx", dtype=dtype, graph=graph).raise_for_failure()
    (assert_rotates if graph == "apply" else assert_gives_tables)(tmp_path / "g.onnx", name, dtype)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", LAYOUTS)
def test_fused_is_one_node_each_and_right_at_every_batch(name, tmp_path):
    rope_export.export(name, tmp_path / "g.onnx", target="fused").raise_for_failure()
    assert operators(tmp_path / "g.onnx").count("RotaryEmbedding") == 2
    assert_rotates(tmp_path / "g.onnx", name)


@pytest.mark.parametrize("target", ["rvc4", "coreml", "openvino"])
@pytest.mark.parametrize(
    ("name", "size"), [("phi-3-longrope", {"length": 32}), ("starflow", {"grid": "3x4"})]
)
def test_vendor_targets(target, name, size, tmp_path):
    rope_export.export(name, tmp_path / "g.onnx", target=target, heads=2, **size).raise_for_failure()
    assert_rotates(tmp_path / "g.onnx", name, grid=(3, 4))


def test_dynamic_has_no_branch():
    assert "If" not in operators(graph_of("llama-2-dynamic"))


def test_an_npu_refuses_dynamic_past_its_threshold_and_says_what_works(tmp_path):
    request = {"target": "qnn", "length": 8, "heads": 1}
    with pytest.raises(rope_export.UnsupportedError, match="--max-position 4095"):
        rope_export.export("llama-2-dynamic", tmp_path / "g.onnx", **request)
    assert rope_export.export("llama-2-dynamic", tmp_path / "g.onnx", max_position=4095, **request).passed


def test_a_static_target_asks_for_a_size(tmp_path):
    with pytest.raises(rope_export.RequestError, match="--grid"):
        rope_export.export("tarflow", tmp_path / "g.onnx", target="rvc4")
