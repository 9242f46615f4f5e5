"""Our graphs on the vendors' own tools, and what those tools catch."""

import json

import numpy as np
import onnx
import pytest
from small_models import folder_of
from support import beside_stages, cli, graph_of, needs, parse_graph, plan_of, tool_runs, verified

import rope_export
from rope_export.core.errors import RequestError, RunError
from rope_export.core.sizes import Size
from rope_export.runtimes.providers import PROVIDERS
from rope_export.runtimes.vendors.packages import Package

# One of each pairing and of each kind of position.
LAYOUTS = {
    "phi-3-longrope": Size(16, batch=2, heads=2),
    "glm-4": Size(16, batch=2, heads=2),
    "deepseek-v3": Size(16, batch=2, heads=2),
    "qwen3-vl": Size(16, batch=2, heads=2),
    "gemma-4-vision": Size(15, (3, 5), heads=2),
    "dinov3-vits16": Size(20, (3, 5), heads=2),
    "tarflow": Size(64, (8, 8), heads=2),
}


@pytest.mark.parametrize(
    ("target", "providers"),
    [
        pytest.param(target, names, marks=needs(*names), id=target)
        for target, names in {"rknn": ("rknn", "rknn-2.3.2"), "rvc2": ("myriad",), "qnn": ("qnn",)}.items()
    ],
)
def test_each_layout_on_an_npus_tool(target, providers):
    for name, size in LAYOUTS.items():
        plan = plan_of(name, target, fixed=size)
        content = graph_of(name, target, fixed=size)
        report = verified(plan, content, vendors=providers)
        report.raise_for_failure()
        assert {case.subject.provider for case in report.cases if case.worst} == {"cpu", *providers}
        assert max(case.error for case in report.cases if case.worst) < 0.02


@pytest.mark.parametrize(
    ("provider", "dtype"),
    [
        pytest.param(name, dtype, marks=needs(name))
        for name, dtype in (("tensorrt", "fp32"), ("tract", "fp32"), ("tract", "fp16"))
    ],
)
def test_each_layout_with_dynamic_sizes(provider, dtype):
    target = "tensorrt" if provider == "tensorrt" else "portable"
    # The second type adds only casts, which one sequence and one grid show.
    for name, size in list(LAYOUTS.items())[:: 6 if dtype == "fp16" else 1]:
        plan = plan_of(name, target, dtype=dtype)
        content = graph_of(name, target, dtype=dtype)
        verified(plan, content, provider, [size]).raise_for_failure()


@pytest.mark.parametrize(("name", "size"), [("dinov3", {"grid": "4x5"}), ("llama", {"length": 16})])
@pytest.mark.parametrize(
    ("target", "expected"),
    [
        pytest.param("rknn", {("rknn", "ran"), ("rknn-2.3.2", "ran")}, marks=needs("rknn", "rknn-2.3.2")),
        pytest.param("rvc2", {("myriad", "compiled")}, marks=needs("myriad")),
        pytest.param("qnn", {("qnn", "ran")}, marks=needs("qnn")),
        pytest.param("tensorrt", {("tensorrt", "compiled")}, marks=needs("tensorrt")),
    ],
)
def test_a_whole_model_runs_on_its_targets_tool_unasked(name, size, target, expected, tmp_path):
    report = rope_export.backbone(folder_of(name, tmp_path, num_key_value_heads=1), target=target, **size)
    report.raise_for_failure()
    assert tool_runs(report) == expected
    padded = {case.subject.provider for case in report.cases if "left" in case.size and case.worst}
    assert name != "llama" or padded >= {provider for provider, status in expected if status == "ran"}


@needs("rknn")
def test_a_model_with_two_masks_builds_for_rknn(tmp_path):
    rope_export.backbone(
        folder_of("gemma3", tmp_path), target="rknn", provider="rknn", length=16
    ).raise_for_failure()


