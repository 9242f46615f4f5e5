"""LiteRT, ncnn and WebGPU."""

import zipfile

import pytest
from small_models import folder_of
from support import needs, operators, tool_runs

from rope_export import RequestError, backbone, export, verify
from rope_export.runtimes.providers import PROVIDERS
from rope_export.runtimes.session import Setup
from rope_export.runtimes.vendors import packages
from rope_export.runtimes.vendors.ncnn import NcnnSession


def on(target, *values):
    return pytest.param(target, *values, marks=needs(target))


@pytest.mark.parametrize(
    ("target", "name", "options"),
    [
        on("litert", "dinov3", {"image_size": "20x28", "layers": 1}),
        on("litert", "llama", {"cache": True}),
        on("ncnn", "dinov3", {"image_size": "20x28", "normalize": "imagenet"}),
        on("webgpu", "dinov3", {}),
        on("webgpu", "llama", {"cache": True}),
    ],
)
def test_a_whole_model_runs_there(target, name, options, tmp_path):
    report = backbone(folder_of(name, tmp_path), target=target, **options)
    report.raise_for_failure()
    assert tool_runs(report) == {(target, "ran")}
    assert any(case.subject.provider == target and case.worst for case in report.cases)
    assert not any("Attention" in node or "MatMul" in node for node in report.tools[0].left_on_cpu)


@pytest.mark.parametrize(
    ("target", "names"),
    [
        on("litert", ["llama-2-dynamic", "phi-3-longrope", "qwen3-vl", "gemma-4-vision", "tarflow"]),
        on("ncnn", ["dinov3-vits16", "tarflow"]),
        on("webgpu", ["llama-2-dynamic", "deepseek-v3", "dinov3-vits16"]),
    ],
)
def test_the_rope_alone_runs_there(target, names):
    report = verify(*names, target=target, dtype="fp32")
    report.raise_for_failure()
    assert tool_runs(report) == {(target, "ran")}


@needs("ncnn")
def test_each_attention_layer_becomes_ncnns_own(tmp_path, monkeypatch):
    file = tmp_path / "m.onnx"
    backbone(
        folder_of("dinov3", tmp_path), file, target="ncnn", grid="4x5", random_weights=True, provider="cpu"
    )
    folder = PROVIDERS["ncnn"].package.folder
    monkeypatch.syspath_prepend(folder)
    layers = NcnnSession(file, Setup(folder=folder)).layer_types
    assert (layers.count("SDPA"), layers.count("RotaryEmbed"), layers.count("GELU")) == (2, 4, 2)


def test_the_lookups_for_litert_have_no_where(tmp_path):
    export("phi-3-longrope", tmp_path / "g.onnx", target="litert", provider="cpu").raise_for_failure()
    assert "Where" not in operators(tmp_path / "g.onnx")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("dinov3", {"target": "litert"}, "fixed size only"),
        ("dinov3", {"target": "ncnn", "grid": "2x2", "batch": 2}, "one image at a time"),
        ("llama", {"target": "ncnn", "length": 4}, "token ids"),
    ],
)
def test_what_a_runtime_cannot_hold_is_refused(name, options, cause, tmp_path):
    with pytest.raises(RequestError, match=cause):
        backbone(folder_of(name, tmp_path), **options)


@pytest.mark.quick
def test_every_pin_has_its_hashes():
    known = packages.HASHES.read_text("utf-8")
    pins = [pin for provider in PROVIDERS.values() if provider.package for pin in provider.package.pins]
    assert pins and [pin for pin in pins if f'"{pin}" = [' not in known] == []


def test_a_wheel_with_another_hash_is_not_installed(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "tract-0.23.9-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            "tract-0.23.9.dist-info/METADATA", "Metadata-Version: 2.1\nName: tract\nVersion: 0.23.9\n"
        )
        wheel.writestr("tract-0.23.9.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        wheel.writestr("tract-0.23.9.dist-info/RECORD", "")
    monkeypatch.setenv("ROPE_EXPORT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(RequestError, match="does not have the hash"):
        packages.Package("none", (("tract==0.23.9", "--no-index"),)).install()
    assert not list((tmp_path / "home").iterdir())
