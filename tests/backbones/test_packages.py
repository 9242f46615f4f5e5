"""Models of timm and diffusers, and transformers' vision models."""

import numpy as np
import pytest
import torch
from other_packages import CONFIGS, SMALL, TIMM, import_timm, package_folder
from small_models import image_export
from support import codes_of, declared_shapes, needs, operators, run, run_as_declared, tool_runs, without

import rope_export
from rope_export import RequestError
from rope_export.backbones.loading.resolve import load_backbone

DIFFUSERS_SHAPES = {
    "flux": {"hidden_states": (1, 6, 8), "encoder_hidden_states": (1, 2, 24), "pooled_projections": (1, 12)}
    | {"timestep": (1,), "img_ids": (6, 3), "txt_ids": (2, 3)},
    "wan": {"hidden_states": (1, 4, 3, 6, 10), "encoder_hidden_states": (1, 5, 24), "timestep": (1,)},
}


def assert_gives_its_packages_output(file, name, grid=((2, 10, 2), (1, 6, 14))):
    """Run the file in onnxruntime, beside the package's own class with the same seeded weights."""
    from transformers.exporters.utils import precompute_export_inputs

    module = load_backbone(file.parent / name).module
    torch.manual_seed(0)
    if name in TIMM:
        inputs = {"pixel_values": torch.randn(2, 3, 112, 224)}
        expected = module.model.forward_features(inputs["pixel_values"])
    elif name in DIFFUSERS_SHAPES:
        inputs = {key: 3 * torch.rand(shape) for key, shape in DIFFUSERS_SHAPES[name].items()}
        inputs["timestep"] = torch.ones(1)
        expected = module(**inputs)[0]
    elif name.startswith("qwen"):
        inputs = {"grid_thw": torch.tensor(grid)}
        pixels = torch.randn(int(inputs["grid_thw"].prod(1).sum()), 24)
        expected = module.model(pixels, **inputs).last_hidden_state
        precompute_export_inputs(module.model, inputs)
        inputs["pixel_values"] = pixels
    else:
        inputs = {"pixel_values": torch.randn(declared_shapes(file)["pixel_values"])}
        expected = module(**inputs).last_hidden_state
    feeds = {key: value.detach() for key, value in inputs.items() if torch.is_tensor(value)}
    np.testing.assert_allclose(run_as_declared(file, **feeds)[0], expected.detach(), atol=1e-3)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", ["eva02", "mixed", "naflex", "flux", "wan", "qwen3-vl"])
def test_at_any_size(name, tmp_path):
    rope_export.backbone(
        package_folder(name, tmp_path), tmp_path / "m.onnx", random_weights=True
    ).raise_for_failure()
    assert not {"Tile", "If"} & set(operators(tmp_path / "m.onnx"))
    assert_gives_its_packages_output(tmp_path / "m.onnx", name)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(("name", "grid"), [("sam3", "8x8"), ("eomt", "6x6"), ("qwen2.5-vl", "8x6")])
def test_at_a_fixed_grid(name, grid, tmp_path):
    folder = package_folder(name, tmp_path)
    rope_export.backbone(folder, tmp_path / "m.onnx", random_weights=True, grid=grid).raise_for_failure()
    assert_gives_its_packages_output(tmp_path / "m.onnx", name, [(1, *map(int, grid.split("x")))])


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(*each, marks=needs(each[1]))
        for each in [("naflex", "qnn"), ("mixed", "rknn"), ("pe", "rknn")]
    ],
)
def test_timm_on_an_npu(name, target, tmp_path):
    report = rope_export.backbone(package_folder(name, tmp_path), target=target, grid="3x4")
    report.raise_for_failure()
    assert (target, "ran") in tool_runs(report)


def test_a_folder_that_timm_saved(tmp_path):
    timm = import_timm()
    model = timm.create_model(TIMM["dinov3"], init_values=1.0, **SMALL).eval()
    for block in model.blocks:
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.2)
    timm.models.save_for_hf(model, tmp_path / "saved", model_args=SMALL, safe_serialization=True)
    rope_export.backbone(tmp_path, tmp_path / "m.onnx", subfolder="saved").raise_for_failure()
    image = torch.randn(1, 3, 80, 208)
    [features] = run(tmp_path / "m.onnx", pixel_values=image.numpy())
    np.testing.assert_allclose(features, model.forward_features(image).detach(), atol=1e-4)
    # The TorchScript exporter bakes timm's float(size) in.
    model.forward = model.forward_features
    stock = image_export(model, tmp_path / "stock.onnx", side=16, dynamo=False)
    assert "mismatch" in codes_of(rope_export.check(stock, against=tmp_path / "saved"))


@pytest.mark.slow
def test_a_folder_that_diffusers_saved_with_a_users_inputs(tmp_path):
    import diffusers

    model = diffusers.FluxTransformer2DModel.from_config(CONFIGS["flux"]).eval()
    model.save_pretrained(tmp_path / "transformer")
    inputs = {name: 3 * torch.rand(shape) for name, shape in DIFFUSERS_SHAPES["flux"].items()}
    np.savez(tmp_path / "in.npz", **inputs)
    report = rope_export.backbone(tmp_path / "transformer", tmp_path / "m.onnx", inputs=tmp_path / "in.npz")
    report.raise_for_failure()
    assert "the inputs in in.npz" in {case.size for case in report.cases}
    [actual] = run(tmp_path / "m.onnx", **{name: x.numpy() for name, x in inputs.items()})
    np.testing.assert_allclose(actual, model(**inputs).sample.detach(), atol=1e-3)


@pytest.mark.slow
def test_a_tower_takes_transformers_own_layout(tmp_path):
    from transformers.exporters.utils import precompute_export_inputs

    folder = package_folder("qwen2.5-vl", tmp_path)
    rope_export.backbone(folder, tmp_path / "m.onnx", random_weights=True).raise_for_failure()
    model = load_backbone(folder).module.model
    grid = torch.tensor([[2, 10, 2], [1, 6, 14]])
    pixels = torch.randn(124, 24)
    layout = {"grid_thw": grid}
    precompute_export_inputs(model, layout)
    feeds = {name: layout[name].long().numpy() for name in TOWER_LAYOUT}
    _, merged = run(tmp_path / "m.onnx", pixel_values=pixels.numpy(), **feeds)
    np.testing.assert_allclose(merged, model(pixels, grid_thw=grid).pooler_output.detach(), atol=1e-4)


TOWER_LAYOUT = "position_ids", "cu_seqlens", "window_index", "cu_window_seqlens"


@pytest.mark.parametrize(
    ("name", "changes", "options", "message"),
    [
        ("eva02", {"architecture": "eva02_tinny_patch14_224"}, {}, "eva02_tiny_patch14_224"),
        ("eva02", {"model_args": {"checkpoint_path": "other.pth"}}, {}, "names other weights"),
        ("eva02", {}, {"cache": True}, "are for transformers' decoders"),
        ("eva02", {}, {"revision": "main"}, "--revision is for"),
        ("flux", {"_class_name": "Mine"}, {}, "remote code"),
        ("flux", {}, {"grid": "4x4"}, "--inputs FILE.npz"),
        ("qwen2-vl", {}, {"grid": "3x4"}, "multiple of 2"),
    ],
)
def test_refusals(name, changes, options, message, tmp_path):
    with pytest.raises(RequestError, match=message):
        rope_export.backbone(package_folder(name, tmp_path, **changes), **options)


def test_the_missing_extra_is_named(tmp_path):
    result = without("diffusers", "backbone", package_folder("flux", tmp_path))
    assert result.returncode == 2
    assert "the `diffusers` extra" in result.stderr