@needs("rknn")
def test_rknn_tells_what_it_leaves_on_the_cpu_and_knows_its_chips(tmp_path):
    options = "export", "llama-2", "-o", "g.onnx", "--target", "rknn", "--provider", "rknn", "--length", 8
    result = cli(*options, "--heads", 2, "--chip", "RK3576", "--json", "r.json", cwd=tmp_path)
    assert (result.returncode, beside_stages(result.stderr)) == (0, [])
    assert "RKNN-Toolkit2 2.5.0 for rk3576 ran" in " ".join(result.stdout.split())
    [run] = json.loads((tmp_path / "r.json").read_text())["tools"]
    assert any(node.endswith("(Gather)") for node in run["left_on_cpu"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.onnx", "r.json"]
    with pytest.raises(RequestError, match="no chip 'rk1'"):
        rope_export.check(tmp_path / "g.onnx", target="rknn", chip="rk1")


@needs("rknn")
def test_a_graph_that_rknn_miscomputes_fails():
    """A product with a permutation, which is right on the CPU."""
    size = LAYOUTS["tarflow"]
    plan = plan_of("tarflow", "openvino", fixed=size)
    content = graph_of("tarflow", "openvino", fixed=size)
    report = verified(plan, content, vendors=["rknn"])
    assert {case.status for case in report.cases if case.subject.provider == "cpu"} == {"passed"}
    assert not report.passed
    assert report.findings[0].message.startswith("On rknn: ")


@pytest.mark.parametrize(
    ("provider", "nodes"),
    [
        pytest.param("myriad", "b = Less(p, p) f = Cast<to = 1>(b) y = Mul(x, f)", marks=needs("myriad")),
        pytest.param(
            "tensorrt",
            "f = Cast<to = 1>(p) u = Unique(f) s = ReduceSum(u) y = Mul(x, s)",
            marks=needs("tensorrt"),
        ),
    ],
)
def test_a_compiler_refuses_what_it_lacks(provider, nodes):
    model = parse_graph(f"g (float[1, 4] x, int32[1, 4] p) => (float[1, 4] y) {{ {nodes} }}", 16)
    model.ir_version = 8
    del model.opset_import[1]
    onnx.checker.check_model(model, full_check=True)
    feeds = {"x": np.ones((1, 4), np.float32), "p": np.ones((1, 4), np.int32)}
    with pytest.raises(RunError), PROVIDERS[provider].open(model.SerializeToString(), [feeds, feeds]):
        pass


def test_a_tool_that_is_missing_is_named_and_never_installed_unasked(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPE_EXPORT_HOME", str(tmp_path / "home"))
    options = "export", "tarflow", "-o", tmp_path / "g.onnx", "--target", "rvc2", "--grid", "3x3"
    result = cli(*options)
    assert result.returncode == 0
    assert "run `rope-export install myriad`" in result.stdout
    result = cli(*options, "--provider", "myriad")
    assert (result.returncode, "rope-export install myriad" in result.stderr) == (2, True)
    assert not (tmp_path / "home").exists()


def test_a_failed_install_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPE_EXPORT_HOME", str(tmp_path))
    package = Package("none", (("tract==0.23.9", "--no-index"),))
    with pytest.raises(RequestError, match="pip could not install tract"):
        package.install()
    assert (list(tmp_path.iterdir()), package.is_installed) == ([], False)


FOUR_AXES = "float[1, 2, 4, 8]"
NEWER_OPERATORS = {
    "Attention": "y = Attention(x, x, x)",
    "RMSNormalization": "w = Constant<value_floats = [1.0]>() y = RMSNormalization(x, w)",
    "Swish": "y = Swish(x)",
    "TensorScatter": "start = Constant<value_ints = [0]>() new = Neg(x) y = TensorScatter(x, new, start)",
}


@pytest.mark.parametrize(
    ("target", "name"),
    [
        *(pytest.param("openvino", name, marks=needs("openvino")) for name in NEWER_OPERATORS),
        pytest.param("tensorrt", "TensorScatter", marks=needs("tensorrt")),
    ],
)
def test_a_newer_operator_on_the_list_is_one_that_the_tool_takes(target, name, tmp_path):
    nodes = NEWER_OPERATORS[name]
    onnx.save(
        parse_graph(f"g ({FOUR_AXES} x) => ({FOUR_AXES} y) {{ {nodes} }}", opset=24), tmp_path / "m.onnx"
    )
    rope_export.check(tmp_path / "m.onnx", target=target, require="tool").raise_for_failure()
